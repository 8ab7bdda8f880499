"""`g.define`, against the closed forms of a conjugate model."""

import numpy as np
import pytest
from scipy import special, stats

import vmp

TREES, Y = ["Oak", "Elm", "Ash"], np.array([2.0, -1.0, 0.5])


def trees():
    """Each effect's posterior is N(0.8 y, 0.8)."""
    g = vmp.FactorGraph()
    tree = g.plate("tree", TREES)
    u = g.add("u", vmp.Normal(0, sd=2), tree)
    g.add("y", vmp.Normal(u, sd=1), tree, observed=Y)
    g.define("gap", u["Oak"] - u["Elm"])
    g.define("wins", u["Oak"] > u["Ash"])
    g.define("chance", special.expit(u))
    g.define("length", np.sqrt(vmp.sum(u**2, over=tree)), summary=False)
    g.define("scaled", vmp.log(g.data("size", [1.0, 2.0, 3.0], tree) * vmp.exp(u)))
    return g


def check(fit):
    assert (fit["gap"].mean, fit["gap"].sd) == pytest.approx((2.4, 1.6**0.5), rel=0.02)
    assert fit["gap"].interval() == pytest.approx(stats.norm.interval(0.95, 2.4, 1.6**0.5), abs=0.06)
    assert fit["wins"].mean == pytest.approx(stats.norm.cdf(1.2 / 1.6**0.5), abs=0.01)
    chances = [stats.norm(0.8 * y, 0.8**0.5).expect(special.expit) for y in Y]
    assert fit["chance"].to_pandas()[TREES].tolist() == pytest.approx(chances, abs=0.005)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_every_reader_has_the_defined_quantities(q):
    fit = vmp.infer(trees(), q=q)
    check(fit)
    assert "gap" in fit and list(fit) == ["u"]
    table, draws = fit.summary().to_pandas(), fit.sample(50, seed=0)
    assert table.loc["chance[Elm]", "mean"] == fit["chance"].mean[1] and "length" not in table.index
    assert fit.summary("length").to_pandas().loc["length", "sd"] == fit["length"].sd
    assert draws["gap"] == pytest.approx(draws["u"][:, 0] - draws["u"][:, 1])
    assert vmp.sample_prior(trees(), 4000, "gap", seed=0).std() == pytest.approx(8**0.5, rel=0.05)


def test_arviz_labels_them():
    pytest.importorskip("arviz")
    posterior = vmp.infer(trees()).to_arviz(draws=20).posterior
    assert posterior["chance"].sel(tree="Elm").values == pytest.approx(special.expit(posterior["u"].values[..., 1]))


@pytest.mark.parametrize("data", [True, False])
def test_a_file_keeps_them(tmp_path, data):
    vmp.infer(trees()).save(tmp_path / "fit.vmp", data=data or ["size"])
    check(vmp.load(tmp_path / "fit.vmp"))


def test_new_elements_learn_from_new_data():
    new = {"tree": vmp.Plate(["Fir", "Yew"]), "y": [5.0, np.nan], "size": [np.e, 1.0]}
    found = vmp.infer(trees()).predict("scaled", new)
    assert found.mean == pytest.approx([5.0, 0.0], abs=0.02) and found.var == pytest.approx([0.8, 4.0], rel=0.05)


def test_they_follow_a_conditioned_spread():
    y, grid = np.array([1.0, -2.0, 0.5, 3.0, 0.2]), np.linspace(0.05, 30, 3000)
    g = vmp.FactorGraph()
    row, sd = g.plate("row", 5), g.add("sd", vmp.HalfNormal(3.0))
    g.add("y", vmp.Normal(g.add("u", vmp.Normal(0, sd=sd), row), sd=0.5), row, observed=y)
    g.define("share", sd**2 / (sd**2 + 4))
    weights = stats.halfnorm.pdf(grid, 0, 3) * stats.norm.pdf(y[:, None], 0, np.hypot(grid, 0.5)).prod(0)
    fit, truth = vmp.infer(g), np.average(grid**2 / (grid**2 + 4), weights=weights)
    assert fit["share"].mean == pytest.approx(truth, abs=0.01)
    assert fit.predict("share").mean == pytest.approx(truth, abs=0.01)


def test_minibatches_keep_them():
    y = np.random.default_rng(0).normal(3, 1, 2000)
    g = vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(0, sd=10))
    g.add("y", vmp.Normal(mean, sd=1), g.plate("row", 2000), observed=y)
    g.define("twice", 2 * mean)
    assert vmp.infer_stochastic(g, "row", batch_size=500, seed=0)["twice"].mean == pytest.approx(2 * y.mean(), abs=0.05)
    stream = vmp.Stream(g, "row")
    stream.update({"y": y})
    assert stream.posterior()["twice"].mean == pytest.approx(2 * y.mean(), abs=0.05)


def test_they_follow_edits():
    g = trees()
    g.observe("y", -Y)
    assert vmp.infer(g)["gap"].mean == pytest.approx(-2.4, rel=0.02)
    with pytest.raises(vmp.ModelError, match="'size' is still needed by.*scaled"):
        g.remove("size")
    g.remove("size", "scaled")
    with g.scope("left"):
        g.define("gap", 2 * g["gap"])
    assert "scaled" not in g and vmp.infer(g)["left/gap"].mean == pytest.approx(-4.8, rel=0.02)


def test_a_vector_that_is_known_through_draws_has_a_covariance():
    g, cov = vmp.FactorGraph(), np.array([[0.1, 0.06], [0.06, 0.2]])
    g.define("rates", vmp.exp(g.add("logs", vmp.MultivariateNormal(np.zeros(2), cov=cov))))
    means = np.exp(np.diag(cov) / 2)
    assert vmp.infer(g)["rates"].cov == pytest.approx(np.outer(means, means) * np.expm1(cov), rel=0.05)


def test_a_contrast_of_coefficients_that_q_keeps_apart_has_its_exact_response():
    X = np.random.default_rng(0).normal(size=(3000, 2)) @ [[1.0, 1.0], [0.0, 0.3]]
    g = vmp.FactorGraph()
    row, a, b = g.plate("row", len(X)), g.add("a", vmp.Normal(0, sd=10)), g.add("b", vmp.Normal(0, sd=10))
    mean = a * g.data("u", X[:, 0], row) + b * g.data("v", X[:, 1], row)
    g.add("y", vmp.Normal(mean, sd=1), row, observed=X.sum(1))
    g.factorize(a, b)
    g.define("gap", a - b)
    weights = np.array([[1, -1], [1, 0]])
    exact = weights @ np.linalg.inv(X.T @ X + np.eye(2) / 100) @ weights.T
    assert vmp.infer(g).linear_response("gap", "a").matrix == pytest.approx(exact, rel=0.03)
