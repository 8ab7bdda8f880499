"""The model files of the UAI inference competitions."""

import math
import re
from graphlib import CycleError
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from ..factors import Potential, Table
from ..families import Categorical
from ..graph.data.labels import listed
from ..graph.factor_graph import FactorGraph
from .cases import case_plate, in_order
from .text import MOST_AXES, MOST_ENTRIES, MOST_STATES, Source, numbers, shown, unsummed, whole

_COMMENT = re.compile(r"#[^\n]*")
# The preambles that aGrUM writes. In its tables the first variable changes fastest, against the format's rule;
# and a Markov network's variables are in the order of their numbers, however its preamble lists them.
_AGRUM = re.compile(r"MARKOV\n\d+ # nbr Nodes\n|BAYES\n\d+\n(?:\d+ )++\n\d+\n(?:(?:\d+ )++  # [^\n]++\n)++\n")
_AS_MARKOV = "To multiply the functions as they stand, change the first word to MARKOV."


def read_uai(path: Any, cases: Any = None) -> FactorGraph:
    """A Bayesian or Markov network from a UAI file. Its variables are named "0", "1" and so on, and states by number.

    Any fault is a `DataError` that gives its line. pyAgrum writes its tables in another order than the format's; its
    files are known by the comments in their preamble, and read as it means them.

    Parameters
    ----------
    path : str or path
        UTF-8 text; gzipped, if it ends in ``.gz``.
    cases : table or mapping, optional
        As for `read_bif`.

    Returns
    -------
    FactorGraph
        With a `Table` for each variable of a ``BAYES`` file. The functions of a ``MARKOV`` file are the `Potential`
        factors "f0", "f1" and so on; `fit.log_evidence` is then log Z.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("pair.uai").write_text("MARKOV  2  2 2  1  2 0 1  4  3 1 1 5")
    >>> vmp.infer(vmp.read_uai("pair.uai"))["0"].probs
    array([0.4, 0.6])
    """
    source = Source(path)
    backwards, words = _AGRUM.match(source.text), _Words(source)
    if (kind := words.take().upper()) not in ("BAYES", "MARKOV"):
        words.fail(f"expected BAYES or MARKOV, and found {shown(words.last)}.")
    states = [
        words.count("a number of states", 1, MOST_STATES) for _ in range(words.count("the number of variables", 1))
    ]
    if sum(states) > MOST_ENTRIES:
        words.fail(f"the variables have over {MOST_ENTRIES:,} states in all.")
    scopes, starts = [], []
    for _ in range(words.count("the number of functions")):
        starts.append(words.taken)
        width = words.count("the number of a function's variables", most=MOST_AXES)
        scopes.append([words.count("a variable", most=len(states) - 1) for _ in range(width)])
        if len(set(scopes[-1])) < width:
            words.fail("this function names a variable twice.")
    if backwards:
        scopes = [x[-2::-1] + x[-1:] if kind == "BAYES" else sorted(x)[::-1] for x in scopes]
    tables = [words.table(tuple(states[x] for x in scope), kind == "BAYES") for scope in scopes]
    if words.take():
        words.fail(f"{shown(words.last)} follows the last table. Evidence goes to g.observe.")

    g = FactorGraph()
    plates, observed = case_plate(g, cases, dict.fromkeys(map(str, range(len(states)))))
    if kind == "BAYES":
        owners = {scope[-1]: number for number, scope in enumerate(scopes) if scope}
        if not len(owners) == len(states) == len(scopes):
            words.fail(f"in a BAYES file, each variable comes last in just one function. {_AS_MARKOV}", 0)
        try:
            order = list(in_order({str(x): list(map(str, scopes[owners[x]][:-1])) for x in range(len(states))}))
        except CycleError as error:
            words.fail(f"the parents form a cycle, {listed(error.args[1])}.", starts[owners[int(error.args[1][0])]])
        for name in order:
            table, parents = tables[owners[int(name)]], (g[str(x)] for x in scopes[owners[int(name)]][:-1])
            g.add(name, Table(table / table.sum(-1, keepdims=True), *parents), plates, observed.get(name))
        return g
    nodes = [g.variable(str(x), Categorical(count), plates, observed.get(str(x))) for x, count in enumerate(states)]
    with np.errstate(divide="ignore"):
        for number, (scope, table) in enumerate(zip(scopes, tables)):
            g.factor(f"f{number}", Potential(np.log(table), *(nodes[x] for x in scope)), plates)
    return g


class _Words:
    def __init__(self, source: Source) -> None:
        source.text = _COMMENT.sub("", source.text)
        self._source, self._words, self.taken, self.last = source, source.text.split(), 0, ""

    def fail(self, message: str, word: int | None = None) -> NoReturn:
        """At a word: by default, the last one taken."""
        found = islice(re.finditer(r"\S+", self._source.text), self.taken - 1 if word is None else word, None)
        self._source.fail(next((match.start() for match in found), len(self._source.text)), message)

    def take(self) -> str:
        self.last = self._words[self.taken] if self.taken < len(self._words) else ""
        self.taken += 1
        return self.last

    def count(self, what: str, least: int = 0, most: int = MOST_ENTRIES) -> int:
        if (number := whole(self.take())) is None or not least <= number <= most:
            self.fail(f"expected {what}, from {least} to {most:,}, and found {shown(self.last)}.")
        return number

    def table(self, shape: tuple[int, ...], conditional: bool) -> np.ndarray:
        if (size := self.count("the size of a table")) != math.prod(shape):
            self.fail(f"a table over variables with {shape} states has {math.prod(shape):,} entries, not {size:,}.")
        if len(words := self._words[self.taken : self.taken + size]) < size:
            self.fail(f"this table has {size:,} entries, and the file ends after {len(words):,} of them.")
        values, bad = numbers(words)
        if bad is not None:
            self.fail(f"{shown(words[bad])} is not a finite number of 0 or more.", self.taken + bad)
        if conditional and shape and (rows := unsummed(values.reshape(-1, shape[-1]))).any():
            fault = "this row, over the states of its function's last variable, does not sum to 1."
            self.fail(f"{fault} {_AS_MARKOV}", self.taken + int(rows.argmax()) * shape[-1])
        self.taken += size
        return values.reshape(shape)
