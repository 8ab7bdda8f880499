"""Chains with no noise in some directions, joint with other Gaussians, against dense conditioning."""

import numpy as np
import pytest
from pytest import approx
from scipy import linalg, stats

import vmp

pytestmark = pytest.mark.filterwarnings("error")
T, AHEAD, UNITS = 12, 2, 2
SEASON, TREND = np.array([[-1.0, -1], [1, 0]]), np.array([[1.0, 1], [0, 1]])
SHAKE = np.array([[0.1, 0], [0.2, 0]])
CENTRING = np.eye(3) - 1 / 3
RNG = np.random.default_rng(0)
Y, X, GROUP = RNG.normal(size=(UNITS, T + AHEAD)), RNG.normal(size=(T + AHEAD, 2)), RNG.integers(3, size=T + AHEAD)
Y[0, 3:5] = Y[:, T:] = np.nan


def path(move, root, lengths):
    """(steps, sources): the loadings of a chain's first coordinate, which starts with an sd of 2."""
    blocks = []
    for length in lengths:
        state = 2 * np.eye(len(move), len(move) * length)
        blocks.append([state[0]])
        for t in range(1, length):
            state = move @ state + root @ np.eye(*state.shape, len(move) * t)
            blocks[-1].append(state[0])
    return linalg.block_diag(*map(np.array, blocks))


def model(parts, lengths=(T,), centre=0.0):
    """The graph, and the loadings of `y` (units × steps, sources) with the steps ahead."""
    g, each, shared = vmp.FactorGraph(), np.eye(UNITS), np.ones((UNITS, 1))
    unit, time = g.plate("unit", UNITS), g.plate("time", T, lengths=lengths)
    first, lengths = vmp.Normal(np.array([centre, 0]), sd=2), (*lengths[:-1], lengths[-1] + AHEAD)
    mean = g.chain("trend", first, lambda x: vmp.MultivariateNormal(TREND @ x, cov=SHAKE @ SHAKE.T), time, unit)[..., 0]
    loadings = [np.kron(each, path(TREND, SHAKE, lengths))]
    if "season" in parts:
        first = vmp.Normal(np.zeros(2), sd=2)
        mean = mean + g.chain("season", first, lambda x: vmp.Normal(SEASON @ x, sd=[0.3, 0]), time, unit)[..., 0]
        loadings.append(np.kron(each, path(SEASON, np.diag([0.3, 0]), lengths)))
    if "walk" in parts:  # which the units share
        mean = mean + g.chain("walk", vmp.Normal(0, sd=2), lambda x: vmp.Normal(x, sd=0.4), time)
        loadings.append(np.kron(shared, path(np.eye(1), 0.4 * np.eye(1), lengths)))
    if "weights" in parts:
        mean = mean + g.data("X", X[:T], time) @ g.add("weights", vmp.Normal(np.zeros(2), sd=1.5), unit)
        loadings.append(np.kron(each, 1.5 * X))
    if "field" in parts:
        field = g.add("field", vmp.GaussianField(CENTRING, sd=0.7), g.plate("groups", 3))
        mean = mean + field[g.data("group", GROUP[:T], time)]
        loadings.append(np.kron(shared, 0.7 * CENTRING[GROUP]))
    g.add("y", vmp.Normal(mean, sd=0.5), (unit, time), observed=centre + Y[:, :T])
    return g, np.hstack(loadings)


def exact(loadings):
    """The evidence, and the mean and covariance of a replicate of `y`."""
    seen, prior = ~np.isnan(Y.ravel()), loadings @ loadings.T
    total = prior[seen][:, seen] + 0.25 * np.eye(seen.sum())
    gain = np.linalg.solve(total, prior[seen]).T
    evidence = stats.multivariate_normal.logpdf(Y.ravel()[seen], cov=total)
    return evidence, gain @ Y.ravel()[seen], prior - gain @ prior[seen] + 0.25 * np.eye(Y.size)


@pytest.mark.parametrize(
    ("parts", "lengths", "centre"),
    [
        ("weights", (T,), 0.0),
        ("season", (T,), 0.0),
        ("season weights", (1, 7, 4), 1e9),
        ("walk weights", (5, 7), 0.0),
        ("field season", (T,), 1e9),
    ],
)
def test_it_is_exact(parts, lengths, centre, tmp_path):
    g, loadings = model(parts, lengths, centre)
    evidence, mean, cov = exact(loadings)
    vmp.infer(g).save(tmp_path / "fit.vmp")
    fit, tolerance = vmp.load(tmp_path / "fit.vmp"), 1e-4 if centre else 1e-8
    assert fit.converged and fit.elbo == approx(evidence, abs=tolerance)
    mean, sd = mean.reshape(Y.shape), np.sqrt(cov.diagonal()).reshape(Y.shape)
    found = fit.predict("y")
    assert found.mean - centre == approx(mean[:, :T], abs=tolerance) and found.sd == approx(sd[:, :T])
    fitted = (np.arange(Y.size) % (T + AHEAD)) < T
    assert np.cov(found.sample(4000, seed=0).reshape(4000, -1).T) == approx(cov[fitted][:, fitted], abs=0.06)
    assert fit.psis().log_evidence == approx(evidence, abs=1e-3)
    if len(lengths) == 1:
        future = {name: x[T:] for name, x in (("X", X), ("group", GROUP)) if name in g}
        ahead = fit.forecast("y", AHEAD, future)
        assert ahead.mean - centre == approx(mean[:, T:], abs=0.1) and ahead.sd == approx(sd[:, T:], rel=0.06)


def test_steps_that_are_not_neighbours_are_left_apart():
    g, _ = model("weights")
    lag = g["trend"][:, g.data("early", [0], g.plate("pair", 1))][..., 0]
    g.add("gap", vmp.Normal(lag + g["weights"][..., 0], sd=1), ("unit", "pair"), observed=[[0.0], [1.0]])
    assert vmp.infer(g).approximation["trend"].variables == ("trend", "weights")
    late = g["trend"][:, g.data("late", [9], "pair")][..., 0]
    g.replace("gap", vmp.Normal(late - lag, sd=1))
    g.joint("trend", "weights")
    with pytest.raises(vmp.ModelError, match="'trend' has states with no noise.*not neighbours"):
        vmp.infer(g)
