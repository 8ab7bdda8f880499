"""The Bayesian Interchange Format (Cozman's version 0.15), as bnlearn, pgmpy, pyAgrum and JavaBayes write it."""

import math
import re
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, NoReturn

import numpy as np

from ..factors import Table
from ..graph.data.labels import listed
from ..graph.factor_graph import FactorGraph
from .cases import case_plate, in_order
from .text import MOST_AXES, MOST_ENTRIES, MOST_STATES, Source, numbers, shown, unsummed, whole

_SPACE = r"(?:\s++|//[^\n]*+|/\*.*?\*/)*+"
_WORD = r'(?:[^\s{}()\[\],;|"/]++|/(?![/*]))++'
_TOKEN = re.compile(rf'{_SPACE}("[^"\n]*+"|{_WORD}|/\*|\S|\Z)', re.DOTALL)
_PLAIN_NUMBERS = re.compile(r"[-+.,\s0-9eE]*+(?=;)")
_PROPERTY = re.compile(r'(?:"[^"]*+"|[^;"]++)*+;')
_LONGEST = 1000  # characters in a name
_MARKS = {*'{}()[],;|"', "/*", ""}
_NAME_ENDS = {*'{};"', "/*", ""}


def read_bif(path: Any, cases: Any = None) -> FactorGraph:
    """A Bayesian network from a BIF file, with the file's names and order of states.

    Rows that sum to within 0.02 of 1 are normalised. Any fault is a `DataError` that gives its line.

    Parameters
    ----------
    path : str or path
        UTF-8 text; gzipped, if it ends in ``.gz``.
    cases : table or mapping, optional
        A row for each case, and a column of states' names for any of the variables, with None or NaN where not known.
        Every variable then lies on the plate `case`.

    Returns
    -------
    FactorGraph
        With a `Table` for each variable. `g.observe` gives it evidence.

    Examples
    --------
    >>> from pathlib import Path
    >>> _ = Path("coin.bif").write_text('''
    ...     variable coin { type discrete [2] {heads, tails}; }
    ...     probability (coin) { table 0.6, 0.4; }''')
    >>> vmp.infer(vmp.read_bif("coin.bif", cases={"coin": [None, "tails"]}))["coin"].probs
    array([[0.6, 0.4],
           [0. , 1. ]])
    """
    parser = _Parser(Source(path))
    tables, g = parser.tables(), FactorGraph()
    parents = {name: block.parents for name, block in parser.blocks.items()}
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        parser.fail(f"the parents form a cycle, {listed(error.args[1])}.", parser.blocks[error.args[1][0]].position)
    for name in (name for name in parser.states if f"p({name})" in parser.states):
        parser.fail(f"'p({name})' is the name of the table of {name!r}. Rename it.", parser.positions[f"p({name})"])
    plates, observed = case_plate(g, cases, parser.states)
    for name in in_order({name: parents[name] for name in parser.states}):
        table = Table(tables[name], *(g[parent] for parent in parents[name]), states=parser.states[name])
        g.add(name, table, plates, observed.get(name))
    return g


@dataclass
class _Block:
    """A probability block. Each entry has its position, "table", "default" or its parents' states, and its numbers."""

    position: int
    parents: list[str]
    entries: list[tuple[int, Any, list[str]]] = field(default_factory=list)


