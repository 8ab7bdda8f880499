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

MATRIX = "matrix"  # the one case whose result is tables of cells, not rows
RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
CHART = PAGE.with_suffix(".svg")
MARK = "<!-- Everything below is written by `python -m tests.benchmarks --write`. -->"
PACKAGES = {"numpy", "scipy", "numba", "bayespy", "scikit-learn", "hmmlearn", "statsmodels", "gensim", "tomotopy"}
PACKAGES |= {"numpyro", "cupy-cuda12x", "pyagrum", "trueskillthroughtime"}
# Other rows compare vmp with itself, with a limit, or with a floor such as pickle.
PEERS = ("BayesPy", "scikit-learn", "hmmlearn", "statsmodels", "gensim", "tomotopy", "NumPyro")
PEERS += ("pyAgrum", "trueskillthroughtime")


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
    results = _kept() | {
        case: {"machine": machine(), "rows": rows if case == MATRIX else [asdict(row) for row in rows]}
    }
    lines = (f"{json.dumps(name)}: {json.dumps(results[name], default=lambda x: x.item())}" for name in sorted(results))
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _table(rows):
    lines = ["| Work | Against | vmp | Other | Ratio | Target | Goal | Notes |", "|---|---|--:|--:|--:|--:|--:|---|"]
    for row in rows:
        fault = f"**{shortfall(row).capitalize()}.** " if shortfall(row) else ""
        note = row.note and row.note[0].upper() + row.note[1:].removesuffix(".") + "."
        amounts = _amount(row.ours, row.unit), _amount(row.theirs, row.unit)
        cells = row.work, row.peer, *amounts, _ratio(row), _times(row.required), _times(row.goal), fault + note
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _matrix(table):
    names = list(next(iter(table.values())))
    lines = [["Model", *names], ["---", *["--:"] * len(names)]]
    lines += [[f"`{model}`", *(text.replace("*", "\\*") for text in cells.values())] for model, cells in table.items()]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _draw(rows):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 0.9 + 0.24 * len(rows)))
    axes, places, ratios = figure.subplots(), range(len(rows)), [row.ratio for row in rows]
    colours = ["#c8553d" if shortfall(row) else "#2a6f97" for row in rows]
    bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [_ratio(row) for row in rows], padding=3, fontsize=8)
    axes.set_yticks(places, [f"{row.work} · {row.peer}" for row in rows], fontsize=8)
    axes.set(xscale="log", xlim=(min(1, *ratios) / 3, max(1, *ratios) * 3), ylim=(len(rows), -1))
    axes.set_xlabel("The other's time over vmp's. Red falls short.")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "vmp"}):
        figure.savefig(CHART, bbox_inches="tight", metadata={"Date": None})


def write_page(cases):
    kept = _kept()
    results = {case: [Row(**row) for row in kept[case]["rows"]] for case in cases if case in kept and case != MATRIX}
    rows = [row for case_rows in results.values() for row in case_rows]
    parts = [PAGE.read_text().split(MARK)[0] + MARK]
    if timed := [row for row in rows if row.unit == "s" and row.peer.startswith(PEERS) and row.required is not None]:
        _draw(timed)
        parts += ["## Overview", f"![Each time against a peer that has a target, as a ratio]({CHART.name})"]

    short = [f"- {row.work}, against {row.peer}: {_ratio(row)}, {shortfall(row)}." for row in rows if shortfall(row)]
    short += [f"- `{case}` has no result." for case in cases if not kept.get(case, {}).get("rows")]
    parts += ["## Where vmp falls short", "\n".join(short) or "Every row meets its target."]

    for topic in dict.fromkeys(case.split(".")[0] for case in results):
        if own := [row for case in results if case.startswith(f"{topic}.") for row in results[case]]:
            title = topic.replace("_", " ").capitalize()
            parts += [f"## {title}", f"`python -m tests.benchmarks {topic}`", _table(own)]

    if tables := kept.get(MATRIX, {}).get("rows"):
        parts += ["## Every model through every interface", f"`python -m tests.benchmarks {MATRIX}`"]
        parts += [
            part for title, table in tables.items() for part in (f"### {title[0].upper()}{title[1:]}", _matrix(table))
        ]

    machines = {}
    for case in filter(kept.get, cases):
        machines.setdefault(kept[case]["machine"], []).append(f"`{case}`")
    parts.append("## Hardware and versions")
    for place, name in enumerate(sorted(machines, key=lambda name: -len(machines[name]))):
        parts.append(f"For {', '.join(machines[name])}: {name}" if place else name)
    PAGE.write_text("\n\n".join(parts) + "\n")
