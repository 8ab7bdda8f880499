"""Every driver and every answer, on random valid graphs: right, or refused.

VMP_CROSSED=a:b sets the seeds. Those from 10,000 on also have links, learned shapes and undirected factors.
Those from 20,000 on have censoring, extra zeros and the like, and sds with other priors.
"""

import io
import json
import os
import pickle
import zipfile
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pytest
from pytest import approx
from scipy import special

import vmp
from tests.conditioning.switch import unconditioned  # noqa: F401
from tests.random_graphs import LAWS, LINKS, SEEN, SIZES, SPREADS, STATES, TRIALS, RandomModel
from vmp.engine.core import Core

# Conditioning is crossed with a few of these graphs in tests/conditioning.
pytestmark = [
    pytest.mark.filterwarnings("error", "ignore::vmp.ConvergenceWarning"),
    pytest.mark.usefixtures("unconditioned"),
]
LINKED, OBSERVED = 10_000, 20_000
_ONE_OF_EACH_LINK = (29, 31, 33, 34, 38, 41, 42, 43, 44, 115, 117, 121, 122, 125, 130, 205, 209)  # small graphs
# 127 has a gate over vectors with dropped coordinates, and in 147 only missing entries are latent.
SEEDS = [*range(len(LAWS)), 127, 147, *(LINKED + seed for seed in _ONE_OF_EACH_LINK)]
SEEDS += [OBSERVED + seed for seed in (22, 24, 44, 47, 60)]  # 24 has a proportion with gaps and a child
if "VMP_CROSSED" in os.environ:
    SEEDS = list(range(*map(int, os.environ["VMP_CROSSED"].split(":"))))
FORMS = ("plated", "chained", "counted", "looped", "plated")
MEANS = {"Normal": 1, "Normal vector": 1, "MultivariateNormal": 1, "Poisson": 1, "Bernoulli": 1, "Binomial": TRIALS}


class CrossedModel(RandomModel):
    """In the form "chained", each latent state or real number on the rows follows the one before it."""

    def __init__(self, seed):
        linked, self.form, self.refusals = seed >= LINKED, FORMS[seed % len(FORMS)], []
        self.laws, firsts = (LAWS | LINKS, LINKS) if linked else (LAWS, LAWS)
        if seed >= OBSERVED:
            self.laws, firsts = LAWS | SPREADS, SEEN
        self.law = list(firsts)[seed % len(firsts)]
        if (self.law, self.form) == ("BlackBox", "counted"):  # refused
            self.form = "plated"
        for attempt in range(1000):
            super().__init__([seed, attempt], law=self.law, linear=linked, counts=3 * (self.form == "counted"))
            observed = (x for x in self.nodes.values() if x.law and x.values is not None and x.kind != "nothing")
            self.leaves = [node for node in observed if not node.has_children]
            chained = self.form != "chained" or any(map(self._is_chain, self.unknown))
            if chained and (not linked or (self.leaves and self._is_accepted())):
                break

    def _is_accepted(self):
        """Not every combination has a closed form. One that has none must be refused before the run."""
        try:
            Core(self.built())
        except vmp.ModelError as error:
            self.refusals.append(str(error))
            return False
        return True

    @property
    def bounds(self):
        """How many of its factors give the ELBO only a bound."""
        return sum(node.law.bound for node in self.nodes.values() if node.law)

    @property
    def custom(self):
        """What a saved fit of it needs."""
        return {node.name: node.factor.function for node in self.built().factors if hasattr(node.factor, "function")}

    def _is_chain(self, node):
        latent = node.values is None and node.kind in ("state", "bit", "real")
        return self.form == "chained" and latent and "row" in node.plates

    def _build(self, g, node, row, rows):
        if not self._is_chain(node):
            return super()._build(g, node, row, rows)
        arguments = [argument.expression(g.__getitem__) for argument in node.arguments]
        tabled = node.law.arguments[0] in ("simplex", "probability")
        if tabled:
            prior = vmp.Dirichlet(np.full(3, 1.5)) if node.kind == "state" else vmp.Beta(1.5, 2.5)
            table = g.add(f"{node.name} steps", prior, "component" if node.kind == "state" else "side")

        def step(previous):
            return node.law.build(table[previous] if tabled else 0.8 * previous + arguments[0], *arguments[1:])

        others = [plate for plate in node.plates if plate != "row"]
        return g.chain(node.name, first=node.law.build(*arguments), step=step, along="row", plates=others)

    def built(self):
        return self.graph(loop=self.form == "looped")

    def name(self, node):
        return f"{node.name}[0]" if self.form == "looped" and "row" in node.plates else node.name

    def row_data(self, without=None):
        """The fitted rows again, as new data."""
        on_rows = (x for x in self.nodes.values() if "row" in x.plates and x.values is not None and x is not without)
        return {node.name: node.values for node in on_rows if node.kind != "nothing"} | {"row": vmp.Plate(SIZES["row"])}

    def draws(self, fit, samples=2000):
        return {node.name: fit[node.name].sample(samples, seed=i) for i, node in enumerate(self.unknown)}

    def draws_by_row(self, fit, samples=2000):
        """The globals jointly, and each element on the rows on its own, as the oracle's q of those has it."""
        rng, names = np.random.default_rng(0), [node.name for node in self.unknown]
        draws = dict(zip(names, fit.sample(samples, names, seed=0)))
        for node in (node for node in self.unknown if "row" in node.plates):
            own, lead = draws[node.name], 1 + len(node.plates)
            order = rng.random(own.shape[:lead] + (1,) * (own.ndim - lead)).argsort(0)
            draws[node.name] = np.take_along_axis(own, order, 0)
        return draws

    def argument_draws(self, node, draws):
        """Its first argument, (samples, *plates, ...)."""
        values = {}
        for other in self.nodes.values():
            value = None if other.values is None else np.nan_to_num(other.values[None])
            if other.name in draws:
                value = draws[other.name] if value is None else np.where(other.free, draws[other.name], value)
            values[other.name] = other.spread(value)
        value = node.arguments[0].value(values)
        kept = [plate for plate in SIZES if plate in node.plates]
        value = value[(slice(None), *(slice(None) if plate in kept else 0 for plate in SIZES))]
        return np.moveaxis(value, range(1, 1 + len(kept)), [1 + node.plates.index(plate) for plate in kept])


