import numpy as np
import pytest

import vmp
from vmp.engine.choosing import discrete
from vmp.engine.shortcuts.network import KnownNetwork

from .fields import built, exact, grid_edges, ising, ising_factors, log_joint, textbook_bp

TIGHT = {"rule": "bp", "tol": 1e-12, "param_tol": 1e-8}


def random_factors(rng, states, scopes, scale=1.0, zeros=0.0):
    """The first state of every variable stays possible."""
    factors = [(tuple(scope), scale * rng.normal(size=[states[i] for i in scope])) for scope in scopes]
    for _, table in factors:
        table.ravel()[1:][rng.random(table.size - 1) < zeros] = -np.inf
    return factors


def assert_marginals(fit, marginals, atol=1e-7):
    for i, probs in enumerate(marginals):
        np.testing.assert_allclose(fit[f"x{i}"].probs, probs, atol=atol)


@pytest.mark.parametrize(("seed", "scale", "zeros"), [(0, 1, 0), (1, 1, 0.3), (2, 3000, 0), (3, 5, 0.5)])
def test_it_is_exact_on_trees(seed, scale, zeros):
    rng = np.random.default_rng(seed)
    states = rng.integers(2, 4, 8).tolist()
    factors = random_factors(rng, states, [(0, 1, 2), (3, 2), (4, 5, 3), (1, 6), (7, 5), (0,), (7,)], scale, zeros)
    logs = log_joint(states, factors)
    fit = vmp.infer(built(states, factors), **TIGHT)
    assert fit.converged and fit.approximation["f0"].form == "belief propagation"
    assert_marginals(fit, exact(logs)[0])
    assert fit.log_evidence == pytest.approx(exact(logs)[1], abs=1e-7)
    assert fit.elbo <= fit.log_evidence + 1e-7
    assert logs[tuple(fit.most_probable().values())] == logs.max()


@pytest.mark.parametrize(("schedule", "zeros"), [("cyclic", 0), ("random", 0.15), ("residual", 0.15)])
def test_it_is_the_textbook_algorithm_on_loops(schedule, zeros):
    rng, states = np.random.default_rng(4), [2, 3, 2, 4, 2]
    factors = random_factors(rng, states, [(0, 1), (1, 2), (2, 0), (1, 3, 4), (4, 0), (2, 3), (3,)], 0.7, zeros)
    marginals, evidence, _ = textbook_bp(states, factors)
    fit = vmp.infer(built(states, factors), schedule, **TIGHT)
    assert_marginals(fit, marginals)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-7)


@pytest.mark.parametrize("plated", [True, False])
def test_plates_and_folded_loops_and_their_messages(plated):
    rng, edges = np.random.default_rng(0), grid_edges(4)
    model = edges, rng.normal(0, 0.5, len(edges)), rng.normal(0, 0.5, 16)
    marginals, evidence, sent = textbook_bp([2] * 16, factors := ising_factors(*model))
    fit = vmp.infer(ising(*model) if plated else built([2] * 16, factors), **TIGHT)
    probs = fit["spin"].probs if plated else [fit[f"x{i}"].probs for i in range(16)]
    np.testing.assert_allclose(probs, marginals, atol=1e-7)
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-7)
    if not plated:
        engine, (f, i) = fit.resume(), (20, factors[20][0][1])
        message, cavity = np.exp(engine.message(f"f{f}", f"x{i}")["onehot"]), marginals[i] / sent[f, i]
        np.testing.assert_allclose(message / message.sum(), sent[f, i], atol=1e-7)
        np.testing.assert_allclose(engine.message(f"x{i}", f"f{f}")["onehot"], cavity / cavity.sum(), atol=1e-7)


def test_auto_takes_it_only_where_no_tree_fits():
    rng = np.random.default_rng(0)
    small, large = (ising(e := grid_edges(n), np.full(len(e), 0.3), rng.normal(0, 0.5, n * n)) for n in (4, 40))
    assert not vmp.infer(small).approximation.rules
    fit = vmp.infer(large)
    assert "no junction tree fits" in fit.approximation["coupling"].reason and len(fit.restarts) == 1
    assert fit.log_evidence > fit.elbo
    assert not vmp.Engine(large, rule="vmp").graph.rules and not vmp.Engine(large, q="mean-field").graph.rules


