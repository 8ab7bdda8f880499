"""Runs every ready-made model through every interface: `python -m tests.benchmarks.matrix [models] [--shapes ...]`.

Prints each cell's seconds, with the refusals and crashes. A star marks a run that did not converge.
The first cell to use a kernel includes its compilation.
"""

import argparse
import gc
import importlib.util
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.special import expit

import vmp
from vmp import models

from .datasets import blobs, corpus

CAP = 20  # seconds for a cell
# Rows, columns, and components (or states, topics, rank, groups).
SHAPES = {
    "tiny": (6, 2, 2),
    "usual": (2_000, 5, 4),
    "tenfold": (20_000, 5, 4),
    "narrow": (2_000, 1, 2),
    "wide": (100, 200, 2),
    "many": (2_000, 2, 500),
}


@dataclass
class Problem:
    """`over` is the plate to split. `inputs` and `outputs` are new data, and the first output is predicted."""

    build: Callable
    over: str
    outputs: dict
    inputs: dict = field(default_factory=dict)

    @property
    def is_series(self):
        return self.over == "time"


def _mixture(model, **options):
    def problem(rng, n, d, k):
        X = blobs(n, d, min(k, 20))
        return Problem(lambda: model(X, k, **options), "point", {"x": X})

    return problem


def _factors(model):
    def problem(rng, n, d, k):
        X = rng.normal(size=(n, 2)) @ rng.normal(size=(2, d)) + 0.5 * rng.normal(size=(n, d))
        return Problem(lambda: model(X, k), "row", {"x": X})

    return problem


