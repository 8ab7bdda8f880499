"""Chains whose steps have little or no noise, against a Kalman smoother and dense conditioning."""

import pickle

import numpy as np
import pytest
from scipy import optimize, stats

import vmp

from .kalman import assert_smooths, smoother

MOVE = np.array([[1.0, 0, 0, 0], [0, -1, -1, -1], [0, 1, 0, 0], [0, 0, 1, 0]])
SDS, READS = np.array([0.1, 0.2, 0, 0]), np.array([1.0, 1, 0, 0])
Y = np.tile([1, -1, 2, -2], 10) + 0.3 * np.random.default_rng(0).normal(size=40) + np.linspace(0, 2, 40)
Y[[5, 6, 20]] = np.nan


def seasonal(step=None, y=Y, emission=None, centre=0.0, **options):
    g = vmp.FactorGraph()
    time, first = g.plate("time", len(y)), vmp.Normal(np.array([centre, 0, 0, 0]), sd=10)
    density = step(g) if step else lambda previous: vmp.MultivariateNormal(MOVE @ previous, cov=np.diag(SDS**2))
    state = g.chain("state", first, density, along=time, **options)
    g.add("y", emission(g, READS @ state) if emission else vmp.Normal(READS @ state, sd=0.3), time, observed=y)
    return g


def seasonal_truth(y=Y, sds=SDS, noise=0.09, centre=0.0, offset=0.0):
    return smoother(y[:, None], READS[None], noise, [centre, 0, 0, 0], 100 * np.eye(4), MOVE, np.diag(sds**2), offset)


def check(fit, expected, tolerance=1e-8):
    assert fit.converged
    assert fit.elbo == pytest.approx(expected[0], abs=tolerance, rel=1e-10)
    assert_smooths(fit["state"].mean, fit["state"].cov, expected, tolerance)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
@pytest.mark.parametrize(
    "spread", [{"sd": SDS}, {"variance": SDS**2}, {"precision": np.array([100, 25, np.inf, np.inf])}, {"sd": 0.0}]
)
def test_each_way_of_writing_no_noise(spread, q):
    fit = vmp.infer(seasonal(lambda g: lambda previous: vmp.Normal(MOVE @ previous, **spread)), q=q)
    check(fit, seasonal_truth(sds=SDS * np.any(list(spread.values()))))


@pytest.mark.parametrize("schedule", ["cyclic", "random", "residual"])
def test_each_schedule(schedule):
    check(vmp.infer(seasonal(), schedule=schedule), seasonal_truth())


@pytest.mark.parametrize("dt", [1e-2, 1e-3, 1e-6])
@pytest.mark.parametrize("units", [(1, 1, 1), (1e-8, 1, 1e8), (1e8, 1e8, 1e8)])
def test_a_fast_tracker_in_any_units(dt, units):
    y, units = np.sin(np.arange(60) * dt) + 0.1 * np.random.default_rng(0).normal(size=60), np.array(units, float)
    move = np.array([[1, dt, dt**2 / 2], [0, 1, dt], [0, 0, 1]]) * np.outer(units, 1 / units)
    powers = 5 - np.add.outer(np.arange(3), np.arange(3))
    shake = dt**powers / powers / np.outer([2, 1, 1], [2, 1, 1]) * np.outer(units, units)
    g = vmp.FactorGraph()
    time, first = g.plate("time", 60), vmp.Normal(np.zeros(3), sd=3 * units)
    state = g.chain("state", first, lambda previous: vmp.MultivariateNormal(move @ previous, cov=shake), along=time)
    g.add("y", vmp.Normal(state[..., 0] / units[0], sd=0.1), time, observed=y)
    check(
        vmp.infer(g),
        smoother(y[:, None], np.eye(3)[:1] / units[0], 0.01, np.zeros(3), np.diag(9 * units**2), move, shake),
    )


@pytest.mark.parametrize("spread", [{"sd": 1e-9}, {"sd": 0}, {"precision": 1e14}])
def test_a_scalar_that_hardly_moves(spread):
    g = vmp.FactorGraph()
    time = g.plate("time", len(Y))
    state = g.chain(
        "state", vmp.Normal(1, sd=2), lambda previous: vmp.Normal(0.9 * previous + 0.2, **spread), along=time
    )
    g.add("y", vmp.Normal(state, sd=0.3), time, observed=Y)
    variance = spread["sd"] ** 2 if "sd" in spread else 1e-14
    check(vmp.infer(g), smoother(Y[:, None], np.eye(1), 0.09, [1.0], [[4.0]], 0.9, variance, 0.2))


