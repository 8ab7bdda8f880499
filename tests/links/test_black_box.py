from functools import cache

import numpy as np
import pytest
from scipy import special

import vmp
from tests.links.references import errors, exact_posterior, low_birth_weight, regression
from vmp.testing import check_factor

X, Y = low_birth_weight()


def log_likelihood(w):
    return Y * (w @ X.T) - np.logaddexp(0, w @ X.T)


def gradient(w):
    return ((Y - special.expit(w @ X.T)) @ X,)


def logistic(function=log_likelihood, sd=10.0, **options):
    g = vmp.FactorGraph()
    weights = g.add("weights", vmp.Normal(np.zeros(10), sd=sd))
    g.factor("likelihood", vmp.BlackBox(function, weights, **options), plates=g.plate("row", len(Y)))
    return g


@cache
def truth():
    return exact_posterior(lambda w: log_likelihood(w).sum(1) - (w * w).sum(1) / 200, np.zeros(10))


@cache
def native():
    return vmp.infer(regression(X, Y, lambda eta: vmp.Bernoulli(logits=eta)), rule="vmp")


@pytest.mark.parametrize("grad", [gradient, None], ids=["reparameterize", "score"])
def test_ten_dimensions_from_defaults(grad):
    fit = vmp.infer(logistic(grad=grad))
    mean_error, sd_error = errors(fit["weights"].mean, fit["weights"].sd, truth())
    assert fit.converged and mean_error < 0.05 and sd_error < 0.05
    assert 0 < fit.elbo_se < 0.01 and abs(fit.elbo - native().elbo) < 4 * fit.elbo_se
    assert native().elbo_se == 0


@pytest.mark.parametrize("grad", [lambda eta: (Y - special.expit(eta),), None], ids=["gradient", "values"])
def test_quadrature_matches_the_built_in_factor(grad):
    g = vmp.FactorGraph()
    row = g.plate("row", len(Y))
    eta = g.data("X", X, row) @ g.add("weights", vmp.Normal(np.zeros(10), sd=10))
    g.factor("likelihood", vmp.BlackBox(lambda eta: Y * eta - np.logaddexp(0, eta), eta, grad=grad), row)
    fit = vmp.infer(g)
    assert fit.elbo == pytest.approx(native().elbo, abs=1e-6)
    np.testing.assert_allclose(fit["weights"].cov, native()["weights"].cov, atol=1e-5)


def test_a_vague_prior_does_not_trip_a_function_that_overflows():
    fit = vmp.infer(logistic(lambda w: Y * (w @ X.T) - np.log(1 + np.exp(w @ X.T)), sd=1e6, grad=gradient))
    assert fit.converged and max(errors(fit["weights"].mean, fit["weights"].sd, truth())) < 0.05


C = np.array([0.0, 2, 5, 1, 9, 3])
CONSTRAINED = {  # a prior, a log-density and its gradient, and the exact posterior's parameters
    "gamma": (vmp.Gamma(1e-3, rate=1e-3), lambda x: 7 * np.log(x) - 2 * x, lambda x: 7 / x - 2, [7.001, 2.001]),
    "beta": (vmp.Beta(1, 2), lambda x: 4 * np.log(x) + np.log1p(-x), lambda x: 4 / x - 1 / (1 - x), [5, 3]),
    "simplex": (vmp.Dirichlet(np.full(6, 0.7)), lambda x: np.log(x) @ C, lambda x: C / x, [C + 0.7]),
}


@pytest.mark.parametrize("method", ["auto", "reparameterize", "score"])
@pytest.mark.parametrize("family", CONSTRAINED)
def test_constrained_inputs_reach_the_conjugate_posterior(family, method):
    (prior, function, grad, exact), g = CONSTRAINED[family], vmp.FactorGraph()
    grad = grad if method == "reparameterize" else None
    g.factor("f", vmp.BlackBox(function, g.add("x", prior), grad=grad, method=method))
    fit = vmp.infer(g)
    assert fit.converged
    np.testing.assert_allclose(list(fit["x"].params.values()), exact, rtol=0.03)


@pytest.mark.parametrize("size", [6, 14], ids=["summed", "sampled"])
def test_discrete_inputs_reach_the_mean_field_equations(size):
    coupling, g = np.triu(np.random.default_rng(0).normal(size=(size, size)), 1) * 0.4, vmp.FactorGraph()
    z = g.add("z", vmp.Bernoulli(np.full(size, 0.3)))
    g.factor("f", vmp.BlackBox(lambda z: ((z @ coupling) * z).sum(1), z))
    fit = vmp.infer(g)
    p = fit["z"].mean
    assert fit.converged
    exact = special.expit(special.logit(0.3) + (coupling + coupling.T) @ p)
    np.testing.assert_allclose(p, exact, atol=1e-3 if size == 6 else 0.02)


