"""What the record of a run costs, and how long a large graph takes to draw."""

import statistics
from unittest import mock

import networkx as nx
import numpy as np

import vmp
from tests.benchmarks.harness import Call, Row, in_turn, plain_fit, seconds
from tests.viz.graphs import faithful, random_walk
from vmp.fitting.recording import Recorder


class Silent(Recorder):
    def begin_sweep(self, engine):
        pass

    def watch(self, block, elements):
        pass

    def note(self, *blocks):
        pass

    def end_sweep(self, engine):
        pass


def recording_row(work, graph, sweeps, pairs):
    """The difference is small beside the machine's drift, so it is the median over adjacent pairs of runs."""

    def run(recorder):
        with mock.patch("vmp.fitting.run.Recorder", recorder):
            return seconds(lambda: plain_fit(graph, sweeps))

    run(Recorder)
    times = [{kind: run(kind) for kind in (Recorder, Silent)[:: (-1) ** turn]} for turn in range(pairs)]
    without = statistics.median(pair[Silent] for pair in times)
    ratio = statistics.median(pair[Recorder] / pair[Silent] for pair in times)
    return Row(f"{work}, {sweeps} sweeps, recorded", "the same, not recorded", ratio * without, without, 1 / 1.03)


def case_recording():
    yield recording_row("Old Faithful", faithful(), 40, 150)
    yield recording_row("Old Faithful", faithful(), 500, 20)
    field = np.random.default_rng(0).normal(size=(10_000, 2))
    yield recording_row("100 × 100 grid", vmp.models.markov_random_field(nx.grid_2d_graph(100, 100), field), 40, 30)


def case_drawing():
    built = Call(lambda: random_walk(3750))
    building, drawing = in_turn(built, lambda: seconds(lambda: built.result.draw().svg), repeats=1)
    yield Row("Draw a loop-built graph of 15,000 nodes", "building it", drawing, building)