@pytest.mark.parametrize("seed", range(16))
def test_random_models_with_inputs_sequences_and_plates(seed):
    rng, lengths, size = np.random.default_rng(seed), [7, 1, 9], 2 + seed % 3
    varies, units = seed % 2, 10.0 ** rng.uniform(-6, 6, size)

    def covariance(*lead):
        weights = rng.choice([1.0, 1e-6 if seed % 4 < 2 else 0.0, 0.0 if seed % 4 else 1e-7], (*lead, 1, size))
        root = units[:, None] * rng.normal(size=(*lead, size, size)) * weights
        return root @ root.mT

    moves = 0.5 * rng.normal(size=(17 if varies else 1, size, size)) * np.outer(units, 1 / units)
    shakes, start, inputs = covariance(2, 17 if varies else 1), covariance(), rng.normal(size=(17, size)) * units
    centres, reads, y = (
        rng.normal(size=(2, size)) * units,
        rng.normal(size=(2, size)) / units,
        rng.normal(size=(2, 17, 2)),
    )
    y[rng.random(y.shape) < 0.2] = np.nan
    g = vmp.FactorGraph()
    unit, time = g.plate("unit", 2), g.plate("time", 17, lengths=lengths)
    move, push = g.data("move", moves, time) if varies else moves[0], g.data("push", inputs, time)
    shake = g.data("shake", shakes, (unit, time)) if varies else g.data("shake", shakes[:, 0], unit)
    first = vmp.MultivariateNormal(g.data("centre", centres, unit), cov=start)
    state = g.chain("state", first, lambda x: vmp.MultivariateNormal(move @ x + push, cov=shake), time, unit)
    g.add("y", vmp.Normal(reads @ state, sd=0.7), (unit, time), observed=y)
    fit, total = vmp.infer(g), 0.0
    for i in range(2):
        for at in map(slice, [0, 7, 8], [7, 8, 17]):
            own = (x[at] if varies else x[0] for x in (moves, shakes[i]))
            expected = smoother(y[i, at], reads, 0.49, centres[i], start, *own, inputs[at])
            total += expected[0]
            np.testing.assert_allclose(fit["state"].mean[i, at] / units, expected[1] / units, atol=1e-8)
            np.testing.assert_allclose(
                *(x / np.outer(units, units) for x in (fit["state"].cov[i, at], expected[2])), atol=1e-8
            )
    assert fit.elbo == pytest.approx(total, abs=1e-8, rel=1e-10)


def test_data_far_from_zero():
    check(vmp.infer(seasonal(y=Y + 1e9, centre=1e9)), seasonal_truth(Y + 1e9, centre=1e9), 1e-6)


def test_a_long_chain_whose_recursions_settle():
    y = np.random.default_rng(1).normal(size=600)
    check(vmp.infer(seasonal(y=y)), seasonal_truth(y))


def learned_noise(g, mean):
    return vmp.Normal(mean, precision=g.add("tau", vmp.Gamma(2, rate=0.5)))


def test_learned_observation_noise_is_a_fixed_point_of_the_smoother():
    fit = vmp.infer(seasonal(emission=learned_noise), q="mean-field", tol=1e-13)
    expected = seasonal_truth(noise=1 / fit["tau"].mean)
    assert_smooths(fit["state"].mean, fit["state"].cov, expected, 1e-4)
    squares = np.nansum((Y - expected[1] @ READS) ** 2 + expected[2] @ READS @ READS)
    assert fit["tau"].mean == pytest.approx((2 + 37 / 2) / (0.5 + squares / 2), rel=1e-4)
    assert (np.diff(fit.trace) > -1e-9).all()


def dense_prior(steps=40, sds=SDS):
    """The matrix that takes standard normals to the whole path."""
    blocks = [np.linalg.matrix_power(MOVE, k) for k in range(steps)]
    roots = [10 * np.eye(4)] + [np.diag(sds)] * (steps - 1)
    return np.block(
        [[blocks[t - s] @ roots[s] if s <= t else np.zeros((4, 4)) for s in range(steps)] for t in range(steps)]
    )


