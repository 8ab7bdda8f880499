"""Small streams whose last rows bring something new."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import vmp


def fed(graph, over, name, values, batch, **options):
    stream = vmp.Stream(graph, over, **options)
    for start in range(batch, len(values), batch):
        stream.update({name: values[start : start + batch]})
    return stream.posterior()


@pytest.mark.parametrize(("sizes", "batch"), [((200, 200, 60), 20), ((500, 300, 100), 100)])
def test_a_cluster_in_the_last_rows_is_found(sizes, batch):
    X = np.repeat([[0, 0], [8, 0], [0, 8]], sizes, axis=0) + np.random.default_rng(0).normal(size=(sum(sizes), 2))
    weights = fed(vmp.models.gaussian_mixture(X[:batch], 5), "point", "x", X, batch)["weights"].mean
    assert np.sort(weights)[-3:] == pytest.approx(np.sort(sizes) / len(X), abs=0.01)


def test_a_fading_stream_gains_clusters():
    centres = np.array([[0, 0], [8, 0], [0, 8]])
    X = np.repeat(centres, 500, axis=0) + np.random.default_rng(0).normal(size=(1500, 2))
    fit = fed(vmp.models.gaussian_mixture(X[:100], 6), "point", "x", X, 100, half_life=500)
    order = np.argsort(fit["weights"].mean)[-3:]
    assert fit["weights"].mean[order] == pytest.approx(np.array([1, 2, 4]) / 7, abs=0.01)
    assert fit["mean"].mean[order] == pytest.approx(centres, abs=0.2)


def test_a_late_class_that_differs_little_is_found():
    profiles, sizes = np.full((3, 10), 0.1), np.array([300, 300, 150])
    profiles[1, :4] = profiles[2, 2:5] = 0.9
    answers = 1 * (np.random.default_rng(0).random((750, 10)) < np.repeat(profiles, sizes, 0))
    weights = fed(vmp.models.latent_class(answers[:50], 3), "respondent", "answer", answers, 50)["weights"].mean
    assert np.sort(weights) == pytest.approx(np.sort(sizes) / 750, abs=0.04)


def test_labels_that_come_late_may_be_listed():
    labels, listed = np.repeat(list("abc"), [40, 20, 20]), list("abc")
    posterior = np.array([41, 21, 21]) / 83
    answers = labels[:, None]
    fit = fed(vmp.models.latent_class(answers[:40], 1, categories=listed), "respondent", "answer", answers, 40)
    assert fit["profile"].mean[0, 0] == pytest.approx(posterior)
    fit = fed(vmp.models.hmm(labels[:40], 1, emission="categorical", categories=listed), "time", "x", labels, 40)
    assert fit["profile"].mean[0] == pytest.approx(posterior)

    ratings = {"item": np.arange(80).repeat(3), "rater": np.tile(range(3), 80), "label": labels.repeat(3)}
    first, later = ({name: x[rows] for name, x in ratings.items()} for rows in (slice(120), slice(120, None)))
    with pytest.raises(vmp.DataError, match="classes= or categories="):
        vmp.Stream(vmp.models.dawid_skene(**first), "items").update(later)
    stream = vmp.Stream(vmp.models.dawid_skene(**first, classes=listed), "items").update(later)
    assert stream.posterior()["prevalence"].mean == pytest.approx(posterior, abs=0.002)
    with pytest.raises(vmp.ModelError, match="categories= lists"):
        vmp.models.hmm([0.1, 0.2], categories=listed)


def test_an_ordinal_response_may_come_in_order():
    table = pd.DataFrame({"y": pd.Categorical(np.repeat(range(4), [100, 50, 150, 100]), ordered=True)})
    stream = vmp.Stream(vmp.models.regression("y ~ 1", table[:80], "ordinal"), "row").update(table[80:])
    assert stream.posterior()["cutpoints"].mean == pytest.approx(special.logit([0.25, 0.375, 0.75]), abs=0.02)


def test_a_constraint_on_a_global_variable_counts_once(tmp_path):
    y = np.random.default_rng(0).normal(size=3000)
    g = vmp.FactorGraph()
    mean = g.add("mean", vmp.Normal(0, sd=100))
    g.factor("positive", vmp.Constraint(mean, low=0))
    g.add("y", vmp.Normal(mean, sd=1), g.plate("row", 100), observed=y[:100])
    stream = vmp.Stream(g, "row")
    for start in range(100, 3000, 100):
        stream.update({"y": y[start : start + 100]})
    stream.save(tmp_path / "stream.vmp")
    found, sd = vmp.Stream.load(tmp_path / "stream.vmp").posterior()["mean"], 3000**-0.5
    exact = stats.truncnorm(-y.mean() / sd, np.inf, y.mean(), sd)
    assert (found.mean, found.sd) == pytest.approx((exact.mean(), exact.std()), rel=0.01)
