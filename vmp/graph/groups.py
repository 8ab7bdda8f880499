"""How q is factorised: the groups of variables that it keeps together. Any other variable is mean-field."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .nodes import Variable
from .plates import Plate

AUTO, MEAN_FIELD = "auto", "mean-field"  # the ways of choosing groups

CHAIN = "chain"  # one variable, joint along its last plate
GAUSSIAN = "gaussian"  # Gaussians with one sparse precision matrix
DISCRETE = "discrete"  # discrete variables with one junction tree
SCALED = "scaled"  # a Gaussian and then its own Gamma or Wishart precision
FACTORIZED = "factorized"  # variables that stay mean-field
PREDICTIVE = "predictive"  # variables with no observed descendant: their q is their own density, given their parents

SCOPES = "scopes"  # in `FactorGraph.pairs`: the sets of a tree's nodes that factors outside the graph multiply


@dataclass(frozen=True)
class Group:
    """Variables with one factor of q for each element of the plates that they share, but for those `across`.

    `kind` is one of the names above, or a user's subclass of `QFactor`. `reason` says why the group was chosen, and is
    empty if the user declared it.
    """

    kind: Any
    variables: tuple[Variable, ...]
    across: tuple[Plate, ...] = ()
    reason: str = ""
    folds: tuple[tuple[Variable, ...], ...] = ()  # the like variables that run as one, which fixes its beliefs' layout

    @property
    def shared(self) -> tuple[Plate, ...]:
        """The plates along which its q is independent."""
        first, *others = self.variables
        return tuple(x for x in first.plates if x not in self.across and all(x in other.plates for other in others))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(variable.name for variable in self.variables)


class Groups:
    """A list of groups. A later one takes in any earlier one that it overlaps, and keeps what that one keeps."""

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        self._all: list[Group] = []
        self._of: dict[Variable, Group] = {}
        self.chains: dict[Variable, None] = {}  # whose q is joint along their last plate, alone or in a larger group
        self.scales: dict[Variable, Variable] = {}  # a Gaussian, and the precision that it is joint with
        for group in groups:
            self.add(group)

    def add(self, group: Group) -> None:
        self._all.append(group)
        self._of |= dict.fromkeys(group.variables, group)
        if group.kind == CHAIN:
            self.chains[group.variables[0]] = None
        elif group.kind == SCALED:
            self.scales[group.variables[0]] = group.variables[1]

    def of(self, variable: Variable) -> Group | None:
        """The group that decides a variable's q."""
        return self._of.get(variable)

    @property
    def joints(self) -> list[Group]:
        """The groups that decide a q and are more than one chain."""
        return [x for x in self.deciding if x.kind not in (CHAIN, FACTORIZED, PREDICTIVE)]

    @property
    def deciding(self) -> list[Group]:
        """The groups that no later one has taken in."""
        return [group for group in self._all if any(self._of[variable] is group for variable in group.variables)]

    def kind_of(self, variable: Variable) -> Any:
        """That of its group, or None."""
        return group.kind if (group := self._of.get(variable)) else None

    def declared(self) -> "Groups":
        """Without those that were chosen for the user."""
        return Groups(group for group in self._all if not group.reason)

    def mapped(self, counterpart: Callable[[Any], Any]) -> "Groups":
        """The same groups in a derived graph. `counterpart` gives a variable's or plate's, or None if it has none."""
        groups = Groups()
        for group in self._all:
            variables, across, *runs = (
                tuple(dict.fromkeys(x for x in map(counterpart, nodes) if x is not None))
                for nodes in (group.variables, group.across, *group.folds)
            )
            folds = tuple(run for run in runs if len(run) > 1)
            if len(variables) > (group.kind == SCALED):
                groups.add(replace(group, variables=variables, across=across, folds=folds))
        return groups

    def __iter__(self) -> Iterator[Group]:
        return iter(self._all)

    def __copy__(self) -> "Groups":
        return Groups(self._all)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Groups) and self._all == other._all
