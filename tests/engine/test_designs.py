"""Sparse designs and repeated rows, against closed forms and the same model on a dense table."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, sparse, special

import vmp
from vmp.kernels.contraction import designs

ROWS, WIDTH, GROUPS = 150, 12, 5
RNG = np.random.default_rng(0)
X, Z = (RNG.normal(size=(ROWS, WIDTH)) * (RNG.random((ROWS, WIDTH)) < 0.15) for _ in range(2))
WHO, TRUTH = np.arange(ROWS) % GROUPS, X @ RNG.normal(size=WIDTH)
REAL, COUNT = TRUTH + RNG.normal(size=ROWS), RNG.poisson(np.exp(0.5 * TRUTH)).astype(float)
REAL[::7] = COUNT[::7] = np.nan


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr("vmp.graph.nodes._SMALL_DESIGN", 0)
    monkeypatch.setattr(designs, "_CHUNK", 64)
    monkeypatch.setattr(sparse.csr_array, "toarray", lambda *_: pytest.fail("the design was made dense"))


def vector(g, name, plates=(), shape=WIDTH):
    return g.add(name, vmp.Normal(np.zeros(shape), sd=1), plates)


def grouped(g, name, shape=()):
    return vector(g, name, g.plate("group", GROUPS), shape)[g.data("who", WHO, "row")]


def gaussian(g, mean):
    return vmp.Normal(mean, precision=g.add("noise", vmp.Gamma(2, rate=1))), REAL


def gated(g, x):
    z = g.add("z", vmp.Categorical([0.5, 0.5]), "row")
    centres = g.data("centres", np.outer([1, -1], np.ones(WIDTH)), g.plate("kind", 2))
    return gaussian(g, x @ g.add("w", vmp.Normal(centres, sd=1), "kind")[z])


MODELS = {
    "gaussian": lambda g, x, _: gaussian(g, vector(g, "a", shape=()) + x @ vector(g, "w")),
    "centred": lambda g, x, _: gaussian(g, (x - X.mean(0)) @ vector(g, "w")),
    "two designs": lambda g, x, kind: gaussian(g, x @ vector(g, "w") + vector(g, "v") @ g.data("Z", kind(Z), "row")),
    "mixed": lambda g, x, _: (vmp.Poisson(vmp.exp(x @ vector(g, "w") + grouped(g, "b"))), COUNT),
    "varying": lambda g, x, _: (vmp.Bernoulli(logits=x @ grouped(g, "w", WIDTH)), np.minimum(COUNT, 1)),
    "probit": lambda g, x, _: (vmp.Bernoulli(probits=x @ vector(g, "w")), np.minimum(COUNT, 1)),
    "softmax": lambda g, x, _: (vmp.Categorical(logits=x @ vector(g, "w", shape=(WIDTH, 3))), np.minimum(COUNT, 2)),
    "gated": lambda g, x, _: gated(g, x),
}


def model(name, kind):
    g = vmp.FactorGraph()
    row = g.plate("row", ROWS)
    likelihood, observed = MODELS[name](g, g.data("X", kind(X), row), kind)
    g.add("y", likelihood, row, observed)
    return g


def swept(g, q):
    engine = vmp.Engine(g, q=q)
    for block in engine.blocks * 2:
        engine.update(block)
    return engine


@pytest.mark.parametrize("q", ["auto", "mean-field"])
@pytest.mark.parametrize("name", MODELS)
def test_a_sparse_design_gives_the_updates_of_a_dense_one(name, q, never_dense):
    ours, dense = (swept(model(name, kind), q) for kind in (sparse.coo_array, np.array))
    assert ours.elbo() == pytest.approx(dense.elbo(), rel=1e-9)
    np.testing.assert_allclose(ours.posterior()["w"].mean, dense.posterior()["w"].mean, atol=1e-7)


@pytest.mark.parametrize("name", ["centred", "mixed"])
def test_predicting_and_saving_keep_it_sparse(name, never_dense, tmp_path):
    fit, dense = (vmp.infer(model(name, kind)) for kind in (sparse.csc_matrix, np.array))
    fit.save(tmp_path / "fit")
    loaded, more = vmp.load(tmp_path / "fit"), {"who": WHO[:40]} if name == "mixed" else {}
    assert sparse.issparse(loaded.graph["X"].values)
    for given in (sparse.csr_array(Z[:40]), Z[:40]):
        ours, theirs = loaded.predict("y", {"X": given} | more), dense.predict("y", {"X": Z[:40]} | more)
        np.testing.assert_allclose([ours.mean, ours.sd], [theirs.mean, theirs.sd], rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(fit.predict("y").mean, dense.predict("y").mean, atol=1e-6)


def test_coefficients_on_a_plate_have_the_ridge_posterior(never_dense):
    g, seen = vmp.FactorGraph(), np.isfinite(REAL)
    row, feature = g.plate("row", ROWS), g.plate("feature", WIDTH)
    terms = g.data("X", sparse.csr_array(X), (row, feature)) * vector(g, "w", feature, ())
    g.add("y", vmp.Normal(vmp.sum(terms, over=feature), sd=1), row, REAL)
    covariance, fit = np.linalg.inv(np.eye(WIDTH) + X[seen].T @ X[seen]), vmp.infer(g)
    np.testing.assert_allclose(fit["w"].mean, covariance @ X[seen].T @ REAL[seen])
    np.testing.assert_allclose(fit["w"].var, covariance.diagonal())


def test_a_design_can_be_replaced_with_no_compiling(never_dense):
    engine = vmp.Engine(model("gaussian", sparse.csr_array), changing="X")
    dense = vmp.Engine(model("gaussian", np.array), changing="X")
    for values in (sparse.csr_array(Z), X):
        assert engine.set_values({"X": values}) and dense.set_values({"X": values @ np.eye(WIDTH)})
        assert engine.elbo() == pytest.approx(dense.elbo(), rel=1e-10)


def test_a_gap_is_refused_by_its_position():
    with pytest.raises(vmp.DataError, match=r"nan at position \(1, 2\)"):
        (g := vmp.FactorGraph()).data("X", sparse.csr_array([[1, 0, 0], [0, 0, np.nan]]), g.plate("row", 2))


@pytest.mark.parametrize("kind", [sparse.csr_array, np.array])
def test_repeated_rows_are_counted_and_give_the_maximum_likelihood_fit(kind):
    rng, rows = np.random.default_rng(1), 20_000
    design, who = np.eye(20)[rng.integers(20, size=rows)] * rng.integers(1, 3, (rows, 1)), rng.integers(3, size=rows)
    exposure = rng.uniform(1, 2, rows)
    y = rng.poisson(exposure * np.exp(design @ rng.normal(0, 0.3, 20) + 0.2 * who)).astype(float)
    y[::5] = np.nan
    g = vmp.FactorGraph()
    row, group = g.plate("row", rows), g.plate("group", 3)
    w, b = g.add("w", vmp.Normal(np.zeros(20), sd=10)), g.add("b", vmp.Normal(0, sd=10), group)
    rate = vmp.exp(g.data("X", kind(design), row) @ w + b[g.data("who", who, row)])
    g.add("y", vmp.Poisson(g.data("exposure", exposure, row) * rate), row, y)
    peer = sm.GLM(y, np.c_[design, np.eye(3)[who]], sm.families.Poisson(), exposure=exposure, missing="drop").fit()
    fit = vmp.infer(g)
    assert (np.abs(np.r_[fit["w"].mean, fit["b"].mean] - peer.params) < 0.03 * peer.bse).all()
    np.testing.assert_allclose(np.r_[fit["w"].sd, fit["b"].sd], peer.bse, rtol=0.01)
    terms = vmp.Engine(g).program.terms[g["p(y)"]]
    assert [axis.size for term in terms for atom in term.unknowns for axis in getattr(atom, "batch", ())] == [120]


def test_a_level_with_one_row_reaches_its_far_optimum_in_a_few_sweeps():
    """Its Gaussian is the one that maximises a one-row ELBO, found by quadrature."""
    rng, rows, g = np.random.default_rng(0), 5000, vmp.FactorGraph()
    design = np.c_[np.arange(rows) == 0, rng.normal(size=rows) * (np.arange(rows) > 0)]
    y = np.append(0, rng.random(rows - 1) < special.expit(design[1:, 1]))
    logits = g.data("X", design, g.plate("row", rows)) @ g.add("w", vmp.Normal(np.zeros(2), sd=100))
    g.add("y", vmp.Bernoulli(logits=logits), "row", y)
    fit, z = vmp.infer(g, q="mean-field"), np.linspace(-8, 8, 4001)

    def loss(point):
        mean, sd = point
        expected = np.average(np.logaddexp(0, mean + sd * z), weights=np.exp(-0.5 * z * z))
        return expected + (mean**2 + sd**2) / 2e4 - np.log(sd)

    best = optimize.minimize(loss, [-50, 20], method="Nelder-Mead").x
    assert len(fit.trace) <= 8
    np.testing.assert_allclose([fit["w"].mean[0], fit["w"].sd[0]], best, rtol=0.01)


@pytest.mark.parametrize("kind", [sparse.csr_array, np.array])
def test_glm_holds_a_rare_level_to_plausible_log_odds(kind):
    rng = np.random.default_rng(0)
    design = np.c_[3.0 * (np.arange(2000) == 0), np.arange(2000) % 2]
    prior = vmp.models.glm(kind(design), rng.integers(2, size=2000))["p(weights)"]
    np.testing.assert_allclose(prior.factor.arguments["sd"].values, [2.5 / 0.3, 2.5 / 0.5], rtol=1e-3)


@pytest.mark.parametrize("build", [vmp.models.ard_regression, vmp.models.softmax_regression])
def test_ready_made_models_keep_it_sparse(build, never_dense):
    ours, dense = (swept(build(kind(X), np.minimum(COUNT, 2)), "auto") for kind in (sparse.csc_array, np.array))
    assert ours.elbo() == pytest.approx(dense.elbo(), rel=1e-8)
