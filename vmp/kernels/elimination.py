"""Variable elimination (Zhang and Poole, 1994) on a few tables of probabilities."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

Table = tuple[np.ndarray, tuple[Hashable, ...]]  # (*batch, *states), and the variables of those last axes


def marginalized(tables: Sequence[Table], keep: tuple[Hashable, ...], limit: int) -> np.ndarray | None:
    """(*batch, *states of `keep`): the product, summed over the other variables, the cheapest first.

    The batches broadcast. None if some step would make more than `limit` entries.
    """
    live, states = dict(enumerate(tables)), dict[Hashable, int]()
    holding: dict[Hashable, set[int]] = defaultdict(set)
    for number, (array, variables) in live.items():
        states.update(zip(variables, array.shape[array.ndim - len(variables) :]))
        for variable in variables:
            holding[variable].add(number)
    batch = math.prod(np.broadcast_shapes(*(array.shape[: array.ndim - len(own)] for array, own in tables)))

    def clique(variable: Hashable) -> tuple[Hashable, ...]:
        return tuple(dict.fromkeys(other for number in sorted(holding[variable]) for other in live[number][1]))

    def cost(variable: Hashable) -> int:
        return math.prod(states[other] for other in clique(variable))

    costs = {variable: cost(variable) for variable in states if variable not in keep}
    for made in range(len(tables), len(tables) + len(costs)):
        variable = min(costs, key=costs.__getitem__)
        if batch * costs.pop(variable) > limit:
            return None
        rest, numbers = tuple(other for other in clique(variable) if other is not variable), holding.pop(variable)
        live[made] = _product([live.pop(number) for number in sorted(numbers)], rest), rest
        for other in rest:
            holding[other] = holding[other] - numbers | {made}
        costs |= {other: cost(other) for other in rest if other in costs}
    return _product(list(live.values()), keep)


def _product(tables: list[Table], keep: tuple[Hashable, ...]) -> np.ndarray:
    labels = {x: label for label, x in enumerate(dict.fromkeys(x for _, variables in tables for x in variables))}
    product: list[Any] = [np.ones(()), [...]]
    for array, variables in tables:
        own = [..., *(labels[variable] for variable in variables)]
        both: Any = list(dict.fromkeys(product[1] + own))
        product = [np.einsum(*product, array, own, both), both]  # type: ignore[arg-type]
    product.append([..., *(labels[variable] for variable in keep)])
    return np.einsum(*product)
