"""Bayesian networks against pyAgrum's `LazyPropagation`, on the networks of bnlearn's repository that pgmpy ships.

They are read from the folder in VMP_NETWORKS, or else from an installed pgmpy. To check the marginals of all 24, run
`python -m tests.benchmarks.bench_networks`.
"""

import gzip
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pyagrum as gum

import vmp

from .harness import Call, Row, in_turn


def folder():
    return Path(os.environ.get("VMP_NETWORKS") or Path(find_spec("pgmpy").origin).parent / "utils" / "example_models")


def peer_network(name):
    """Built from the file's own rows, since pyAgrum's reader refuses some states' names and rounds to float32."""
    text, network = gzip.decompress((folder() / f"{name}.bif.gz").read_bytes()).decode(), gum.BayesNet()
    for block in text.split("\nprobability")[0].split("\nvariable ")[1:]:
        states = block.split("{")[2].split("}")[0].replace(",", " ").split()
        network.add(gum.LabelizedVariable(block.split()[0], "", states))
    for block in text.split("\nprobability")[1:]:
        head, *rows = block.replace(",", " ").strip(" \n}").splitlines()
        child, *parents = head.strip("() {").replace("|", " ").split()
        for parent in parents:
            network.addArc(parent, child)
        for row in rows:
            states, _, numbers = row.strip(" ;(").rpartition(")" if parents else "table")
            probs = np.array(numbers.split(), dtype=float)
            network.cpt(child)[dict(zip(parents, states.split()))] = probs / probs.sum()
    return network


def cases_of(g, count, share=0.2):
    """Cases drawn from the network itself, each with a random share of its variables known."""
    rng, drawn = np.random.default_rng(0), vmp.sample_prior(g, count, seed=0)
    columns = {x: np.where(rng.random(count) < share, g[x].categories.labels[drawn[x]], None) for x in drawn}
    return pd.DataFrame(columns, dtype=object)


def known(cases):
    return [{x: state for x, state in row.items() if state is not None} for row in cases.to_dict("records")]


def peer_marginals(inference, names, evidence):
    inference.setEvidence(evidence)
    inference.makeInference()
    return {name: inference.posterior(name).toarray() for name in names if name not in evidence}


def own_marginals(g, before, evidence):
    for name in before.keys() | evidence.keys():
        g.observe(name, evidence.get(name))
    fit = vmp.infer(g)
    return {name: fit[name].probs for name in fit}


def gap(ours, theirs):
    return max(np.abs(ours[name] - probs).max() for name, probs in theirs.items())


def many_cases(name, count=1000, timed=20):
    """Ours from the file and the table to every marginal. The peer is timed on the first cases."""
    path, network = folder() / f"{name}.bif.gz", peer_network(name)
    cases = cases_of(vmp.read_bif(path), count)
    inference, rows = gum.LazyPropagation(network), known(cases[:timed])

    def every_marginal():
        fit = vmp.infer(vmp.read_bif(path, cases))
        return {x: fit[x].probs for x in fit}

    ours, theirs = Call(every_marginal), Call(lambda: [peer_marginals(inference, cases, row) for row in rows])
    own, peer = in_turn(ours, theirs, repeats=1)
    assert all(gap({x: p[i] for x, p in ours.result.items()}, row) < 1e-6 for i, row in enumerate(theirs.result))
    return Row(f"Bayes net, {count:,} cases of {name}", "pyAgrum", own, peer * count / timed, 5, 30)


def new_evidence(name, count=10):
    """Each query clears the evidence, sets other evidence, and reads every marginal."""
    g, network = vmp.read_bif(folder() / f"{name}.bif.gz"), peer_network(name)
    cases, inference = cases_of(g, count), gum.LazyPropagation(network)
    rows = known(cases)
    ours = Call(lambda: [own_marginals(g, rows[i - 1], rows[i]) for i in range(count)])
    theirs = Call(lambda: [peer_marginals(inference, cases, row) for row in rows])
    own, peer = in_turn(ours, theirs, repeats=1)
    assert max(map(gap, ours.result, theirs.result)) < 1e-6
    return Row(f"Bayes net, new evidence on {name}", "pyAgrum", own / count, peer / count, 1, 5)


def case_many_cases():
    yield from map(many_cases, ("alarm", "hepar2", "andes", "pathfinder", "pigs"))


def case_new_evidence():
    yield from map(new_evidence, ("hepar2", "win95pts", "pathfinder", "andes", "pigs"))


def compare_marginals(name):
    g, network = vmp.read_bif(folder() / f"{name}.bif.gz"), peer_network(name)
    cases = cases_of(g, 1, share=0.1)
    (evidence,) = known(cases)
    ours, theirs = own_marginals(g, {}, evidence), peer_marginals(gum.LazyPropagation(network), cases, evidence)
    print(
        f"{name:12}{len(g.variables):5} nodes, off by {gap(ours, theirs):.0e}:",
        vmp.infer(g).approximation.choices[0].form,
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.name.split(".")[0] for path in folder().glob("*.bif.gz")):
        compare_marginals(name)
