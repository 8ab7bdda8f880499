"""Probit, ordinal and censored regressions against importance sampling, and what their fits then answer."""

import numpy as np
import pytest
from scipy import special, stats

import vmp
from tests.propagation.truth import errors, posterior

RNG = np.random.default_rng(3)
X = RNG.normal(size=(30, 2)) + [0.5, 0]
LATENT = X @ [1.0, -0.7] + RNG.normal(size=30)
CUTS = np.array([-0.5, 0.4, 1.5])
LEVELS = np.searchsorted(CUTS, LATENT)
CDF = {"probits": special.ndtr, "logits": special.expit}


def regression(factor, y, x=X, sd=3.0, rule=None):
    g = vmp.FactorGraph()
    row = g.plate("row", len(x))
    eta = g.data("x", x, row) @ g.add("w", vmp.Normal(np.zeros(x.shape[1]), sd=sd))
    g.add("y", factor(g, eta), row, observed=y, rule=rule)
    return g


def prior(values, sd=3.0):
    return stats.norm.logpdf(values, 0, sd).sum(1)


def level_probs(link, eta, cuts):
    """(draws, rows, levels)."""
    return np.diff(CDF[link](cuts[:, None, :] - eta[..., None]), prepend=0, append=1)


def learned(link):
    return lambda g, eta: vmp.Ordinal(**{link: eta}, cutpoints=g.add("c", vmp.Normal(np.zeros(3), sd=3)))


def tobit(g, eta):
    return vmp.Censored(vmp.Normal(eta, sd=0.8), lower=0.0, upper=2.0)


def log_tobit(eta, sd):
    beyond = np.where(LATENT <= 0, special.log_ndtr(-eta / sd), special.log_ndtr((eta - 2) / sd))
    return np.where((LATENT > 0) & (LATENT < 2), stats.norm.logpdf(LATENT, eta, sd), beyond)


