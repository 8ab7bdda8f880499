"""The search's constants. They were tuned on test data, and trade time against the chance of the best optimum."""

# Restarts: the most starts, and how many that reach the best optimum are enough
STARTS_OF_CHEAP_MIXTURE = 12, 3
STARTS_OF_DEAR_MIXTURE = 3, 2
STARTS_OF_OTHER_CHEAP_MODEL = 3, 2
STARTS_OF_BLACK_BOX = 10, 4
DRAWS = {True: 30, False: 6}  # from the prior, of which a start takes the best; by whether sweeps are cheap
FEW_INPUTS = 10  # numbers that black boxes read; among more, a few random points tell nothing
SAME_OPTIMUM = 0.05  # nats; a smaller difference may be one optimum, a little better converged

# A sweep is cheap under all of these
CHEAP_NUMBERS = 100_000  # in q and in sparse data
CHEAP_PRODUCTS = 20_000_000  # of a gate's elements and the parameters that they choose among
CHEAP_BLOCKS = 200

# When moves are tried
SETTLED_PACE = 0.5  # nats a sweep
SWEEPS_BEFORE_MOVES = 3  # after a start or a move; and again each time that the number of sweeps doubles
POLISHING_ROUNDS = 5  # of every move, by the best start of a cheap model whose starts disagree
TRIAL_SWEEPS = 30
MOST_STATES_TO_MOVE = 4000  # comparing them takes their number squared

PLAIN_ROWS, PLAIN_SHARE = 1000, 0.7  # with so many rows, and this share in Gaussian clusters, one start may do

# Merges
MOST_MERGE_TRIALS = 4  # with more groups to merge than this, a move merges several
MOST_STATES_MERGED_IN_PAIRS = 32
CONFUSED_SHARE = 0.15  # of the smaller state's elements, that two states keep swapping

# Splits
MOST_SPLIT_CANDIDATES = 64  # clusters at one look
PROMISING_SPLIT = 0.6  # of a component's price; the model may gain more from a split than its stand-in does
PERSISTENT_SPLIT = 4.0  # standard errors by which a chain's points linger on one side

# Other moves
MOST_SWAPS = 10  # of two states' labels, in a round
SHAKEN_SHARES = (0.2, 0.05, 0.5)  # of the elements, in turn
REASSIGNMENT_GAIN = 0.1  # nats that an element must gain
MOST_STATES_TO_REASSIGN = 64  # each costs an update of the local variables
FIRST_TEMPERATURE = 10.0  # of annealing

# Side by side: the population
PLACES, STARTS = 16, 16  # a chain's places come in eights
LEADERS, FAVOUR = 5, 0.4  # the lines that mutate; and the chance of the best, and of each next if that is passed over
MUTATIONS = {"split": 6, "birth": 4, "merge": 3, "forget": 6, "melt": 3, "tie": 3, "swap": 6}  # how often
WARMED, WARMEST, COOLING = 0.6, 0.25, 3  # the share of trials that are annealed; their first factor on logits; sweeps
BANDS = 0.3  # the share of the splits that cut twice
NEAR = 3, 40  # margins: how far a trial may end under its line, and found another
CROSSES = 0.3  # the share of the trials that mix two lines instead
MARGIN, LEAST_MARGIN = 1e-3, 0.3  # the least gain that matters, in nats for each element and in all
ALIKE, SETTLED, NEWS = 0.3, 0.02, 4.0  # margins: between lines that are one, in a last sweep, and to renew the patience
FEW_ELEMENTS = 400  # with more, optima that differ by a few of them matter less, and the patience falls by up to half
PATIENCE, AGREEMENT = 20, 0.5  # failed mutations for each state; and a factor for each further line at the best optimum
ROWS_FOR_A_PARAMETER, MOST_PLIANT = 2.2, 3.0  # with fewer, components bend to their rows, and the search takes longer
YOUNG = 4  # sweeps before a trial is judged
HORIZON = {False: 8, True: 25}  # sweeps for which its pace is taken to hold; more if it leads its line
LONGEST, LAST, MOST_SWEEPS = 60, 20, 400  # of a trial; of one when no more are begun; and of the search
THOROUGH_STATES = 12  # with more, random mutations miss the few clusters that need them

# Side by side: large data
SAMPLE, LARGEST_SAMPLE, ROWS_FOR_A_STATE = 2000, 8000, 100
THINNING = 6  # the sample grows as the root of the data's size over this
REMOTEST = 100.0  # variances; a row that is further out is no more likely to be drawn
ISLAND, MOST_ISLANDS = 22, 5  # there is a further population for each time that the data holds so many samples
CARRIED = 6  # lines
STRETCH = 80  # steps of a chain
GROWTH, LATE_PATIENCE, LATE_SWEEPS = 6, 0.1, 50  # the leaders then go on, in a larger sample
BUDGET, BUDGET_SWEEPS = 3e8, 40  # nanoseconds of work, and sweeps of all the data besides
MOST_WORK, PARAMETER_WORK = 800_000, 30  # nanoseconds for one replica's sweep, and for one parameter's update
