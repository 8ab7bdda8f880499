"""What the data says about each element of a gate, as features that can be clustered."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ...engine.core import Core
from ...families import Categorical, Gaussian
from ...families.categorical import Discrete
from ...graph.evaluate import along, choices, evaluate
from ...graph.expressions import Expression, Indexed, Pick, Previous, referent
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Data, FactorNode, Variable, sizes
from ...graph.validate import is_unknown, unknowns_in
from .clustering import draw_by_group, embedded, embedded_counts, k_means, nearest, shares

_DENSE_COLUMNS = 64
_AXES = 12
_FARTHEST = 1e3  # sds
_WILD = 3  # a column's sd over that of all but its ends


@dataclass
class Features:
    """`rows` describe the gate's elements; or the `groups` that they fall in, as documents do tokens."""

    rows: np.ndarray
    measured: bool  # real measurements, not an embedding of categories
    groups: np.ndarray | None = None
    weights: np.ndarray | None = None
    labels: np.ndarray | None = None  # of the groups, where those are already chosen
    shares: Variable | None = None  # and then the variable that holds each group's shares of the states

    @cached_property
    def compact(self) -> np.ndarray:
        """The rows along a few leading axes, which is where clusters lie apart."""
        if self.rows.shape[1] <= _AXES:
            return self.rows
        sample = self.rows[:: 1 + len(self.rows) // 4000]
        return self.rows @ np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][:_AXES].T

    def within(self, labels: np.ndarray) -> "Features":
        """Less the mean of each row's cluster."""
        if self.groups is not None:
            return self
        members = sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
        means = members @ self.rows / np.maximum(members.sum(1), 1)[:, None]
        return replace(self, rows=self.rows - means[labels])

    def cluster(self, states: int, rng: np.random.Generator) -> np.ndarray:
        """Labels for the gate's elements."""
        if self.labels is not None:
            return self.labels[self.groups]
        if self.groups is not None:
            return draw_by_group(shares(self.rows, states, rng), self.groups, rng)
        labels = k_means(self.rows, states, rng, self.weights).astype(np.int32)
        if not self.measured:  # no state takes up a category that it has not seen
            scattered = rng.random(len(labels), np.float32) < 0.1
            labels[scattered] = rng.integers(states, size=scattered.sum(), dtype=np.int32)
        return labels


def states_of(gate: Variable) -> int:
    assert isinstance(gate.family, Discrete)
    return gate.family.states


def selections(node: FactorNode, gate: Variable) -> Iterator[tuple[Indexed, int]]:
    """Where a gate chooses among latent variables' elements: the expression, and the index's place in it."""
    for part in node.walk():
        if isinstance(part, Indexed) and is_unknown(part.children[0]):
            yield from ((part, i) for i, index in enumerate(part.children[1:]) if referent(index) is gate)


def _is_step(index: Expression) -> bool:
    return any(isinstance(part, Previous) for part in index.walk())


def _grid(index: Expression, node: FactorNode, values: Mapping[Variable, np.ndarray], target: Any = 0) -> np.ndarray:
    """An index's choice at each element of a factor, flat."""
    chosen = along(choices(index, target, values), index.plates, node.plates)[0]
    return np.broadcast_to(chosen, sizes(node.plates)).ravel()


def _size(variable: Variable) -> int:
    return math.prod(sizes(variable.plates))


def _numbering(variable: Variable) -> np.ndarray:
    return np.arange(_size(variable)).reshape(1, *sizes(variable.plates))


def _evidence(engine: Core, out: Variable) -> Any:
    """A variable's values (rows, coordinates), with NaN where missing; for a latent one, its current means."""
    shape = (math.prod(sizes(out.plates)), math.prod(out.shape))
    if out.observed is None:
        if engine.is_stepped(engine.qfactor_of[out]):
            engine.update(engine.blocks_of[out][0])
        else:
            engine.assign(*engine.trusted(out))
        qfactor = engine.qfactor_of[out]
        return np.broadcast_to(qfactor.marginal(qfactor.belief, out).mean, out.full_shape).reshape(shape)
    if sparse.issparse(out.observed):
        return out.observed.reshape(shape)
    return (out.observed if out.missing is None else np.where(out.missing, np.nan, out.observed)).reshape(shape)


