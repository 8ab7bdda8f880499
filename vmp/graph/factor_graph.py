"""The factor graph: a model, built node by node and checked as it grows."""

from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any

from ..errors import ModelError, UnknownName, about
from ..families import Family
from . import declaring, describing, editing, reading
from .chains import chain
from .checking import checked, implied_by, require_distribution, variable_of
from .conditions import Condition, are_exclusive, describe, require_same
from .constraints import constraint_of
from .definitions import Definition, define
from .design import Design
from .expressions import Expression
from .factor import Distribution, Factor
from .groups import MEAN_FIELD, Group, Groups
from .nodes import Data, FactorNode, Named, Variable
from .plates import Plate
from .validate import require_sound

Plates = Plate | str | Sequence[Plate | str]
Node = Plate | Data | Variable | FactorNode


class FactorGraph:
    """A Bayesian model as variables, factors and known data on named plates.

    `g[name]` is a node or a plate. `nodes` holds them all, in the order they were added.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.groups = Groups()
        self.q = MEAN_FIELD  # in a fit's graph, how its groups were chosen
        self.rule: str | None = None  # in a fit's graph, the message rule that was asked for
        self.rules: dict[str, tuple[str, str]] = {}  # by factor's name, a rule that was chosen for it, and why
        self.pairs: dict[tuple[str, str], Any] = {}  # of a joint's elements, that data outside this graph multiplies
        self.conditions: dict[str, Condition] = {}  # of the variables and factors that were added under `when`
        self.is_fitted = False  # whether it is an engine's or a fit's, and so cannot be edited
        self.compiled: dict[Hashable, Any] = {}  # what `infer` may use again until a node is added or removed
        self._given: dict[str, None] = {}  # the names that `observe` has set
        self._declared: tuple[list[Group], int] | None = None  # before `observe` cut them, and how many then stood
        self.definitions: dict[str, Definition] = {}  # `g[name]` puts one on this graph's own nodes
        self.design: Design | None = None  # how a table's columns become its data, if a formula built it
        self.scaled: dict[str, Any] | None = None  # which priors were set from which data, in a ready-made model
        self._open: Condition = ()
        self._scope = ""
        self._variables: dict[str, Variable] = {}
        self._factors: dict[Variable, list[FactorNode]] = {}
        self._forms: dict[Hashable, Any] = {}  # of the factors that have passed the checks

    observe, replace, remove = editing.observe, editing.replace, editing.remove
    copy, scope = editing.copy, editing.scope
    joint, factorize, when = declaring.joint, declaring.factorize, declaring.when
    define, chain = define, chain
    factors_of, densities, current = reading.factors_of, reading.densities, reading.current
    is_childless, dropped = reading.is_childless, reading.dropped
    without, without_nodes = reading.without, reading.without_nodes
    to_networkx, to_dot, draw = describing.to_networkx, describing.to_dot, describing.draw
    __repr__, _repr_mimebundle_ = describing.listing, describing.mimebundle

    # Building

    def plate(self, name: str, size_or_labels: Any, counts: Any = None, lengths: Any = None) -> Plate:
        """Adds a named axis of repetition.

        Parameters
        ----------
        name
            Plates and nodes share one namespace.
        size_or_labels
            A number of elements, or their distinct labels.
        counts : (size,), optional
            Element i stands for that many identical copies.
        lengths : (sequences,), optional
            The plate is several sequences laid end to end, for `chain`.

        Returns
        -------
        Plate
            For `plates=`.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> g.plate("school", ["north", "south"])
        Plate('school', 2)
        """
        with self._adding(name := self._scoped(name)):
            return self.put(Plate(size_or_labels, counts, lengths, name=name))

    def data(self, name: str, values: Any, plates: Plates = (), *, setting: bool = False) -> Data:
        """Adds a known input: a covariate, a constant for each element, or labels to look up by.

        Parameters
        ----------
        name
            Plates and nodes share one namespace.
        values : (*plates, *value)
            Complete numbers or labels, which are copied. A table's index is matched to its plate's labels, or else to
            the first table on that plate.
        plates
            A plate or its name, or a list of them, in the order of the array's axes.
        setting
            Whether it is part of the model, like a constant, so that `fit.save(path, data=False)` keeps it.

        Returns
        -------
        Data
            A node for use in expressions.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> g.data("X", np.zeros((5, 3)), plates=g.plate("row", 5)).shape
        (3,)
        """
        with self._adding(name := self._scoped(name)):
            node = Data(name, values, self._plates(plates))
            node.is_setting = setting
            return self.put(node)

    def variable(self, name: str, family: Family, plates: Plates = (), observed: Any = None) -> Variable:
        """Adds a variable node alone, for `factor` to attach to.

        Parameters
        ----------
        name
            Plates and nodes share one namespace.
        family
            One of `vmp.families`, which sets the shape of a value.
        plates
            A plate or its name, or a list of them, in the order of the array's axes.
        observed : (*plates, *value), optional
            With NaN or None where missing. A table is matched to the plates, as in `data`.

        Returns
        -------
        Variable
            A node for use in expressions.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> g.variable("w", vmp.families.Gaussian(shape=(3,))).shape
        (3,)
        """
        with self._adding(name := self._scoped(name)):
            require_sound(family)
            return self.put(Variable(name, family, self._plates(plates), observed))

    def factor(
        self, name: str, factor: Factor, plates: Plates = (), out: Variable | str | None = None, rule: str | None = None
    ) -> FactorNode:
        """Adds a factor node alone.

        Parameters
        ----------
        name
            Plates and nodes share one namespace.
        factor
            A distribution, a `Potential` or a `BlackBox`.
        plates
            Those that it repeats along: every plate of its arguments.
        out
            For a distribution, the variable that it is the density of.
        rule
            Its message rule, as in `add`.

        Returns
        -------
        FactorNode
            The factor in its place.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> x = g.variable("x", vmp.families.Gaussian())
        >>> g.factor("prior", vmp.Normal(0, sd=2), out=x)
        prior: Normal(mean=0, sd=2)
        """
        return self._factor(self._scoped(name), factor, plates, out, rule)

    def _factor(self, name: str, factor: Factor, plates: Plates, out: Any, rule: str | None) -> FactorNode:
        with self._adding(name):
            listed = self._plates(plates)
            if not isinstance(factor, Factor):
                raise ModelError(f"{factor!r} is not a factor, such as vmp.Normal(0, sd=1).")
            if isinstance(factor, Distribution) != (out is not None):
                raise ModelError("a distribution needs out=, the variable it is a density of; no other factor has one.")
            factor = factor.with_rule(rule)
            if out is None:
                return self.put(checked(self, FactorNode(name, factor, listed)))
            out = self._variable(out)
            if listed and set(listed) != set(out.plates):
                raise ModelError(f"its plates must be those of {out.name!r}: {[p.name for p in out.plates]}.")
            if densities := [x for x in self.densities(out) if not self._is_elsewhere(x)]:
                raise ModelError(f"{out.name!r} already has the density {densities[0].name!r}.")
            factor = self._placed(factor, out.name, plates=out.plates)
            node = checked(self, FactorNode(name, factor, out.plates, out))
            out.categories = out.categories or factor.categories(out.name)
            return [self.put(x) for x in (node, *implied_by(self, node))][0]

    def add(
        self, name: str, distribution: Distribution, plates: Plates = (), observed: Any = None, rule: str | None = None
    ) -> Variable:
        """Adds a variable and its density, the factor `p(name)`.

        Parameters
        ----------
        name
            Plates and nodes share one namespace.
        distribution
            Its arguments are numbers, arrays, nodes or expressions, and set the shape of a value.
        plates
            A plate or its name, or a list of them, in the order of the array's axes.
        observed : (*plates, *value), optional
            With NaN or None where missing. A table is matched to the plates, as in `data`.
        rule : {"vmp", "ep"}, optional
            The density's message rule, whatever the options of the run. By default they choose it.

        Returns
        -------
        Variable
            A node for use in expressions.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> mean = g.add("mean", vmp.Normal(0, sd=1))
        >>> y = g.add("y", vmp.Normal(mean, sd=1), plates=g.plate("row", 3), observed=[1.0, 2.0, 5.0])
        >>> print(vmp.infer(g)["mean"].mean.round(6))
        2.0
        """
        name = self._scoped(name)
        if (same := self._in_other_submodels(name)) is not None:
            with about(name):
                distribution = self._placed(distribution, f"{name} | {describe(self._open)}", plates=same.plates)
                require_same(same, variable_of(distribution, name, self._plates(plates), observed))
            self._factor(f"p({name} | {describe(self._open)})", distribution, (), same, rule)
            return same
        with self._adding(name, density := f"p({name})"):
            distribution = self._placed(distribution, name, plates=self._plates(plates))
            variable = variable_of(distribution, name, self._plates(plates), observed)
            node = checked(self, FactorNode(density, distribution.with_rule(rule), variable.plates, variable))
            implied = implied_by(self, node)
        for new in (variable, node, *implied):
            self.put(new)
        return variable

    def constrain(self, name: str, condition: Expression, plates: Plates = ()) -> FactorNode:
        """Adds the observation that a condition holds. The evidence then includes its probability.

        Parameters
        ----------
        name
            The factor's.
        condition
            `a < b`, `a > b` or `vmp.between(a, low, high)`, elementwise, of sums of Gaussian variables times known
            values, whose messages are EP's; or `&`, `|`, `^`, `~`, `==` and `!=` of discrete variables.
        plates
            Those that it repeats along: every plate of the condition.

        Returns
        -------
        FactorNode
            The factor in its place.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> _ = g.constrain("over", g.add("x", vmp.Normal(0, sd=1)) > 0.5)
        >>> print(vmp.infer(g)["x"].mean.round(3))
        1.141
        """
        with about(name):
            factor = constraint_of(condition)
        return self.factor(name, factor, plates)

    def _is_elsewhere(self, node: FactorNode) -> bool:
        return are_exclusive(self.conditions.get(node.name, ()), self._open)

    def _in_other_submodels(self, name: str) -> Variable | None:
        """The variable of this name, if it has densities and none of them holds here."""
        node = self.nodes.get(name) if self._open and isinstance(name, str) else None
        densities = self.densities(node) if isinstance(node, Variable) else []
        return densities[0].out if densities and all(map(self._is_elsewhere, densities)) else None

    def _scoped(self, name: str) -> str:
        return self._scope + name if self._scope and name and isinstance(name, str) else name

    def _placed(self, distribution: Any, name: str, steps: str | None = None, plates: Any = ()) -> Distribution:
        """The density of a variable, which owns any nodes that the distribution adds for itself."""
        if require_distribution(distribution).ties_elements:
            if steps or not plates or plates[-1].counts is not None:
                raise ModelError(
                    "a field lies along a plate with no counts, and is no chain's step. Use g.add(plates=)."
                )
            distribution = distribution.along(plates[-1])
        scope, self._scope, count = self._scope, "", len(self.nodes)
        try:
            placed = distribution.placed(self, f"{name}_first" if steps == "first" else name)
        finally:
            self._scope = scope
        added = len(self.nodes) - count
        for node in islice(reversed(self.nodes.values()), added) if added else ():
            vars(node).update({"owner": name} if isinstance(node, Named) else {})
        return placed

    def _adding(self, *names: str) -> about:
        """Checks that the names are free, and gives a context that names the node in any fault."""
        for name in names:
            if not isinstance(name, str) or not name:
                raise ModelError(f"a name must be a string that is not empty, and {name!r} is not.")
            if name in self.nodes or name in self.definitions:
                raise ModelError(f"the name {name!r} is taken. Plates and nodes share one namespace.")
        return _Adding(self, names[0])

    def put(self, node: Any) -> Any:
        """Adds a finished node, unchecked: for code that derives one graph from another."""
        self.nodes[node.name], self.compiled = node, {}
        vars(node)["_sealed"] = True
        if self._open and isinstance(node, Variable | FactorNode):
            self.conditions[node.name] = self._open
        for plate, index in getattr(node, "indexes", ()):
            vars(plate)["table_index"] = index
        if getattr(node, "steps", None):
            vars(node.plates[-1])["is_time"] = True
        if isinstance(node, Variable):
            self._variables[node.name], self._factors[node] = node, []
        elif isinstance(node, FactorNode):
            for variable in node.variables:
                self._factors[variable].append(node)
        return node

    def _plates(self, plates: Plates) -> tuple[Plate, ...]:
        found: tuple[Plate, ...] = ()
        for given in plates if isinstance(plates, (list, tuple)) else (plates,):
            plate = self._find(given) if isinstance(given, str) else given
            if not isinstance(plate, Plate) or self.nodes.get(plate.name) is not plate:
                raise ModelError(f"{given!r} is not a plate of this graph. Make one with g.plate(name, size).")
            if plate in found:
                raise ModelError("a plate is listed twice. For pairs of elements, look them up from a plate of pairs.")
            found += (plate,)
        return found

    def _variable(self, variable: Variable | str) -> Variable:
        if type(variable) is Variable and variable in self._factors:
            return variable
        found = self._find(variable) if isinstance(variable, str) else variable
        found = self.current(found) if isinstance(found, Variable) else None
        if not isinstance(found, Variable) or found not in self._factors:
            raise ModelError(f"{variable!r} is not a variable of this graph.")
        return found

    # Reading

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str) or (node := self._find(name)) is None:
            raise UnknownName(f"the graph has no node or plate {name!r}.")
        return node.within(self) if isinstance(node, Definition) else node

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def _find(self, name: str) -> Any:
        """In the innermost scope that has it."""
        scope = self._scope
        while scope and scope + name not in self.nodes and scope + name not in self.definitions:
            scope = scope[: scope.rfind("/", 0, -1) + 1]
        found = self.nodes.get(scope + name, self.definitions.get(scope + name))
        return self.design.find(name, self) if found is None and self.design else found

    def defines(self, name: object) -> bool:
        """Whether it is a name that `define` gave, or that of a formula's term."""
        if not isinstance(name, str) or name in self.nodes:
            return False
        return name in self.definitions or bool(self.design and self.design.find(name, self) is not None)

    @property
    def changing(self) -> tuple[str, ...]:
        """The nodes that `observe` has set, and so may set again."""
        return tuple(self._given)

    @property
    def variables(self) -> list[Variable]:
        """Observed and latent, in the order added."""
        return list(self._variables.values())

    @property
    def factors(self) -> list[FactorNode]:
        """In the order added."""
        return [node for node in self.nodes.values() if isinstance(node, FactorNode)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forms": {}, "compiled": {}}


class _Adding(about):
    """Also takes back whatever was added before a fault."""

    def __init__(self, graph: FactorGraph, name: str) -> None:
        self.name, self._graph, self._count = name, graph, len(graph.nodes)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        nodes, factors = self._graph.nodes, self._graph._factors
        while error is not None and len(nodes) > self._count:
            factors.pop(node := nodes.popitem()[1], None)  # type: ignore[arg-type]
            self._graph._variables.pop(node.name, None)
            self._graph.conditions.pop(node.name, None)
            for variable in node.variables if isinstance(node, FactorNode) else ():
                factors[variable].remove(node)  # type: ignore[arg-type]
        super().__exit__(kind, error, traceback)