COUNTS = RNG.poisson(np.exp(0.5 * LATENT - 1))
LIKELIHOODS = {
    "probit": (lambda g, f: vmp.Bernoulli(probits=f), LATENT > 0, lambda f: special.log_ndtr(np.sign(LATENT) * f)),
    "logit": (lambda g, f: vmp.Bernoulli(logits=f), LATENT > 0, lambda f: special.log_expit(np.sign(LATENT) * f)),
    "tobit": (tobit, LATENT, lambda f: log_tobit(f, 0.8)),
    "poisson": (
        lambda g, f: vmp.Poisson(2 * vmp.exp(f)),
        COUNTS,
        lambda f: stats.poisson.logpmf(COUNTS, 2 * np.exp(f)),
    ),
    "student": (lambda g, f: vmp.StudentT(3, f, scale=0.5), LATENT, lambda f: stats.t.logpdf(LATENT, 3, f, 0.5)),
    "waiting": (
        lambda g, f: vmp.Censored(vmp.Exponential(vmp.exp(-f)), upper=2.0),
        np.exp(LATENT),
        lambda f: -f * (np.exp(LATENT) < 2) - np.exp(-f) * np.minimum(np.exp(LATENT), 2),
    ),
} | {
    f"ordered {link}": (
        lambda g, f, link=link: vmp.Ordinal(**{link: f}, cutpoints=CUTS),
        LEVELS,
        lambda f, link=link: np.log(level_probs(link, f, CUTS[None])[:, np.arange(30), LEVELS]),
    )
    for link in CDF
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_any_likelihood_of_a_linear_predictor(name):
    factor, y, log_likelihood = LIKELIHOODS[name]
    truth = posterior(lambda w: prior(w) + log_likelihood(w @ X.T).sum(1), [0, 0], 2**13)
    fit, bound = (vmp.infer(regression(factor, y), rule=rule) for rule in ("ep", "vmp"))
    assert fit.converged and fit.approximation["p(y)"].form == "expectation propagation"
    assert np.less(errors(fit, ["w"], truth), (0.02, 0.06, 0.04)).all()
    assert max(bound.elbo, fit.elbo) < truth[2]
    if name != "student":  # whose VMP is of a looser bound
        assert errors(bound, ["w"], truth)[0] < 0.1 and bound.elbo - 0.05 < fit.elbo < bound.elbo


@pytest.mark.parametrize(
    ("link", "q", "levels"),
    [("probits", "auto", LEVELS), ("logits", "auto", LEVELS), ("probits", "auto", np.where(LEVELS == 1, 0, LEVELS))],
)
def test_learned_cutpoints(link, q, levels):
    """The last case has an empty level."""

    def log_joint(values):
        probs = level_probs(link, values[:, :2] @ X.T, values[:, 2:])[:, np.arange(30), levels]
        return prior(values) + np.log(probs).sum(1) + np.log((np.diff(values[:, 2:]) > 0).all(1))

    fit = vmp.infer(regression(learned(link), levels), q=q)
    assert fit.converged and fit.elbo == -np.inf
    assert np.less(errors(fit, ["w", "c"], posterior(log_joint, [1, -1, -1, 0.5, 2])), (0.03, 0.06, 0.08)).all()


def test_a_censored_normal_with_a_learned_precision():
    def log_joint(values):
        tau = np.exp(values[:, 2:])
        own = stats.gamma.logpdf(tau[:, 0], 2) + values[:, 2]
        return prior(values[:, :2]) + own + log_tobit(values[:, :2] @ X.T, tau**-0.5).sum(1)

    def factor(g, eta):
        return vmp.Censored(vmp.Normal(eta, precision=g.add("tau", vmp.Gamma(2, rate=1))), lower=0.0, upper=2.0)

    fit, (mean, sd, evidence) = vmp.infer(regression(factor, LATENT)), posterior(log_joint, [1, -1, 0])
    assert fit["w"].mean == pytest.approx(mean[:2], abs=0.2 * sd[:2].min())
    assert np.log(fit["tau"].sample(20_000, seed=0)).mean() == pytest.approx(mean[2], abs=0.2 * sd[2])
    assert evidence - 0.5 < fit.elbo < evidence


@pytest.mark.parametrize("link", CDF)
def test_separated_classes_under_a_vague_prior(link):
    """The posterior is nearly half of the prior. Every row says the same, so undamped parallel updates overshoot."""
    x = np.linspace(0.5, 1.5, 40)[:, None]
    fit = vmp.infer(regression(lambda g, f: vmp.Bernoulli(**{link: f}), np.ones(40), x, 1000.0, "ep"))
    assert fit.converged and fit["w"].mean[0] == pytest.approx(1000 * np.sqrt(2 / np.pi), rel=0.2)
    assert fit["w"].interval(0.95)[0][0] > -200


@pytest.mark.parametrize(("factor", "y"), [(learned("probits"), LEVELS), (tobit, LATENT)])
def test_gaps_and_counts(factor, y):
    whole = vmp.infer(regression(factor, np.r_[y[:20], y[:5]], np.r_[X[:20], X[:5]], rule="ep"))
    g = vmp.FactorGraph()
    row = g.plate("row", 30, counts=1 + (np.arange(30) < 5))
    eta = g.data("x", X, row) @ g.add("w", vmp.Normal(np.zeros(2), sd=3))
    g.add("y", factor(g, eta), row, observed=np.where(np.arange(30) < 20, y, np.nan), rule="ep")
    fit = vmp.infer(g)
    assert fit["w"].mean == pytest.approx(whole["w"].mean, abs=1e-3)
    assert fit.log_evidence == pytest.approx(whole.log_evidence, abs=1e-4)


@pytest.mark.parametrize("is_learned", [False, True])
def test_an_ordinal_predicts_scores_and_is_saved(is_learned, tmp_path):
    factor = learned("logits") if is_learned else LIKELIHOODS["ordered logits"][0]
    vmp.infer(regression(factor, LEVELS, rule="ep")).save(tmp_path / "fit.vmp", data=is_learned)
    fit, new = vmp.load(tmp_path / "fit.vmp"), {"x": X[:4]}
    draws = fit.sample(20_000, ["w", "c"][: 1 + is_learned], seed=0)
    probs = level_probs("logits", draws[0] @ X[:4].T, np.sort(draws[1]) if is_learned else CUTS[None]).mean(0)
    assert fit.predict("y", new).probs == pytest.approx(probs, abs=0.01)
    assert np.exp(fit.score(new | {"y": LEVELS[:4]})) == pytest.approx(probs[np.arange(4), LEVELS[:4]], abs=0.01)
    assert "w[1]" in str(fit.summary()) and "Ordinal" in fit.graph.to_dot()


@pytest.mark.parametrize("name", ["tobit", "waiting"])
def test_a_censored_variable_predicts_what_would_be_seen(name, tmp_path):
    factor, y, log_likelihood = LIKELIHOODS[name]
    vmp.infer(regression(factor, y, rule="ep"), q="mean-field").save(tmp_path / "fit.vmp")
    fit, rng = vmp.load(tmp_path / "fit.vmp"), np.random.default_rng(0)
    eta = fit.sample(20_000, "w", seed=0) @ X.T
    seen = np.clip(rng.normal(eta, 0.8) if name == "tobit" else rng.exponential(np.exp(eta)), 0, 2)
    found = fit.predict("y")
    assert np.array([found.mean, found.sd]) == pytest.approx(np.array([seen.mean(0), seen.std(0)]), abs=0.02)
    assert np.array(found.interval(0.5)) == pytest.approx(np.quantile(seen, [0.25, 0.75], 0), abs=0.06)
    assert found.sample(2000, seed=0).mean(0) == pytest.approx(seen.mean(0), abs=0.06)
    assert fit.score({"x": X, "y": y}) == pytest.approx(np.log(np.exp(log_likelihood(eta)).mean(0)), abs=0.03)
    assert vmp.sample_prior(fit.graph, 50, "y", seed=0).max() == 2 and "Censored" in fit.graph.to_dot()


@pytest.mark.parametrize("name", ["tobit", "ordered probits", "ordered logits"])
def test_under_a_gate(name):
    """With known parameters, the gate's posterior is exact."""
    factor, y, log_likelihood = LIKELIHOODS[name]
    g = vmp.FactorGraph()
    row, means = g.plate("row", 30), np.array([-0.5, 1.0])
    centre = g.add("centre", vmp.Normal(g.data("means", means, state := g.plate("state", 2)), sd=1e-5), state)
    g.add("y", factor(g, centre[g.add("z", vmp.Bernoulli(0.3), row)]), row, observed=y)
    logs = log_likelihood(means[:, None] * np.ones(30)).T + np.log([0.7, 0.3])
    fit = vmp.infer(g)
    assert fit["z"].probs == pytest.approx(special.softmax(logs, 1), abs=1e-4)
    assert fit.elbo == pytest.approx(special.logsumexp(logs, 1).sum(), abs=1e-3)


@pytest.mark.parametrize("name", ["tobit", "ordered probits"])
def test_minibatches_and_streams_come_near_the_whole_fit(name):
    factor, y, _ = LIKELIHOODS[name]
    g = regression(factor, y)
    whole, stream = vmp.infer(g), vmp.Stream(regression(factor, y[:15], X[:15]), over="row")
    stream.update({"x": X[15:], "y": y[15:]})
    for fit in (vmp.infer_stochastic(g, over="row", batch_size=15), stream.posterior()):
        assert (abs(fit["w"].mean - whole["w"].mean) < 0.5 * whole["w"].sd).all()


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (lambda g, f: vmp.Ordinal(probits=f, cutpoints=[0, 1, 1]), "must increase"),
        (lambda g, f: vmp.Ordinal(probits=f, cutpoints=[0, 1]), "3 at"),
        (lambda g, f: vmp.Ordinal(probits=f, cutpoints=0.0), "must be a vector"),
        (lambda g, f: vmp.Censored(vmp.Normal(f, sd=1)), "needs lower"),
        (lambda g, f: vmp.Censored(vmp.Normal(f, sd=1), lower=1, upper=0), "must be over"),
        (lambda g, f: vmp.Censored(vmp.Poisson(vmp.exp(f)), upper=2), "takes a Normal"),
    ],
)
def test_faults_are_named(factor, message):
    with pytest.raises((vmp.ModelError, vmp.DataError), match=message):
        regression(factor, LEVELS)


def test_censored_coordinates_with_a_gap():
    g, seen = vmp.FactorGraph(), np.where(np.arange(60).reshape(30, 2) == 0, np.nan, X)
    mean = g.add("mean", vmp.Normal(np.zeros(2), sd=3))
    g.add("y", vmp.Censored(vmp.Normal(mean, sd=1), lower=0), g.plate("row", 30), observed=seen)

    def log_joint(m):
        logs = np.where(seen <= 0, special.log_ndtr(-m[:, None]), stats.norm.logpdf(seen, m[:, None]))
        return prior(m) + np.nansum(logs, (1, 2))

    assert np.less(errors(vmp.infer(g, rule="ep"), ["mean"], posterior(log_joint, [0, 0], 2**13)), 0.01).all()