def test_an_edge_from_a_site_to_itself_reads_the_diagonal():
    model = np.array([[0, 1], [1, 1], [1, 2]]), np.array([0.5, 2.0, -1.0]), np.array([0.3, 0.0, -0.2])
    marginals, evidence = exact(log_joint([2] * 3, ising_factors(*model)))
    fit = vmp.infer(ising(*model), **TIGHT)
    np.testing.assert_allclose(fit["spin"].probs, marginals, atol=1e-8)
    assert fit.log_evidence == pytest.approx(evidence)


def test_a_contradiction_is_refused_by_name():
    differ = np.where(np.eye(2), -np.inf, 0.0)
    first = np.array([0, -np.inf])
    g = built([2] * 3, [((0,), first), ((0, 1), differ), ((1, 2), differ), ((2,), first[::-1])])
    with pytest.raises(vmp.DataError, match="'f.'.*probability zero"):
        vmp.infer(g, rule="bp")


def network(wet, rule=None):
    g = vmp.FactorGraph()
    case = g.plate("case", len(wet))
    rain, hose = (g.add(name, vmp.Table([1 - p, p]), case) for name, p in [("rain", 0.2), ("hose", 0.4)])
    table = [[[1, 0], [0.1, 0.9]], [[0.2, 0.8], [0.01, 0.99]]]
    lawn = g.add("wet", vmp.Table(table, rain, hose), case, observed=wet, rule=rule)
    g.add("slip", vmp.Table([[0.99, 0.01], [0.7, 0.3]], lawn), case)
    return g


def test_a_polytree_with_gaps_and_barren_nodes_is_exact():
    wet = [1, 0, np.nan]
    truth, fit = vmp.infer(network(wet)), vmp.infer(network(wet), **TIGHT)
    assert truth.approximation["rain"].form.startswith("one junction tree") and fit.approximation.rules
    for name in ("rain", "hose", "wet", "slip"):
        np.testing.assert_allclose(fit[name].mean, truth[name].mean, atol=1e-8)
    assert fit.log_evidence == pytest.approx(truth.log_evidence)
    np.testing.assert_allclose(vmp.infer(network(wet, "bp"))["rain"].mean, truth["rain"].mean, atol=1e-5)


def test_new_evidence_lifts_the_old_zeros():
    engine = vmp.Engine(network([0, 1]), rule="bp", changing=["wet"])
    for wet in ([0, 1], [1, 0]):
        engine.set_values({"wet": wet})
        for block in engine.blocks * 3:
            engine.update(block)
        np.testing.assert_allclose(engine.posterior()["rain"].mean, vmp.infer(network(wet))["rain"].mean, atol=1e-8)


def test_learned_parents_of_a_tree_get_the_junction_trees_answer():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, left, right = g.plate("row", 60), g.plate("left", 2), g.plate("right", 2)
    mean = g.add("mean", vmp.Normal(g.data("prior", [[0, 2], [4, 6]], (left, right)), sd=1), (left, right))
    a, b = (g.add(name, vmp.Bernoulli(g.add(f"p_{name}", vmp.Beta(1, 1))), row) for name in "ab")
    g.add("y", vmp.Normal(mean[a, b], sd=0.7), row, observed=rng.normal(2 * rng.integers(4, size=60), 0.7))
    truth, fit = vmp.infer(g, tol=1e-9, param_tol=1e-6, restarts=1), vmp.infer(g, **TIGHT, restarts=1)
    assert fit.approximation["p(y)"].form == "belief propagation"
    np.testing.assert_allclose(fit["a"].probs, getattr(truth, "first", truth)["a"].probs, atol=1e-4)
    assert fit.log_evidence == pytest.approx(truth.elbo, abs=1e-6)