def test_a_learned_precision_on_the_coordinates_that_have_noise():
    def step(g):
        tau = g.add("tau", vmp.Gamma(2, rate=0.05))
        return lambda previous: vmp.Normal(MOVE @ previous, precision=tau * np.array([1, 0.25, np.inf, np.inf]))

    fit = vmp.infer(seasonal(step), q="mean-field", tol=1e-13)
    tau, seen = fit["tau"].mean, ~np.isnan(Y)
    expected = seasonal_truth(sds=10 * SDS / np.sqrt(tau))
    assert_smooths(fit["state"].mean, fit["state"].cov, expected, 1e-4)
    design = (np.kron(np.eye(40), READS) @ dense_prior(sds=10 * SDS / np.sqrt(tau)))[seen]
    cov = np.linalg.inv(np.eye(160) + design.T @ design / 0.09)
    squares = ((cov @ design.T @ Y[seen] / 0.09) ** 2 + cov.diagonal()).reshape(40, 4)[1:, :2].sum() / tau
    assert tau == pytest.approx((2 + 39) / (0.05 + squares / 2), rel=1e-4)
    q, shape = fit["tau"].to_scipy(), 41
    mean_log = stats.loggamma(shape).mean() + np.log(tau / shape)
    prior = 2 * np.log(0.05) + mean_log - 0.05 * tau
    assert fit.elbo == pytest.approx(expected[0] + 39 * (mean_log - np.log(tau)) + prior + q.entropy(), abs=1e-6)


@pytest.mark.parametrize("vector", [False, True])
def test_a_learned_drift_on_a_coordinate_that_has_noise(vector):
    def step(g):
        drift = g.add("drift", vmp.Normal(0, sd=1)) * np.eye(4)[0]
        if vector:
            return lambda previous: vmp.MultivariateNormal(MOVE @ previous + drift, cov=np.diag(SDS**2))
        return lambda previous: vmp.Normal(MOVE @ previous + drift, sd=SDS)

    fit = vmp.infer(seasonal(step), q="mean-field", tol=1e-13)
    mean, var = fit["drift"].mean, fit["drift"].var
    expected = seasonal_truth(offset=mean * np.eye(4)[0])
    assert_smooths(fit["state"].mean, fit["state"].cov, expected, 1e-4)
    assert mean == pytest.approx(100 * (expected[1][-1, 0] - expected[1][0, 0]) / 3901, rel=1e-4)
    assert fit.elbo == pytest.approx(expected[0] - 1950 * var - (mean**2 + var - 1 - np.log(var)) / 2, abs=1e-6)


@pytest.mark.parametrize("centre", [0.0, 9.0])
def test_counts_reach_the_best_gaussian(centre):
    counts = np.random.default_rng(2).poisson(np.exp(centre + np.nan_to_num(Y[:16])))
    fit = vmp.infer(seasonal(y=counts, emission=lambda g, eta: vmp.Poisson(vmp.exp(eta))), q="mean-field", tol=1e-13)
    design = np.kron(np.eye(16), READS) @ dense_prior(16)
    prior = design @ design.T

    def moments(logs):
        cov = np.linalg.inv(np.linalg.inv(prior) + np.diag(np.exp(logs)))
        return logs - cov.diagonal() / 2, cov

    logs = optimize.fsolve(lambda x: counts - np.exp(x) - np.linalg.solve(prior, moments(x)[0]), np.log(counts + 0.5))
    mean, cov = moments(logs)
    np.testing.assert_allclose(fit["state"].mean @ READS, mean, atol=1e-4)
    np.testing.assert_allclose(fit["state"].cov @ READS @ READS, cov.diagonal(), rtol=1e-3)
    assert (np.diff(fit.trace) > -1e-7).all()


