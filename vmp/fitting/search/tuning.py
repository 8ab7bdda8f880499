"""The search's constants. They were tuned on test data, and trade time against the chance of the best optimum."""

# Restarts: the most starts, and how many that reach the best optimum are enough
STARTS_OF_CHEAP_MIXTURE = 12, 3
STARTS_OF_DEAR_MIXTURE = 3, 2
STARTS_OF_OTHER_CHEAP_MODEL = 3, 2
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

# Merges
MOST_MERGE_TRIALS = 4  # with more groups to merge than this, a move merges several
MOST_STATES_MERGED_IN_PAIRS = 32
CONFUSED_SHARE = 0.15  # of the smaller state's elements, that two states keep swapping

# Splits
MOST_SPLIT_CANDIDATES = 64  # clusters at one look
PROMISING_SPLIT = 0.6  # of a component's price; the model may gain more from a split than its stand-in does
PERSISTENT_SPLIT = 4.0  # standard errors by which a chain's points linger on one side

# Other moves
SHAKEN_SHARES = (0.2, 0.05, 0.5)  # of the elements, in turn
REASSIGNMENT_GAIN = 0.1  # nats that an element must gain
MOST_STATES_TO_REASSIGN = 64  # each costs an update of the local variables
FIRST_TEMPERATURE = 10.0  # of annealing
