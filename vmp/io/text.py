"""What the readers of network files share."""

import gzip
import os
import zlib
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..errors import DataError

MOST_CHARACTERS = 2**27
MOST_ENTRIES = 2**25  # in all of a file's tables
MOST_STATES = 2**16  # of one variable
MOST_AXES = 30  # of one table
ROUGHLY = 0.02  # how far from 1 the sum of a row of rounded probabilities may be


class Source:
    """The `text` of a file, which is UTF-8, and gzipped if its name ends in .gz."""

    def __init__(self, path: Any) -> None:
        self.name = os.fsdecode(path)
        opener: Any = gzip.open if self.name.lower().endswith(".gz") else open
        try:
            with opener(path, "rt", encoding="utf-8-sig") as file:
                self.text: str = file.read(MOST_CHARACTERS + 1)
        except (UnicodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{self.name}: {error}. Save it as UTF-8; if it is gzipped, end its name in .gz.") from None
        if len(self.text) > MOST_CHARACTERS:
            raise DataError(f"{self.name}: it has over {MOST_CHARACTERS:,} characters, which is too many to read.")

    def fail(self, position: int, message: str) -> NoReturn:
        line = self.text.count("\n", 0, min(position, len(self.text.rstrip()))) + 1
        raise DataError(f"{self.name}, line {line}: {message}") from None


def numbers(words: Sequence[str]) -> tuple[np.ndarray, int | None]:
    """The words as floats, and the position of the first that is not a finite number of 0 or more."""
    try:
        values = np.array(words, dtype=float)
    except ValueError:
        values = np.array([_number(word) for word in words])
    good = (values >= 0) & (values < np.inf)
    return values, None if good.all() else int(good.argmin())


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return np.nan


def whole(word: str) -> int | None:
    """None if it is not a count."""
    return int(word) if word.isascii() and word.isdigit() and len(word) < 19 else None


def shown(word: str) -> str:
    return repr(word if len(word) <= 40 else word[:40] + "...") if word else "the end of the file"


@np.errstate(over="ignore")
def unsummed(table: np.ndarray) -> np.ndarray:
    """Where a row does not sum to 1, even roughly."""
    return np.abs(table.sum(-1) - 1) > ROUGHLY + 1e-12
