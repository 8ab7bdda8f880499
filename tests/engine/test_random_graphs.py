"""Properties that hold for every valid graph, on seeded random ones. VMP_RANDOM_GRAPHS sets how many."""

import os
import pickle

import numpy as np
import pytest
from pytest import approx

import vmp
from tests.conditioning.switch import unconditioned  # noqa: F401
from tests.random_graphs import LAWS, RandomModel
from vmp.engine.qfactors import implicit as collapsed
from vmp.graph import batching
from vmp.kernels.contraction import ordering, tensors

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")
SEEDS = range(int(os.environ.get("VMP_RANDOM_GRAPHS", len(LAWS))))


def model_for(seed, **options):
    """Every distribution takes its turn as the likelihood."""
    return RandomModel(seed, law=list(LAWS)[seed % len(LAWS)], **options)


def swept(engine, names, sweeps=2):
    for name in names * sweeps:
        engine.update(name)
    return engine


def names_of(model):
    return [node.name for node in model.unknown]


@pytest.mark.parametrize("seed", SEEDS)
def test_elbo_equals_a_monte_carlo_estimate(seed):
    model = model_for(seed, counts=seed % 3 * 2)
    engine = swept(vmp.Engine(model.graph(), seed=seed), names_of(model))
    estimate, error = model.monte_carlo_elbo(engine.posterior())
    assert engine.elbo() == approx(estimate, abs=4.5 * error + 1e-8)
    assert sum(engine.elbo_terms().values()) == approx(engine.elbo(), rel=1e-10)
    assert pickle.loads(pickle.dumps(engine)).elbo() == approx(engine.elbo(), rel=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_update_gains_its_residual(seed):
    model, rng = model_for(1000 + seed, counts=seed % 3 * 2), np.random.default_rng(seed)
    engine = vmp.Engine(model.graph(), seed=seed)
    for block in rng.choice(engine.blocks, 12):
        before, whole, each = engine.elbo(), engine.residual(block), engine.residual(block, per_element=True)
        assert each.min() >= 0 and each.sum() == approx(whole, rel=1e-7, abs=1e-8)
        elements = np.flatnonzero(rng.random(each.size) < 0.5) if rng.random() < 0.6 else None
        engine.update(block, elements)
        gain = whole if elements is None else each.ravel()[elements].sum()
        assert engine.elbo() - before == approx(gain, rel=1e-7, abs=1e-8)
        assert engine.residual(block) == approx(whole - gain, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_update_of_any_schedule_lowers_the_elbo(seed):
    inner = (vmp.schedules.Cyclic, vmp.schedules.Random, vmp.schedules.Residual)[seed % 3]()
    gains = []

    def watched(engine):
        for request in inner(engine):
            before = engine.elbo()
            yield request
            gains.append(engine.elbo() - before)

    fit = vmp.infer(model_for(2000 + seed).graph(), watched, seed=seed, max_sweeps=6, restarts=1)
    assert gains and min(gains) > -1e-9 and np.diff(fit.trace).min(initial=0) > -1e-9


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("latent, most", [(("state", "bit"), 9), (("real", "vector"), 40)], ids=["discrete", "normal"])
def test_elbo_never_passes_the_evidence(seed, latent, most):
    candidates = (RandomModel([seed, attempt], latent, linear=True) for attempt in range(1000))
    model = next(model for model in candidates if model.coordinates <= most)
    engine = swept(vmp.Engine(model.graph(), seed=seed), names_of(model), 3)
    assert engine.elbo() <= model.log_evidence() + 1e-8
    if len(engine.blocks) == 1:  # then q is the posterior
        assert engine.elbo() == approx(model.log_evidence(), rel=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_counts_equal_repeated_rows(seed):
    model = model_for(3000 + seed, counts=3)
    counted, repeated = (
        swept(
            vmp.Engine(model.graph(repeat=repeat), init=model.starting_values(repeat=repeat), q="mean-field"),
            names_of(model),
        )
        for repeat in (False, True)
    )
    assert counted.elbo() == approx(repeated.elbo(), rel=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_loop_equals_a_plate(seed, monkeypatch):
    monkeypatch.setattr(batching, "FEWEST", [8, 2, 4][seed % 3])
    model = model_for(4000 + seed)
    plated = vmp.Engine(model.graph(), init=model.starting_values(), q="mean-field")
    looped = vmp.Engine(model.graph(loop=True), init=model.starting_values(loop=True), q="mean-field")
    for node in model.unknown * 2:
        plated.update(node.name)
        for name in model.names(node, loop=True):
            looped.update(name)
    assert looped.elbo() == approx(plated.elbo(), rel=1e-8)
    assert sum(looped.elbo_terms().values()) == approx(plated.elbo(), rel=1e-8)
    one, all_rows = looped.posterior(), plated.posterior()
    for node in (node for node in model.unknown if "row" in node.plates):
        name, row = model.names(node, loop=True).popitem()

        def same(found, whole, row=row, axis=node.plates.index("row")):  # noqa: B008
            return found == approx(whole.take(row, axis), rel=1e-5, abs=1e-8, nan_ok=True)

        assert same(one[name].mean, all_rows[node.name].mean)
        assert same(looped.residual(name, per_element=True), plated.residual(node.name, per_element=True))
        for ends in (("p({})", "{}"), ("{}", "p({})")) if node.values is None else ():
            whole = plated.message(*(end.format(node.name) for end in ends))
            for statistic, value in looped.message(*(end.format(name) for end in ends)).items():
                assert same(*(x - x[..., :1] if statistic == "onehot" else x for x in (value, whole[statistic])))


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_many_rows_equal_their_counts_on_any_number_of_threads(seed):
    """Thousands of rows take the tiled, packed and collapsed paths, and nine counted rows take none."""
    model = model_for(6000 + seed, counts=4000)
    options = {"tol": 0, "max_sweeps": 2, "restarts": 1, "accelerate": False}
    counted, one, two = (
        vmp.infer(
            model.graph(repeat=repeat),
            vmp.schedules.Cyclic(names_of(model)),
            init=model.starting_values(repeat=repeat),
            threads=threads,
            **options,
            q="mean-field",
        )
        for repeat, threads in [(False, 1), (True, 1), (True, 2)]
    )
    assert one.elbo == approx(counted.elbo, rel=1e-8) and one.trace.tolist() == two.trace.tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_collapsed_and_tiled_paths_equal_the_plain_path(seed, monkeypatch):
    model = model_for(5000 + seed, counts=seed % 2 * 3)

    def run():
        return swept(vmp.Engine(model.graph(), init=model.starting_values()), names_of(model)).posterior()

    plain = run()
    monkeypatch.setattr(collapsed, "LARGE", 1)
    monkeypatch.setattr(tensors, "SMALL", 1)
    monkeypatch.setattr(ordering, "SMALL", 1)
    lean = run()
    assert lean.elbo == approx(plain.elbo, rel=1e-8)
    for name in plain:
        assert lean[name].mean == approx(plain[name].mean, rel=1e-6, abs=1e-8, nan_ok=True)


@pytest.mark.parametrize("seed", SEEDS[1::2])
@pytest.mark.usefixtures("unconditioned")
def test_a_default_run_converges_and_reports_its_own_elbo(seed):
    model = model_for(seed)
    fit = vmp.infer(model.graph(), seed=seed)
    estimate, error = model.monte_carlo_elbo(fit)
    assert fit.converged and fit.elbo == approx(estimate, abs=4.5 * error + 1e-8)