@pytest.mark.parametrize("with_grad", [False, True])
def test_inputs_of_several_kinds_and_plates_match_conjugate_factors(with_grad):
    rng = np.random.default_rng(0)
    x, who = rng.normal(size=(40, 3)), np.arange(40) % 4
    y = x @ [1, -1, 2] + who + rng.normal(size=40)

    def residuals(w, effect, x):
        return y - np.einsum("snd,sd->sn", x, w) - effect

    def function(w, effect, precision, x):
        return 0.5 * (np.log(precision[:, None] / (2 * np.pi)) - precision[:, None] * residuals(w, effect, x) ** 2)

    def grad(w, effect, precision, x):
        pull = precision[:, None] * (r := residuals(w, effect, x))
        return np.einsum("sn,snd->sd", pull, x), pull, 0.5 * (40 / precision - (r * r).sum(1)), None

    fits = []
    for boxed in (False, True):
        g = vmp.FactorGraph()
        row, group = g.plate("row", 40), g.plate("group", 4)
        w, precision = g.add("w", vmp.Normal(np.zeros(3), sd=5)), g.add("precision", vmp.Gamma(2, rate=3))
        effect, data = g.add("u", vmp.Normal(0, sd=5), group)[g.data("who", who, row)], g.data("x", x, row)
        if boxed:
            g.factor("f", vmp.BlackBox(function, w, effect, precision, data, grad=grad if with_grad else None), row)
        else:
            g.add("y", vmp.Normal(data @ w + effect, precision=precision), row, y)
        fits.append(vmp.infer(g, q="mean-field"))
    exact, fit = fits
    assert fit.converged and abs(fit.elbo - exact.elbo) < 4 * fit.elbo_se + 2e-3
    for name in exact:
        assert max(errors(fit[name].mean, fit[name].sd, (exact[name].mean, exact[name].sd))) < 0.05


def test_a_run_stops_where_only_the_noise_of_the_gradient_is_left():
    def function(w):
        return -2 * ((w[:, 1:] - w[:, :1]) ** 2).sum(1) - (w[:, 0] ** 2 - 4) ** 2

    g = vmp.FactorGraph()
    g.factor("f", vmp.BlackBox(function, g.add("w", vmp.Normal(np.zeros(5), sd=3))))
    fit = vmp.infer(g, q="mean-field", restarts=1, max_sweeps=30)
    assert fit.converged
    first = np.linspace(-4, 4, 2001)  # the other four are Gaussian given it, and integrate out
    density = np.exp(-((first**2 - 4) ** 2) - first**2 / 18 - 4 * first**2 / (2 * 9.25))
    assert vmp.infer(g)["w"].sd[0] == pytest.approx(np.sqrt(density @ first**2 / density.sum()), rel=0.02)


def test_correlated_inputs_and_a_loop_of_black_boxes():
    def function(a, b, y):
        return -0.5 * ((y - a - 2 * b) ** 2 + np.log(2 * np.pi))

    elbos = []
    for boxed in (False, True):
        g = vmp.FactorGraph()
        a, b = g.add("a", vmp.Normal(0, sd=3)), g.add("b", vmp.Normal(1, sd=2))
        g.joint(a, b)
        for i in range(9):
            if boxed:
                g.factor(f"f{i}", vmp.BlackBox(function, a, b, float(i)))
            else:
                g.add(f"y{i}", vmp.Normal(a + 2 * b, sd=1), observed=i)
        elbos.append(vmp.infer(g).elbo)
    assert elbos[1] == pytest.approx(elbos[0], abs=1e-6)


def test_single_precision_is_not_mistaken_for_a_wrong_gradient():
    fit = vmp.infer(
        logistic(
            lambda w: log_likelihood(w.astype(np.float32)).astype(np.float32),
            grad=lambda w: (gradient(w)[0].astype(np.float32),),
        )
    )
    assert fit.converged and max(errors(fit["weights"].mean, fit["weights"].sd, truth())) < 0.05


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"grad": lambda w: (-gradient(w)[0],)}, vmp.ModelError, "grad is wrong for input 1"),
        ({"grad": lambda w: (gradient(w)[0] * (np.arange(10) != 4),)}, vmp.ModelError, "grad is wrong"),
        ({"grad": lambda w: (gradient(w)[0].T,)}, vmp.ModelError, "grad returned shape"),
        ({"grad": lambda w: gradient(w) * 2}, vmp.ModelError, "2 gradients for 1 inputs"),
        ({"grad": lambda w: (np.nan * w,)}, vmp.NumericalError, "grad, for input 1, returned nan"),
        ({"function": lambda w: log_likelihood(w).sum(1)}, vmp.ModelError, "log_density returned shape"),
        ({"function": lambda w: log_likelihood(w) + np.log(w[:, :1])}, vmp.NumericalError, "returned nan"),
        ({"method": "quadrature"}, vmp.ModelError, "quadrature serves up to"),
    ],
)
def test_faults_are_caught_and_named(options, error, words):
    with pytest.raises(error, match=f"'likelihood'.*{words}"):
        vmp.infer(logistic(**options))


