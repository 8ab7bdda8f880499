"""No training value or row label gets into a report, a picture or a file without the data."""

import io
import json
import re
import zipfile

import numpy as np
import pandas as pd
import pytest

import vmp

pytestmark = pytest.mark.filterwarnings("ignore::vmp.ConvergenceWarning")
ROWS = [f"secret{i}" for i in range(14)]
VALUES = np.random.default_rng(0).normal(5000, 900, (14, 3))
TABLE = pd.DataFrame(VALUES, ROWS, ["age", "pay", "rent"])
GAPPY = TABLE.mask(np.eye(14, 3, -5, dtype=bool))
COUNTS = (TABLE // 1000).astype(int)


def denoising():
    g = vmp.FactorGraph()
    row = g.plate("row", ROWS)
    level = g.add("level", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1e4)), sd=900), row)
    g.add("y", vmp.Normal(level, sd=0.3), row, observed=VALUES[:, 0])
    return g


def walk():
    g = vmp.FactorGraph()
    day = g.plate("day", ROWS)
    level = g.chain("level", vmp.Normal(0, sd=1e4), lambda before: vmp.Normal(before, sd=900), day)
    g.add("y", vmp.Normal(level, sd=0.3), day, observed=GAPPY["age"].to_numpy())
    return g


MODELS = {
    "mixture": lambda: vmp.models.gaussian_mixture(GAPPY, 2, spread=1),
    "pca": lambda: vmp.models.pca(GAPPY, 2),
    "hmm": lambda: vmp.models.hmm(TABLE, 2),
    "lda": lambda: vmp.models.lda(COUNTS, 2),
    "poisson": lambda: vmp.models.poisson_factorization(COUNTS, 2),
    "denoising": denoising,
    "walk": walk,
}


def fitted(model):
    return vmp.infer(MODELS[model](), max_sweeps=3, restarts=1, moves=False)


@pytest.mark.parametrize("model", MODELS)
def test_a_file_without_data_has_no_row_label_or_value(model, tmp_path):
    fitted(model).save(tmp_path / "fit.vmp", data=False)
    with zipfile.ZipFile(tmp_path / "fit.vmp") as archive:
        text, *members = map(archive.read, archive.namelist())
    text = text.decode() + str([np.load(io.BytesIO(member)).tolist() for member in members])
    assert "secret" not in text and not [x for x in VALUES.flat if str(x)[:13] in text]
    assert "rent" in text or model in ("denoising", "walk")  # new tables are matched by their columns
    assert vmp.load(tmp_path / "fit.vmp").sweeps > 0


@pytest.mark.parametrize("model", ["mixture", "lda", "denoising"])
def test_a_report_has_no_row_label_or_value(model, tmp_path):
    page = fitted(model).report(tmp_path / "report.html").read_text("utf-8")
    assert "secret" not in page and not leaked(page)


def leaked(page):
    """The values that a table prints. A row that names a column is held against that column's values alone."""
    rows = [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr><td>.*?</tr>", page)]
    rows += [
        row for more in re.findall('<script type="application/json">(.*?)</script>', page) for row in json.loads(more)
    ]
    found = []
    for name, *cells in rows:
        values = TABLE[[x for x in TABLE if x in name] or list(TABLE)].to_numpy().ravel()
        numbers = [float(x.replace(",", "")) for x in cells if re.fullmatch(r"[\d,.]+", x)]
        found += [value for value in values for number in numbers if abs(number - value) < 1]
    return found


def test_a_report_leaves_out_a_component_that_is_one_row(tmp_path):
    X = np.r_[np.random.default_rng(0).normal(size=(40, 2)), [[731.41, 652.27]]]
    fit = vmp.infer(vmp.models.gaussian_mixture(X, 2))
    own = f"<td>mean[{fit['mean'].mean[:, 0].argmax()}, 0]</td>"
    assert own not in fit.report(tmp_path / "report.html").read_text("utf-8")
    assert own in fit.report(tmp_path / "report.html", rows=True).read_text("utf-8")


def test_rows_are_shown_or_kept_when_asked_for(tmp_path):
    fit = fitted("denoising")
    assert "secret" not in fit.draw().svg
    page = vmp.viz.report(fit, tmp_path / "report.html", rows=True).read_text("utf-8")
    assert "<td>level[secret3]</td>" in page and set(leaked(page)) >= set(VALUES[:, 0])
    fit.save(tmp_path / "fit.vmp", data=["y"])
    assert list(vmp.load(tmp_path / "fit.vmp").graph["row"].labels) == ROWS


def test_groups_keep_their_labels_also_with_data_of_their_own(tmp_path):
    g = vmp.FactorGraph()
    clinic, row = g.plate("clinic", [3, 2, 1]), g.plate("row", ROWS)
    effect = g.add("effect", vmp.Normal(g.data("size", [1.0, 2.0, 3.0], clinic), sd=1e4), clinic)
    g.add("y", vmp.Normal(effect[g.data("where", [1, 2] * 7, row)], sd=900), row, observed=VALUES[:, 0])
    fit = vmp.infer(g)
    fit.save(tmp_path / "fit.vmp", data=False)
    loaded = vmp.load(tmp_path / "fit.vmp")
    assert loaded.graph["row"].labels is None
    np.testing.assert_allclose(loaded.predict("y", {"where": [1, 2]}).mean, fit["effect"].mean[[2, 1]])
