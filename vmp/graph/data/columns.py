"""Tables whose columns meet, one by one, in a sum, a product or a density."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ...errors import DataError
from ..expressions import Add, Apply, Expression, Indexed, PlateSum, Product
from ..nodes import FactorNode, Named
from .labels import BY_POSITION, listed


def has_columns(node: FactorNode) -> bool:
    return any(getattr(source, "columns", ()) for source in (node.out, *node.leaves))


def require_one_order(node: FactorNode, earlier: Iterable[FactorNode]) -> None:
    """Arithmetic goes by position. Tables also meet through a variable that an `earlier` factor reads."""
    own, others = list(_meetings(node)), [met for other in earlier for met in _meetings(other)]
    for met in own:
        linked = [x for other in own + others if not set(met).isdisjoint(other) for x in other]
        tables = [x for x in dict.fromkeys(linked) if x.columns]
        for table in tables[1:]:
            if table.columns != tables[0].columns and set(table.columns) == set(tables[0].columns):
                raise DataError(
                    f"the columns of {table.name!r} are {listed(table.columns)}, and they meet those of "
                    f"{tables[0].name!r}, which are {listed(tables[0].columns)}. "
                    f"Give both one order; or, {BY_POSITION}."
                )


def _meetings(node: FactorNode) -> Iterator[list[Named]]:
    """Sets of nodes whose last axes are one."""
    if node.out is not None and len(node.out.shape) == 1:
        arguments = (x for x in node.factor.arguments.values() if x.shape == node.out.shape)
        yield [node.out, *(source for x in arguments for source in _along_last(x))]
    for part in node.walk():
        if isinstance(part, Product):
            yield from _by_subscript(part).values()
        elif isinstance(part, Add):
            yield _along_last(part)


def _along_last(expression: Expression) -> list[Named]:
    """The nodes whose last axis is the expression's."""
    if not expression.shape:
        return []
    if isinstance(expression, Named):
        return [expression]
    if isinstance(expression, Product):
        return _by_subscript(expression)[expression.out[-1]]
    keeps = isinstance(expression, Add | Apply | Indexed | PlateSum)
    children = expression.children[:1] if isinstance(expression, Indexed) else expression.children
    return [source for x in children if keeps and x.shape == expression.shape for source in _along_last(x)]


def _by_subscript(product: Product) -> dict[int, list[Named]]:
    found: dict[int, list[Named]] = defaultdict(list)
    for child, subscripts in zip(product.children, product.subscripts):
        if subscripts:
            found[subscripts[-1]] += _along_last(child)
    return found
