"""The observation families with gaps, counts, gates, minibatches, files and checks; zero inflation; and refusals."""

import numpy as np
import pytest
from scipy import special, stats

import vmp

N = 120
RNG = np.random.default_rng(4)
X, ON = RNG.normal(size=N), RNG.random(N) < 0.7
TIMES, SEEN = np.exp(0.5 * X) * RNG.weibull(2, N), RNG.random(N) < 0.8
COUNTS = ON * RNG.negative_binomial(3, 3 / (3 + np.exp(1.5 + 0.5 * X)))


def positive(g):
    return g.add("a", vmp.Gamma(2, rate=0.5))


FAMILIES = {
    "weibull": (lambda g, f: vmp.Censored(vmp.Weibull(positive(g), scale=vmp.exp(f)), event=g["seen"]), TIMES),
    "truncated": (lambda g, f: vmp.Truncated(vmp.LogNormal(f, sd=positive(g)), upper=9.0), TIMES),
    "beta": (lambda g, f: vmp.Beta(logits=f, precision=positive(g)), TIMES / (1 + TIMES)),
    "inflated": (
        lambda g, f: vmp.ZeroInflated(vmp.Poisson(vmp.exp(f)), logits=g.add("a", vmp.Normal(0, sd=2))),
        COUNTS,
    ),
}


def graph(name, rows=slice(None), counts=None, gaps=False):
    (factor, y), g = FAMILIES[name], vmp.FactorGraph()
    row = g.plate("row", len(X[rows]), counts=counts)
    g.data("seen", SEEN[rows], row)
    eta = g.data("x", np.c_[np.ones(N), X][rows], row) @ g.add("w", vmp.Normal(np.zeros(2), sd=3))
    g.add("y", factor(g, eta), row, observed=np.where(gaps, np.nan, y[rows]))
    return g


@pytest.mark.parametrize("name", FAMILIES)
def test_gaps_and_counts(name):
    graphs = graph(name, np.r_[:100, :30]), graph(name, counts=1 + (np.arange(N) < 30), gaps=np.arange(N) >= 100)
    whole, fit = (vmp.infer(g, q="mean-field", tol=1e-7) for g in graphs)
    assert fit.elbo == pytest.approx(whole.elbo, abs=1e-4)
    assert fit["w"].mean == pytest.approx(whole["w"].mean, abs=1e-3)
    assert np.isfinite(fit.predict("y").mean).all()


@pytest.mark.parametrize("name", FAMILIES)
def test_files_checks_and_minibatches(name, tmp_path):
    fit, new = vmp.infer(g := graph(name)), {"x": np.array([[1.0, -1.0], [1.0, 1.0]])}
    fit.save(tmp_path / "fit.vmp")
    found = vmp.load(tmp_path / "fit.vmp").predict("y", new)  # which needs no "seen"
    draws = fit.predict("y", new).sample(4000, seed=0)
    assert np.array([found.mean, found.sd]) == pytest.approx(np.array([draws.mean(0), draws.std(0)]), rel=0.08)
    lower, upper = found.interval(0.9)
    assert (((lower <= draws) & (draws <= upper)).mean(0) > 0.87).all()
    scores = fit.score({"x": g["x"].values, "seen": SEEN, "y": FAMILIES[name][1]}, draws=500)
    assert 0.5 < scores.sum() - fit.loo(draws=400).elpd < 12  # about the three parameters
    assert type(g["p(y)"].factor).__name__ in g.to_dot()
    batched = vmp.infer_stochastic(g, over="row", batch_size=60, seed=0)
    assert (abs(batched["w"].mean - fit["w"].mean) < 0.5 * fit["w"].sd).all()


def test_under_a_gate():
    """With known parameters, the gate's posterior is exact."""
    g, centres = vmp.FactorGraph(), np.array([-0.5, 1.0])
    row, state = g.plate("row", N), g.plate("state", 2)
    centre = g.add("centre", vmp.Normal(g.data("centres", centres, state), sd=1e-5), state)
    scale = vmp.exp(centre[g.add("z", vmp.Bernoulli(0.3), row)])
    g.add("y", vmp.Censored(vmp.Weibull(2, scale=scale), event=g.data("seen", SEEN, row)), row, TIMES)
    g.add("n", vmp.ZeroInflated(vmp.NegativeBinomial(scale, dispersion=3), p=0.2), row, COUNTS)
    times, means = stats.weibull_min(2, scale=np.exp(centres)[:, None]), np.exp(centres)[:, None]
    logs = np.where(SEEN, times.logpdf(TIMES), times.logsf(TIMES)) + np.log([[0.7], [0.3]])
    logs += np.log(0.2 * (COUNTS == 0) + 0.8 * stats.nbinom.pmf(COUNTS, 3, 3 / (3 + means)))
    fit = vmp.infer(g)
    assert fit["z"].probs == pytest.approx(special.softmax(logs, 0).T, abs=1e-4)
    assert fit.elbo == pytest.approx(special.logsumexp(logs, 0).sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("count", "frozen"),
    [(vmp.Poisson(4.0), stats.poisson(4)), (vmp.NegativeBinomial(4.0, dispersion=2), stats.nbinom(2, 1 / 3))],
)
@pytest.mark.parametrize("share", [{"p": 0.3}, {"logits": special.logit(0.3)}])
def test_a_zero_inflated_count_at_known_parameters(count, frozen, share):
    g, values = vmp.FactorGraph(), np.arange(200)
    g.add("y", vmp.ZeroInflated(count, **share), g.plate("row", 3), observed=[0, 2, 9])
    fit, probs = vmp.infer(g), 0.3 * (values == 0) + 0.7 * frozen.pmf(values)
    found = fit.predict("y")
    assert fit.elbo == pytest.approx(np.log(probs[[0, 2, 9]]).sum())
    assert fit.score({"y": [0, 5]}) == pytest.approx(np.log(probs[[0, 5]]))
    assert (found.mean[0], found.var[0]) == pytest.approx((probs @ values, probs @ values**2 - (probs @ values) ** 2))
    assert np.array(found.interval(0.8))[:, 0].tolist() == np.searchsorted(probs.cumsum(), [0.1, 0.9]).tolist()