def test_a_start_chooses_the_phase_of_a_ferromagnet():
    g = ising(edges := grid_edges(6), np.ones(len(edges)), np.zeros(36))
    np.testing.assert_allclose(vmp.infer(g, rule="bp")["spin"].mean, 0.5)
    assert vmp.infer(g, rule="bp", init={"spin": 1})["spin"].mean.min() > 0.9
    assert vmp.infer(g, rule="bp", init={"spin": 0})["spin"].mean.max() < 0.1


def test_a_fit_is_saved_summarised_drawn_and_resumed(tmp_path):
    rng, edges = np.random.default_rng(0), grid_edges(3)
    fit = vmp.infer(g := ising(edges, rng.normal(size=12), rng.normal(size=9)), rule="bp")
    fit.save(tmp_path / "fit.vmp")
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert loaded.log_evidence == pytest.approx(fit.log_evidence) and loaded.approximation == fit.approximation
    assert "spin" in str(fit.summary()) and "coupling" in fit.graph.to_dot()
    assert vmp.infer(g, rule="bp", init=fit).sweeps < fit.sweeps


@pytest.mark.parametrize(("coupling", "share"), [(20, 1.0), (35, 0.99)])
def test_max_product_nears_the_ground_state_of_a_wide_ferromagnet(coupling, share):
    """The truth is a minimum cut. Each site's likeliest state reaches 91 to 94% of it."""
    import networkx as nx

    rng, edges = np.random.default_rng(3), grid_edges(30)
    fields, cut = rng.integers(-99, 100, 900), nx.DiGraph()
    cut.add_edges_from([*edges.tolist(), *edges[:, ::-1].tolist()], capacity=coupling)
    cut.add_edges_from(
        ("up", i, {"capacity": h}) if h > 0 else (i, "down", {"capacity": -h}) for i, h in enumerate(fields)
    )
    best = coupling * len(edges) + np.abs(fields).sum() - 2 * nx.minimum_cut_value(cut, "up", "down")
    spins = 2 * vmp.infer(ising(edges, np.full(len(edges), coupling / 100), fields / 100)).most_probable()["spin"] - 1
    assert coupling * spins[edges].prod(1).sum() + fields @ spins >= share * best


def test_new_cases_are_predicted_and_scored_by_it(monkeypatch):
    new, truth = {"wet": [1, 0]}, vmp.infer(network([1, 0, 0]))
    probs, scores = truth.predict("rain", new).probs, truth.score(new)
    monkeypatch.setattr(discrete, "_MOST_ENTRIES", 2)
    monkeypatch.setattr(KnownNetwork, "of", lambda graph: None)
    for options in ({}, {"q": "mean-field", "rule": "bp"}):
        fit = vmp.infer(network([1, 0, 0]), **options)
        assert fit.approximation["p(wet)"].form == "belief propagation"
        np.testing.assert_allclose(fit.predict("rain", new).probs, probs, atol=1e-6)
        np.testing.assert_allclose(fit.score(new), scores, atol=1e-6)


@pytest.mark.parametrize("joint", [True, False])
def test_a_chain_with_a_switch_at_each_step_is_exact(joint):
    rng = np.random.default_rng(0)
    steps, y = rng.dirichlet(np.ones(3), (2, 3)), rng.normal(size=6)

    def model(joint):
        g = vmp.FactorGraph()
        time, mode, state = g.plate("time", 6, lengths=[4, 2]), g.plate("mode", 2), g.plate("state", 3)
        u, A = g.add("u", vmp.Bernoulli(0.3), time), g.data("A", steps, (mode, state))
        z = g.chain("z", vmp.Categorical([0.2, 0.3, 0.5]), lambda x: vmp.Categorical(A[u, x]), time, joint=joint)
        g.add("y", vmp.Normal(g.data("mean", [-1, 0, 1], state)[z], sd=0.7), time, observed=y)
        return g

    truth, fit = vmp.infer(model(True)), vmp.infer(model(joint), **TIGHT)
    np.testing.assert_allclose(fit["u"].probs, truth["u"].probs, atol=1e-7)
    np.testing.assert_allclose(fit["z"].probs, truth["z"].probs, atol=1e-7)
    assert fit.log_evidence == pytest.approx(truth.log_evidence)


