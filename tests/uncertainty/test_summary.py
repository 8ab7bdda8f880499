"""The summary table: its numbers, its reasons, and its three forms."""

from html.parser import HTMLParser

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import stats

import vmp
from tests.scale import models as large
from tests.storage import models
from tests.storage.models import MODELS, graph_of, quietly, unfinished
from vmp.posterior.summary import choosing


@pytest.fixture(scope="module")
def fit():
    return vmp.infer(graph_of(models.mean_field_mixed), q="mean-field")


def test_the_default_sd_is_the_corrected_one(fit):
    frame = fit.summary(level=0.9).to_pandas()
    assert list(frame.index[:3]) == ["beta[0]", "beta[1]", "spread[0, 0]"] and not frame.note.any()
    for name in fit:
        rows = frame[frame.variable == name]
        expected = fit[name].mean, fit.linear_response(name).sd, fit[name].sd
        assert_allclose(rows[["mean", "sd", "q_sd"]].T, np.reshape(expected, (3, -1)), rtol=1e-6)
    row, noise = frame.loc["u[330, 1]"], frame.loc["noise"]
    assert row["mean"] == fit["u"].mean[3, 1] and row.sd > 1.5 * row.q_sd
    assert (row.lower, row.upper) == approx(stats.norm(row["mean"], row.sd).interval(0.9))
    gamma = stats.gamma((noise["mean"] / noise.sd) ** 2, scale=noise.sd**2 / noise["mean"])
    assert (noise.lower, noise.upper) == approx(gamma.interval(0.9))


@pytest.mark.parametrize("model", [models.counts, models.normal_gamma, models.regression])
def test_uncorrected_intervals_are_those_of_q(model):
    fit = unfinished(model)
    frame = fit.summary(correct=False).to_pandas()
    assert (frame.sd == frame.q_sd).all() and frame.note.str.contains("correct=False").all()
    for name in fit:
        rows = frame[frame.variable == name]
        assert_allclose(rows[["lower", "upper"]].T, np.reshape(fit[name].uncorrected.interval(), (2, -1)), rtol=1e-9)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_has_a_summary(model):
    summary = quietly(graph_of(model)).summary()
    frame = summary.to_pandas()
    assert all(any(x in note for x in ("discrete", "predicted", "stored")) for note in summary.notes.values())
    assert len(summary) == len(frame) > 0 and frame.index.is_unique and frame.index[0] in str(summary)
    assert (frame.lower <= frame.upper).all() and np.isfinite(frame.sd).all()


def test_discrete_variables_list_probabilities_and_gaps_list_only_what_is_missing():
    fit = unfinished(models.potts)
    assert fit.summary().to_pandas().loc["spin[2, 1]", "mean"] == fit["spin"].probs[2, 1]
    assert list(unfinished(models.gappy_walk).summary("x").to_pandas().index) == ["x[3]", "x[4]", "x[9]"]


def test_it_says_why_it_did_not_correct(monkeypatch):
    summary = vmp.Engine(graph_of(models.regression), init={"noise": 1e-3}, q="mean-field").posterior().summary()
    assert "not at an optimum" in summary.notes["w"] and "(1) Not corrected: the fit is not at" in str(summary)
    assert "corrected by linear response" not in str(summary)
    monkeypatch.setattr(choosing, "QUICK", 1e4)
    fit = vmp.infer(graph_of(models.mixed), q="mean-field")
    assert "correct=True" in fit.summary().notes["beta"] and not fit.summary(correct=True).notes


def test_a_stream_s_summary_notes_only_what_is_not_corrected(tmp_path):
    fit = vmp.Stream(large.mixture(200), over="row").update({"x": large.points(100, seed=1)}).posterior()
    fit.save(tmp_path / "fit.vmp")
    for one in (fit, vmp.load(tmp_path / "fit.vmp")):
        assert "mean" not in one.summary().notes
    fading = vmp.Stream(large.mixed(30), over="subject", half_life=50).posterior()
    assert "keeps no rows" in fading.summary().notes["beta"]


def test_large_variables_are_left_out_until_named():
    fit = quietly(graph_of(models.collapsed), q="mean-field")
    assert fit.summary().omitted == ["z"] and "fit.summary('z')" in str(fit.summary())
    named = fit.summary("z")
    assert len(named) == 2100 * 16 and len(str(named).splitlines()) < 20 and "33,590 more" in str(named)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_text_stays_text():
    g = vmp.FactorGraph()
    g.add("<script>&", vmp.Normal(1.7e9, sd=0.01), g.plate("p", ["<img src=x>", "日本語", "a\n\x1b[2J"]))
    g.add("<i>", vmp.Normal(0, sd=1), g.plate("many", 2000))
    summary = vmp.infer(g, q="mean-field").summary()
    page, lines = Page(summary._repr_html_()), str(summary).splitlines()
    assert page.tags.isdisjoint({"script", "img", "i"}) and "<script>&[<img src=x>]" in page.texts
    assert lines[4].startswith(r"<script>&[a\n\x1b[2J]") and " 1700000000.0000 " in lines[2]
    assert len(lines[3]) == len(lines[2]) - 3  # each of three characters is two columns wide


def test_nothing_to_list():
    g = vmp.FactorGraph()
    g.add("y", vmp.Normal(0, sd=1), observed=1.0)
    assert vmp.infer(g, q="mean-field").summary().to_pandas().empty
    mean = g.add("mean", vmp.Normal(0, sd=2))
    g.add("none", vmp.Normal(mean, sd=1), g.plate("empty", 0))
    assert vmp.infer(g, q="mean-field").summary().to_pandas().sd.to_dict() == {"mean": approx(2)}


def test_bad_options(fit):
    for options in ({"level": 95}, {"correct": "yes"}):
        with pytest.raises(vmp.ModelError, match=next(iter(options))):
            fit.summary(**options)
    with pytest.raises(vmp.ModelError, match="is observed"):
        fit.summary("y")
    with pytest.raises(vmp.ModelError, match="each as its own argument"):
        fit.summary(["beta", "u"])


def test_the_heading_says_how_many_starts_agreed():
    rng = np.random.default_rng(0)
    graph = vmp.models.gaussian_mixture(rng.normal(size=(200, 1)) + 12 * rng.integers(2, size=(200, 1)), 2)
    assert "reached by 3 of 3 starts" in str(vmp.infer(graph, restarts=3, q="mean-field").summary())
    assert "starts" not in str(vmp.infer(graph, restarts=1, q="mean-field").summary())
