"""The methods of `FactorGraph` that change what it already holds.

A node never changes, so a fit or a copy that shares it is safe: an edit puts new nodes in the place of old ones.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy as shallow
from typing import TYPE_CHECKING, Any

from ..errors import ModelError, about
from ..families import Gaussian
from ..families.categorical import Discrete
from .chains import step_density
from .checking import checked, implied_by
from .data.labels import listed
from .expressions import Expression
from .factor import Distribution, Factor
from .groups import CHAIN, FACTORIZED, Group, Groups
from .nodes import Data, FactorNode, Named, Variable
from .plates import Plate

if TYPE_CHECKING:
    from .factor_graph import FactorGraph


def observe(self: "FactorGraph", name: Named | str, values: Any) -> None:
    """Sets or changes a variable's observations, or the values of a `g.data`.

    Earlier fits do not change, nor does the graph if the values are refused. Nodes that you hold stay usable in
    expressions; `g[name]` is the one with the new values.

    Parameters
    ----------
    name
        A variable or a `g.data`, or its name.
    values : (*plates, *value) or None
        As for `observed=` in `add`: states by name if they have names, and NaN or None for a gap. None alone makes a
        variable latent again.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1))
    >>> g.observe("y", 3.0)
    >>> print(vmp.infer(g)["mean"].mean.round(6))
    1.5
    """
    old = _editable(self, name)
    if not isinstance(old, Data | Variable):
        raise ModelError(f"{old.name!r} is not a variable or a g.data, so it has no values to set.")
    if values is None and isinstance(old, Variable) and old.observed is None:
        return
    new = _with_values(self, old, values)
    readers = _readers(self, old)
    # A table over whole variables holds for any of their states, and whether or not they are observed.
    plain = isinstance(old, Variable) and not self.groups.of(old) and not self._declared
    if plain and all(node.is_tabulated for node in readers):
        _swap(self, _succession(old, new, readers))
    else:
        _exchange(self, old, new, readers)
    self._given[old.name] = None


def _with_values(graph: "FactorGraph", old: Data | Variable, values: Any) -> Data | Variable:
    if isinstance(old, Variable) and (new := old.in_state(values)) is not None:
        return new
    from .data.new_data import with_states
    from .data.rebind import Rebound

    return Rebound(graph, with_states(graph, {old.name: values}, renew=False), renew=False)[old]


def replace(self: "FactorGraph", name: Variable | FactorNode | str, factor: Factor | Callable[..., Factor]) -> None:
    """Puts another factor in the place of one, on the same plates. If that is refused, the graph does not change.

    Parameters
    ----------
    name
        A factor; or a variable, which keeps its observations and its children, and gets another density.
    factor
        A distribution in place of a density, or else any other factor. For a chain's later steps, a function of the
        state before, as in `chain`.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=3.0)
    >>> g.replace("mean", vmp.Normal(5, sd=1))
    >>> print(vmp.infer(g)["mean"].mean.round(6))
    4.0
    """
    old = _editable(self, name)
    if isinstance(old, Variable):
        densities = [x for x in self.densities(old) if not x.steps or (x.steps == "later") == callable(factor)]
        if len(densities) != 1:
            names = [node.name for node in densities]
            remedy = f"Name the one to replace: {names}" if names else "Give it one with g.factor(..., out=...)"
            raise ModelError(f"{old.name!r} has {len(names) or 'no'} densities. {remedy}.")
        old = densities[0]
    if not isinstance(old, FactorNode):
        raise ModelError(f"{old.name!r} is not a variable or a factor. To change a g.data, use g.observe.")
    with _whole_or_not_at_all(self), about(old.name):
        self._open, self._scope = self.conditions.get(old.name, ()), ""
        if not isinstance(factor, Factor) and old.steps != "later":
            raise ModelError(f"{factor!r} is not a factor, such as vmp.Normal(0, sd=1).")
        read = {part for x in getattr(factor, "arguments", {}).values() for part in self.current(x).walk()}
        _delete(self, [old, *_belongings(self, [old], read)])
        if old.out is not None:
            _replace_density(self, old, old.out, factor)
        elif isinstance(factor, Distribution) or not isinstance(factor, Factor):
            raise ModelError("it is no variable's density, so a distribution cannot take its place.")
        else:
            self.put(checked(self, FactorNode(old.name, factor, old.plates)))


def _replace_density(graph: "FactorGraph", old: FactorNode, out: Variable, factor: Any) -> None:
    density = step_density(factor, out) if old.steps == "later" else factor
    density = graph._placed(density, out.name, old.steps, out.plates)
    family, categories = density.family, density.categories(out.name)
    elementwise = type(family) is type(out.family) and out.shape and not family.shape
    renamed = categories is not None and not (out.categories and out.categories.shown.equals(categories.shown))
    if renamed or (family != out.family and not elementwise):
        if out.categories and categories and set(out.categories.index) == set(categories.index):
            raise ModelError(f"its children read its states in the order {listed(out.categories.index)}. Keep that.")
        new = Variable(out.name, family, out.plates, None if out.observed is None else out.with_gaps)
        vars(new).update(categories=categories, columns=out.columns if new.shape == out.shape else (), dims=out.dims)
        _exchange(graph, out, new, _readers(graph, out))
        out = new
    node = checked(graph, FactorNode(old.name, density, old.plates, out, old.steps))
    if out in _ancestors(graph, (parent for parent in node.parents if parent is not out)):
        raise ModelError(f"it reads a descendant of {out.name!r}, which would make a cycle.")
    for one in (node, *implied_by(graph, node)):
        graph.put(one)


def _ancestors(graph: "FactorGraph", variables: Iterable[Variable]) -> set[Variable]:
    found = set(waiting := list(variables))
    while waiting:
        parents = {parent for node in graph.densities(waiting.pop()) for parent in node.parents} - found
        found |= parents
        waiting += parents
    return found


def remove(self: "FactorGraph", *names: Any) -> None:
    """Takes nodes or plates out of the graph. If anything that stays still needs one, the graph does not change.

    Parameters
    ----------
    *names
        Nodes, plates, defined quantities or their names. A variable goes with its density.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=3.0)
    >>> g.remove("y")
    >>> list(g.nodes)
    ['mean', 'p(mean)']
    """
    named = [_editable(self, name) for name in names]
    defined, named = {x.name for x in named if self.defines(x.name)}, [x for x in named if not self.defines(x.name)]
    densities = [node for x in named if isinstance(x, Variable) for node in self.densities(x)]
    going = dict.fromkeys([*named, *densities])
    going |= dict.fromkeys(_belongings(self, going))
    for node in going:
        if isinstance(node, FactorNode) and node.steps and node.out not in going:
            raise ModelError(f"{node.name!r} is half of a chain's density. Remove the chain, or use g.replace.")
        if users := [x for x in _users(self, node) if x not in going and x.name not in defined]:
            whose = listed(
                list(dict.fromkeys(x.name if getattr(x, "out", None) is None else x.out.name for x in users))
            )
            raise ModelError(f"{node.name!r} is still needed by {whose}. Remove those too, or replace them first.")
    _delete(self, going)
    self.definitions = {name: x for name, x in self.definitions.items() if name not in defined}


def _users(graph: "FactorGraph", node: Any) -> list[Any]:
    if isinstance(node, Plate):
        return [x for x in graph.nodes.values() if node in getattr(x, "plates", ())]
    gated = (name for name, condition in graph.conditions.items() if node.name in dict(condition))
    defined = (x for x in map(graph.__getitem__, graph.definitions) if any(part is node for part in x.walk()))
    return [*_readers(graph, node), *defined, *(graph.nodes[name] for name in gated if name in graph.nodes)]


def _belongings(graph: "FactorGraph", nodes: Iterable[Any], kept: Collection[Any] = ()) -> list[Any]:
    """What densities brought with them, such as a learned table, unless something else has come to read it."""
    going = dict.fromkeys(nodes)
    found, densities = [], [x for x in going if isinstance(x, FactorNode) and x.out is not None]
    owners = {density.variables[0].name for density in densities}
    for density in densities:  # which grows
        near: Iterable[Any] = (*(x for v in density.variables for x in graph.factors_of(v)), *density.inputs)
        for node in (x for x in near if x.owner in owners and x not in going and x not in kept):
            own = graph.densities(node) if isinstance(node, Variable) else []
            if all(reader in going or reader in own for reader in _readers(graph, node)):
                going |= dict.fromkeys((node, *own))
                found += [node, *own]
                densities += own
    return found


def copy(self: "FactorGraph") -> "FactorGraph":
    """Another graph of the same model. Additions and edits to either leave the other as it is.

    Returns
    -------
    FactorGraph
        It shares the nodes, which never change, so those that you hold serve in both.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> before, row = g.copy(), g.plate("row", 3)
    >>> "row" in before
    False
    """
    other = type(self)()
    vars(other).update({name: shallow(value) for name, value in vars(self).items()})
    other._factors = {variable: list(nodes) for variable, nodes in self._factors.items()}
    other.is_fitted, other._scope = False, ""
    return other


@contextmanager
def scope(self: "FactorGraph", name: str) -> Iterator[None]:
    """Opens a block in which new names begin with `name/`, so that one function can add a submodel twice.

    Blocks may nest. Inside one, a name is looked for in that block first, and then in those around it.

    Parameters
    ----------
    name
        The prefix, without its slash.

    Examples
    --------
    >>> g = vmp.FactorGraph()
    >>> for side in ("left", "right"):
    ...     with g.scope(side):
    ...         _ = g.add("size", vmp.Normal(0, sd=1))
    >>> g.variables
    [left/size, right/size]
    """
    if not isinstance(name, str) or not name:
        raise ModelError(f"a scope's name must be a string that is not empty, and {name!r} is not.")
    before, self._scope = self._scope, f"{self._scope}{name}/"
    try:
        yield
    finally:
        self._scope = before


def _editable(graph: "FactorGraph", name: Any) -> Any:
    if graph.is_fitted:
        raise ModelError("a fit's graph stays as it was when fitted. Edit your own graph, or fit.graph.copy().")
    if isinstance(name, str):
        return graph[name]
    node = graph.current(name) if isinstance(name, Expression) else name
    if graph.nodes.get(getattr(node, "name", "")) is not node:
        raise ModelError(f"{name!r} is not a node of this graph. Give a node's name.")
    return node


@contextmanager
def _whole_or_not_at_all(graph: "FactorGraph") -> Iterator[None]:
    before, blocks = copy(graph), (graph._open, graph._scope)
    try:
        yield
    except BaseException:
        vars(graph).update(vars(before))
        raise
    finally:
        graph._open, graph._scope = blocks


def _readers(graph: "FactorGraph", node: Any) -> list[FactorNode]:
    if isinstance(node, Variable):
        return graph._factors[node]
    return [factor for factor in graph.factors if node in factor.leaves] if isinstance(node, Data) else []


def _succession(old: Named, new: Named, readers: list[FactorNode]) -> dict[Any, Any]:
    vars(new).update(lineage=vars(old).setdefault("lineage", object()), owner=old.owner, _sealed=True)
    return {old: new} | {node: node.reading(old, new) for node in readers}


def _swap(graph: "FactorGraph", successors: Mapping[Any, Any]) -> None:
    """Each node's successor takes its place, in every order. A variable comes before its factors."""
    for old, new in successors.items():
        graph.nodes[old.name] = new
        if isinstance(old, Variable):
            graph._variables[old.name], graph._factors[new] = new, graph._factors.pop(old)
        elif isinstance(old, FactorNode):
            for variable in old.variables:
                factors = graph._factors[successors.get(variable, variable)]
                factors[factors.index(old)] = new


