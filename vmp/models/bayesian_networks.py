"""Learning the tables of a discrete Bayesian network."""

import math
import numbers
from collections.abc import Mapping
from graphlib import CycleError
from typing import Any

from ..errors import DataError, ModelError, about
from ..factors import Dirichlet, Table
from ..graph.data.arrays import require_memory
from ..graph.data.labels import listed
from ..graph.data.tables import by_column, is_dask
from ..graph.factor_graph import FactorGraph
from ..io.cases import case_plate, in_order
from ..options import require_count
from .inputs import states_of, stays_lazy


def bayesian_network(
    dag: Any, table: Any, states: Mapping[Any, Any] | None = None, *, concentration: float = 1.0
) -> FactorGraph:
    """A discrete Bayesian network whose tables are learned from cases, which may have gaps and hidden nodes.

    Parameters
    ----------
    dag
        A NetworkX `DiGraph`, or a list of (parent, child) pairs.
    table : table or mapping
        A row for each case and a column of labels for each node, with None or NaN where missing. A node with no column
        is hidden. Other columns are not read.
    states : mapping, optional
        By node, its states' names or their number; a node's attribute "states" serves too. By default they are a
        pandas column's categories, or else its distinct labels, sorted. A hidden node has 2.
    concentration
        The prior's pseudo-count for each entry of each table.

    Returns
    -------
    FactorGraph
        With each node on the plate `case`, and its table as the Dirichlet variable `<node>_table`, (*parents, states),
        with the parents in the order of `dag.predecessors`.

    Examples
    --------
    >>> cases = {"rain": ["no", "no", "yes", "yes"], "grass": ["dry", "dry", "wet", None]}
    >>> vmp.infer(vmp.models.bayesian_network([("rain", "grass")], cases))["grass_table"].mean.round(2)
    array([[0.75, 0.25],
           [0.33, 0.67]])
    """
    import networkx as nx

    if isinstance(dag, list | tuple) and all(isinstance(edge, list | tuple) and len(edge) == 2 for edge in dag):
        dag = nx.DiGraph(list(dag))
    if not isinstance(dag, nx.DiGraph) or not len(dag):
        raise ModelError("dag is a NetworkX DiGraph with a node or more, or a list of (parent, child) pairs.")
    if not (isinstance(concentration, numbers.Real) and 0 < concentration < math.inf):
        raise ModelError(f"concentration must be a positive number, and is {concentration!r}.")
    parents = {str(node): [str(parent) for parent in dag.predecessors(node)] for node in dag}
    if len(parents) < len(dag):
        raise ModelError("two nodes have the same name as text. Rename one.")
    declared = {str(x): own for x, own in (nx.get_node_attributes(dag, "states") | dict(states or {})).items()}
    if strangers := [name for name in declared if name not in parents]:
        raise ModelError(f"states has {listed(strangers)}, which are not nodes of the network.")
    columns = (
        {name: table[name] for name in table.columns}
        if is_dask(table) and hasattr(table, "columns")
        else by_column(table)
    )
    given = {str(name): column for name, column in (columns or {}).items()}
    _require_columns(parents, given, declared)
    given = {name: given[name] for name in parents if name in given}
    for name, column in given.items():
        if name not in declared and hasattr(getattr(column, "dtype", None), "categories"):
            declared[name] = (column.cat.as_known() if is_dask(column) else column).dtype.categories
    return _learned(given, parents, declared, concentration)


@stays_lazy("case", labels=["cases"], cases="{}", unless=lambda given: "case" in given["parents"])
def _learned(cases: Any, parents: dict[str, list[str]], declared: dict[str, Any], concentration: float) -> FactorGraph:
    g = FactorGraph()
    plates, observed = case_plate(g, cases, parents)
    try:
        order = list(in_order(parents))
    except CycleError as error:
        raise ModelError(f"the network has a cycle, {listed(error.args[1])}. Remove one of its edges.") from None
    for name in order:
        own: Any = declared.get(name)
        own = own if own is not None else states_of(name, observed[name]) if name in observed else 2
        with about(name):
            if isinstance(own, numbers.Number):
                require_count("its number of states", own)
                own = range(own)  # type: ignore[call-overload]
            require_memory(8 * len(own) * math.prod(g[parent].family.states for parent in parents[name]), "its table")
            density = Table(Dirichlet(concentration), *(g[parent] for parent in parents[name]), states=own)
        g.add(name, density, plates, observed.get(name))
    return g


def _require_columns(parents: Mapping[str, list[str]], given: Mapping[str, Any], declared: Mapping[str, Any]) -> None:
    """A misspelt column must not pass for a hidden node."""
    hidden = [name for name in parents if name not in given]
    if len(hidden) == len(parents):
        raise DataError(
            f"the table has no column for any of the nodes {listed(hidden)}. Give a table with their names."
        )
    unused, undeclared = [name for name in given if name not in parents], [x for x in hidden if x not in declared]
    if unused and undeclared:
        raise DataError(
            f"the nodes {listed(undeclared)} have no column, and the columns {listed(unused)} have no node. Correct "
            f"the names; or, if a node is hidden, give its number of states, as in states={{{undeclared[0]!r}: 2}}."
        )
