"""Runs the benchmarks: `python -m tests.benchmarks [names]`. Each case has a process of its own."""

import argparse
import ast
import importlib
import multiprocessing
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import report


def discover():
    """Each case's name, `topic.case`, found without importing its peers."""
    for path in sorted(Path(__file__).parent.glob("bench_*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name.startswith("case_"):
                yield f"{path.stem.removeprefix('bench_')}.{node.name.removeprefix('case_')}"


def run_case(name):
    topic, case = name.split(".")
    module = importlib.import_module(f"{__package__}.bench_{topic}")
    warnings.simplefilter("ignore")  # peers that are stopped early say so
    rows = []
    for row in getattr(module, f"case_{case}")():
        print("  " + report.line(row), flush=True)
        rows.append(row)
    return rows


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="topics or topic.case; all by default")
    parser.add_argument("--list", action="store_true", help="list the cases")
    parser.add_argument("--write", action="store_true", help="keep the results, and rewrite docs/benchmarks.md")
    parser.add_argument("--no-run", action="store_true", help="print the results that are kept, and run nothing")
    options = parser.parse_args()

    cases = list(discover())
    if options.list:
        return print("\n".join(cases))
    if unknown := set(options.names) - {*cases, *(case.split(".")[0] for case in cases)}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}. See --list.")
    chosen = [case for case in cases if not options.names or {case, case.split(".")[0]} & set(options.names)]

    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["vmp", "numba", "scipy.stats", "sklearn.mixture"])  # imported once for all cases
    failed = []
    for name in chosen if options.no_run else []:
        print(name, *map(report.line, report.rows_of(name)), sep="\n  ")
    for name in [] if options.no_run else chosen:
        print(name, flush=True)
        began = time.perf_counter()
        try:
            # A new process cannot import this module as __main__, so it is given by its full name.
            runner = importlib.import_module(f"{__package__}.__main__").run_case
            with ProcessPoolExecutor(1, processes) as process:
                rows = process.submit(runner, name).result()
        except Exception:
            traceback.print_exc()
            failed.append(name)
            rows = []
        print(f"  ({time.perf_counter() - began:.0f} s)", flush=True)
        if options.write:
            report.keep(name, rows)
    if options.write:
        report.write_page(cases)
    return f"Failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