def _exchange(graph: "FactorGraph", old: Named, new: Named, readers: list[FactorNode]) -> None:
    """Puts in a node's successor if its factors pass the checks of `g.add` with it."""
    if new.shape != old.shape and readers:
        raise ModelError(f"{readers[0].name!r} reads a value of shape {old.shape}, and the new one has {new.shape}.")
    successors, groups = _succession(old, new, readers), (graph.groups, graph._declared)
    _swap(graph, successors)
    try:
        if isinstance(old, Variable):
            _regroup(graph, old)
        nodes = [successors[node] for node in successors if node is not old]
        for node in nodes:
            with about(node.name):
                checked(graph, node)
        implied = [x for node in nodes if node.out is not None for x in implied_by(graph, node)]
    except BaseException:
        _swap(graph, {new: old for old, new in successors.items()})
        graph.groups, graph._declared = groups
        raise
    owners = {node.out.name for node in nodes if node.out is not None}
    near = (x for node in nodes if _may_imply(node) for parent in node.parents for x in graph._factors[parent])
    if outdated := [x for x in dict.fromkeys(near) if x.owner in owners]:
        _delete(graph, outdated)
    for node in implied:
        graph.put(node)
    for plate, index in new.indexes:
        vars(plate)["table_index"] = index


def _may_imply(node: FactorNode) -> bool:
    return getattr(type(node.factor), "implied", Distribution.implied) is not Distribution.implied


