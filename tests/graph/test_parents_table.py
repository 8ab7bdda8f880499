"""The table in docs/modelling.md says what the ports say."""

from collections import defaultdict
from pathlib import Path

import vmp

FACTORS = [name for name in vmp.factors.__all__ if name in vmp.__all__]


def table():
    takers = defaultdict(lambda: defaultdict(list))
    for name in sorted(FACTORS):
        ports = getattr(vmp, name).ports
        for argument, port in ports.items() if type(ports) is dict else ():
            takers[port.accepts][name].append(f"{argument}=")
    rows = ["| It takes | The arguments |", "|---|---|"]
    for accepts, factors in sorted(takers.items(), key=lambda row: -len(row[1])):
        calls = ", ".join(f"`{name}({', '.join(arguments)})`" for name, arguments in factors.items())
        rows.append(f"| {accepts[0].upper()}{accepts[1:]} | {calls} |")
    return "\n".join(rows)


def test_the_table_is_in_step_with_the_ports():
    page = (Path(__file__).parents[2] / "docs" / "modelling.md").read_text(encoding="utf-8")
    assert f"\n{table()}\n\n" in page, f"Put this table in docs/modelling.md:\n{table()}"
    assert all(f"`{name}`" in page or f"`{name}(" in page for name in FACTORS)
