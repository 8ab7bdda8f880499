"""A summary as text, as HTML and as a DataFrame."""

import html
import math
import textwrap
import unicodedata
from typing import Any

import numpy as np

from ...errors import abridged
from .estimates import COLUMNS, Estimates

_SHOWN = 40  # rows of one variable; of a longer one, only the ends are printed
_ENDS = 5


class Table:
    """A row for each coordinate. `sd` is corrected by linear response, and `q_sd` is q's own.

    `notes` says, by variable, why an `sd` is only q's. `omitted` are the variables that were too large to list.
    """

    def __init__(self, title: str, parts: list[Estimates], level: float, omitted: list[str], corrected: bool) -> None:
        self._corrected = corrected
        self._title, self._parts, self.level, self.omitted = title, parts, level, omitted
        self.notes = {part.variable.name: part.note for part in parts if part.note}

    def __len__(self) -> int:
        return sum(len(part.numbers) for part in self._parts)

    def to_pandas(self) -> Any:
        """Every row, indexed by its label, with the columns mean, sd, q_sd, lower, upper, variable and note."""
        import pandas as pd

        numbers = np.concatenate([np.zeros((0, len(COLUMNS))), *(part.numbers for part in self._parts)])
        frame = pd.DataFrame(numbers, [label for part in self._parts for label in part.labels()], list(COLUMNS))
        frame["variable"] = [part.variable.name for part in self._parts for _ in part.positions]
        frame["note"] = [part.note for part in self._parts for _ in part.positions]
        return frame

    def _cells(self) -> list[list[str]]:
        """The header and the rows that are shown. The last cell points to a note."""
        tail, marks = 50 * (1 - self.level), list(dict.fromkeys(self.notes.values()))
        cells = [["", "mean", "sd", "q's sd", f"{tail:.6g}%", f"{100 - tail:.6g}%", ""]]
        for part in self._parts:
            count, mark = len(part.numbers), f"({marks.index(part.note) + 1})" if part.note else ""
            shown = np.arange(count) if count <= _SHOWN else np.r_[:_ENDS, count - _ENDS : count]
            pairs = zip(part.labels(shown), part.numbers[shown])
            rows = [[printable(label), *(_number(x, numbers[1]) for x in numbers), mark] for label, numbers in pairs]
            if count > _SHOWN:
                rows.insert(_ENDS, [f"... {count - len(shown):,} more", *[""] * (len(COLUMNS) + 1)])
            cells += rows
        return cells

    def _footer(self) -> list[str]:
        lines = []
        if self._corrected:
            lines.append("sd and the interval are corrected by linear response; q's sd is before that correction.")
        lines += [f"({i}) Not corrected: {note}" for i, note in enumerate(dict.fromkeys(self.notes.values()), 1)]
        if self.omitted:
            lines.append(f"Not listed: {abridged(self.omitted, 8)}. Name one: fit.summary({self.omitted[0]!r}).")
        return [printable(line) for line in lines]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(_width, column)) for column in zip(*cells)]
        lines = [self._title]
        for label, *others in cells:
            padded = (cell.rjust(width) for cell, width in zip(others, widths[1:]))
            lines.append("  ".join([label + " " * (widths[0] - _width(label)), *padded]).rstrip())
        return "\n".join(lines + [textwrap.fill(line, 100, subsequent_indent="    ") for line in self._footer()])

    def _repr_html_(self) -> str:
        header, *rows = ([html.escape(cell) for cell in row] for row in self._cells())
        head = "".join(f"<th>{cell}</th>" for cell in header)
        body = "".join(
            f'<tr><th style="text-align:left">{label}</th>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'
            for label, *cells in rows
        )
        footer = "".join(f"<p><small>{html.escape(line)}</small></p>" for line in self._footer())
        table = f"<caption>{html.escape(self._title)}</caption><thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
        # The classes keep MathJax from reading a label's dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{table}</table>{footer}</div>'


def _number(value: float, sd: float) -> str:
    """To the third digit of the sd."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    lead = math.floor(math.log10(abs(value)))
    digits = min(max(lead - math.floor(math.log10(sd)), 0) + 3, 15) if 0 < sd < math.inf else 4
    return f"{value:.{max(digits - 1 - lead, 0)}f}" if -5 < lead < max(digits, 6) else f"{value:.{digits - 1}e}"


def printable(text: str) -> str:
    """A line break or a terminal's control code in a name is shown, and not obeyed."""
    return "".join(x if x.isprintable() or unicodedata.category(x) == "Zs" else ascii(x)[1:-1] for x in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(x) else 1 + (unicodedata.east_asian_width(x) in "WF") for x in text)