class RowByRow:
    """Makes the oracle give (samples, rows): each row's own terms, and no global ones."""

    def _total(self, node, array):
        return array.reshape(*array.shape[:2], -1).sum(2) if "row" in node.plates else 0.0


@lru_cache(maxsize=len(SEEDS) if len(SEEDS) < 100 else 1)
def fitted(seed):
    model = CrossedModel(seed)
    try:
        return model, vmp.infer(model.built())
    except vmp.DataError as error:
        assert model.form == "counted" and "fitted exactly" in str(error)
        pytest.skip("identical copies are fitted exactly, and the evidence is infinite")


def share(third):
    """The slower tests take a third of the linked seeds each, unless the seeds were asked for."""
    return [seed for seed in SEEDS if seed < LINKED or seed % 3 == third or "VMP_CROSSED" in os.environ]


def refusable():
    return suppress(vmp.ModelError)


def answers(model, fit):
    """Everything that a fit says, as arrays by name."""
    found = {"elbo": fit.elbo} | {name: fit[name].mean for name in fit}
    leaf = model.name(model.leaves[-1])
    with refusable():
        found["predicted"] = fit.predict(leaf, draws=20).mean
    if model.form != "looped":
        with refusable():
            found["new"] = fit.predict(leaf, model.row_data(without=model.leaves[-1]), draws=20).mean
        with refusable():
            found["score"] = fit.score(model.row_data(), over="row", draws=20)
    return found


def assert_climbed(fit):
    assert np.isfinite(fit.trace).all() and np.diff(fit.trace).min(initial=0) > -1e-9
    assert fit.elbo == approx(fit.trace[-1], abs=1e-9)


def assert_settled(fit):
    """Plain sweeps from a converged fit gain nothing and move nothing."""
    if fit.converged:
        later = vmp.infer(fit.graph, init=fit, tol=0, max_sweeps=40, accelerate=False)
        assert -1e-8 < later.elbo - fit.elbo < 1e-3
        for name in fit:
            assert not (np.abs(later[name].mean - fit[name].mean) > 0.02 * later[name].sd + 1e-5).any()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_default_run_climbs_to_a_fixed_point(seed):
    model, fit = fitted(seed)
    assert_climbed(fit)
    assert_settled(fit)
    if model.form == "counted" and any(fit[x.name].mean.max() > 1e9 for x in model.unknown if x.kind == "positive"):
        assert not fit.converged  # as in seed 352: identical copies are fitted exactly, and the evidence is infinite
        return
    assert fit.converged and fit.elbo >= max(restart.elbo for restart in fit.restarts) - 0.05
    if model.form in ("plated", "counted"):
        estimate, error = model.monte_carlo_elbo(fit)
        assert -2 * SIZES["row"] * model.bounds - (error := 4.5 * error + 1e-8) < fit.elbo - estimate < error