@pytest.mark.parametrize("form", ["summed out", "a switch", "a switch and a Gamma mean"])
def test_a_share_of_zeros(form):
    """Against a grid. A Bernoulli variable may also switch the mean off."""
    y = ON * np.random.default_rng(0).negative_binomial(4, 4 / (4 + 8), N)
    g = vmp.FactorGraph()
    row, share, dispersion = g.plate("row", N), g.add("share", vmp.Beta(1, 1)), g.add("a", vmp.Gamma(1, rate=0.1))
    mean = g.add("mean", vmp.Gamma(0.1, rate=0.01)) if "Gamma" in form else vmp.exp(g.add("level", vmp.Normal(0, sd=5)))
    if form == "summed out":
        g.add("y", vmp.ZeroInflated(vmp.NegativeBinomial(mean, dispersion=dispersion), p=share), row, y)
    else:
        g.add("y", vmp.NegativeBinomial(g.add("on", vmp.Bernoulli(share), row) * mean, dispersion=dispersion), row, y)
    fit = vmp.infer(g)
    p, m, a = np.ix_(np.linspace(0.05, 0.55, 26), np.geomspace(5, 12, 15), np.geomspace(1, 20, 15))
    logs = np.log(a) - 0.1 * a
    for value, times in zip(*np.unique(y, return_counts=True)):
        logs = logs + times * np.log(p * (value == 0) + (1 - p) * stats.nbinom.pmf(value, a, a / (a + m)))
    weights = special.softmax(logs)
    sd = np.sqrt(np.sum(weights * (p - (centre := np.sum(weights * p))) ** 2))
    assert fit["share"].mean == pytest.approx(centre if form == "summed out" else 1 - centre, abs=0.2 * sd)
    assert fit["share"].sd == pytest.approx(sd, rel=0.1)
    assert fit.predict("y", {"row": vmp.Plate(1)}).mean == pytest.approx(y.mean(), rel=0.05)


def test_data_far_from_zero():
    def fitted(centre):
        g = vmp.FactorGraph()
        normal = vmp.Normal(g.add("mean", vmp.Normal(centre, sd=5)), sd=positive(g))
        g.add("y", vmp.Censored(normal, lower=centre - 0.5), g.plate("row", N), centre + X)
        return vmp.infer(g, q="mean-field")

    near, far = fitted(0.0), fitted(1e9)
    assert (far["mean"].mean - 1e9, far["a"].mean) == pytest.approx((near["mean"].mean, near["a"].mean), abs=2e-3)


LIFE = vmp.Weibull(2, scale=1)


@pytest.mark.parametrize(
    ("factor", "y", "message"),
    [
        (lambda: LIFE, 0.0, "not a positive number"),
        (lambda: vmp.Censored(LIFE, event=1), 0.0, "not a positive number"),
        (lambda: vmp.Censored(LIFE, event=2), 1.0, "1 for a value that was seen"),
        (lambda: vmp.Censored(LIFE, until=1.0), 2.0, "is over until"),
        (lambda: vmp.Censored(LIFE, lower=0.0), 0.0, "probability zero. Move its limit"),
        (lambda: vmp.Censored(vmp.Beta(2, 2), lower=0.1), 1.0, "strictly between 0 and 1"),
        (lambda: vmp.Truncated(LIFE, lower=1.0), 0.5, "outside the bounds"),
        (lambda: vmp.Truncated(LIFE, upper=0.0), 0.5, "no values"),
        (lambda: vmp.Truncated(LIFE), 0.5, "needs lower"),
        (lambda: vmp.Truncated(vmp.Normal(0, sd=1), lower=0), None, "g.constrain"),
        (lambda: vmp.Truncated(vmp.Poisson(1), lower=1), 1, "takes a Normal"),
        (lambda: vmp.Beta(1, precision=2), 0.5, "logits and precision"),
        (lambda: vmp.ZeroInflated(LIFE, p=0.5), 1, "Poisson or a NegativeBinomial"),
        (lambda: vmp.ZeroInflated(vmp.Poisson(1), p=1), 0, "not under 1"),
    ],
)
def test_faults_are_named(factor, y, message):
    with pytest.raises((vmp.ModelError, vmp.DataError), match=message):
        vmp.FactorGraph().add("y", factor(), observed=y)
