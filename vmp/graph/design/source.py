"""The call and the rows that made a design, so that a stream can make it again from more rows."""

from dataclasses import dataclass
from typing import Any

from .columns import Column
from .transforms import Recipe


@dataclass(frozen=True, eq=False)
class Source:
    """`options` are the arguments of `regression`, but for the table, and `graph` is a copy of what it returned.

    The `measured` numbers are those whose range or statistics fixed a constant, such as a spline's knots, and the
    `labelled` columns those whose levels were taken as they came.
    """

    options: dict[str, Any]
    columns: dict[str, Column]
    measured: list[Recipe]
    labelled: list[Recipe]
    graph: Any

    def made(self, graph: Any) -> bool:
        """Whether the call gives this graph, which it does not once the graph has been edited."""
        own, other = (
            [*x.nodes.values(), *x.definitions.values(), *x.groups.declared(), x.rule] for x in (self.graph, graph)
        )
        return len(own) == len(other) and all(x is y for x, y in zip(own, other))

    def __reduce__(self) -> tuple[Any, ...]:
        """As None, so that no pickle of a fit, or of a piece of its graph, carries the table."""
        return type(None), ()