@pytest.mark.parametrize("seed", share(0))
def test_other_schedules_and_annealing_do_too(seed):
    graph = CrossedModel(seed).built()
    tempered = any(
        type(x.family).__name__ in ("Categorical", "Bernoulli") and x.observed is None for x in graph.variables
    )
    fit = vmp.infer(graph, ("random", "residual")[seed % 2], restarts=2, anneal=3 * tempered, seed=seed)
    assert_climbed(fit)
    assert_settled(fit)


@pytest.mark.parametrize("seed", share(1))
def test_a_stored_fit_gives_the_same_answers(seed, tmp_path):
    model, fit = fitted(seed)
    fit.save(tmp_path / "fit.vmp")
    custom = model.custom
    stored = vmp.load(tmp_path / "fit.vmp", custom=custom) if seed % 3 or custom else pickle.loads(pickle.dumps(fit))
    expected, found = answers(model, fit), answers(model, stored)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == approx(value, rel=1e-7, abs=1e-9, nan_ok=True), name
    assert str(stored.summary()) == str(fit.summary())
    assert vmp.Engine(stored.graph, init=stored).elbo() == approx(fit.elbo, abs=1e-8)
    assert vmp.infer(model.built(), init=stored).elbo > fit.elbo - 1e-3


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        yield from places(inner) if isinstance(inner, dict | list) else ()


def damaged(members, rng):
    """A well-formed archive with one value lost, replaced or taken from elsewhere, or with one array changed."""
    document, arrays = json.loads(members["vmp.json"]), [name for name in members if name.endswith(".npy")]
    if arrays and rng.random() < 0.3:
        array = np.atleast_1d(np.load(io.BytesIO(members[name := rng.choice(arrays)])))
        changes = [array[1:], array[..., None], -1.0 * array, array * np.nan, array.astype(str), array[::-1]]
        np.save(changed := io.BytesIO(), changes[rng.integers(len(changes))])
        return members | {name: changed.getvalue()}
    found = list(places(document))
    (holder, key), (source, other) = (found[i] for i in rng.integers(len(found), size=2))
    values = [None, -1, 0, 2.5, "row", [], {}, *[json.loads(json.dumps(source[other]))] * 3]
    holder[key] = values[rng.integers(len(values))]
    if rng.random() < 0.2:
        del holder[key]
    return members | {"vmp.json": json.dumps(document)}


@pytest.mark.parametrize("seed", share(0))
def test_a_damaged_file_gets_only_the_librarys_errors(seed, tmp_path):
    (model, fit), path, rng = fitted(seed), tmp_path / "fit.vmp", np.random.default_rng(seed)
    fit.save(path)
    with zipfile.ZipFile(path) as archive:
        members, custom, refused = {name: archive.read(name) for name in archive.namelist()}, model.custom, 0
    for _ in range(40 if "VMP_CROSSED" in os.environ else 8):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in damaged(members, rng).items():
                archive.writestr(name, content)
        try:
            loaded = vmp.load(path, custom=custom)
            assert np.isfinite(vmp.Engine(loaded.graph, init=loaded).elbo())
            assert all(loaded[name].mean.shape == loaded[name].sd.shape for name in loaded)
        except (vmp.DataError, vmp.ModelError, vmp.NumericalError, UserWarning):  # the last says that the ELBO differs
            refused += 1
    assert refused


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if FORMS[seed % len(FORMS)] in ("plated", "counted")])
def test_predictions_and_scores_agree_with_the_oracle(seed):
    model, fit = fitted(seed)
    draws = model.draws(fit)
    for leaf in model.leaves:
        for name in (name for name in MEANS if LAWS[name] is leaf.law and not leaf.free.any()):
            means = MEANS[name] * model.argument_draws(leaf, draws)
            predicted = fit.predict(leaf.name).mean
            assert (np.abs(predicted - means.mean(0)) <= 0.25 * means.std(0) + 5e-3).all()
    with refusable():
        score = fit.score(model.row_data(), over="row")
        assert score.shape == (SIZES["row"],) and np.isfinite(score).all()
        # Importance sampling from q gives each row's predictive density, and the mean log weight a bound on it.
        oracle = type("Oracle", (RowByRow, CrossedModel), {})(seed)
        draws = model.draws_by_row(fit)
        logs = oracle.log_joint(draws) - sum(oracle._log_q(x, fit[x.name], draws[x.name]) for x in oracle.unknown)
        logs = np.broadcast_to(logs, (len(logs), SIZES["row"]))
        if all("row" not in node.plates or node.kind in STATES for node in model.unknown):
            assert (score <= special.logsumexp(logs, 0) - np.log(len(logs)) + 0.5).all()
        assert model.bounds or (score >= logs.mean(0) - 0.2 * logs.std(0) - 0.5).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_linear_response_is_a_covariance(seed):
    model, fit = fitted(seed)
    for node in [node for node in model.unknown if node.kind not in STATES and node.values is None][:2]:
        with refusable():
            name = model.name(node)
            sd = fit.linear_response(name).sd
            assert sd.shape == fit[name].sd.shape and (sd > 0.5 * fit[name].sd).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_graph_can_be_drawn(seed, tmp_path):
    model, fit = fitted(seed)
    graph = fit.graph
    assert set(graph.to_networkx()) >= {node.name for node in (*graph.variables, *graph.factors)}
    assert model.leaves[0].name in graph.to_dot()
    if len(graph.factors) < 5 or "VMP_CROSSED" in os.environ:  # a tangled graph takes seconds to lay out
        fit.draw(tmp_path / "fit.svg")
        assert model.leaves[0].name in (tmp_path / "fit.svg").read_text()


