"""q="auto" on Gaussians, against dense conditioning, least squares and importance sampling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import vmp
from tests.choosing.linear_gaussian import LinearGaussian


@pytest.mark.parametrize("seed", range(60))
def test_a_linear_gaussian_graph_is_exact(seed):
    model = LinearGaussian(seed)
    evidence, marginals = model.exact()
    fit = vmp.infer(model.g, ["cyclic", "random", "residual"][seed % 3])
    assert fit.converged and fit.elbo == pytest.approx(evidence, abs=1e-8)
    assert np.diff(fit.trace).min(initial=0) > -1e-9
    for name, (mean, sd) in marginals.items():
        assert_allclose([fit[name].mean, fit[name].sd], [mean, sd], atol=1e-8, err_msg=name)


@pytest.mark.parametrize("seed", range(100, 108))
def test_mean_field_stays_under_the_default(seed):
    g = LinearGaussian(seed).g
    engine = vmp.Engine(g, q="mean-field")
    for block in 20 * engine.blocks:
        engine.update(block)
    assert engine.elbo() <= vmp.infer(g).elbo + 1e-9


@pytest.mark.parametrize("seed", range(200, 212))
def test_the_chosen_q_is_saved_and_drawn_from(seed, tmp_path):
    fit = vmp.infer(LinearGaussian(seed).g)
    fit.save(tmp_path / "fit.vmp")
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert loaded.approximation == fit.approximation
    fit.save(tmp_path / "bare.vmp", data=False)
    bare = vmp.load(tmp_path / "bare.vmp")
    for name in (name for name in fit if name != "unseen" and name in bare):
        assert_allclose(bare[name].mean, fit[name].mean, atol=1e-9)
    assert vmp.infer(loaded.graph, init=loaded).elbo == pytest.approx(fit.elbo, abs=1e-9)
    for name, draws in loaded.sample(4000, seed=0).items():
        assert_allclose(loaded[name].sd, fit[name].sd, rtol=1e-9)
        assert_allclose(draws.std(0), fit[name].sd, rtol=0.07)


def line(x, y):
    g = vmp.FactorGraph()
    row = g.plate("row", len(y))
    a, b = g.add("a", vmp.Normal(0, sd=1e3)), g.add("b", vmp.Normal(0, sd=1e3))
    noise = g.add("noise", vmp.Gamma(1e-6, rate=1e-6))
    g.add("y", vmp.Normal(a + b * g.data("x", x, row), precision=noise), row, observed=y)
    return g


def test_a_slope_has_the_least_squares_error():
    rng = np.random.default_rng(0)
    x = rng.normal(10, 1, 200)
    y = 1 + 2 * x + rng.normal(size=200)
    (slope, level), cov = np.polyfit(x, y, 1, cov=True)
    fit = vmp.infer(line(x, y))
    assert_allclose([fit["b"].mean, fit["b"].sd], [slope, cov[0, 0] ** 0.5], rtol=0.01)
    ahead = fit.predict("y", {"x": [10.0]})
    assert_allclose(ahead.mean, level + 10 * slope, rtol=1e-4)
    assert_allclose(ahead.sd, np.std(y - level - slope * x), rtol=0.03)
    assert fit.approximation["a"] == (("a", "b"), "one joint Gaussian", "factors add them together")
    # The textbook q gives the sd that the slope would have if the intercept were known.
    textbook = vmp.infer(fit.graph, q="mean-field")
    assert_allclose(textbook["b"].sd, (textbook["noise"].mean * x @ x) ** -0.5, rtol=1e-3)


def test_variables_declared_apart_stay_apart():
    g = line(np.arange(5.0), np.array([0.1, 1.2, 1.9, 3.3, 3.8]))
    g.factorize("a")
    assert [block.variables for block in vmp.Engine(g).blocks if "b" in block.variables] == [("b",)]
    with pytest.raises(vmp.ModelError, match="q is 'auto' or 'mean-field'"):
        vmp.infer(g, q="exact")


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_a_joint_of_one_variable_joins_its_elements(q):
    g = vmp.FactorGraph()
    skill = g.add("skill", vmp.Normal(0, sd=10), g.plate("player", ["a", "b"]))
    g.add("margin", vmp.Normal(skill["a"] - skill["b"], sd=1), observed=3.0)
    g.joint(skill)
    assert_allclose(vmp.infer(g, q=q)["skill"].sd, (100 - 100**2 / 201) ** 0.5, rtol=1e-9)


def test_a_factor_model_keeps_its_sides_apart():
    X = np.random.default_rng(0).normal(size=(30, 4))
    assert not vmp.Engine(vmp.models.pca(X, 2)).graph.groups.joints


def test_crossed_effects_too_dear_to_factorise_are_joint_by_iteration():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    row, mean = g.plate("row", 60_000), g.add("intercept", vmp.Normal(0, sd=10))
    for name, levels in ("user", 6000), ("item", 5000):
        effect = g.add(name, vmp.Normal(0, sd=1), g.plate(f"{name}s", levels))
        mean = mean + effect[g.data(f"which {name}", rng.integers(levels, size=60_000), row)]
    g.add("y", vmp.Normal(mean, sd=1), row, rng.normal(size=60_000))
    approximation = vmp.Engine(g).posterior().approximation
    assert approximation["intercept"].variables == ("intercept", "user", "item")
    assert "low-rank covariance for item" in approximation["user"].form

    # Among products a run takes hundreds of sweeps, and the intercept stays with one grouping.
    g.add("z", vmp.Normal(g.add("a", vmp.Normal(0, sd=1)) * g.add("b", vmp.Normal(0, sd=1)), sd=1), observed=1.0)
    approximation = vmp.Engine(g).posterior().approximation
    assert approximation["intercept"].variables == ("intercept", "item")
    assert approximation["user"].form == "mean-field" and "too dense" in approximation["user"].reason


@pytest.mark.parametrize("with_grad", [False, True])
def test_a_black_box_joins_inputs_on_different_plates(with_grad):
    rng = np.random.default_rng(0)
    x, y = rng.normal(3, 1, 20), rng.normal(size=20)

    def log_density(line, level):
        return -0.5 * (y - line - level[:, None]) ** 2

    def grad(line, level):
        return y - line - level[:, None], (y - line - level[:, None]).sum(1)

    g = vmp.FactorGraph()
    row, slope, level = g.plate("row", 20), g.add("slope", vmp.Normal(0, sd=2)), g.add("level", vmp.Normal(0, sd=2))
    g.factor(
        "fit", vmp.BlackBox(log_density, slope * g.data("x", x, row), level, grad=grad if with_grad else None), row
    )
    fit, design = vmp.infer(g), np.c_[x, np.ones(20)]
    cov = np.linalg.inv(design.T @ design + np.eye(2) / 4)
    assert_allclose([fit["slope"].mean, fit["level"].mean], cov @ design.T @ y, atol=1e-4)
    assert_allclose([fit["slope"].var, fit["level"].var], cov.diagonal(), rtol=1e-3)


def test_a_loop_far_from_zero_has_its_messages_and_its_shares_of_the_elbo():
    g, ys = vmp.FactorGraph(), 1e9 + np.sin(np.arange(12))
    x = g.add("x0", vmp.Normal(1e9, sd=3))
    for t in range(1, 12):
        x = g.add(f"x{t}", vmp.Normal(x, sd=0.5))
        g.add(f"y{t}", vmp.Normal(x, sd=2), observed=ys[t])
    fit = vmp.infer(g)
    engine, own = fit.resume(), fit["x5"]
    terms = engine.elbo_terms()
    assert_allclose(sum(terms.values()), fit.elbo, rtol=1e-7)
    assert_allclose(terms["p(y5)"], -0.5 * (np.log(8 * np.pi) + ((ys[5] - own.mean) ** 2 + own.var) / 4), rtol=1e-6)
    assert_allclose(engine.message("x5", "p(y5)")["x"], own.mean, rtol=1e-14)
    assert set(engine.message("p(x5)", "x5")) <= {"x", "square"}


def test_copies_on_a_plate_with_counts_have_the_sd_of_repeated_rows():
    g, counts = vmp.FactorGraph(), [2, 1, 3]
    row, overall = g.plate("row", 3, counts=counts), g.add("overall", vmp.Normal(1, sd=2))
    g.add("y", vmp.Normal(g.add("own", vmp.Normal(overall, sd=0.5), row), sd=1.3), row, [1.0, 2, -1])
    prior = 4 + 0.25 * np.eye(6)
    exact = np.linalg.inv(np.linalg.inv(prior) + np.eye(6) / 1.3**2)[0, 0]
    assert_allclose(vmp.infer(g)["own"].var, exact, rtol=1e-4)
