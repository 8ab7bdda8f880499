"""Each non-conjugate factor, beside the other features, against SciPy's densities averaged over draws from q."""

import numpy as np
import pytest
from scipy import sparse, special, stats

import vmp
from tests.links.references import assert_climbed, regression

N, DRAWS = 30, 6000
RNG = np.random.default_rng(0)
X, WHO = RNG.normal(size=(N, 2)), np.arange(N) % 3
REAL, POSITIVE, UNIT = X[:, 0] + RNG.standard_t(3, N), RNG.gamma(3, 0.5, N), RNG.beta(2, 4, N)
COUNT, LABEL, SIMPLEX = RNG.poisson(3 * POSITIVE), RNG.random(N) < 0.4, RNG.dirichlet([1, 3, 2], N)
GAPS = np.where(np.arange(N) % 4, COUNT, np.nan)


class Model:
    """A small graph. Each method adds variables, and returns an expression with its value under draws `d`."""

    def __init__(self):
        self.g = vmp.FactorGraph()
        self.row, self.group = self.g.plate("row", N), self.g.plate("group", 3)
        self.X, self.who = self.g.data("X", X, self.row), self.g.data("who", WHO, self.row)

    def normal(self, name, shape=(), plates=()):
        return self.g.add(name, vmp.Normal(np.full(shape, 0.1), sd=0.7), plates)

    def gamma(self, name, shape=(), plates=()):
        return self.g.add(name, vmp.Gamma(np.full(shape, 4.0), rate=1.5), plates)

    def linear(self):
        return self.X @ self.normal("w", 2) + 0.3, lambda d: d["w"] @ X.T + 0.3

    def joint(self):
        w, u = self.normal("w", 2), self.normal("u", (), self.group)
        self.g.joint(w, u)
        return self.X @ w + u[self.who], lambda d: d["w"] @ X.T + d["u"][:, WHO]

    def mixture(self):
        w, z = self.normal("w", 2, self.group), self.g.add("z", vmp.Categorical([0.2, 0.3, 0.5]), self.row)
        return self.X @ w[z], lambda d: (np.take_along_axis(d["w"], d["z"].astype(int)[..., None], 1) * X).sum(-1)

    def chain(self):
        h = self.g.chain("h", vmp.Normal(0, sd=1), lambda before: vmp.Normal(0.8 * before, sd=0.4), self.row)
        return h, lambda d: d["h"]

    def coupled(self):
        u, other = self.normal("u", (), self.group), self.g.data("other", (WHO + 1) % 3, self.row)
        return u[self.who] - u[other], lambda d: d["u"][:, WHO] - d["u"][:, (WHO + 1) % 3]


LINKED = {
    "logit": (lambda e: vmp.Bernoulli(logits=e), LABEL, lambda e: stats.bernoulli(special.expit(e)).logpmf(LABEL)),
    "probit": (lambda e: vmp.Bernoulli(probits=e), LABEL, lambda e: stats.bernoulli(special.ndtr(e)).logpmf(LABEL)),
    "binomial": (
        lambda e: vmp.Binomial(40, logits=e),
        COUNT,
        lambda e: stats.binom.logpmf(COUNT, 40, special.expit(e)),
    ),
    "poisson with gaps": (
        lambda e: vmp.Poisson(2.5 * vmp.exp(e)),
        GAPS,
        lambda e: stats.poisson.logpmf(COUNT, 2.5 * np.exp(e)) * ~np.isnan(GAPS),
    ),
    "negative binomial": (
        lambda e: vmp.NegativeBinomial(3 * vmp.exp(e), dispersion=2.5),
        COUNT,
        lambda e: stats.nbinom.logpmf(COUNT, 2.5, 2.5 / (2.5 + 3 * np.exp(e))),
    ),
    "log sd": (
        lambda e: vmp.Normal(0.2, sd=2 * vmp.exp(e)),
        REAL,
        lambda e: stats.norm.logpdf(REAL, 0.2, 2 * np.exp(e)),
    ),
}


def _column(draws):
    return draws[:, None]


