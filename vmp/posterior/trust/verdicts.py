"""What `fit.check()` returns."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import UnknownName, abridged
from ..summary.table import printable

VERDICTS = EXACT, GOOD, UNCHECKED, DOUBTFUL, POOR = "exact", "good", "unchecked", "doubtful", "poor"
_MOST_NAMES, _MOST_LINES = 6, 30


@dataclass(frozen=True)
class Finding:
    """How far to trust one variable. It is true if the variable is `trusted`.

    Attributes
    ----------
    verdict : str
        "exact" or "good"; "unchecked" if no test could vouch for it; "doubtful" if the model is of a kind on which
        this q goes wrong; "poor" if an error was measured.
    reason : str
    error : float
        The largest measured error of a mean or an sd, in sds; infinite if none was measured.
    """

    verdict: str
    reason: str
    error: float = math.inf

    @property
    def trusted(self) -> bool:
        return self.verdict in (EXACT, GOOD)

    def __bool__(self) -> bool:
        return self.trusted

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


def worst(findings: Iterable[Finding]) -> Finding:
    return max(findings, key=lambda x: VERDICTS.index(x.verdict))


class Check(Mapping[str, Finding]):
    """A `Finding` for each variable, by name. It is true if all are `trusted`, and it prints the worst first."""

    def __init__(self, findings: Mapping[str, Finding]) -> None:
        self._findings = dict(findings)

    def __getitem__(self, name: Any) -> Finding:
        if (name := getattr(name, "name", name)) not in self._findings:
            raise UnknownName(f"{name!r} is not a latent variable. Those are {list(self)[:20]}.")
        return self._findings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._findings)

    def __len__(self) -> int:
        return len(self._findings)

    @property
    def trusted(self) -> bool:
        return all(self._findings.values())

    def __bool__(self) -> bool:
        return self.trusted

    def to_pandas(self) -> Any:
        """A row for each variable, with the columns verdict, trusted and reason."""
        import pandas as pd

        rows = [(x.verdict, x.trusted, x.reason) for x in self.values()]
        return pd.DataFrame(rows, pd.Index(list(self), name="variable"), ["verdict", "trusted", "reason"])

    def __repr__(self) -> str:
        alike: dict[tuple[str, str], list[str]] = {}
        for name, x in sorted(self.items(), key=lambda pair: -VERDICTS.index(pair[1].verdict)):
            alike.setdefault((x.verdict, x.reason), []).append(name)
        lines = [f"{sum(map(bool, self.values())):,} of {len(self):,} variables can be trusted"]
        for (verdict, reason), names in list(alike.items())[:_MOST_LINES]:
            line = printable(f"  {verdict:9}  {abridged(names, _MOST_NAMES)}: {reason}")
            lines.append(textwrap.fill(line, 100, subsequent_indent=" " * 13))
        return "\n".join(lines + ["  ..."] * (len(alike) > _MOST_LINES))
