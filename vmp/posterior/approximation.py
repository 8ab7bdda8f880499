"""`fit.approximation`: what q keeps together and what it leaves apart, in words."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..engine.choosing.discrete import LOOPY
from ..engine.rules.kinds import RULES
from ..errors import abridged
from ..graph.factor_graph import FactorGraph
from ..graph.groups import CHAIN, DISCRETE, FACTORIZED, GAUSSIAN, PREDICTIVE, SCALED, Group
from ..graph.nodes import Variable

_MOST_NAMES, _MOST_LINES = 6, 12
_FORMS = {
    CHAIN: "one Markov chain",
    GAUSSIAN: "one joint Gaussian",
    SCALED: "a Gaussian joint with its precision",
    DISCRETE: "one junction tree",
    FACTORIZED: "mean-field",
    PREDICTIVE: "the exact predictive",
}


class Choice(NamedTuple):
    """The `form` of q over some `variables`, and the `reason` for it."""

    variables: tuple[str, ...]
    form: str
    reason: str

    def __str__(self) -> str:
        return f"{_listed(self.variables)}: {self.form}" + (f", because {self.reason}" if self.reason else "")


@dataclass(frozen=True, repr=False)
class Approximation:
    """How q is factorised. It prints as a line for each of its `choices`, which are independent under q.

    Attributes
    ----------
    q : str
        The option that chose it: "auto" or "mean-field".
    choices : tuple of Choice
        Each has the names of its `variables`, its `form` and its `reason`.
    rules : tuple of Choice
        The same for the factors that take another rule than VMP, or fell back to it: names, rule and reason.
    caveat : str
        What else limits the answer, such as a stream's dependence on the order of its data; or empty.
    uncorrected : tuple of Choice
        The variables of a stream that get no linear response, and why.

    Examples
    --------
    >>> import vmp
    >>> g = vmp.FactorGraph()
    >>> a, b = g.add("a", vmp.Normal(0, sd=1)), g.add("b", vmp.Normal(0, sd=1))
    >>> y = g.add("y", vmp.Normal(a + b, sd=1), observed=2.0)
    >>> print(vmp.infer(g).approximation)
    q="auto"
      a, b: one joint Gaussian, because factors add them together
    """

    q: str
    choices: tuple[Choice, ...]
    rules: tuple[Choice, ...] = ()
    caveat: str = ""
    uncorrected: tuple[Choice, ...] = ()

    @classmethod
    def of(
        cls,
        graph: FactorGraph,
        caveat_of: Callable[[Variable], str],
        caveat: str = "",
        uncorrected: Mapping[str, str] | None = None,
    ) -> Self:
        """`uncorrected` says why each of some variables has no linear response."""
        names = defaultdict(list)
        for name, reason in (uncorrected or {}).items():
            names[reason.rstrip(".")].append(name)
        narrow = tuple(Choice(tuple(x), "q's own sds, which may be too small", reason) for reason, x in names.items())
        return cls(graph.q, tuple(_choices(graph, caveat_of)), tuple(_rules(graph)), caveat, narrow)

    def __getitem__(self, name: str) -> Choice:
        """The choice that holds a variable, or a factor with stored messages."""
        return {variable: choice for choice in self.choices + self.rules for variable in choice.variables}[name]

    def __repr__(self) -> str:
        lines = [f"  {choice}" for choice in self.choices[:_MOST_LINES]]
        if len(self.choices) > _MOST_LINES:
            lines.append(f"  ... and {len(self.choices) - _MOST_LINES:,} more")
        lines += [f"  {x}" for x in self.rules[:_MOST_LINES] + self.uncorrected[:_MOST_LINES]]
        lines += [f"  but {self.caveat}"] * bool(self.caveat)
        return "\n".join([f'q="{self.q}"', *lines])


def _choices(graph: FactorGraph, caveat: Callable[[Variable], str]) -> Iterator[Choice]:
    groups, dropped = graph.groups, graph.dropped()
    latent = dict.fromkeys(x for x in graph.variables if not x.complete and x not in dropped)
    for group in groups.deciding:
        if names := tuple(x.name for x in group.variables if x in latent and groups.of(x) is group):
            parts = _form(group, graph), caveat(graph[names[0]]) if group.kind == GAUSSIAN else ""
            yield Choice(names, ", ".join(filter(None, parts)), group.reason or "the model declares it")
    if rest := [variable for variable in latent if groups.of(variable) is None]:
        each = "each variable and plate element" if any(x.plates for x in rest) else "each variable"
        yield Choice(tuple(variable.name for variable in rest), f"mean-field, with one q for {each}", "")


def _rules(graph: FactorGraph) -> Iterator[Choice]:
    titles, factors = {kind.name: kind.title for kind in RULES}, defaultdict(list)
    for name, choice in graph.rules.items():
        factors[choice].append(name)
    return (Choice(tuple(names), titles.get(rule, rule.upper()), reason) for (rule, reason), names in factors.items())


def _form(group: Group, graph: FactorGraph) -> str:
    form = _FORMS.get(group.kind) or f"one {getattr(group.kind, '__name__', group.kind)}"
    if group.reason == LOOPY:
        return "a marginal for each element"
    if group.kind in (FACTORIZED, PREDICTIVE):
        return form
    times = dict.fromkeys(x.plates[-1] for x in group.variables if x in graph.groups.chains)
    along = f" along {_listed(plate.name for plate in times)}" if times else ""
    shared = [plate.name for plate in group.shared if plate not in times]
    return form + along + (f" for each element of {_listed(shared)}" if shared else "")


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return abridged(names, _MOST_NAMES - (len(names) > _MOST_NAMES))