SHAPES = {
    "gamma": lambda m: (
        vmp.Gamma(m.gamma("a"), rate=m.gamma("b")),
        POSITIVE,
        lambda d: stats.gamma.logpdf(POSITIVE, _column(d["a"]), scale=1 / _column(d["b"])),
    ),
    "gamma of known mean": lambda m: (
        vmp.Gamma(a := m.gamma("a", (), m.group)[m.who], rate=a / 1.5),
        POSITIVE,
        lambda d: stats.gamma.logpdf(POSITIVE, d["a"][:, WHO], scale=1.5 / d["a"][:, WHO]),
    ),
    "beta": lambda m: (
        vmp.Beta(m.gamma("a", (), m.group)[m.who], 1 + 2 * m.gamma("b")),
        UNIT,
        lambda d: stats.beta.logpdf(UNIT, d["a"][:, WHO], 1 + 2 * _column(d["b"])),
    ),
    "dirichlet": lambda m: (
        vmp.Dirichlet(m.gamma("a", 3)),
        SIMPLEX,
        lambda d: (
            (d["a"] - 1) @ np.log(SIMPLEX).T + _column(special.gammaln(d["a"].sum(1)) - special.gammaln(d["a"]).sum(1))
        ),
    ),
    "dispersion": lambda m: (
        vmp.NegativeBinomial(3 * vmp.exp(m.linear()[0]), dispersion=m.gamma("a")),
        COUNT,
        lambda d: stats.nbinom.logpmf(COUNT, a := _column(d["a"]), a / (a + 3 * np.exp(d["w"] @ X.T + 0.3))),
    ),
    "df": lambda m: (
        vmp.StudentT(1 + m.gamma("a"), 0.3, scale=1.7),
        REAL,
        lambda d: stats.t.logpdf(REAL, 1 + _column(d["a"]), 0.3, 1.7),
    ),
}


def _share_and_truth(model, distribution, observed, log_density, **options):
    model.g.add("y", distribution, model.row, observed)
    fit = vmp.infer(model.g, restarts=1, rule="vmp", **options)
    fit = fit.first if fit.mixture else fit  # whose ELBO it is
    assert_climbed(fit)
    totals = log_density(vmp.Fit(fit.resume()).sample(DRAWS, seed=0)).sum(1)  # from q itself, uncorrected
    return fit.resume().elbo("p(y)"), totals.mean(), 4.5 * totals.std() / np.sqrt(DRAWS)


@pytest.mark.parametrize("structure", ["linear", "joint", "mixture", "chain", "coupled"])
@pytest.mark.parametrize("factor", LINKED)
def test_links_have_the_exact_elbo_under_every_structure(factor, structure):
    model, (build, observed, log_density) = Model(), LINKED[factor]
    eta, value = getattr(model, structure)()
    share, truth, error = _share_and_truth(model, build(eta), observed, lambda d: log_density(value(d)))
    assert share == pytest.approx(truth, abs=error)


@pytest.mark.parametrize("factor", SHAPES)
def test_learned_shapes_have_the_exact_elbo(factor):
    model = Model()
    share, truth, error = _share_and_truth(model, *SHAPES[factor](model))
    assert share == pytest.approx(truth, abs=error)


@pytest.mark.parametrize("structure", ["linear", "joint", "mixture", "chain"])
def test_student_t_is_a_tight_bound(structure):
    model = Model()
    mean, value = getattr(model, structure)()
    distribution = vmp.StudentT(model.gamma("a"), mean, precision=model.gamma("b"))
    share, truth, error = _share_and_truth(
        model, distribution, REAL, lambda d: stats.t.logpdf(REAL, _column(d["a"]), value(d), _column(d["b"]) ** -0.5)
    )
    assert truth - 0.12 * N < share < truth + error


def test_softmax_is_a_tight_bound():
    model = Model()
    distribution = vmp.Categorical(logits=model.X @ model.normal("w", (2, 3)))
    share, truth, error = _share_and_truth(
        model, distribution, WHO, lambda d: special.log_softmax(X @ d["w"], -1)[:, np.arange(N), WHO]
    )
    assert truth - 0.01 * N < share < truth + error


