"""The factor graph: a model, built node by node and checked as it grows."""

import inspect
import math
import textwrap
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Self

from ..errors import ModelError, UnknownName, about
from ..families import Family, Gamma, Gaussian, Wishart
from ..families.categorical import Discrete
from .conditions import Condition, are_exclusive, describe, require_same, state_of
from .constraints import constraint_of
from .expand import Expander
from .expressions import Expression, Indexed, Previous, common_plates
from .factor import Distribution, Factor
from .groups import AUTO, CHAIN, DISCRETE, FACTORIZED, GAUSSIAN, MEAN_FIELD, SCALED, Group, Groups
from .nodes import Data, FactorNode, Named, Variable
from .plates import Plate
from .polynomial import Polynomial
from .scaled import require_precision_of
from .timeline import require_regular
from .validate import check_structure, check_values, require_sound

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
        self._open: Condition = ()
        self._factors: dict[Variable, list[FactorNode]] = {}
        self._forms: dict[Hashable, Any] = {}  # of the factors that have passed the checks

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
        with self._adding(name):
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
        with self._adding(name):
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
        with self._adding(name):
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
        with self._adding(name):
            listed = self._plates(plates)
            if not isinstance(factor, Factor):
                raise ModelError(f"{factor!r} is not a factor, such as vmp.Normal(0, sd=1).")
            if isinstance(factor, Distribution) != (out is not None):
                raise ModelError("a distribution needs out=, the variable it is a density of; no other factor has one.")
            factor = factor.with_rule(rule)
            if out is None:
                return self.put(self._checked(FactorNode(name, factor, listed)))
            out = self._variable(out)
            if listed and set(listed) != set(out.plates):
                raise ModelError(f"its plates must be those of {out.name!r}: {[p.name for p in out.plates]}.")
            if densities := [x for x in self.densities(out) if not self._is_elsewhere(x)]:
                raise ModelError(f"{out.name!r} already has the density {densities[0].name!r}.")
            factor = _distribution(factor).placed(self, out.name)
            node = self._checked(FactorNode(name, factor, out.plates, out))
            out.categories = out.categories or factor.categories(out.name)
            return [self.put(x) for x in (node, *self._implied(node))][0]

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
        if self._open and name in self and (same := self._in_other_submodels(name)) is not None:
            with about(name):
                require_same(same, Variable(name, _distribution(distribution).family, self._plates(plates), observed))
            self.factor(f"p({name} | {describe(self._open)})", distribution, out=same, rule=rule)
            return same
        with self._adding(name, density := f"p({name})"):
            distribution = _distribution(distribution).placed(self, name)
            variable = _variable_of(distribution, name, self._plates(plates), observed)
            node = self._checked(FactorNode(density, distribution.with_rule(rule), variable.plates, variable))
            implied = self._implied(node)
        for new in (variable, node, *implied):
            self.put(new)
        return variable

    def _implied(self, density: Any) -> list[FactorNode]:
        nodes = []
        for name, factor in density.factor.implied(density.out):
            with self._adding(name):
                nodes.append(self._checked(FactorNode(name, factor, common_plates(factor.arguments.values()))))
        return nodes

    def constrain(self, name: str, condition: Expression, plates: Plates = ()) -> FactorNode:
        """Adds the observation that a condition holds. The evidence then includes its probability.

        Parameters
        ----------
        name
            The factor's.
        condition
            `a < b`, `a > b` or `vmp.between(a, low, high)`, elementwise, of sums of Gaussian variables times known
            values. Its messages are EP's.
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

    def chain(
        self,
        name: str,
        first: Distribution,
        step: Callable[[Expression], Distribution],
        along: Plate | str,
        plates: Plates = (),
        observed: Any = None,
        joint: bool = True,
    ) -> Variable:
        """Adds a Markov chain, with the two factors `p(name[0])` and `p(name)`.

        Parameters
        ----------
        name
            Plates and nodes share one namespace.
        first
            The density of each sequence's first state.
        step
            A function from the state before to the density of the next. It reads its other inputs at the next one's
            time.
        along
            The plate of time. If it has dates, they must be in order, with no gap.
        plates
            Others, each of whose elements has its own chain.
        observed : (*plates, along, *value), optional
            With NaN where missing.
        joint
            Whether q is joint along the chain, or fully factorised.

        Returns
        -------
        Variable
            On the plates (*plates, along).

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> time = g.plate("time", 4)
        >>> g.chain("level", vmp.Normal(0, sd=10), lambda previous: vmp.Normal(previous, sd=1), along=time).plates
        (Plate('time', 4),)
        """
        names = name, f"p({name}[0])", f"p({name})"
        with self._adding(*names):
            listed = self._plates((*self._plates(plates), along))
            if (time := listed[-1]).counts is not None:
                raise ModelError(f"a chain cannot run along {time.name!r}, which has counts.")
            if not _takes_one_argument(step):
                raise ModelError("step is a function of the state before: step=lambda previous: vmp.Normal(...).")
            first = _distribution(first).placed(self, f"{name}_first")
            variable = _variable_of(first, name, listed, observed)
            if not time.is_uneven:
                require_regular(dict(variable.indexes).get(time) if time.naming is None else time.naming, time.starts)
            later = _distribution(step(Indexed((variable, Previous(time)), (time,)))).placed(self, name)
            nodes = [FactorNode(names[1], first, listed, variable, "first")]
            nodes.append(FactorNode(names[2], later, listed, variable, "later"))
            nodes = [self._checked(node) for node in nodes]
        with self._adding(*names):  # again, because `step` may have added nodes
            for node in (variable, *nodes):
                self.put(node)
        if not variable.complete:
            self.groups.add(Group(CHAIN if joint else FACTORIZED, (variable,)))
        return variable

    @contextmanager
    def when(self, variable: Variable | str, state: Any) -> Iterator[None]:
        """Opens a submodel: the variables and factors added inside exist only in one state of a discrete variable.

        `vmp.infer` fits each state's model and weighs it by its evidence. Blocks may nest. A name that is added in
        two states is one variable, with a density in each. A variable's posterior is given that it exists.

        Parameters
        ----------
        variable
            A Bernoulli or Categorical variable on no plate, or its name.
        state
            One of its states.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> biased = g.add("biased", vmp.Bernoulli(0.5))
        >>> with g.when(biased, 0):
        ...     _ = g.add("heads", vmp.Binomial(100, 0.5), observed=63)
        >>> with g.when(biased, 1):
        ...     _ = g.add("heads", vmp.Binomial(100, g.add("p", vmp.Beta(1, 1))), observed=63)
        >>> print(vmp.infer(g)["biased"].probs.round(3))
        [0.214 0.786]
        """
        gate, before = self._variable(variable), self._open
        outer = (*self.conditions.get(gate.name, ()), *before) if len(self.densities(gate)) < 2 else before
        condition = tuple(dict.fromkeys((*outer, (gate.name, state_of(gate, state)))))
        if are_exclusive(condition, condition):
            raise ModelError(f"{describe(condition)} cannot all hold. Close the other g.when block first.")
        self._open = condition
        try:
            yield
        finally:
            self._open = before

    def _is_elsewhere(self, node: FactorNode) -> bool:
        return are_exclusive(self.conditions.get(node.name, ()), self._open)

    def _in_other_submodels(self, name: str) -> Variable | None:
        """The variable of this name, if it has densities and none of them holds here."""
        densities = self.densities(node) if isinstance(node := self.nodes[name], Variable) else []
        return densities[0].out if densities and all(map(self._is_elsewhere, densities)) else None

    def joint(self, *variables: Variable | str, kind: type | None = None) -> None:
        """Gives variables one q for each element of the plates that they share, joint over the rest.

        Parameters
        ----------
        *variables
            Latent variables or their names: any Gaussians, or any discrete variables, which may have observed entries;
            or a Gaussian and its own Gamma or Wishart precision. One variable alone is joint across its elements.
        kind
            Your own subclass of `vmp.extend.QFactor`, which then decides what variables it takes.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
        >>> y = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
        >>> g.joint(a, b)
        >>> print(vmp.infer(g, q="mean-field")["a"].var.round(3))
        0.667
        """
        members = tuple(dict.fromkeys(self._variable(variable) for variable in variables))
        with about(f"joint({', '.join(member.name for member in members)})"):
            for member in members:
                group = self.groups.of(member)
                takes_gaps = isinstance(member.family, Discrete | Gaussian)
                observed = member.complete or (member.observed is not None and not takes_gaps)
                if observed or (group and group.kind not in (CHAIN, FACTORIZED) and not group.reason):
                    state = f"{member.name!r} is {'observed' if observed else 'already in a joint'}"
                    raise ModelError(f"{state}. Name all of one joint's latent variables in one call.")
            group = Group(kind, members) if kind and members else self._joint(members)
        if any(map(self.groups.of, members)):  # in a fit's graph, what was chosen may overlap the new group
            self.groups = self.groups.declared()
        self.groups.add(group)

    def factorize(self, *variables: Variable | str) -> None:
        """Keeps variables mean-field, with one q for each plate element, where `q="auto"` would join them.

        Parameters
        ----------
        *variables
            Variables or their names, which are in no joint and are not joint chains.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> a, b = (g.add(name, vmp.Normal(0, sd=1)) for name in "ab")
        >>> y = g.add("y", vmp.Normal(a + b, sd=1), observed=3.0)
        >>> g.factorize(a, b)
        >>> print(vmp.infer(g)["a"].var.round(3))
        0.5
        """
        members = tuple(dict.fromkeys(self._variable(variable) for variable in variables))
        declared = self.groups.declared()
        for member in (member for member in members if declared.kind_of(member) not in (None, FACTORIZED)):
            raise ModelError(f"{member.name!r} was declared joint. Drop that joint, or pass joint=False to g.chain.")
        if members:
            self.groups = Groups([*declared, Group(FACTORIZED, members)])

    def _joint(self, members: tuple[Variable, ...]) -> Group:
        gaussians = [member for member in members if isinstance(member.family, Gaussian)]
        precisions = [member for member in members if isinstance(member.family, Gamma | Wishart)]
        if members and len(gaussians) == len(members):
            return Group(GAUSSIAN, members)
        if members and all(isinstance(member.family, Discrete) for member in members):
            return Group(DISCRETE, members)
        if len(members) == 2 and gaussians and precisions and gaussians[0].observed is None:
            self._require_scale(gaussians[0], precisions[0])
            return Group(SCALED, (gaussians[0], precisions[0]))
        raise ModelError(
            "a joint takes Gaussians, or one Gaussian and its own Gamma or Wishart precision, or discrete variables."
        )

    def _require_scale(self, gaussian: Variable, precision: Variable) -> None:
        if gaussian in self.groups.chains or precision in self.groups.chains:
            raise ModelError("a chain cannot be joint with a precision. Leave the precision out.")
        require_precision_of(gaussian, precision)
        scales = self.groups.scales | {gaussian: precision}
        for node in (node for node in self.factors_of(gaussian) if not node.unloaded):
            with about(node.name):
                self._expanded(node, scales)

    def _adding(self, *names: str) -> about:
        """Checks that the names are free, and gives a context that names the node in any fault."""
        for name in names:
            if not isinstance(name, str) or not name:
                raise ModelError(f"a name must be a string that is not empty, and {name!r} is not.")
            if name in self.nodes:
                raise ModelError(f"the name {name!r} is taken. Plates and nodes share one namespace.")
        return _Adding(self, names[0])

    def put(self, node: Any) -> Any:
        """Adds a finished node, unchecked: for code that derives one graph from another."""
        self.nodes[node.name] = node
        vars(node)["_sealed"] = True
        if self._open and isinstance(node, Variable | FactorNode):
            self.conditions[node.name] = self._open
        for plate, index in getattr(node, "indexes", ()):
            vars(plate)["table_index"] = index
        if getattr(node, "steps", None):
            vars(node.plates[-1])["is_time"] = True
        if isinstance(node, Variable):
            self._factors[node] = []
        elif isinstance(node, FactorNode):
            for variable in node.variables:
                self._factors[variable].append(node)
        return node

    def _checked(self, node: FactorNode) -> FactorNode:
        for source in node.leaves:
            if isinstance(source, Named) and source is not node.out and self.nodes.get(source.name) is not source:
                raise ModelError(f"{source.name!r} belongs to another graph. Add it to this one.")
        if node.out in self._factors and node.out in node.inputs:
            raise ModelError("a variable cannot be an argument of its own density. For a sequence, use g.chain.")
        # In a loop, the form is the same each time: only the numbers and labels need checking again.
        seen = self._forms.get(node.form)
        node.form = seen or node.form  # one object, not one for each node
        fresh = not seen or any(v.missing is not None or v in self.groups.scales for v in node.variables)
        if fresh:
            check_structure(node)
        if node.unloaded:
            return node
        check_values(node)
        if fresh:
            if not all(math.isfinite(term.coefficient) for term in self._expanded(node, self.groups.scales)):
                raise ModelError("its log-density overflows float64. Use units in which its numbers are nearer 1.")
            self._forms[node.form] = node.form
        return node

    def _expanded(self, node: FactorNode, scales: dict[Variable, Variable]) -> Polynomial:
        """Expanding is what finds that a factor is not conjugate."""
        dropped = [node.out] if node.out is not None and self._is_dropped(node.out, node) else []
        try:
            return Expander(dropped, scales).factor(node, self.is_childless(node))
        except ModelError as error:  # which was found in the expansion, and so needs the user's own words
            error.args = (f"in {textwrap.shorten(repr(node.factor), 200)}, {error}",)
            raise

    def _plates(self, plates: Plates) -> tuple[Plate, ...]:
        found: tuple[Plate, ...] = ()
        for given in plates if isinstance(plates, (list, tuple)) else (plates,):
            plate = self.nodes.get(given) if isinstance(given, str) else given
            if not isinstance(plate, Plate) or self.nodes.get(plate.name) is not plate:
                raise ModelError(f"{given!r} is not a plate of this graph. Make one with g.plate(name, size).")
            if plate in found:
                raise ModelError("a plate is listed twice. For pairs of elements, look them up from a plate of pairs.")
            found += (plate,)
        return found

    def _variable(self, variable: Variable | str) -> Variable:
        found = self.nodes.get(variable) if isinstance(variable, str) else variable
        if not isinstance(found, Variable) or found not in self._factors:
            raise ModelError(f"{variable!r} is not a variable of this graph.")
        return found

    # Reading

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UnknownName(f"the graph has no node or plate {name!r}.")
        return self.nodes[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.nodes

    @property
    def variables(self) -> list[Variable]:
        """Observed and latent, in the order added."""
        return list(self._factors)

    @property
    def factors(self) -> list[FactorNode]:
        """In the order added."""
        return [node for node in self.nodes.values() if isinstance(node, FactorNode)]

    def factors_of(self, variable: Variable | str) -> list[FactorNode]:
        """The factors that read a variable, or are its density.

        Parameters
        ----------
        variable
            A variable of this graph, or its name.

        Returns
        -------
        list of FactorNode
            In the order added.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
        >>> [node.name for node in g.factors_of("mean")]
        ['p(mean)', 'p(y)']
        """
        return self._factors[self._variable(variable)]

    def densities(self, variable: Variable | str) -> list[FactorNode]:
        """The factors that a variable is the `out` of.

        Parameters
        ----------
        variable
            A variable of this graph, or its name.

        Returns
        -------
        list of FactorNode
            None, one, or a chain's two.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
        >>> g.densities(y)
        [p(y): Normal(mean=mean, sd=1)]
        """
        variable = self._variable(variable)
        return [node for node in self._factors[variable] if node.out is variable]

    def is_childless(self, density: FactorNode) -> bool:
        """Whether no other factor reads the variable that this one is the density of."""
        return density.out is not None and not density.steps and self._factors.get(density.out, []) in ([], [density])

    def dropped(self) -> set[Variable]:
        """The variables whose missing entries leave the model exactly, with no q."""
        gapped = (variable for variable in self._factors if variable.missing is not None)
        return {v for v in gapped for density in self.densities(v) if self._is_dropped(v, density)}

    def _is_dropped(self, variable: Variable, density: FactorNode) -> bool:
        if variable.missing is None or not self.is_childless(density):
            return False
        if density.log_density().shape == variable.shape or not variable.has_partial_values():
            return True
        # A mean that is joint with its Wishart precision has no moments but those that the whole matrix scales.
        scales = (self.groups.scales.get(parent) for parent in density.parents)
        is_scaled = any(isinstance(getattr(scale, "family", None), Wishart) for scale in scales)
        return self.q == AUTO and not is_scaled and density.factor.marginals() is not None

    def copy(self) -> Self:
        """A graph that later additions to this one do not change.

        Returns
        -------
        FactorGraph
            It shares the nodes, which never change.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> before, row = g.copy(), g.plate("row", 3)
        >>> "row" in before
        False
        """
        other = type(self)()
        vars(other).update({name: copy(value) for name, value in vars(self).items()})
        other._factors = {variable: list(nodes) for variable, nodes in self._factors.items()}
        return other

    def without(self, variables: Collection[Variable]) -> Self:
        """The graph less some variables and their densities. No other factor may read them."""
        other = self.without_nodes()
        for node in self.nodes.values():
            if getattr(node, "out", node) not in variables:
                other.put(node)
        other.groups = self.groups.mapped(lambda node: None if node in variables else node)
        return other

    def without_nodes(self) -> Self:
        """An empty graph with the same choices of q."""
        other = type(self)()
        other.groups, other.q, other.pairs = copy(self.groups), self.q, self.pairs
        other.rule, other.rules, other.conditions = self.rule, self.rules, dict(self.conditions)
        return other

    # Drawing: `viz` sits above the graph and loads NetworkX, so it is imported when asked for

    def to_networkx(self, **options: Any) -> Any:
        """The graph in NetworkX.

        Parameters
        ----------
        **options
            Those of `vmp.viz.to_networkx`.

        Returns
        -------
        networkx.Graph
            With a node for each variable and factor.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
        >>> "p(y)" in g.to_networkx()
        True
        """
        from .. import viz

        return viz.to_networkx(self, **options)

    def to_dot(self, **options: Any) -> str:
        """The graph as Graphviz source.

        Parameters
        ----------
        **options
            Those of `vmp.viz.to_dot`.

        Returns
        -------
        str
            In the DOT language.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
        >>> "mean" in g.to_dot()
        True
        """
        from .. import viz

        return viz.to_dot(self, **options)

    def draw(self, path: Any = None, **options: Any) -> Any:
        """A picture of the graph.

        Parameters
        ----------
        path
            A file to write it to, if given.
        **options
            Those of `vmp.viz.draw`.

        Returns
        -------
        Picture
            As `vmp.viz.draw` gives it. A notebook shows it.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> y = g.add("y", vmp.Normal(g.add("mean", vmp.Normal(0, sd=1)), sd=1), observed=0.5)
        >>> picture = g.draw()
        """
        from .. import viz

        return viz.draw(self, path, **options)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> Any:
        from .. import viz

        return viz.mimebundle(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forms": {}}

    def __repr__(self) -> str:
        lines = [_describe(node) for node in list(self.nodes.values())[:_LISTED]]
        if len(self.nodes) > _LISTED:
            lines.append(f"... and {len(self.nodes) - _LISTED:,} more")
        lines += [f"joint    {', '.join(group.names)}" for group in self.groups.declared().joints[:_LISTED]]
        title = f"FactorGraph with {len(self._factors):,} variables and {len(self.factors):,} factors"
        return "\n  ".join([title, *lines])


_LISTED = 60


class _Adding(about):
    """Also takes back whatever was added before a fault."""

    def __init__(self, graph: FactorGraph, name: str) -> None:
        self.name, self._graph, self._count = name, graph, len(graph.nodes)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        nodes, factors = self._graph.nodes, self._graph._factors
        while error is not None and len(nodes) > self._count:
            factors.pop(node := nodes.popitem()[1], None)  # type: ignore[arg-type]
            for variable in node.variables if isinstance(node, FactorNode) else ():
                factors[variable].remove(node)  # type: ignore[arg-type]
        super().__exit__(kind, error, traceback)


def _variable_of(density: Distribution, name: str, plates: tuple[Plate, ...], observed: Any) -> Variable:
    return Variable(name, density.family, plates, observed, density.categories(name))


def _distribution(distribution: Factor) -> Distribution:
    if not isinstance(distribution, Distribution):
        raise ModelError(f"{distribution!r} is not a distribution, such as vmp.Normal(0, sd=1). Others go in g.factor.")
    return distribution


def _takes_one_argument(function: Any) -> bool:
    try:
        return bool(inspect.signature(function).bind(None))
    except TypeError:
        return False


def _describe(node: Node) -> str:
    if isinstance(node, Plate):
        return f"plate    {node.name}: {node.size:,}"
    on = f" on {', '.join(plate.name for plate in node.plates)}" if node.plates else ""
    if isinstance(node, FactorNode):
        return f"factor   {node}{on}"
    if isinstance(node, Data):
        return f"data     {node.name}{on}"
    return f"variable {node.name}: {node.family}{on}{'' if node.observed is None else ', observed'}"