def test_draws_keep_the_constraints_and_the_covariance():
    fit = vmp.infer(seasonal())
    draws = fit["state"].sample(4000, seed=0)
    np.testing.assert_allclose(draws[:, 1:, 2:], draws[:, :-1, 1:3], atol=1e-12)
    root = dense_prior()
    design = (np.kron(np.eye(40), READS) @ root)[~np.isnan(Y)]
    cov = root @ np.linalg.solve(np.eye(160) + design.T @ design / 0.09, root.T)
    scale = np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))
    assert np.abs((np.cov(draws.reshape(4000, -1).T) - cov) / scale).max() < 0.1
    np.testing.assert_allclose(fit["state"].pairwise[9], cov[32:36, 36:40], atol=1e-9)
    assert fit.psis(200, seed=0).log_evidence == pytest.approx(fit.elbo, abs=1e-7)


def test_forecasts():
    fit, (_, means, covs) = vmp.infer(seasonal()), seasonal_truth(np.append(Y, [np.nan] * 6))
    state, y = fit.forecast("state", 6), fit.forecast("y", 6)
    assert_smooths(state.mean, state.cov, (None, means[40:], covs[40:]))
    np.testing.assert_allclose(y.mean, means[40:] @ READS, atol=1e-8)
    np.testing.assert_allclose(y.var, covs[40:] @ READS @ READS + 0.09, atol=1e-8)
    np.testing.assert_allclose(y.sample(3000, seed=0).std(0), y.sd, rtol=0.06)


def test_new_sequences_and_the_prior():
    fit = vmp.infer(seasonal())
    new = fit.predict("state", {"y": Y[:12] + 1})
    assert_smooths(new.mean, new.cov, seasonal_truth(Y[:12] + 1))
    assert np.sum(fit.score({"y": Y[:12] + 1})) == pytest.approx(seasonal_truth(Y[:12] + 1)[0], abs=1e-7)
    draws = vmp.sample_prior(seasonal(), 5, seed=0)["state"]
    np.testing.assert_allclose(draws[:, 1:, 2:], draws[:, :-1, 1:3], atol=1e-12)


@pytest.mark.parametrize("data", [True, False])
def test_saving(tmp_path, data):
    def step(g):
        sds = g.data("sds", np.tile(SDS, (40, 1)), "time")
        return lambda previous: vmp.Normal(MOVE @ previous, sd=sds)

    for g in seasonal(y=Y + 1e6, centre=1e6), seasonal(step):
        fit = vmp.infer(g)
        fit.save(tmp_path / "fit.vmp", data=data)
        for other in vmp.load(tmp_path / "fit.vmp"), pickle.loads(pickle.dumps(fit)):
            np.testing.assert_allclose(other["state"].mean, fit["state"].mean, rtol=0, atol=1e-8)
            np.testing.assert_allclose(
                other["state"].sample(2, seed=0), fit["state"].sample(2, seed=0), rtol=0, atol=1e-8
            )
    if data:
        check(vmp.infer(g, init=vmp.load(tmp_path / "fit.vmp")), seasonal_truth())


def test_starts_from_values_and_from_another_model():
    other = vmp.infer(seasonal(lambda g: lambda previous: vmp.Normal(0.5 * previous, sd=SDS[::-1])))
    for init in other, {"state": np.ones((40, 4))}:
        check(vmp.infer(seasonal(), init=init), seasonal_truth())


@pytest.mark.parametrize("vector", [False, True])
def test_a_spread_that_changes(vector):
    def step(g):
        sds = g.data("sds", SDS + 0.1)
        if vector:
            return lambda x: vmp.MultivariateNormal(
                MOVE @ x, cov=sum(sds[..., i] ** 2 * np.diag(np.eye(4)[i]) for i in range(4))
            )
        return lambda previous: vmp.Normal(MOVE @ previous, sd=sds)

    engine = vmp.Engine(seasonal(step), changing=["sds"])
    for sds, is_kept in (
        ([1e-9, 2, 1e-7, 1], True),
        ([1, 2, 3, 4], True),
        (SDS, False),
        (SDS**9, True),
        (SDS[::-1], False),
    ):
        assert engine.set_values({"sds": np.array(sds)}) == is_kept
        engine.update("state")
        expected = seasonal_truth(sds=np.array(sds))
        assert engine.elbo() == pytest.approx(expected[0], abs=1e-8)
        assert engine.fixed().elbo() == pytest.approx(expected[0], abs=1e-7)


