"""Every answer of a conditioned fit comes from one posterior, which for these models is known in closed form."""

import pickle

import numpy as np
import pytest
from scipy import stats

import vmp

from . import graphs, problems

Y = np.array([4.1, 7.3, 5.2, 9.0, 3.3, 6.4])


@pytest.fixture(scope="module")
def normal():
    """With a flat mean and a precision of density 1 / precision, the posterior and the predictive are Student's t."""
    g = vmp.FactorGraph()
    mean, precision = g.add("mean", vmp.Normal(0, sd=1e4)), g.add("precision", vmp.Gamma(1e-8, rate=1e-8))
    g.add("y", vmp.Normal(mean, precision=precision), g.plate("row", 6), observed=Y)
    return vmp.infer(g)


MEAN = stats.t(5, Y.mean(), Y.std(ddof=1) / 6**0.5)
PRECISION = stats.gamma(2.5, scale=2 / (6 * Y.var()))
NEXT = stats.t(5, Y.mean(), Y.std(ddof=1) * (7 / 6) ** 0.5)


@pytest.mark.parametrize(("name", "exact"), [("mean", MEAN), ("precision", PRECISION)])
def test_marginals_samples_and_the_summary_are_exact(normal, name, exact):
    marginal, row = normal[name], normal.summary().to_pandas().loc[name]
    assert np.allclose([marginal.mean, marginal.sd], [exact.mean(), exact.std()], rtol=0.01)
    assert np.allclose(marginal.interval(0.95), exact.interval(0.95), rtol=0.005)
    assert np.allclose(marginal.interval(0.999), exact.interval(0.999), rtol=0.03, atol=0.03 * (name == "mean"))
    assert np.allclose([row["mean"], row.sd, row.lower, row.upper], [marginal.mean, marginal.sd, *marginal.interval()])
    at = exact.ppf([0.02, 0.3, 0.6, 0.97])
    assert np.allclose(marginal.log_density(at), exact.logpdf(at), atol=0.03)
    for draws in (marginal.sample(4000, seed=0), normal.sample(4000, seed=1)[name]):
        assert stats.kstest(draws, exact.cdf).pvalue > 0.001


def test_samples_keep_the_dependence(normal):
    mean, precision = normal.sample(20_000, ["mean", "precision"], seed=0)
    scores = (mean - Y.mean()) * np.sqrt(6 * precision)
    assert abs(scores[precision < np.quantile(precision, 0.3)].std() - 1) < 0.06
    assert abs(scores[precision > np.quantile(precision, 0.7)].std() - 1) < 0.06
    assert np.allclose(normal[normal.graph["mean"] * 2].sd, 2 * MEAN.std(), rtol=0.05)


def test_predictions_and_scores_are_exact(normal):
    prediction, new = normal.predict("y", {"row": vmp.Plate(2)}), np.array([1.0, 12.0])
    assert np.allclose(prediction.sd, NEXT.std(), rtol=0.01)
    assert np.allclose(np.transpose(prediction.interval()), NEXT.interval(0.95), atol=0.02)
    assert np.allclose(normal.score({"y": new}), NEXT.logpdf(new), atol=0.005)
    assert np.allclose(prediction.log_density(new), NEXT.logpdf(new), atol=0.005)
    assert abs(np.corrcoef(prediction.sample(20_000, seed=0).T)[0, 1] - 1 / 7) < 0.04


def test_covariances_are_the_mixtures():
    fit = graphs.fitted("eight_schools")
    response, draws = (
        fit.linear_response("beta", "school_effect"),
        fit.sample(20_000, ["beta", "school_effect"], seed=1),
    )
    assert np.allclose(response["school_effect"].sd, fit["school_effect"].sd)
    assert np.allclose(response.matrix, np.cov(np.hstack(draws).T), rtol=0.1, atol=0.6)
    assert np.allclose(response.between("beta", "school_effect"), response.matrix[:1, 1:])


def test_the_elbo_stays_a_bound_and_the_check_approves(normal):
    assert normal.elbo == normal.trace[-1] < normal.log_evidence
    check = normal.psis()
    assert check.verdict == "good" and abs(check.log_evidence - normal.log_evidence) < 1e-6
    assert normal.approximation["precision"].form.startswith("conditioned on")


def test_a_forecast_and_a_chains_covariance_average_over_the_spreads():
    y = problems.nile()[:15]
    fit = vmp.infer(graphs.local_level(y))
    longer = vmp.infer(graphs.local_level(np.r_[y, [np.nan] * 3]))
    forecast, gaps = fit.forecast("y", 3), longer.predict("y")
    assert np.allclose(forecast.sd, gaps.sd[-3:], rtol=0.01)
    assert np.allclose(forecast.interval(), np.array(gaps.interval())[:, -3:], rtol=0.005)
    assert np.allclose(forecast.sample(8000, seed=0).std(0), forecast.sd, rtol=0.05)
    paths = fit["level"].sample(8000, seed=0)
    assert np.isclose(fit["level"].pairwise[10], np.cov(paths[:, 9], paths[:, 10])[0, 1], rtol=0.1)


@pytest.fixture(scope="module", params=["sleepstudy", "bacteria"])
def grouped(request):
    return graphs.fitted(request.param)


@pytest.mark.parametrize(
    ("grouped", "how"),
    [("sleepstudy", "file"), ("bacteria", "file without data"), ("bacteria", "pickle")],
    indirect=["grouped"],
)
def test_a_saved_fit_gives_the_same_answers(grouped, how, tmp_path):
    if how == "pickle":
        loaded = pickle.loads(pickle.dumps(grouped))
    else:
        grouped.save(tmp_path / "fit.vmp", data=how == "file")
        loaded = pickle.loads(pickle.dumps(vmp.load(tmp_path / "fit.vmp")))
    assert (loaded.elbo, loaded.log_evidence) == (grouped.elbo, grouped.log_evidence)
    assert str(loaded.approximation.choices[0]) == str(grouped.approximation.choices[0])
    for name in ("beta", grouped.mixture.names[0]):
        assert np.allclose(loaded[name].interval(), grouped[name].interval())
    new = {name: node.values[:3] for name, node in grouped.graph.nodes.items() if hasattr(node, "values")}
    assert np.allclose(loaded.predict("y", new).sd, grouped.predict("y", new).sd)


def test_pictures_and_arviz_show_the_same_posterior(grouped, tmp_path):
    pytest.importorskip("matplotlib").use("Agg")
    for name in ("beta", grouped.mixture.names[0]):
        x, density = vmp.viz.plot_density(grouped[name]).lines[0].get_data()
        lower, upper = (end.flat[0] for end in grouped[name].interval(0.8))
        assert abs((density * ((lower < x) & (x < upper))).sum() * (x[1] - x[0]) - 0.8) < 0.05
    exported = grouped.to_arviz(draws=4000).posterior["beta"].values[0]
    assert np.allclose(exported.std(0), grouped["beta"].sd, rtol=0.05)
