"""Gaussians with gaps, against dense conditioning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import vmp

NOISE = np.array([[1.0, 0.9, -0.3], [0.9, 1.5, 0.2], [-0.3, 0.2, 0.8]])


class Dense:
    """Variables as `loads @ [1, independent standard normals]`, some entries of which are seen."""

    def __init__(self):
        self.loads, self.values, self._used = {}, {}, 1

    def add(self, name, mean, cov, shape, values=None):
        """`cov` is a number, or matrices over the last axis. `mean` has the axis of the loads last."""
        size = int(np.prod(shape))
        noise = np.eye(300)[self._used : self._used + size].reshape(*shape, 300)
        self._used += size
        self.loads[name] = mean + (np.linalg.cholesky(cov) @ noise if np.ndim(cov) else np.sqrt(cov) * noise)
        if values is not None:
            self.values[name] = values
        return self.loads[name]

    def check(self, fit, tolerance=1e-8):
        values = np.concatenate([np.ravel(x) for x in self.values.values()])
        reads = np.concatenate([self.loads[name].reshape(-1, 300) for name in self.values])[~np.isnan(values)]
        gaps, reads = values[~np.isnan(values)] - reads[:, 0], reads[:, 1:]
        gain = np.linalg.solve(reads @ reads.T, reads).T
        assert fit.elbo == pytest.approx(stats.multivariate_normal(cov=reads @ reads.T).logpdf(gaps), abs=tolerance)
        for name, loads in self.loads.items():
            if name not in self.values or np.isnan(self.values[name]).any():
                mean = loads[..., 0] + loads[..., 1:] @ gain @ gaps
                var = np.square(loads[..., 1:] - loads[..., 1:] @ gain @ reads).sum(-1)
                assert_allclose(fit[name].mean, mean, atol=tolerance, rtol=1e-14)
                assert_allclose(fit[name].var, var, atol=tolerance)


def with_gaps(rng, *shape):
    values = np.where(rng.random(shape) < 0.3, np.nan, rng.normal(size=shape))
    values.flat[0], values.flat[1], values[-1] = np.nan, 0.3, np.nan
    return values


def hierarchy(seed, centre=0.0, port="cov"):
    rng, g, dense = np.random.default_rng(seed), vmp.FactorGraph(), Dense()
    who, x, y = rng.integers(3, size=12), rng.normal(size=(12, 3, 2)), centre + with_gaps(rng, 12, 3)
    covs = NOISE * rng.uniform(0.5, 2, (12, 1, 1)) if seed % 2 else NOISE
    row, group = g.plate("row", 12), g.plate("group", 3)
    w, u = g.add("w", vmp.Normal(np.zeros(2), sd=2)), g.add("u", vmp.Normal(np.full(3, centre), sd=1.5), group)
    matrix = g.data("matrix", covs if port == "cov" else np.linalg.inv(covs), row if seed % 2 else ())
    mean = g.data("x", x, row) @ w + u[g.data("who", who, row)]
    g.add("y", vmp.MultivariateNormal(mean, **{port: matrix}), row, observed=y)
    mean = x @ dense.add("w", 0, 4, (2,)) + dense.add("u", centre * np.eye(300)[0], 2.25, (3, 3))[who]
    dense.add("y", mean, covs, (12, 3), y)
    return g, dense


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("port", ["cov", "precision"])
def test_a_hierarchical_regression_with_missing_outcomes(seed, port):
    g, dense = hierarchy(seed, port=port)
    dense.check(fit := vmp.infer(g, schedule=["cyclic", "random", "residual"][seed % 3]))
    missing, predicted = g["y"].missing, fit.predict("y")
    assert_allclose(predicted.mean[missing], fit["y"].mean[missing], atol=1e-10)
    assert_allclose(predicted.sd[missing], fit["y"].sd[missing], atol=1e-10)
    assert vmp.infer(g, q="mean-field").elbo < fit.elbo


def test_far_from_zero_and_saved_and_drawn(tmp_path):
    g, dense = hierarchy(0, centre=1e9)
    fit = vmp.infer(g)
    fit.save(tmp_path / "fit.vmp")
    dense.check(vmp.load(tmp_path / "fit.vmp"), 1e-5)
    assert_allclose((fit["y"].sample(4000, seed=0) - 1e9).std(0), fit["y"].sd, rtol=0.06, atol=1e-6)
    assert_allclose((fit.sample(4000, seed=0)["y"] - 1e9).std(0), fit["y"].sd, rtol=0.06, atol=1e-6)


@pytest.mark.parametrize("sd", [1.0, 1e-9])
def test_a_chain_with_one_sensor_off(sd):
    rng, g, dense, gains = np.random.default_rng(0), vmp.FactorGraph(), Dense(), np.array([1, -1, 0.5])
    time, y = g.plate("time", 15), with_gaps(rng, 15, 3)
    level = g.chain("level", vmp.Normal(0, sd=sd), lambda previous: vmp.Normal(previous, sd=sd), along=time)
    g.add("y", vmp.MultivariateNormal(level * gains, cov=NOISE), time, observed=y)
    path = dense.loads["level"] = dense.add("level", 0, sd**2, (15,)).cumsum(0)
    dense.add("y", path[:, None] * gains[:, None], NOISE, (15, 3), y)
    dense.check(vmp.infer(g))


def seen_logpdf(y, mean, cov):
    seen = ~np.isnan(y)
    return stats.multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(y[seen]) if seen.any() else 0.0


def test_a_gate_among_known_components_is_exact():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    y, means, covs = with_gaps(rng, 10, 3), rng.normal(size=(2, 3)), np.stack([NOISE, 2 * NOISE[::-1, ::-1]])
    row, kind = g.plate("row", 10), g.plate("kind", 2)
    z = g.add("z", vmp.Categorical([0.3, 0.7]), row)
    density = vmp.MultivariateNormal(g.data("means", means, kind)[z], cov=g.data("covs", covs, kind)[z])
    g.add("y", density, row, observed=y)
    fit = vmp.infer(g)
    logs = np.log([0.3, 0.7]) + [[seen_logpdf(one, *own) for own in zip(means, covs)] for one in y]
    assert fit.elbo == pytest.approx(special.logsumexp(logs, 1).sum(), abs=1e-8)
    assert_allclose(fit["z"].probs, probs := special.softmax(logs, 1), atol=1e-8)
    seen = ~np.isnan(y[0])
    each = [m[0] + c[0, seen] @ np.linalg.solve(c[np.ix_(seen, seen)], (y[0] - m)[seen]) for m, c in zip(means, covs)]
    assert fit["y"].mean[0, 0] == pytest.approx(probs[0] @ each)


def test_a_learned_scale_is_conjugate():
    y, g = with_gaps(np.random.default_rng(0), 10, 3), vmp.FactorGraph()
    precision = g.add("tau", vmp.Gamma(2, rate=3)) * np.linalg.inv(NOISE)
    g.add("y", vmp.MultivariateNormal(np.ones(3), precision=precision), g.plate("row", 10), observed=y)
    fit, seen = vmp.infer(g), ~np.isnan(y.ravel())
    joint = stats.multivariate_t(np.ones(seen.sum()), 1.5 * np.kron(np.eye(10), NOISE)[np.ix_(seen, seen)], df=4)
    assert fit.elbo == pytest.approx(joint.logpdf(y.ravel()[seen]), abs=1e-8)
    assert fit["y"].var[-1, 0] == pytest.approx(fit["tau"].to_scipy().expect(np.reciprocal), rel=1e-6)


@pytest.mark.parametrize("centre", [0.0, 1e8])
def test_a_learned_precision_gives_the_best_bound_with_the_gaps_joint_with_the_mean(centre):
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    y = rng.multivariate_normal(np.ones(3), NOISE, 25) + 0 * with_gaps(rng, 25, 3)
    mu, precision = (
        g.add("mu", vmp.Normal(np.full(3, centre), sd=2)),
        g.add("precision", vmp.Wishart(4, scale=np.eye(3))),
    )
    g.add("y", vmp.MultivariateNormal(mu, precision=precision), g.plate("row", 25), observed=centre + y)
    fit, y = vmp.infer(g, tol=1e-13).first, y[~np.isnan(y).all(1)]
    assert (np.diff(fit.trace) > -1e-9).all() and fit.elbo > vmp.infer(g, q="mean-field").elbo + 0.1
    # Given the expected precision, the mean and the gaps have a dense Gaussian posterior.
    expected, rows, seen = fit["precision"].mean, len(y), ~np.isnan(y.ravel())
    noise, reads = np.kron(np.eye(rows), np.linalg.inv(expected)), np.tile(np.eye(3), (rows, 1))[seen]
    cov = 4 * reads @ reads.T + noise[np.ix_(seen, seen)]
    assert_allclose(fit["mu"].mean - centre, 4 * reads.T @ np.linalg.solve(cov, y.ravel()[seen]), atol=1e-5)
    assert_allclose(fit["mu"].cov, 4 * np.eye(3) - 16 * reads.T @ np.linalg.solve(cov, reads), atol=1e-5)
    gain = np.linalg.solve(cov, noise[seen]).T
    squares = (np.outer(gain @ y.ravel()[seen], gain @ y.ravel()[seen]) + noise - gain @ noise[seen]).reshape(
        rows, 3, rows, 3
    )
    assert_allclose(expected, (4 + rows) * np.linalg.inv(np.eye(3) + np.einsum("ninj->ij", squares)), rtol=1e-4)
    q = stats.wishart(4 + rows, expected / (4 + rows))
    gap = special.digamma((4 + rows - np.arange(3)) / 2).sum() + 3 * np.log(2 / (4 + rows))  # E log det, less log det E
    evidence = stats.multivariate_normal(cov=cov).logpdf(y.ravel()[seen])
    prior = stats.wishart(4, np.eye(3)).logpdf(expected)  # which is linear in the matrix, with 4 degrees of freedom
    assert fit.elbo == pytest.approx(evidence + rows * gap / 2 + prior + q.entropy(), abs=1e-6)
    assert np.isfinite(fit["y"].sd).all()


def test_gaps_that_change():
    g, dense = hierarchy(0)
    engine = vmp.Engine(g, changing=["y"])
    for y in with_gaps(np.random.default_rng(5), 12, 3), np.ones((12, 3)), with_gaps(np.random.default_rng(6), 12, 3):
        engine.set_values({"y": y})
        engine.update("w")
        dense.values["y"] = y
        dense.check(engine.posterior())


def mediated(seed, centre=0.0):
    """A vector with gaps and a chain with gaps, between parameters and an outcome."""
    rng, g, dense = np.random.default_rng(seed), vmp.FactorGraph(), Dense()
    x, s, y, weights = centre + with_gaps(rng, 9, 3), with_gaps(rng, 9), with_gaps(rng, 9), rng.normal(size=3)
    row, mu = g.plate("row", 9), g.add("mu", vmp.Normal(np.full(3, centre), sd=2))
    drift = g.add("drift", vmp.Normal(0, sd=1))
    covariate = g.add("x", vmp.MultivariateNormal(mu, cov=NOISE), row, observed=x)
    state = g.chain("s", vmp.Normal(0, sd=0.5), lambda before: vmp.Normal(before + drift, sd=0.5), row, observed=s)
    g.add("y", vmp.Normal(weights @ (covariate - centre) + state, sd=0.6), row, observed=y)
    origin = centre * np.eye(300)[0]
    covariate = dense.add("x", dense.add("mu", origin, 4, (3,)), NOISE, (9, 3), x)
    pushes = dense.add("drift", 0, 1, ()) * (np.arange(9) > 0)[:, None]
    state = dense.loads["s"] = dense.add("s", pushes, 0.25, (9,), s).cumsum(0)
    dense.loads["seen y"] = dense.add("seen y", weights @ (covariate - origin) + state, 0.36, (9,))[~np.isnan(y)]
    dense.values["seen y"] = y[~np.isnan(y)]
    return g, dense


@pytest.mark.parametrize("seed", range(3))
def test_gaps_with_children_are_joined(seed):
    g, dense = mediated(seed)
    dense.check(fit := vmp.infer(g, schedule=["cyclic", "random", "residual"][seed]))
    assert fit.converged and fit.approximation["x"].variables == ("mu", "drift", "x", "s")
    assert_allclose(fit.sample(4000, seed=0)["x"].std(0), fit["x"].sd, rtol=0.06, atol=1e-9)
    assert fit.psis(100, seed=0).log_evidence == pytest.approx(fit.elbo, abs=1e-8)
    g.joint("mu", "drift", "x", "s")
    dense.check(vmp.infer(g, q="mean-field", init={"x": np.zeros(3)}))


def test_a_joint_with_gaps_is_saved_with_or_without_data(tmp_path):
    g, dense = mediated(0, centre=1e6)
    fit = vmp.infer(g)
    fit.save(tmp_path / "fit.vmp")
    dense.check(vmp.load(tmp_path / "fit.vmp"), 1e-7)
    for data in False, ["x"]:
        fit.save(tmp_path / "small.vmp", data=data)
        small = vmp.load(tmp_path / "small.vmp")
        assert list(small) == ["mu", "drift"]
        assert_allclose(small["mu"].mean, fit["mu"].mean, rtol=1e-13)
        assert_allclose(small["mu"].cov, fit["mu"].cov, atol=1e-10)
        assert_allclose(small.predict("x", {"row": vmp.Plate(2)}).sd, fit.predict("x", {"row": vmp.Plate(2)}).sd)


def test_gaps_in_a_loop_are_joined():
    g, dense, values = vmp.FactorGraph(), Dense(), with_gaps(np.random.default_rng(1), 14, 2)
    before, loads = g.add("start", vmp.Normal(np.zeros(2), sd=1)), dense.add("start", 0, 1, (2,))
    for t, value in enumerate([*values, np.ones(2)]):
        before = g.add(f"x{t}", vmp.Normal(0.8 * before, sd=0.7), observed=value)
        loads = dense.add(f"x{t}", 0.8 * loads, 0.49, (2,), value)
    dense.check(vmp.infer(g))


def test_a_covariate_with_gaps_leaves_the_coefficients_joint():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, mu, a, b = g.plate("row", 20), *(g.add(name, vmp.Normal(1, sd=3)) for name in ("mu", "a", "b"))
    x = g.add("x", vmp.Normal(mu, sd=1), row, observed=5 + with_gaps(rng, 20))
    g.add("y", vmp.Normal(a + b * x, sd=1), row, observed=rng.normal(size=20))
    assert vmp.infer(g).first.approximation["a"].variables == ("a", "b")


def test_minibatches_and_streams_integrate_gaps_out():
    y, g = with_gaps(np.random.default_rng(0), 12, 3), vmp.FactorGraph()
    mu = g.add("mu", vmp.Normal(np.zeros(3), sd=2))
    g.add("y", vmp.MultivariateNormal(mu, cov=NOISE), g.plate("row", 12), observed=y)
    dense = Dense()
    dense.add("y", dense.add("mu", 0, 4, (3,)), NOISE, (12, 3), y)
    dense.check(exact := vmp.infer(g))
    twice = vmp.Stream(g, over="row").update({"y": y[:5]}).update({"y": y[5:]}).posterior()
    assert_allclose(np.linalg.inv(twice["mu"].cov), 2 * np.linalg.inv(exact["mu"].cov) - np.eye(3) / 4, atol=1e-8)
    assert_allclose(vmp.infer_stochastic(g, over="row", batch_size=6, epochs=30)["y"].sd, exact["y"].sd, rtol=0.02)