@pytest.mark.parametrize("factor", [*SHAPES, "softmax", "student"])
def test_the_fixed_point_is_a_maximum_of_the_elbo(factor):
    """So the messages are the gradient of the bound that the tests above check."""
    model = Model()
    if factor == "softmax":
        distribution, observed = vmp.Categorical(logits=model.X @ model.normal("w", (2, 3))), WHO
    elif factor == "student":
        distribution, observed = vmp.StudentT(3, model.linear()[0], scale=vmp.exp(model.normal("s"))), REAL
    else:
        distribution, observed, _ = SHAPES[factor](model)
    model.g.add("y", distribution, model.row, observed)
    engine, rng = vmp.infer(model.g, rule="vmp", param_tol=1e-6).resume(), np.random.default_rng(0)
    top = engine.elbo()
    for qfactor in engine.program.qfactors:
        belief = qfactor.belief
        nudges = {key: 1e-3 * x * rng.normal(size=x.shape) for key, x in qfactor.natural(belief).items()}
        for sign in (1, -1):
            engine.assign(
                qfactor, qfactor.propose({key: x + sign * nudges[key] for key, x in qfactor.natural(belief).items()})
            )
            assert engine.elbo() < top
        engine.assign(qfactor, belief)


@pytest.mark.parametrize("schedule", ["random", "residual"])
@pytest.mark.parametrize("structure", ["joint", "coupled", "chain"])
def test_every_schedule_reaches_one_answer(schedule, structure):
    model = Model()
    model.g.add("y", vmp.Poisson(vmp.exp(getattr(model, structure)()[0])), model.row, COUNT)
    fit = vmp.infer(model.g, schedule, rule="vmp")
    assert_climbed(fit)
    assert fit.elbo == pytest.approx(vmp.infer(model.g, rule="vmp").elbo, abs=2e-4)


def test_a_partial_update_moves_only_its_elements_and_never_loses():
    g = vmp.FactorGraph()
    row = g.plate("row", 4)
    g.add("y", vmp.Poisson(vmp.exp(g.add("x", vmp.Normal(0, sd=30), row))), row, observed=[0, 3, 1e6, 40])
    engine = vmp.Engine(g, init={"x": np.zeros(4)}, rule="vmp")
    for elements in ([2], [0, 1], [2, 3], [2]):
        before, elbo = engine.posterior()["x"].mean, engine.elbo()
        engine.update("x", elements=elements)
        assert engine.elbo() > elbo
        assert list(np.flatnonzero(~np.isclose(engine.posterior()["x"].mean, before, rtol=1e-12))) == elements


def test_a_loop_of_nodes_matches_its_plate():
    g = vmp.FactorGraph()
    weights = g.add("weights", vmp.Normal(np.zeros(2), sd=10))
    for i in range(N):
        g.add(f"y{i}", vmp.Bernoulli(probits=X[i] @ weights), observed=LABEL[i])
    assert vmp.infer(g).elbo == pytest.approx(vmp.infer(regression(X, LABEL, LINKED["probit"][0])).elbo, abs=1e-6)


def test_counts_match_repeated_rows():
    g, counts = vmp.FactorGraph(), 1 + WHO
    row = g.plate("row", N, counts=counts)
    eta = g.data("X", X, row) @ g.add("weights", vmp.Normal(np.zeros(2), sd=10))
    g.add("y", vmp.Bernoulli(logits=eta), row, LABEL)
    repeated = regression(X.repeat(counts, 0), LABEL.repeat(counts), LINKED["logit"][0])
    assert vmp.infer(g).elbo == pytest.approx(vmp.infer(repeated).elbo, abs=1e-6)


