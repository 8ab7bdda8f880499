"""The latest results of each case, and the page that is written from them."""

import json
import os
import platform
import re
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

import vmp

from .harness import Row

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
MARK, END = "<!-- From here, `python -m tests.benchmarks --write` writes the page. -->", "<!-- To here. -->"
# Other rows compare vmp with itself, with a limit, or with a floor such as pickle.
PEERS = ("BayesPy", "scikit-learn", "hmmlearn", "statsmodels", "gensim", "tomotopy", "NumPyro", "pyAgrum", "glum")
PEERS += ("trueskillthroughtime", "GPBoost", "StepMix", "lifelines", "cmfrec", "Surprise", "myFM", "PGMax")
PACKAGES = {"numpy", "scipy", "numba", "cupy-cuda12x", "scikit-surprise", *map(str.lower, PEERS)}
OTHER_WORK = {
    "Hierarchical models, to MCMC's accuracy": "conditioning",
    "Regressions from a formula, over 10,000 rows": "regression",
    "Structural time series, over 10,000 steps": "structured_effects.long_series",
    "Sparse designs and large crossed effects": "designs.sparse_matrix designs.crossed",
    "Bayes nets: 1,000 cases": "networks.many_cases",
    "Bayes nets: new evidence": "networks.new_evidence",
    "Skills through time": "propagation",
    "A sweep of a large mixture, or of LDA": "mixtures.sweep mixtures.sweep_other_shapes "
    "topics.sweep topics.sweep_other_shape",
    "A sweep of a small mixture, or of PCA": "mixtures.small_sweep "
    "linear_models.pca_sweep linear_models.pca_missing_sweep",
    "A sweep of a chain or a grid": "chains.hmm_sweep chains.hmm_sweep_short_sequences chains.hmm_sweep_other_shape "
    "chains.dynamical_sweep chains.dynamical_sweep_other_shape fields",
    "Prediction": "prediction",
}


def _figure(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _amount(value, unit):
    return f"{_figure(1e3 * value)} ms" if unit == "s" and value < 1 else f"{_figure(value)} {unit}".strip()


def _times(ratio):
    return "" if ratio is None else f"{_figure(ratio)}×"


def _ratio(row):
    return _times(row.ratio) if row.peer_finished else f"over {_times(row.ratio)}"


def shortfall(row):
    """What is wrong with a row, if anything."""
    faults = [] if row.as_good else ["worse answer"]
    if row.required is not None and row.ratio < row.required:
        faults.append("target missed")
    if row.ratio < 1 and row.peer.startswith(PEERS) and row.peer_finished:
        faults.append("peer wins")
    return ", ".join(faults)


def line(row):
    target = "" if row.required is None else f" (target {_times(row.required)})"
    parts = f"{row.work}: {_amount(row.ours, row.unit)}", f"{row.peer}: {_amount(row.theirs, row.unit)}"
    return " | ".join(filter(None, [*parts, _ratio(row) + target, shortfall(row).upper(), row.note]))


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    blas = {f"{x['internal_api']} ({x.get('architecture')})" for x in threadpool_info() if x["user_api"] == "blas"}
    versions = {f"{x.name} {x.version}" for x in metadata.distributions() if x.name.lower() in PACKAGES}
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, {platform.system()}, "
        f"{', '.join(sorted(blas))}. vmp {vmp.__version__}, Python {platform.python_version()}, "
        f"{', '.join(sorted(versions))}."
    )


def _kept():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def keep(case, rows):
    results = _kept() | {case: {"machine": machine(), "rows": [asdict(row) for row in rows]}}
    lines = (f"{json.dumps(name)}: {json.dumps(results[name], default=lambda x: x.item())}" for name in sorted(results))
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def rows_of(*names):
    """The kept rows of these topics or cases."""
    chosen = (kept for case, kept in _kept().items() if {case, case.split(".")[0]} & set(names))
    return [Row(**row) for kept in chosen for row in kept["rows"]]


def _markdown(header, alignment, lines):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, alignment, *lines))


def _races(rows):
    def cells(row):
        times = _amount(row.ours, row.unit), _amount(row.theirs, row.unit)
        ratio = _ratio(row) + " †" * (row.ratio < row.required)
        return row.work, row.peer, *times, ratio, row.note + " ‡" * (not row.as_good)

    header = "Work", "Rival", "vmp", "Rival", "Ratio", "Held-out score, ours first"
    return _markdown(header, ["---", "---", "--:", "--:", "--:", "---"], map(cells, rows))


def _ranges():
    def cells(work, names):
        rows = [row for row in rows_of(*names) if row.unit == "s" and row.peer.startswith(PEERS)]
        peers = dict.fromkeys(next(filter(row.peer.startswith, PEERS)) for row in rows)
        span = dict.fromkeys(_figure(end(row.ratio for row in rows)) for end in (min, max))
        missed = sum(bool(shortfall(row)) for row in rows)
        return work, ", ".join(peers), " to ".join(span) + "×", f"{missed} of {len(rows)}", f"`{names[0]}`"

    lines = (cells(work, names.split()) for work, names in OTHER_WORK.items())
    return _markdown(
        ["Work", "Against", "Ratio", "Rows short of a target", "Run"], ["---", "---", "--:", "--:", "---"], lines
    )


def write_page(cases):
    real = [case for case in cases if case.startswith("real.")]
    tuned, unseen = ([row for case in real if ("unseen" in case) == x for row in rows_of(case)] for x in (False, True))
    head, rest = PAGE.read_text(encoding="utf-8").split(MARK)
    parts = [head + MARK, "## Real data that played no part in tuning", _races(unseen)]
    parts += ["## Real data that vmp was tuned on", _races(tuned), "## Other work", _ranges()]
    parts += ["## Method", _kept()[real[0]]["machine"], END + rest.split(END)[1]]
    PAGE.write_text("\n\n".join(parts), encoding="utf-8")