def test_inputs_that_cannot_be_drawn_are_refused():
    g = vmp.FactorGraph()
    group, copies = g.plate("group", 2), g.plate("copies", 2, counts=[1, 3])
    a, u = g.add("a", vmp.Normal(0, sd=1)), g.add("u", vmp.Normal(0, sd=1), group)
    z, rate = g.add("z", vmp.Bernoulli(0.5)), g.add("rate", vmp.Gamma(1, rate=1))
    for inputs, plates, words in [
        ((a * u,), group, "not linear"),
        ((u[z],), (), "latent discrete"),
        ((rate, rate), (), "same element"),
        ((2 * rate,), (), "one whole variable"),
        ((a,), copies, "counts"),
    ]:
        with pytest.raises(vmp.ModelError, match=words):
            g.factor("f", vmp.BlackBox(np.add, *inputs), plates)
    with pytest.raises(vmp.ModelError, match="needs grad"):
        vmp.BlackBox(np.sin, a, method="reparameterize")
    v = g.add("v", vmp.Normal(0, sd=1), other := g.plate("other", 3))
    g.factor("f", vmp.BlackBox(lambda u, v: -((u[:, :, None] - v[:, None]) ** 2), u, v), (group, other))
    g.joint(u, v)
    with pytest.raises(vmp.ModelError, match="nested plates"):
        vmp.infer(g)


REAL, POSITIVE = vmp.Normal(0.6, sd=1.4), vmp.Gamma(3.2, rate=1.7)
BOXES = {  # a log-density of samples, its gradient, and its inputs' priors
    "Gaussian": (lambda a: -np.logaddexp(0, 1.3 * a), lambda a: (-1.3 * special.expit(1.3 * a),), {"a": REAL}),
    "Gamma": (lambda t: 2 * np.log(t) - np.sqrt(t), lambda t: (2 / t - 0.5 / np.sqrt(t),), {"t": POSITIVE}),
    "Beta": (lambda p: np.log(0.2 + p), lambda p: (1 / (0.2 + p),), {"p": vmp.Beta(2.4, 3.1)}),
    "two": (lambda a, t: -t * np.cosh(0.5 * a), None, {"a": REAL, "t": POSITIVE}),
    "discrete": (lambda a, z: -np.cosh(0.5 * a - z), None, {"a": REAL, "z": vmp.Categorical([0.2, 0.5, 0.3])}),
}


@pytest.mark.parametrize(("name", "with_grad"), [(name, False) for name in BOXES] + [(x, True) for x in [*BOXES][:3]])
def test_conformance(name, with_grad):
    function, grad, parents = BOXES[name]

    def build(**inputs):
        return vmp.BlackBox(function, *inputs.values(), grad=grad if with_grad else None)

    check_factor(build, function, parents, conjugate=False)


def test_the_points_are_fixed_so_every_seed_gives_one_answer():
    first, second = (vmp.infer(logistic(grad=gradient), seed=seed) for seed in (1, 2))
    assert first.elbo == second.elbo and (first["weights"].mean == second["weights"].mean).all()


@pytest.mark.parametrize("size", [4, 5, 10])
def test_a_gamma_input_with_as_many_statistics_as_quadrature_nodes(size):
    g = vmp.FactorGraph()
    row = g.plate("row", size)
    rate = g.add("rate", vmp.Gamma(2, rate=1), plates=row)
    counts = np.arange(size, dtype=float)
    g.factor("box", vmp.BlackBox(lambda x: counts * np.log(x) - 3 * x, rate), plates=row)
    np.testing.assert_allclose(vmp.infer(g)["rate"].mean, (2 + counts) / 4, rtol=1e-5)


@pytest.mark.parametrize("with_grad", [False, True])
def test_many_rows_take_a_few_nodes_at_a_time_and_match_the_closed_form(with_grad, monkeypatch):
    monkeypatch.setattr("vmp.kernels.black_box.estimator._AT_ONCE", 4000)
    rng, most = np.random.default_rng(0), []
    X = rng.normal(size=(1200, 2))
    y = rng.poisson(np.exp(0.5 * X[:, 0]))

    def log_density(eta):
        most.append(len(eta))
        return y * eta - np.exp(eta)

    fits = []
    for boxed in (True, False):
        g = vmp.FactorGraph()
        eta = g.data("X", X, g.plate("row", len(y))) @ g.add("w", vmp.Normal(np.zeros(2), sd=0.3))
        if boxed:
            g.factor("f", vmp.BlackBox(log_density, eta, grad=(lambda x: y - np.exp(x)) if with_grad else None), "row")
        else:
            g.add("y", vmp.Poisson(vmp.exp(eta)), "row", y)
        fits.append(vmp.infer(g, q="mean-field", restarts=1)["w"])
    assert max(most) <= 7  # the probes of a gradient; the finer rule has 20 nodes
    np.testing.assert_allclose([fits[0].mean, fits[0].sd], [fits[1].mean, fits[1].sd], rtol=1e-3, atol=1e-4)