def _completed(engine: Core, out: Variable, rng: np.random.Generator) -> np.ndarray:
    qfactor = engine.qfactor_of[out]
    values = qfactor.marginal(qfactor.belief, out).draw(rng, out.full_shape) + qfactor.origins.get(out, 0)
    return np.reshape(values, (_size(out), math.prod(out.shape))).astype(float)


def _standardised(columns: np.ndarray) -> np.ndarray:
    seen = ~np.isnan(columns)
    complete = seen.all()
    count = np.maximum(len(columns) if complete else seen.sum(0), 1)
    centred = columns - np.einsum("nc->c", columns if complete else np.where(seen, columns, 0)) / count
    if not complete:
        centred[~seen] = 0
    spread = np.sqrt(np.einsum("nc,nc->c", centred, centred) / count)
    some = columns[:: 1 + len(columns) // 500]
    if not complete:  # a gap takes a middling value
        middles = np.sort(some, 0)[(~np.isnan(some)).sum(0) // 2, np.arange(some.shape[1])] if len(some) else 0.0
        some = np.where(np.isnan(some), middles, some)
    some = np.sort(some, 0)
    usual = some[len(some) // 50 : len(some) - len(some) // 50 - 1]
    if len(usual) > 8 and (wild := (spread > _WILD * (width := usual.std(0))) & (width > 0)).any():
        far = _FARTHEST * width[wild]  # a few wild values must not squeeze the rest of their column to a point
        centred[:, wild] = np.nan_to_num(columns[:, wild] - usual.mean(0)[wild]).clip(-far, far)
        spread = np.where(wild, width, spread)
    centred /= np.where(spread > 0, spread, 1)
    return centred


def _tabulated(values: Any, out: Variable, owners: np.ndarray, context: np.ndarray, size: int) -> sparse.csr_array:
    """(gate's elements, context x coordinate or category): the sum of the values that each element owns."""
    if sparse.issparse(values):
        (rows, columns), entries, width = values.coords, values.data, values.shape[1]
    else:
        rows, columns = np.nonzero(~np.isnan(values))
        entries, width = values[rows, columns], values.shape[1]
    if isinstance(out.family, Categorical):
        columns, entries, width = entries.astype(np.intp), np.ones(len(rows)), out.family.states
    columns = context[rows] * width + columns
    shape = (size, int(columns.max(initial=0)) + 1)
    return sparse.csr_array((entries, (owners[rows], columns)), shape=shape)


def _context(node: FactorNode, gate: Variable, part: Indexed, place: int) -> np.ndarray:
    """For each element of a factor, what else picks the parameter: another plate, a rater, the other end of an edge."""
    index, context = part.children[1 + place], np.zeros(math.prod(sizes(node.plates)), dtype=np.intp)
    for plate in node.plates:
        if plate not in index.plates:
            positions = along(np.arange(plate.size)[None], (plate,), node.plates)[0]
            context = context * plate.size + np.broadcast_to(positions, sizes(node.plates)).ravel()
    for i, (plate, other) in enumerate(zip(part.used, part.children[1:])):
        if i != place and referent(other) is gate:
            context = context * _size(gate) + _grid(other, node, {gate: _numbering(gate)})
        elif not is_unknown(other):
            context = context * plate.size + _grid(other, node, {}, plate)
    return context


def gate_features(
    engine: Core,
    gate: Variable,
    seeded: Mapping[Variable, np.ndarray],
    rng: np.random.Generator,
    attempt: int = 0,
    drawn: bool = False,
) -> Features | None:
    """None if no data hangs on the gate. `seeded` holds the states (1, *plates) of gates that index this one."""
    graph, qfactor_of, size = engine.folded, engine.qfactor_of, _size(gate)
    if grouped := _paired(engine, gate, seeded, rng, attempt) or _pooled(graph, gate, rng):
        return grouped
    dense, by_context = [], dict[FactorNode, Any]()
    for node in graph.factors_of(gate):
        done = set()
        for part, place in selections(node, gate) if node.out is not gate else ():
            index = part.children[1 + place]
            if any(plate not in node.plates for one in part.children[1:] for plate in one.plates):
                continue  # inside a sum or another index, no row of the data belongs to one element of the gate
            others = set(unknowns_in(index)) - {gate, *seeded}
            if others or repr(index) in done or _is_step(index) or node.out is None:
                continue
            done.add(repr(index))
            values = (
                _completed(engine, node.out, rng) if drawn and node.out in qfactor_of else _evidence(engine, node.out)
            )
            if index is gate and not sparse.issparse(values) and not isinstance(node.out.family, Categorical):
                dense += [_by_element(x, node, gate) for x in _views(values, node, attempt)]
                continue
            owners = _grid(index, node, {**seeded, gate: _numbering(gate)})
            context = _context(node, gate, part, place)
            table = _tabulated(values, node.out, owners, context, size)
            if isinstance(node.out.family, Gaussian):
                seen = _tabulated(values * 0 + 1, node.out, owners, context, size)
                if table.shape[1] <= _DENSE_COLUMNS:
                    dense.append(table.toarray() / np.where(seen.toarray() > 0, seen.toarray(), np.nan))
                    continue
                table = table - seen * np.nanmean(values)
            if node in by_context:  # both ends of an edge describe a node in the same terms
                shape = (size, max(table.shape[1], by_context[node].shape[1]))
                table.resize(shape), by_context[node].resize(shape)
                table = table + by_context[node]
            by_context[node] = table
    return _combined(gate, dense, list(by_context.values()), rng)


def _paired(
    engine: Core, gate: Variable, seeded: Mapping[Variable, np.ndarray], rng: np.random.Generator, attempt: int
) -> Features | None:
    """Where two gates choose together for the ends of a link, each from its node's shares: the nodes' links."""
    graph = engine.folded
    for node in (x for x in graph.factors_of(gate) if x.plates == gate.plates):
        if (out := node.out) is None or out is gate or out.observed is None:
            continue
        gates = (x for x in node.variables if x in engine.qfactor_of and any(selections(node, x)))
        ends = {x: found for x in gates if x.plates == gate.plates and (found := _groups(graph.densities(x)))}
        if len(ends) == 2 and gate in ends:
            (parent, own), (other, (across, far)) = ends.pop(gate), ends.popitem()
            values, labels = _evidence(engine, out), np.zeros(_size(parent), np.intp)
            size = np.int64(len(labels))
            sides = [(own, far), (far, own)][: 1 + (across is parent)]
            tables = [_tabulated(values, out, rows, columns, _size(parent)) for rows, columns in sides]
            if across is parent and not np.isin(own * size + far, far * size + own)[own != far].any():
                for table in tables:  # each pair is listed once, so links have no direction
                    table.resize((len(labels), max(x.shape[1] for x in tables)))
                tables = [tables[0] + tables[1]]
            rows = embedded(sparse.hstack(tables, format="csr"), states_of(gate), rng)
            if attempt:  # nodes may also differ by how many links they have
                degrees = _standardised(np.log1p(sum(abs(table).sum(1) for table in tables))[:, None])
                rows = np.hstack([rows, degrees / 2]) * rng.exponential(size=rows.shape[1] + 1)
            labels[:] = k_means(rows, states_of(gate), rng)
            if across is parent and other in seeded:  # a node has one label, at whichever end it is
                labels[far] = seeded[other].ravel()
                known, unseen = np.unique(far), np.setdiff1d(own, far)
                labels[unseen] = labels[known[nearest(rows[unseen], rows[known])]]
            return Features(rows, False, own, labels=labels, shares=parent)
    return None


def _pooled(graph: FactorGraph, gate: Variable, rng: np.random.Generator) -> Features | None:
    """Where each element holds one category, which says little: the categories of the groups that they fall in."""
    nodes = [node for node in graph.factors_of(gate) if node.out is not gate]
    out = nodes[0].out if len(nodes) == 1 else None
    if out is None or not isinstance(out.family, Categorical) or out.observed is None or out.plates != gate.plates:
        return None
    if (found := _groups(graph.densities(gate))) is None:
        return None
    groups = found[1]
    counts = gate.plates[0].counts if len(gate.plates) == 1 else None
    counts = np.ones(len(groups)) if counts is None else counts
    counts = counts if out.missing is None else counts * ~out.missing.ravel()
    table = sparse.csr_array((counts, (groups, out.codes(0).ravel())))
    return Features(embedded_counts(table, states_of(gate), rng), False, groups)


def row_blends(graph: FactorGraph, rates: Variable, rng: np.random.Generator) -> np.ndarray | None:
    """If `rates` (rows, terms) are summed for the rows of a table of counts: each term's part in a row, about 1."""
    for out in (node.out for node in graph.factors_of(rates) if len(rates.plates) == len(rates.shape) == 1):
        if out is not None and out.observed is not None and out.plates[:1] == rates.plates and _size(out):
            counts, terms = out.observed.reshape((_size(rates), -1)), rates.shape[0]
            if counts.shape[1] >= terms and counts.sum() > 0:
                points = embedded_counts(sparse.csr_array(counts, dtype=float, copy=True), terms, rng)
                return terms * shares(points, terms, rng)
    return None


def covariates(node: FactorNode) -> list[Data]:
    found = dict.fromkeys(x for argument in node.factor.arguments.values() for x in argument.operands())
    return [x for x in found if isinstance(x, Data) and x.plates == node.plates]


def _views(values: np.ndarray, node: FactorNode, attempt: int) -> list[np.ndarray]:
    """What to cluster a response (rows, coordinates) by. With covariates, successive starts take turns among the
    residuals of one regression for all, the response with the covariates, and the residuals with their slopes.
    """
    inputs = [x.numbers.reshape(len(values), -1) for x in covariates(node) if len(values)]
    if not inputs or attempt % 3 == 1:
        return [values, *inputs]
    design, response = _standardised(np.hstack(inputs)), _standardised(values)
    residuals = response - design @ np.linalg.lstsq(design.T @ design, design.T @ response)[0]
    return [residuals, residuals[:, :1] * design] if attempt % 3 else [residuals]


def _by_element(values: np.ndarray, node: FactorNode, gate: Variable) -> np.ndarray:
    """From a factor's rows to (gate's elements, everything else)."""
    order = gate.plates + tuple(plate for plate in node.plates if plate not in gate.plates)
    width = values.size // max(math.prod(sizes(node.plates)), 1)
    return along(values.reshape(1, *sizes(node.plates), width), node.plates, order).reshape(_size(gate), -1)


def _combined(
    gate: Variable,
    dense: list[np.ndarray],
    tables: list[Any],
    rng: np.random.Generator,
) -> Features | None:
    states = states_of(gate)
    weights = gate.plates[0].counts if len(gate.plates) == 1 else None
    columns = [_standardised(np.hstack(dense) if len(dense) > 1 else dense[0])] if dense else []
    columns = [x for x in columns if x.size]
    if tables:
        table = sparse.hstack(tables, format="csr")
        columns.append(embedded(table, states, rng))
    return (
        Features(np.hstack(columns) if len(columns) > 1 else columns[0], not tables, None, weights) if columns else None
    )


def _groups(densities: list[FactorNode]) -> tuple[Variable, np.ndarray] | None:
    """A gate's parent, and the element of it that each of the gate's elements reads, where that varies."""
    for node in densities:
        for argument in node.factor.arguments.values():
            parent = referent(argument)
            plain = set(unknowns_in(argument)) == {parent} and not any(isinstance(x, Pick) for x in argument.walk())
            if plain and isinstance(parent, Variable) and parent.plates:
                numbers = _numbering(parent).astype(np.int32)[(...,) + (None,) * len(parent.shape)]
                read = evaluate(argument, {parent: numbers})[(...,) + (0,) * len(parent.shape)]
                read = along(read, argument.plates, node.plates)[0]
                return parent, np.broadcast_to(read, sizes(node.plates)).ravel()
    return None
