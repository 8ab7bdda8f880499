"""Junction trees on known networks, with what they compose with, and where they are not chosen."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import special, stats

import vmp
from vmp.families import junction_tree

pytestmark = pytest.mark.filterwarnings("error")
ASIA = [  # Lauritzen and Spiegelhalter (1988); state 0 is "yes"
    ("asia", [], [0.01, 0.99]),
    ("smoke", [], [0.5, 0.5]),
    ("tub", ["asia"], [[0.05, 0.95], [0.01, 0.99]]),
    ("lung", ["smoke"], [[0.1, 0.9], [0.01, 0.99]]),
    ("bronc", ["smoke"], [[0.6, 0.4], [0.3, 0.7]]),
    ("either", ["lung", "tub"], [[[1, 0], [1, 0]], [[1, 0], [0, 1]]]),
    ("xray", ["either"], [[0.98, 0.02], [0.05, 0.95]]),
    ("dysp", ["bronc", "either"], [[[0.9, 0.1], [0.8, 0.2]], [[0.7, 0.3], [0.1, 0.9]]]),
]
ASIA_STATES = np.array(list(itertools.product(range(2), repeat=len(ASIA))))
ASIA_COLUMNS = dict(zip([name for name, *_ in ASIA], ASIA_STATES.T))
ASIA_JOINT = np.prod([np.array(t)[*(ASIA_COLUMNS[x] for x in (*parents, name))] for name, parents, t in ASIA], 0)


def asia(evidence, cases=None, counts=None):
    g = vmp.FactorGraph()
    plates, side = [g.plate("case", cases, counts)] if cases else [], [g.plate(name, 2) for name in ("first", "second")]
    for name, parents, table in ASIA:
        if parents:
            table = g.data(f"{name} table", table, side[: len(parents)])[tuple(g[x] for x in parents)]
        g.add(name, vmp.Categorical(table), plates, evidence.get(name))
    return g


def asia_weights(evidence):
    """(cases, joint states)."""
    agree = [np.isnan(x[:, None]) | (x[:, None] == ASIA_COLUMNS[name]) for name, x in evidence.items()]
    return ASIA_JOINT * np.all(agree, 0)


def asia_cases(count, seed):
    rng = np.random.default_rng(seed)
    drawn = rng.choice(len(ASIA_JOINT), count, p=ASIA_JOINT)
    return {name: np.where(rng.random(count) < 0.4, x[drawn], np.nan) for name, x in ASIA_COLUMNS.items()}


def test_asia():
    fit = vmp.infer(asia({"xray": 0, "dysp": 0}))
    assert fit["lung"].probs[0] == approx(0.6213, abs=1e-4)
    assert fit.approximation["lung"].form == "one junction tree"
    assert fit.most_probable() == {"asia": 1, "smoke": 0, "tub": 1, "lung": 0, "bronc": 0, "either": 0}


@pytest.mark.parametrize("counted", [False, True])
def test_many_cases_go_in_tiles_on_any_number_of_threads(counted, monkeypatch):
    monkeypatch.setattr(junction_tree, "_FEW", 0)  # the tables' marginals are then summed over the cases
    monkeypatch.setattr("vmp.kernels.junction_tree.propagation._TASK", 1)
    evidence, counts = asia_cases(301, 0), np.arange(301) % 3 + 1 if counted else None
    one, two = (vmp.infer(asia(evidence, 301, counts), threads=threads) for threads in (1, 2))
    weights = asia_weights(evidence)
    assert one.elbo == two.elbo == approx(np.log(weights.sum(1)) @ (counts if counted else np.ones(301)), abs=1e-8)
    assert_allclose(one["tub"].mean, weights @ ASIA_COLUMNS["tub"] / weights.sum(1), atol=1e-12)
    new = asia_cases(5, 1)
    assert_allclose(one.score(new), np.log(asia_weights(new).sum(1)), atol=1e-10)


def test_new_evidence_compiles_nothing():
    first, second = asia_cases(20, 2), asia_cases(20, 3)
    engine = vmp.Engine(asia(first, 20), changing=list(first))
    assert engine.set_values(second)
    engine.update("lung")
    assert engine.elbo() == approx(np.log(asia_weights(second).sum(1)).sum(), abs=1e-10)


def test_a_factor_sends_its_sum_product_message():
    engine = vmp.Engine(asia({"xray": 0}))
    message = np.exp(engine.message("p(either)", "lung")["onehot"])
    tub = 0.01 * 0.05 + 0.99 * 0.01
    assert message[1] / message[0] == approx((tub * 0.98 + (1 - tub) * 0.05) / 0.98)
    assert list(engine.message("lung", "p(either)")) == ["onehot"]


def test_evidence_that_is_only_very_unlikely_is_possible():
    g = vmp.FactorGraph()
    a, b = (g.add(name, vmp.Bernoulli(0.5)) for name in "ab")
    g.factor("equal", vmp.Potential([[0, -np.inf], [-np.inf, 0]], a, b))
    g.add("ya", vmp.Normal(a, sd=0.01), observed=0.0)
    g.add("yb", vmp.Normal(b, sd=0.01), observed=1.0001)
    logs = np.log(0.25) + stats.norm.logpdf([[0.0], [1.0001]], [0, 1], 0.01).sum(0)
    fit = vmp.infer(g)
    assert fit.elbo == approx(special.logsumexp(logs)) and fit["a"].probs == approx(special.softmax(logs))


def test_planning():
    moves = 0.1 * np.eye(5) + 0.9 * np.eye(5)[np.clip(np.arange(5) + [[-1], [1]], 0, 4)]
    g = vmp.FactorGraph()
    time, cell, sensor = g.plate("time", 5), g.plate("cell", 5), 0.95 * np.eye(5) + 0.01
    action, table = (
        g.add("action", vmp.Categorical([0.5, 0.5]), time),
        g.data("moves", moves, (g.plate("way", 2), cell)),
    )
    place = g.chain("place", vmp.Categorical(np.eye(5)[0]), lambda x: vmp.Categorical(table[action, x]), time)
    g.add("seen", vmp.Categorical(g.data("sensor", sensor, cell)[place]), time, [None] * 4 + [3])
    plans = np.array(list(itertools.product(range(2), repeat=4)))
    weights = np.array([np.linalg.multi_dot([*moves[plan], sensor])[0, 3] for plan in plans])
    fit = vmp.infer(g)
    assert_allclose(fit["action"].mean, [0.5, *weights @ plans / weights.sum()], atol=1e-12)


def factorial(y, levels, lengths=None, learned=False):
    g = vmp.FactorGraph()
    time, state = g.plate("time", len(y), lengths=lengths), g.plate("state", 2)
    source, stay = g.plate("source", len(levels)), g.data("stay", [0.05, 0.95], state)
    on = g.chain("on", vmp.Bernoulli(0.5), lambda previous: vmp.Bernoulli(stay[previous]), time, source)
    level = g.add("level", vmp.Normal(1, sd=2), source) if learned else g.data("level", levels, source)
    g.add("y", vmp.Normal(vmp.sum(level * on, over=source), sd=0.3), time, y)
    return g


def switching(levels, steps):
    rng = np.random.default_rng(0)
    return levels @ (np.cumsum(rng.random((len(levels), steps)) < 0.05, 1) % 2) + rng.normal(0, 0.3, steps)


def textbook_hmm(y, means, transition):
    """Forward-backward and Viterbi from a uniform start: the log evidence, the marginals and the best path."""
    emitted, moves = stats.norm.logpdf(y[:, None], means, 0.3), np.log(transition)

    def passes(total):
        forward, backward = emitted - np.log(len(means)), np.zeros_like(emitted)
        for t in range(1, len(y)):
            forward[t] = emitted[t] + total(forward[t - 1] + moves.T, 1)
            backward[-t - 1] = total(backward[-t] + emitted[-t] + moves, 1)
        return forward + backward

    sums = passes(special.logsumexp)
    return special.logsumexp(sums[0]), special.softmax(sums, 1), passes(np.max).argmax(1)


def test_a_factorial_hmm_equals_the_hmm_over_its_joint_states():
    levels, states = np.array([1, 1.5, 2.2]), np.array(list(itertools.product(range(2), repeat=3)))
    y, means = switching(levels, 300), states @ levels
    transition = np.where(states[:, None] == states, 0.95, 0.05).prod(-1)
    evidences, probs, paths = zip(*(textbook_hmm(part, means, transition) for part in np.split(y, [290])))
    fit, probs = vmp.infer(factorial(y, levels, [290, 10])), np.vstack(probs)
    assert fit.elbo == approx(sum(evidences), abs=1e-7)
    assert_allclose(fit["on"].mean, states.T @ probs.T, atol=1e-8)
    assert (fit.most_probable()["on"] == states[np.concatenate(paths)].T).all()
    assert_allclose(fit["on"].pairwise[:, 1:290].sum(-1), fit["on"].probs[:, :289], atol=1e-10)
    scores = fit.score({"y": y[:50], "time": vmp.Plate(50, lengths=[20, 30])})
    assert_allclose(scores, [textbook_hmm(part, means, transition)[0] for part in (y[:20], y[20:50])], atol=1e-8)
    ahead = probs[[289, -1]] @ transition
    variances = ahead @ means**2 - (ahead @ means) ** 2 + 0.09
    assert_allclose(fit.forecast("y", 1, draws=5000).var, variances, rtol=0.15)


def test_a_factorial_hmm_learns_its_levels():
    levels = np.array([1, 2.5, 4.5])
    fit = vmp.infer(factorial(switching(levels, 300), levels, learned=True))
    assert_allclose(np.sort(np.abs(fit["level"].mean)), levels, atol=0.15)
    assert np.diff(fit.trace).min() > -1e-9 and (fit.linear_response("level").sd >= fit["level"].sd).all()


def test_two_gates_of_one_tree_do_not_start_alike():
    g = vmp.FactorGraph()
    row, side = g.plate("row", 200), g.plate("side", 2)
    gates = [g.add(name, vmp.Categorical([0.5, 0.5]), row) for name in "ab"]
    a, b = (g.add(f"mean {gate.name}", vmp.Normal(0, sd=10), side)[gate] for gate in gates)
    g.add("y", vmp.Normal(a + b, sd=0.3), row, switching(np.array([2, 5]), 200))
    fit = vmp.infer(g, restarts=1)
    assert sorted(np.ptp(fit[f"mean {name}"].mean) for name in "ab") == approx([2, 5], abs=0.15)


def test_learned_tables_are_the_fixed_point_of_exact_counts():
    evidence, g = asia_cases(200, 4), vmp.FactorGraph()
    case, side = g.plate("case", 200), g.plate("side", 2)
    smoke = g.add("smoke", vmp.Categorical([0.5, 0.5]), case, evidence["smoke"])
    table = g.add("table", vmp.Dirichlet([1, 1]), side)
    bronc = g.add("bronc", vmp.Categorical(table[smoke]), case, evidence["bronc"])
    g.add("dysp", vmp.Categorical(g.data("known", [[0.8, 0.2], [0.1, 0.9]], side)[bronc]), case, evidence["dysp"])
    fit = vmp.infer(g, tol=1e-12, param_tol=1e-8)
    found = fit["table"].params["concentration"]
    s, b, d = (np.isnan(x[:, None]) | (x[:, None] == [0, 1]) for x in map(evidence.get, ("smoke", "bronc", "dysp")))
    geometric = np.exp(special.digamma(found) - special.digamma(found.sum(1, keepdims=True)))
    pairs = np.einsum("ns,sb,nb,bd,nd->nsb", s, geometric, b, np.array([[0.8, 0.2], [0.1, 0.9]]), d)
    assert_allclose(found, 1 + (pairs / pairs.sum((1, 2), keepdims=True)).sum(0), rtol=1e-6)
    assert fit.elbo > vmp.infer(g, q="mean-field").elbo


def grid(rows, columns, table=((0.5, 0), (0, 0.5))):
    g, number = vmp.FactorGraph(), np.arange(rows * columns).reshape(rows, columns)
    left, right = np.r_[number[:, :-1].ravel(), number[:-1].ravel()], np.r_[number[:, 1:].ravel(), number[1:].ravel()]
    spin, edge = (
        g.variable("spin", vmp.families.Categorical(2), g.plate("site", number.size)),
        g.plate("edge", len(left)),
    )
    g.factor("bond", vmp.Potential(table, spin[g.data("left", left, edge)], spin[g.data("right", right, edge)]), edge)
    return g


def test_a_long_strip_equals_its_transfer_matrix():
    states = np.array(list(itertools.product(range(2), repeat=8)))
    within = np.exp(0.5 * (states[:, 1:] == states[:, :-1]).sum(1))
    between, weights = np.exp(0.5 * (states[:, None] == states).sum(-1)), within
    for _ in range(49):
        weights = weights @ between * within
    assert vmp.infer(grid(50, 8)).elbo == approx(np.log(weights.sum()), abs=1e-9)


def test_what_is_too_wide_stays_apart_and_says_so():
    assert str(vmp.infer(grid(60, 60), rule="vmp").approximation["spin"]) == (
        "spin: mean-field, because a junction tree would be too large"
    )
    chains = vmp.Engine(factorial(np.zeros(200), np.arange(30.0))).posterior().approximation["on"]
    assert "Markov chain" in chains.form and "too large" in chains.reason
    (g := grid(60, 60)).joint("spin")
    with pytest.raises(vmp.ModelError, match=r"joint\(spin\): its junction tree would hold over"):
        vmp.infer(g)


@pytest.mark.parametrize("rule", [None, "vmp"])
def test_a_wide_model_with_exact_zeros_is_not_called_impossible(rule):
    fit = vmp.infer(grid(30, 30, np.where(np.eye(2), -np.inf, 0.0)), rule=rule)
    best = fit.most_probable()["spin"].reshape(30, 30)
    assert fit.elbo == approx(0.0 if rule else -np.inf, abs=1e-9)
    assert np.diff(best, axis=0).all() and np.diff(best, axis=1).all()


def test_declared_joints_hold_under_mean_field():
    (g := grid(3, 3)).joint("spin")
    assert vmp.infer(g, q="mean-field").elbo == approx(vmp.infer(grid(3, 3)).elbo)
    evidence = asia_cases(10, 5)
    (g := asia(evidence, 10)).joint(*(name for name, *_ in ASIA))
    assert vmp.infer(g, q="mean-field").elbo == approx(np.log(asia_weights(evidence).sum(1)).sum())
    (g := grid(3, 3)).factorize("spin")
    assert vmp.infer(g).elbo == approx(vmp.infer(grid(3, 3), q="mean-field").elbo)


def test_a_declared_joint_stays_apart_across_a_plate_that_is_summed():
    g = vmp.FactorGraph()
    unit = g.plate("unit", 3)
    a, b = (g.add(name, vmp.Bernoulli(p), unit) for name, p in [("a", 0.3), ("b", 0.6)])
    g.add("y", vmp.Normal(vmp.sum(g.data("x", [1, -2, 0.5], unit) * (a + 2 * b), over=unit), sd=1), observed=0.7)
    g.joint(a, b)
    fit, states = vmp.infer(g, q="mean-field"), np.array(list(itertools.product(range(2), repeat=6))).reshape(-1, 2, 3)
    logs = stats.bernoulli.logpmf(states, [[0.3], [0.6]]).sum((1, 2))
    logs += stats.norm.logpdf(0.7, [1, 2] @ states @ [1, -2, 0.5])
    qfactor, belief = fit.belief(fit.graph["a"])
    log_q = qfactor.log_density(belief, dict(zip(qfactor.variables, states.swapaxes(0, 1))))
    assert qfactor.shape == (3,) and np.exp(log_q).sum() == approx(1)
    assert fit.elbo == approx(np.exp(log_q) @ (logs - log_q), abs=1e-10)


def test_models_with_no_coupled_states_get_no_tree_and_still_have_most_probable_states():
    rng = np.random.default_rng(0)
    sides = np.arange(20_000) // 50 % 2
    y = 12.0 * sides + rng.normal(size=len(sides))
    for g in (vmp.models.gaussian_mixture(y[:, None], 2), vmp.models.hmm(y[:500], 2)):
        fit = vmp.infer(g, restarts=1)
        (states,) = fit.most_probable().values()
        assert "junction" not in str(fit.approximation) and np.ptp(states ^ sides[: len(states)]) == 0
    g = vmp.FactorGraph()
    g.add("x", vmp.Normal(0, sd=1))
    assert vmp.infer(g).most_probable() == {}