def _regroup(graph: "FactorGraph", old: Variable) -> None:
    """An observed variable leaves its group, which is remembered, so that it rejoins when it is latent again."""
    whole, standing = graph._declared or ([], 0)
    is_chain = any(node.steps for node in graph.densities(old.name))
    if not (whole or is_chain or graph.groups.of(old)):
        return
    whole = [*whole, *list(graph.groups.declared())[standing:]]
    if is_chain and not any(old.name in group.names for group in whole):
        whole.append(Group(CHAIN, (old,)))
    _stand(graph, whole)


def _stand(graph: "FactorGraph", whole: Iterable[Group]) -> None:
    """Of the groups as they were declared, those parts hold that the observations allow."""
    present = Groups(whole).mapped(lambda node: graph.nodes.get(node.name))
    groups = Groups()
    for group in present:

        def member(node: Any, kind: Any = group.kind) -> Any:
            takes_gaps = kind in (CHAIN, FACTORIZED) or isinstance(getattr(node, "family", None), Discrete | Gaussian)
            return node if getattr(node, "observed", None) is None or (takes_gaps and not node.complete) else None

        for standing in Groups([group]).mapped(member):
            groups.add(standing)
    graph.groups, graph._declared = groups, (list(present), len(list(groups))) if list(present) else None


def _delete(graph: "FactorGraph", nodes: Iterable[Any]) -> None:
    nodes = list(nodes)
    for node in (node for node in nodes if isinstance(node, FactorNode)):
        for variable in node.variables:
            graph._factors[variable].remove(node)
    for node in nodes:
        for store in (graph.nodes, graph.conditions, graph._variables, graph._given):
            store.pop(node.name, None)
        graph._factors.pop(node, None)
    graph.compiled = {}
    if any(isinstance(node, Variable) for node in nodes):
        whole, standing = graph._declared or ([], 0)
        _stand(graph, [*whole, *list(graph.groups.declared())[standing:]])