class _Parser:
    """`word` is the token at `position`."""

    def __init__(self, source: Source) -> None:
        self._source, self._end, self.word, self.position = source, 0, "", 0
        self.states: dict[str, list[str]] = {}
        self.positions: dict[str, int] = {}
        self.blocks: dict[str, _Block] = {}
        self._next()
        readers = {"network": self._network, "variable": self._variable, "probability": self._probability}
        while self.word:
            if not self._skip(";"):
                readers[self._keyword(*readers)]()
        if not self.states:
            self.fail("it declares no variable.")

    def fail(self, message: str, position: int | None = None) -> NoReturn:
        self._source.fail(self.position if position is None else position, message)

    # Tokens

    def _next(self) -> str:
        word, match = self.word, _TOKEN.match(self._source.text, self._end)
        assert match is not None
        self.word, self.position, self._end = match[1], match.start(1), match.end()
        if self.word in ("/*", '"'):
            self.fail(f"this {'quotation' if self.word == chr(34) else 'comment'} is never closed.")
        return word

    def _skip(self, mark: str) -> bool:
        return self.word == mark and bool(self._next())

    def _keyword(self, *choices: str) -> str:
        if self.word.lower() not in choices:
            self.fail(f"expected {' or '.join(map(repr, choices))}, and found {shown(self.word)}.")
        return self._next().lower()

    def _names(self, most: int, *ends: str) -> list[list[str]]:
        """Up to one of the `ends`, the runs of words between commas, for about the `most` names that there can be.

        Brackets that open in a name are part of it.
        """
        runs: list[list[str]] = [[]]
        depth, end, left = 0, -1, _LONGEST + 10 * most
        while depth or self.word not in ends:
            if self.word in _NAME_ENDS or self.word == '""':
                self.fail(f"expected a name or {ends[0]!r}, and found {shown(self.word)}.")
            if self.word == "," and not depth:
                runs.append([])
            else:
                depth = max(depth + (self.word in "([") - (self.word in ")]"), 0)
                joined = runs[-1] and self.position == end
                runs[-1].append((runs[-1].pop() if joined else "") + self.word.strip('"'))
            if (left := left - 1) < 0 or (runs[-1] and len(runs[-1][-1]) > _LONGEST):
                self.fail("this name, or list of names, is too long.")
            end = self._end
            self._next()
        return [run for run in runs if run]

    def _list(self, count: int, *ends: str) -> list[str]:
        """Names are set apart by commas, or else by spaces."""
        runs = self._names(count, *ends)
        return runs[0] if len(runs) == 1 and count != 1 else [" ".join(run) for run in runs]

    def _properties(self) -> None:
        while self.word.lower() == "property" or self.word == ";":
            if (match := _PROPERTY.match(self._source.text, self.position)) is None:
                self.fail("this property does not end. Close its quotation, and end it with a semicolon.")
            self._end = match.end()
            self._next()

    def _numbers(self) -> list[str]:
        if match := _PLAIN_NUMBERS.match(self._source.text, self.position):  # most of a large file
            words, self._end = match[0].replace(",", " ").split(), match.end()
            self._next()
        else:
            words = []
            while self.word == "," or self.word not in _MARKS:
                words += [] if self._skip(",") else [self._next()]
        self._keyword(";")
        return words

    # Blocks

    def _network(self) -> None:
        self._names(1, "{")
        self._keyword("{")
        self._properties()
        self._keyword("}")

    def _variable(self) -> None:
        position, names = self.position, self._list(1, "{")
        if len(names) != 1:
            self.fail("a variable has one name.", position)
        if (name := names[0]) in self.states:
            self.fail(f"{name!r} is declared twice.", position)
        self._keyword("{")
        self._properties()
        for word in ("type", "discrete", "["):
            self._keyword(word)
        if not (count := whole(self.word)) or count > MOST_STATES:
            self.fail(f"expected the number of states, from 1 to {MOST_STATES:,}, and found {shown(self.word)}.")
        listing = self.position
        self._next()
        for word in "]{":
            self._keyword(word)
        states = self._list(count, "}")
        if len(states) != count or len(set(states)) != count:
            fault = f"lists {len(set(states))} distinct ones"
            self.fail(f"{name!r} has {count:,} states, and {fault}: {listed(states)}.", listing)
        self._keyword("}")
        self._properties()
        self._keyword("}")
        self.states[name], self.positions[name] = states, position

    def _probability(self) -> None:
        position = self.position
        self._keyword("(")
        names = self._variables("|", ")")
        if self._skip("|"):
            if len(names) != 1:
                self.fail("a table is for one variable, which comes before the bar.", position)
            names += self._variables(")")
        self._keyword(")")
        if not names or names[0] in self.blocks:
            self.fail(f"{names[0]!r} has a second table." if names else "this table names no variable.", position)
        block = self.blocks[names[0]] = _Block(position, names[1:])
        self._keyword("{")
        self._properties()
        while not self._skip("}"):
            position, key = self.position, self._keyword("(", "table", "default")
            states = self._list(len(block.parents), ")") if key == "(" else None
            if states is not None:
                self._keyword(")")
            block.entries.append((position, key if states is None else states, self._numbers()))
            self._properties()

    def _variables(self, *ends: str) -> list[str]:
        """A declared name may hold spaces."""
        runs = self._names(MOST_AXES, *ends)
        return [name for run in runs for name in ([" ".join(run)] if " ".join(run) in self.states else run)]

    # Tables

    def tables(self) -> dict[str, np.ndarray]:
        shapes, total = {}, 0
        for name, block in self.blocks.items():
            names = [*block.parents, name]
            for unknown in (x for x in names if x not in self.states):
                self.fail(f"{shown(unknown)} is not a declared variable.", block.position)
            if len(set(names)) < len(names):
                self.fail(f"the table of {name!r} names a variable twice.", block.position)
            shapes[name] = tuple(len(self.states[x]) for x in names)
            if len(names) > MOST_AXES or (total := total + math.prod(shapes[name])) > MOST_ENTRIES:
                limit = f"{MOST_AXES} variables in a table, and {MOST_ENTRIES:,} probabilities in all"
                self.fail(f"the table of {name!r} is too large: a file may have {limit}.", block.position)
        for name in (name for name in self.states if name not in self.blocks):
            self.fail(f"{name!r} has no probability block.", self.positions[name])
        return {name: self._table(name, block, shapes[name]) for name, block in self.blocks.items()}

    def _table(self, name: str, block: _Block, shape: tuple[int, ...]) -> np.ndarray:
        count, rows = shape[-1], math.prod(shape[:-1])
        numbered = [{state: i for i, state in enumerate(self.states[parent])} for parent in block.parents]
        given: dict[Any, tuple[int, list[str]]] = {}  # by the row's number, or "table" or "default"
        for position, key, words in block.entries:
            if len(words) != (needed := count * rows if key == "table" else count):
                self.fail(f"{name!r} needs {needed:,} probabilities here, and has {len(words):,}.", position)
            if (key := key if isinstance(key, str) else self._row(block, numbered, key, position)) in given:
                self.fail(f"this entry of the table of {name!r} was given before.", position)
            given[key] = position, words
        table, positions = np.full((rows, count), np.nan), np.full(rows, block.position)
        if "default" in given:
            table[:], positions[:] = self._values([given["default"]]), given.pop("default")[0]
        if "table" in given:  # in which the variable's own state changes slowest
            table[:], positions[:] = self._values([given["table"]]).reshape(count, rows).T, given.pop("table")[0]
        table[list(given)] = self._values(list(given.values())).reshape(-1, count)
        positions[list(given)] = [position for position, _ in given.values()]
        if (bad := np.isnan(table[:, 0]) | unsummed(table)).any():
            row = int(bad.argmax())
            states = [self.states[x][i] for x, i in zip(block.parents, np.unravel_index(row, shape[:-1]))]
            fault = "are not given" if np.isnan(table[row, 0]) else f"sum to {sum(table[row].tolist()):.6g}, not 1"
            self.fail(
                f"the probabilities of {name!r}{f' given {listed(states)}' * bool(states)} {fault}.", positions[row]
            )
        return (table / table.sum(1, keepdims=True)).reshape(shape)

    def _row(self, block: _Block, numbered: list[dict[str, int]], states: list[str], position: int) -> int:
        if len(states) != len(numbered):
            self.fail(f"a row needs one state for each of {listed(block.parents)}, and has {listed(states)}.", position)
        row = 0
        for parent, own, state in zip(block.parents, numbered, states):
            if state not in own:
                self.fail(f"{shown(state)} is not among the states of {parent!r}, {listed(list(own))}.", position)
            row = row * len(own) + own[state]
        return row

    def _values(self, entries: list[tuple[int, list[str]]]) -> np.ndarray:
        """Those of entries of one length."""
        values, bad = numbers(words := [word for _, own in entries for word in own])
        if bad is not None:
            self.fail(f"{shown(words[bad])} is not a probability.", entries[bad // len(entries[0][1])][0])
        return values