def test_inputs_that_change():
    def step(g):
        push = g.data("push", np.zeros(4))
        return lambda previous: vmp.Normal(MOVE @ previous + push, sd=SDS)

    engine = vmp.Engine(seasonal(step), changing=["push"])
    engine.set_values({"push": np.arange(4.0)})
    engine.update("state")
    assert engine.elbo() == pytest.approx(seasonal_truth(offset=np.arange(4.0))[0], abs=1e-8)


def test_what_cannot_lack_noise_is_refused():
    with pytest.raises(vmp.ModelError, match="'state' has states with no noise.*joint=False"):
        vmp.infer(seasonal(joint=False))
    with pytest.raises(vmp.ModelError, match="state.*positive definite"):
        seasonal(observed=np.zeros((40, 4)))
    with pytest.raises(vmp.ModelError, match="state.*semidefinite"):
        seasonal(lambda g: lambda previous: vmp.MultivariateNormal(previous, cov=np.ones((4, 4)) - 0.01 * np.eye(4)))
    with pytest.raises(vmp.ModelError, match="positive definite"):
        vmp.FactorGraph().add("x", vmp.MultivariateNormal(np.zeros(4), cov=np.diag(SDS)))

    def drifting(g):
        drift = g.add("drift", vmp.Normal(0, sd=1))
        return lambda previous: vmp.Normal(MOVE @ previous + drift, sd=SDS)

    with pytest.raises(vmp.ModelError, match=r"p\(state\).*one more coordinate"):
        vmp.infer(seasonal(drifting))


@pytest.mark.parametrize(
    "move, sds, first",
    [(MOVE, SDS, 10), (np.eye(4)[[0, 1, 1, 1]], SDS, 10), (np.eye(4)[:1, :1], [2e-4], 10), (np.eye(1), [2e-4], 1e-3)],
)
def test_a_stream_is_the_filter(move, sds, first):
    size, g = len(move), vmp.FactorGraph()
    time, start = g.plate("time", 10), vmp.Normal(np.zeros(size), sd=first)
    state = g.chain("state", start, lambda previous: vmp.Normal(move @ previous, sd=sds), along=time)
    g.add("y", vmp.Normal(READS[:size] @ state, sd=0.3), time, observed=Y[:10])
    stream = vmp.Stream(g, over="time")
    for batch in Y.reshape(4, 10)[1:]:
        last = stream.update({"y": batch}).posterior()["state"]
    prior = np.zeros(size), first**2 * np.eye(size)
    _, means, covs = smoother(Y[:, None], READS[None, :size], 0.09, *prior, move, np.diag(sds) ** 2)
    assert_smooths(last.mean, last.cov, (None, means[30:], covs[30:]), 1e-6)


def test_an_ill_conditioned_precision():
    precision = np.array([[1.0, 1], [1, 1]]) * 2.0**40 + np.array([[1.0, -1], [-1, 1]])
    shake = np.array([[1.0, 1], [1, 1]]) * 2.0**-42 + np.array([[1.0, -1], [-1, 1]]) / 4
    g = vmp.FactorGraph()
    time, first = g.plate("time", 40), vmp.Normal(np.zeros(2), sd=2)
    state = g.chain("state", first, lambda previous: vmp.MultivariateNormal(previous, precision=precision), along=time)
    g.add("y", vmp.Normal(state[..., 0], sd=0.3), time, observed=Y)
    check(vmp.infer(g), smoother(Y[:, None], np.eye(2)[:1], 0.09, np.zeros(2), 4 * np.eye(2), np.eye(2), shake))


def test_a_gate_may_choose_the_size_of_the_noise_but_not_where_it_is():
    def gated(choices, mask):
        def step(g):
            z = g.add("z", vmp.Categorical([0.5, 0.5]), "time")
            sd = g.data("choices", choices, g.plate("kind", 2))[z] * mask
            return lambda previous: vmp.Normal(MOVE @ previous, sd=sd)

        return seasonal(step)

    check(vmp.infer(gated([2.0, 2.0], SDS / 2)), seasonal_truth())
    with pytest.raises(vmp.ModelError, match="state.*chooses whether"):
        gated([SDS, SDS + 1], 1.0)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_very_short_chain(steps):
    check(vmp.infer(seasonal(y=Y[:steps])), seasonal_truth(Y[:steps]))