@pytest.mark.parametrize("factor", ["logit", "probit", "poisson with gaps", "negative binomial"])
def test_sparse_data_matches_dense(factor):
    elbos = []
    for stored in (np.asarray, sparse.csr_array):
        g = vmp.FactorGraph()
        plates = g.plate("row", 6), g.plate("column", 5)
        eta = g.add("u", vmp.Normal(0, sd=1), plates[0]) + g.add("v", vmp.Normal(0, sd=1), plates[1])
        g.add("y", LINKED[factor][0](eta), plates, stored(1.0 * LABEL.reshape(6, 5)))
        elbos.append(vmp.infer(g).elbo)
    assert elbos[1] == pytest.approx(elbos[0], abs=1e-8)


def test_a_product_inside_a_link_leaves_its_symmetric_point():
    rng, g = np.random.default_rng(0), vmp.FactorGraph()
    logits = 2 * rng.normal(size=(100, 2)) @ rng.normal(size=(2, 20))
    row, column = g.plate("row", 100), g.plate("column", 20)
    eta = g.add("u", vmp.Normal(np.zeros(2), sd=1), row) @ g.add("v", vmp.Normal(np.zeros(2), sd=2), column)
    g.add("y", vmp.Bernoulli(logits=eta), (row, column), rng.random(logits.shape) < special.expit(logits))
    fit = vmp.infer(g)
    assert_climbed(fit)
    assert np.corrcoef(logits.ravel(), (fit["u"].mean @ fit["v"].mean.T).ravel())[0, 1] > 0.8


def test_predictions_average_over_the_posterior():
    fit, new = vmp.infer(regression(X, LABEL, LINKED["probit"][0])), np.array([[3.0, -4.0], [0.5, 6.0]])
    q = fit["weights"]
    exact = special.ndtr(new @ q.mean / np.sqrt(1 + ((new @ q.cov) * new).sum(1)))
    np.testing.assert_allclose(fit.predict("y", {"X": new}).mean, exact, atol=0.02)


@pytest.mark.parametrize(("port", "power"), [("sd", 2), ("variance", 1), ("precision", -1)])
def test_predictions_with_a_log_linear_spread(port, power):
    fit = vmp.infer(regression(X, REAL, lambda eta: vmp.Normal(0, **{port: vmp.exp(eta)})))
    q, new = fit["weights"], power * X[:3]
    exact = np.exp(new @ q.mean + ((new @ q.cov) * new).sum(1) / 2)
    np.testing.assert_allclose(fit.predict("y", {"X": X[:3]}).var, exact, rtol=0.03)


def test_linear_response_restores_the_correlation_of_separate_blocks():
    x, g = 2 + X[:, 0], vmp.FactorGraph()
    row = g.plate("row", N)
    eta = g.add("a", vmp.Normal(0, sd=10)) + g.add("b", vmp.Normal(0, sd=10)) * g.data("x", x, row)
    g.add("y", vmp.Poisson(vmp.exp(eta)), row, COUNT)
    fit = vmp.infer(g, q="mean-field")
    joint = vmp.infer(
        regression(np.column_stack([np.ones(N), x]), COUNT, lambda e: vmp.Poisson(vmp.exp(e))), q="mean-field"
    )
    assert fit["b"].sd < 0.6 * joint["weights"].sd[1]
    assert fit.linear_response("b").sd == pytest.approx(joint["weights"].sd[1], rel=0.02)


def test_what_has_no_closed_form_is_refused_by_name():
    model = Model()
    g, a, b, shape = model.g, model.normal("a"), model.normal("b"), model.gamma("shape")
    for distribution, words in [
        (vmp.Normal(0, precision=a), "vmp.exp of Gaussian"),
        (vmp.Normal(a, precision=vmp.exp(a)), "function times it"),
        (vmp.Poisson(vmp.exp(vmp.exp(a))), "inside a link"),
        (vmp.Gamma(shape * model.gamma("other"), rate=1), "one positive variable times known values"),
    ]:
        with pytest.raises(vmp.ModelError, match=f"'y'.*{words}"):
            g.add("y", distribution, observed=1.0)
    g.add("y", vmp.Normal(a, precision=vmp.exp(b)), observed=1.0)
    g.joint(a, b)
    with pytest.raises(vmp.ModelError, match="joint"):
        vmp.infer(g)