def test_residual_order_converges_where_synchronous_updates_do_not_and_in_a_third_of_the_updates():
    def fit(strength, schedule):
        rng = np.random.default_rng(0)
        g = ising(grid_edges(11), rng.uniform(-strength, strength, 220), rng.uniform(-1, 1, 121))
        return vmp.infer(g, schedule, rule="bp")

    def synchronous(engine):
        yield vmp.schedules.Together(*engine.blocks)

    ordered, together = fit(1, "residual"), fit(1, synchronous)
    assert ordered.converged and together.converged and together.updates > 3 * ordered.updates
    np.testing.assert_allclose(ordered["spin"].mean, together["spin"].mean, atol=2e-3)
    assert fit(2, "residual").converged
    with pytest.warns(vmp.ConvergenceWarning, match="oscillat"):
        assert not fit(2, synchronous).converged


def test_together_reads_the_old_state():
    rng, edges = np.random.default_rng(0), grid_edges(3)
    model = edges, rng.normal(size=12), rng.normal(size=9)
    engine = vmp.Engine(ising(*model), rule="bp")
    for _ in range(2):
        engine.update(vmp.schedules.Together("coupling"))
    np.testing.assert_allclose(engine.posterior()["spin"].probs, textbook_bp([2] * 9, ising_factors(*model), 3)[0])


@pytest.mark.parametrize("scale", [0.4, 300])
def test_a_long_binary_chain_is_exact_in_odds_or_in_logs(scale):
    """The first is served by the shortcut for binary pairs. The couplings of the second are too strong for it."""
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    case, site, link = g.plate("case", 700), g.plate("site", 4), g.plate("link", 3)
    seen = np.where(rng.random((700, 4)) < 0.2, rng.integers(2, size=(700, 4)), np.nan)
    x = g.add("x", vmp.Bernoulli(g.data("p", rng.random((700, 4)), (case, site))), (case, site), observed=seen)
    a, b = (x[:, g.data(name, np.arange(3) + shift, link)] for shift, name in enumerate("ab"))
    g.factor("link table", vmp.Potential(g.data("T", rng.normal(0, scale, (3, 2, 2)), link), a, b), (case, link))
    truth, fit = vmp.infer(g), vmp.infer(g, rule="bp", param_tol=1e-8)
    np.testing.assert_allclose(fit["x"].mean, truth["x"].mean, atol=1e-8)
    assert fit.log_evidence == pytest.approx(truth.log_evidence, abs=1e-6)
    assert fit.resume().message("link table", "x")["onehot"].shape == (700, 4, 2)


def test_draws_on_a_tree_are_exact_and_keep_its_zeros():
    rng, states = np.random.default_rng(1), [2, 3, 2, 2, 3]
    factors = random_factors(rng, states, [(4, 1, 2), (3, 2), (0, 3), (1,)], zeros=0.3)
    logs, counts = log_joint(states, factors), np.zeros(states)
    np.add.at(
        counts,
        tuple(x.astype(int) for x in vmp.infer(built(states, factors), **TIGHT).sample(20_000, seed=0).values()),
        1,
    )
    probs = np.exp(logs - exact(logs)[1])
    assert (np.abs(counts - 20_000 * probs) <= 4.5 * np.sqrt(20_000 * probs)).all()


def test_residuals_that_are_renewed_only_near_a_change_are_those_of_a_fresh_engine():
    rng = np.random.default_rng(0)
    g = ising(grid_edges(6), rng.uniform(-1, 1, 60), rng.uniform(-1, 1, 36))
    watched, updates = vmp.Engine(g, rule="bp"), [rng.choice(60, 3, replace=False) for _ in range(6)]
    block = next(block for block in watched.blocks if block.factor)
    for count, elements in enumerate(updates, 1):
        watched.update(block.name, elements=elements)
        fresh = vmp.Engine(g, rule="bp")
        for earlier in updates[:count]:
            fresh.update(block.name, elements=earlier)
        found, expected = (x.residual(block.name, per_element=True) for x in (watched, fresh))
        np.testing.assert_allclose(found, expected, atol=1e-14)
        assert expected.max() > 1e-3