def _series(rng, n, d, k):
    """Values (n, d) that switch between levels, in sequences of about 100 steps."""
    levels = 3 * rng.normal(size=(min(k, 20), d))
    path = rng.integers(len(levels), size=n + 1)[np.cumsum(rng.random(n) < 0.1)]
    return levels[path] + rng.normal(size=(n, d)), [len(part) for part in np.array_split(path, 2 + n // 100)]


def _sequences(name, model):
    def problem(rng, n, d, k):
        Y, lengths = _series(rng, n, d, k)
        Y = Y[:, 0] if model is models.local_level else Y
        arguments = (Y,) if model is models.local_level else (Y, k)
        new = {"time": vmp.Plate(n, lengths=lengths)}
        return Problem(lambda: model(*arguments, lengths=lengths), "time", {name: Y}, new)

    return problem


def _regression(model, respond, grouped=False):
    def problem(rng, n, d, k):
        X, group = rng.normal(size=(n, d)), np.arange(n) % k
        y = respond(rng, X @ rng.normal(size=d) / np.sqrt(d) + grouped * 0.5 * rng.normal(size=k)[group], k)
        groups = {"groups": {"group": group}} if grouped else {}
        return Problem(lambda: model(X, y, **groups), "row", {"y": y}, {"X": X} | groups.get("groups", {}))

    return problem


def _real(rng, mean, k):
    return mean + rng.normal(size=mean.shape)


def _binary(rng, logits, k):
    return 1.0 * (rng.random(logits.shape) < expit(logits))


def _classes(rng, score, k):
    return np.argsort(np.argsort(_real(rng, score, k))) * k // len(score)


def _lda(rng, n, d, k):
    counts = corpus(n, 100 * d, min(k, 20), 30)
    new = models.lda_data(counts)
    return Problem(lambda: models.lda(counts, k), "documents", {"word": new.pop("word")}, new)


def _poisson_factorization(rng, n, d, k):
    counts = sparse.csr_array(corpus(n, 100 * d, min(k, 20), 30))
    return Problem(lambda: models.poisson_factorization(counts, k), "row", {"count": counts})


def _matrix_factorization(rng, n, d, k):
    user, item = np.arange(10 * n) % n, np.arange(10 * n) % (10 * d)
    rng.shuffle(item)
    rating = _real(rng, (rng.normal(size=(n, 2))[user] * rng.normal(size=(10 * d, 2))[item]).sum(1), k)
    new = {"user": user, "item": item}
    return Problem(lambda: models.matrix_factorization(user, item, rating, k), "pair", {"rating": rating}, new)


def _irt(rng, n, d, k):
    answers = _binary(rng, rng.normal(size=(n, 1)) + rng.normal(size=d), k)
    return Problem(lambda: models.irt(answers), "person", {"answer": answers})


def _noisy(rng, labels, k):
    return np.where(rng.random(labels.shape) < 0.8, labels, rng.integers(k, size=labels.shape))


def _latent_class(rng, n, d, k):
    answers = _noisy(rng, rng.integers(3, size=(min(k, 20), d))[rng.integers(min(k, 20), size=n)], 3)
    return Problem(lambda: models.latent_class(answers, k), "respondent", {"answer": answers})


def _dawid_skene(rng, n, d, k):
    item, rater = np.arange(3 * n) % n, rng.integers(d, size=3 * n)
    label = np.unique(_noisy(rng, item % k, k), return_inverse=True)[1]
    new = {"item": item, "rater": rater}
    return Problem(lambda: models.dawid_skene(item, rater, label), "rating", {"label": label}, new)


def _markov_random_field(rng, n, d, k):
    network, evidence = nx.gnm_random_graph(n, 2 * n, seed=0), rng.normal(size=(n, k))
    return Problem(lambda: models.markov_random_field(network, evidence), "node", {})


def _stochastic_block_model(rng, n, d, k):
    """It has about 10 n pairs of nodes."""
    network = nx.planted_partition_graph(2, int(np.sqrt(5 * n)), 0.5, 0.1, seed=0)
    source, target = np.triu_indices(len(network), 1)
    links, new = {"link": nx.to_numpy_array(network)[source, target]}, {"source": source, "target": target}
    return Problem(lambda: models.stochastic_block_model(network, k), "pair", links, new)


def _formula(family, respond, left="y", terms="(1 | group)", **options):
    def problem(rng, n, d, k):
        X, group = rng.normal(size=(n, d)), np.arange(n) % k
        table = {f"x{i}": x for i, x in enumerate(X.T)}
        formula = f"{left} ~ {' + '.join(table)} + {terms}"
        y = respond(rng, X @ rng.normal(size=d) / np.sqrt(d) + 0.5 * rng.normal(size=k)[group], 4)
        table |= {"group": group, "seen": rng.random(n) < 0.7, "age": rng.random(n)}
        build = partial(models.regression, formula, table | {"y": y}, family, **options)
        return Problem(build, "row", {"y": y}, table)

    return problem


def _counts(rng, eta, k):
    return rng.negative_binomial(3, 3 / (3 + np.exp(eta + 1)))


def _bym2(rng, n, d, k):
    side, X = int(np.sqrt(n)) + 1, rng.normal(size=(n, d))
    network, area = nx.convert_node_labels_to_integers(nx.grid_2d_graph(side, side)), np.arange(n)
    y = rng.poisson(np.exp(1 + 0.3 * X[:, 0] + np.sin(area // side / 5) + 0.2 * rng.normal(size=n)))
    return Problem(lambda: models.bym2(y, network, X, area=area), "row", {"y": y}, {"X": X, "area": area})


def _submodels(rng, n, d, k):
    X = rng.normal(size=(n, d))
    y = _real(rng, X[:, 0] / np.sqrt(n), k)

    def build():
        g = vmp.FactorGraph()
        row, matters = g.plate("row", n), g.add("matters", vmp.Bernoulli(0.5))
        x, precision = g.data("X", X, row), g.add("precision", vmp.Gamma(1, rate=1))
        with g.when(matters, 1):
            weights = g.add("weights", vmp.Normal(np.zeros(d), sd=1))
            g.add("y", vmp.Normal(x @ weights, precision=precision), row, observed=y)
        with g.when(matters, 0):
            g.add("y", vmp.Normal(0, precision=precision), row, observed=y)
        return g

    return Problem(build, "row", {"y": y}, {"X": X})


def _structural(rng, n, d, k):
    y = np.cumsum(0.1 * rng.normal(size=n)) + np.sin(np.arange(n) * np.pi / 2) + rng.normal(size=n)
    return Problem(lambda: models.structural_time_series(y, seasons=[4]), "time", {"y": y})


def _skill_rating(rng, n, d, k):
    first, outcome = rng.integers(10 * k, size=n), rng.integers(-1, 2, size=n)
    second = (first + rng.integers(1, 10 * k, size=n)) % (10 * k)
    build = partial(models.skill_rating, first, second, outcome)
    return Problem(build, "game", {"outcome": outcome}, {"first": first, "second": second})


def _bayesian_network(rng, n, d, k):
    names = [f"node {i}" for i in range(d + 1)]
    table = {name: np.where(rng.random(n) < 0.1, np.nan, rng.integers(3, size=n)) for name in names}
    return Problem(lambda: models.bayesian_network(nx.path_graph(names, nx.DiGraph), table), "case", table)


PROBLEMS = {
    "regression": _formula("gaussian", _real),
    "regression, ordinal": _formula("ordinal", _classes),
    "regression, Weibull": _formula(
        "weibull", lambda rng, eta, k: np.exp(eta) * rng.weibull(2, len(eta)), "Surv(y, seen)"
    ),
    "regression, zero-inflated": _formula(
        "zero_inflated_poisson", lambda rng, eta, k: rng.poisson(np.exp(eta + 1)) * (rng.random(len(eta)) < 0.7)
    ),
    "regression, Student": _formula("student", lambda rng, eta, k: eta + rng.standard_t(4, len(eta))),
    "regression, negative binomial": _formula("negative_binomial", _counts),
    "regression, gamma": _formula("gamma", lambda rng, eta, k: rng.gamma(3, np.exp(eta) / 3)),
    "regression, beta": _formula("beta", lambda rng, eta, k: rng.beta(8 * expit(eta) + 1, 9 - 8 * expit(eta))),
    "regression, probit": _formula("probit", _binary),
    "regression, censored": _formula("gaussian", _real, censored=(-0.5, None)),
    "regression, noise": _formula("gaussian", _real, noise="~ x0"),
    "regression, slopes": _formula("gaussian", _real, terms="(1 + x0 | group)"),
    "regression, smooth": _formula("logistic", _binary, terms="s(age)"),
    "bym2": _bym2,
    "submodels": _submodels,
    "structural_time_series": _structural,
    "skill_rating": _skill_rating,
    "bayesian_network": _bayesian_network,
    "gaussian_mixture": _mixture(models.gaussian_mixture),
    "dirichlet_process_mixture": _mixture(models.dirichlet_process_mixture, covariance="diagonal"),
    "latent_class": _latent_class,
    "dawid_skene": _dawid_skene,
    "ard_regression": _regression(models.ard_regression, _real),
    "linear_mixed_model": _regression(models.linear_mixed_model, _real, grouped=True),
    "glm": _regression(models.glm, _binary, grouped=True),
    "softmax_regression": _regression(models.softmax_regression, _classes),
    "irt": _irt,
    "pca": _factors(models.pca),
    "factor_analysis": _factors(models.factor_analysis),
    "matrix_factorization": _matrix_factorization,
    "poisson_factorization": _poisson_factorization,
    "lda": _lda,
    "hmm": _sequences("x", models.hmm),
    "local_level": _sequences("y", models.local_level),
    "linear_dynamical_system": _sequences("y", models.linear_dynamical_system),
    "switching_linear_dynamical_system": _sequences("y", models.switching_linear_dynamical_system),
    "markov_random_field": _markov_random_field,
    "stochastic_block_model": _stochastic_block_model,
}

# Each takes the problem, the results of the cells before it, and a file's path.
CELLS = {
    "build": lambda p, got, path: p.build(),
    "2 sweeps": lambda p, got, path: vmp.infer(got["build"], restarts=1, max_sweeps=2),
    "default": lambda p, got, path: vmp.infer(got["build"]),
    "random": lambda p, got, path: vmp.infer(got["build"], "random", restarts=1, max_sweeps=10),
    "residual": lambda p, got, path: vmp.infer(got["build"], "residual", restarts=1, max_sweeps=10),
    "stochastic": lambda p, got, path: vmp.infer_stochastic(got["build"], p.over, epochs=1),
    "stream": lambda p, got, path: vmp.Stream(got["build"], p.over).update(p.inputs | p.outputs).posterior(),
    "sd": lambda p, got, path: [getattr(_fit(got)[name], "sd", None) for name in _fit(got)],
    "summary": lambda p, got, path: str(_fit(got).summary()),
    "predict": lambda p, got, path: _read(_fit(got).predict(_target(p, got), p.inputs or None)),
    "interval": lambda p, got, path: got["predict"].interval(),
    "forecast": lambda p, got, path: p.is_series and _read(_fit(got).forecast(_target(p, got), 20)).interval(),
    "score": lambda p, got, path: _fit(got).score(p.inputs | p.outputs),
    "sample": lambda p, got, path: _fit(got).sample(100, seed=0),
    "check": lambda p, got, path: _fit(got).check(),
    "psis": lambda p, got, path: _fit(got).psis(),
    "loo": lambda p, got, path: _fit(got).loo(),
    "arviz": lambda p, got, path: bool(importlib.util.find_spec("arviz")) and _fit(got).to_arviz(draws=100),
    "save": lambda p, got, path: _fit(got).save(path),
    "load": lambda p, got, path: (got["save"], vmp.load(path)),
    "draw": lambda p, got, path: _fit(got).draw().svg,
    "report": lambda p, got, path: _fit(got).report(path.with_suffix(".html")),
}
NEEDS = {"load": "save", "interval": "predict"}
CLOCKS = {
    "wall": (time.perf_counter, signal.ITIMER_REAL, signal.SIGALRM),
    "cpu": (time.process_time, signal.ITIMER_PROF, signal.SIGPROF),
}


def _read(prediction):
    """It is lazy, and keeps what was read."""
    np.asarray(prediction.mean)
    return prediction


def _fit(got):
    return got.get("default") or got["2 sweeps"]


def _target(problem, got):
    return next(iter(problem.outputs or _fit(got)))


class OutOfTime(BaseException):
    pass


def _out_of_time(_, frame):
    """An import, a compilation or a callback must not be cut short. The timer comes round again."""
    callers = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    if not any(name.startswith(("numba", "importlib", "weakref")) for name in callers):
        raise OutOfTime


class Missing(Exception):
    """A cell needs the result of one that failed."""


class Results(dict):
    def __missing__(self, name):
        raise Missing


def run_cell(name, problem, got, path, cap, clock):
    """What to print in the cell, and a note if it failed."""
    now, timer, alarm = CLOCKS[clock]
    signal.signal(alarm, _out_of_time)
    began = now()
    try:
        signal.setitimer(timer, cap, cap)
        try:
            got[name] = CELLS[name](problem, got, path)
        finally:
            signal.setitimer(timer, 0)
    except Missing:
        return "", None
    except OutOfTime:
        return f">{cap:g}", None
    except (vmp.ModelError, vmp.DataError) as error:
        return "refused", f"refused: {error}"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "CRASH", f"CRASH: {error!r} at {place.filename}:{place.lineno}"
    if got[name] is False:  # it does not apply
        return "", None
    return f"{now() - began:.2f}" + "*" * (name == "default" and not got[name].converged), None


def run(models=tuple(PROBLEMS), shapes=tuple(SHAPES), cells=tuple(CELLS), cap=CAP, memory=8, clock="wall"):
    """Prints the cells as it goes. Returns them by shape's title, model and cell."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory * 1e9),) * 2)
    warnings.simplefilter("error", RuntimeWarning)
    warnings.simplefilter("ignore", vmp.ConvergenceWarning)
    needed = {"build", "2 sweeps", *cells, *map(NEEDS.get, cells)}
    chosen, tables = [name for name in CELLS if name in needed], {}
    for shape in shapes:
        title = "{}: N {:,}, D {}, K {}".format(shape, *SHAPES[shape])
        print(f"\n{title:34}" + "".join(f"{name:>11}" for name in chosen), flush=True)
        for model in models:
            problem, got = PROBLEMS[model](np.random.default_rng(0), *SHAPES[shape]), Results()
            gc.collect()  # the last model's engines are cycles, and would count against this one's memory
            with tempfile.TemporaryDirectory() as folder:
                found = {name: run_cell(name, problem, got, Path(folder, "fit.vmp"), cap, clock) for name in chosen}
            notes = [f"    {name} {note}" for name, (_, note) in found.items() if note]
            print(f"{model:34}" + "".join(f"{text:>11}" for text, _ in found.values()), *notes, sep="\n", flush=True)
            tables.setdefault(title, {})[model] = {name: text for name, (text, _) in found.items()}
    return tables


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.matrix", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(PROBLEMS), help="all by default")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS), help="and those that they need")
    parser.add_argument("--cap", type=float, default=CAP, help="seconds for each cell")
    parser.add_argument("--memory", type=float, default=8, help="GB for the process")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    if unknown := set(options.models) - set(PROBLEMS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}.")
    return any("CRASH" in cells.values() for table in run(**vars(options)).values() for cells in table.values())


if __name__ == "__main__":
    sys.exit(main())
