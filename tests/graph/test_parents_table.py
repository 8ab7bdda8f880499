"""The table in docs/modelling.md says what the ports say."""

from pathlib import Path

import vmp

FACTORS = [name for name in vmp.factors.__all__ if name in vmp.__all__]


def table():
    rows = ["| Factor | Argument | Known values | It takes |", "|---|---|---|---|"]
    for name in sorted(FACTORS):
        ports = getattr(vmp, name).ports
        for argument, port in ports.items() if type(ports) is dict else ():
            rows.append(f"| `{name}` | `{argument}` | {port.domain.description} | {port.accepts} |")
    return "\n".join(rows)


def test_the_table_is_in_step_with_the_ports():
    page = (Path(__file__).parents[2] / "docs" / "modelling.md").read_text(encoding="utf-8")
    assert f"\n{table()}\n\n" in page, f"Put this table in docs/modelling.md:\n{table()}"
    assert all(f"`{name}`" in page for name in FACTORS)