@pytest.mark.parametrize("seed", [seed for seed in share(2) if FORMS[seed % len(FORMS)] != "looped"])
def test_minibatches_and_streams_keep_a_fixed_point(seed):
    model, fit = fitted(seed)
    with refusable():
        whole = vmp.infer_stochastic(fit.graph, over="row", batch_size=SIZES["row"], epochs=2, init=fit)
        assert whole.elbo == approx(fit.elbo, abs=0.05)
    with refusable():
        noisy = vmp.infer_stochastic(fit.graph, over="row", batch_size=4, epochs=2)
        assert np.isfinite(noisy.elbo) and noisy.summary() is not None
    with refusable():
        stream = vmp.Stream(fit.graph, over="row")
        stream.update(model.row_data())
        posterior = stream.posterior()
        for node in (node for node in model.unknown if "row" not in node.plates):
            assert np.isfinite(posterior[node.name].mean[node.free]).all()


def test_a_start_that_passes_a_saddle_is_kept():
    fit = vmp.infer(CrossedModel(13025).built())
    assert fit.elbo > max(restart.elbo for restart in fit.restarts) - 0.005
    assert_settled(fit)


def test_gaps_in_a_vector_with_a_learned_precision_can_be_sampled():
    g, y = vmp.FactorGraph(), np.random.default_rng(0).normal(size=(8, 2))
    y[0, 1] = np.nan
    mean, precision = g.add("mean", vmp.Normal(np.zeros(2), sd=1)), g.add("P", vmp.Wishart(4, np.eye(2)))
    g.add("y", vmp.MultivariateNormal(mean, precision=precision), g.plate("row", 8), observed=y)
    found = vmp.infer(g, q="mean-field")["y"]
    draws = found.sample(4000, seed=0)
    assert (draws[:, 1:] == y[1:]).all() and draws[:, 0].mean(0) == approx(found.mean[0], abs=0.06)
    assert draws[:, 0, 1].std() == approx(found.sd[0, 1], rel=0.1)


def test_a_spread_that_no_data_reaches_changes_no_linear_response():
    def response(groups):
        g, y = vmp.FactorGraph(), np.random.default_rng(0).normal(size=6)
        row, sd = g.plate("row", 6), g.add("sd", vmp.HalfNormal(2.0), g.plate("group", groups))
        mean = g.add("mean", vmp.Normal(2, sd=1), row)
        density = vmp.Normal(mean, sd=sd[g.data("which", np.arange(6) % 2, row)])
        g.add("y", density, row, observed=y)
        return vmp.infer(g, q="mean-field").linear_response("mean", "sd").sd[:8]

    assert response(3) == approx(response(2), rel=1e-3)


def test_mixed_membership_of_two_kinds_by_a_beta():
    rng, kind = np.random.default_rng(0), np.arange(12) % 2
    g, ends = vmp.FactorGraph(), np.nonzero(1 - np.eye(12))
    link, share = g.plate("link", len(ends[0])), g.add("share", vmp.Beta(0.3, 0.3), g.plate("node", 12))
    a, b = (g.add(f"{x} kind", vmp.Bernoulli(share[g.data(x, end, link)]), link) for x, end in zip("ab", ends))
    mean = g.add("mean", vmp.Normal(0, sd=3), (g.plate("from", 2), g.plate("to", 2)))[a, b]
    g.add("y", vmp.Normal(mean, sd=1), link, observed=rng.normal(3 * (kind[ends[0]] == kind[ends[1]])))
    assert abs(np.corrcoef(vmp.infer(g)["share"].mean, kind)[0, 1]) > 0.99
