"""q at one moment, for the code above the engine to read without the compiled program."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

from ..graph.batching import Batching
from ..graph.expansion.polynomial import Function
from ..graph.nodes import Variable
from .centring import Origins
from .core import Core, State
from .program import Program
from .qfactors.base import Draws, QFactor
from .response.linearization import Linearization
from .rules.bp import BeliefPropagation, log_marginal
from .rules.decimation import Decimation
from .states import most_probable


class Snapshot:
    """The `qfactors` of a folded graph, and their beliefs in `state`. Later updates of an engine do not change it."""

    def __init__(self, batching: Batching, program: Program, state: State) -> None:
        self.batching, self._program, self.state = batching, program, state
        self.qfactors, self.qfactor_of = program.qfactors, program.qfactor_of

    @classmethod
    def of(cls, engine: Core) -> Self:
        return cls(engine.batching, engine.program, engine.state())

    @classmethod
    def filled(cls, batching: Batching, origins: Origins, fill: Callable[[Mapping[Variable, QFactor]], None]) -> Self:
        """With no engine, for a graph that lacks its data. `fill` gives the q-factors their beliefs."""
        program = Program(batching.graph, origins, collapse=False)
        fill(program.qfactor_of)
        return cls(batching, program, State(origins, [qfactor.snapshot() for qfactor in program.qfactors]))

    def belief(self, qfactor: QFactor) -> Any:
        return self.state.beliefs[self._program.position[qfactor]]

    def heard(self, qfactor: QFactor) -> list[QFactor]:
        """The q-factors that its messages depend on, which may include itself."""
        return [self._by_source[source] for source in qfactor.heard if source in self._by_source]

    @cached_property
    def _by_source(self) -> dict[Any, QFactor]:
        return {qfactor.source: qfactor for qfactor in self.qfactors}

    @cached_property
    def receivers(self) -> set[QFactor]:
        """The q-factors that stored messages go to."""
        return {qfactor for stored in self._program.stored.values() for qfactor in stored.receivers}

    @cached_property
    def nonconjugate(self) -> set[QFactor]:
        """The q-factors that a nonlinear function reads, so that their families need not hold their conditionals."""
        atoms = (atom for terms in self._program.terms.values() for term in terms for atom in term.atoms)
        inner = (term for atom in atoms if isinstance(atom, Function) for terms in atom.inputs for term in terms)
        return {self.qfactor_of[moment.variable] for term in inner for moment in term.moments()}

    def most_probable(self) -> Draws:
        """The jointly most probable states of the discrete variables."""
        return most_probable(self._program, self.state)

    @cached_property
    def decimation(self) -> Decimation | None:
        """What draws together the variables of belief propagation's factors, but for those in a chain or a tree."""
        factors = [x for x in self._program.stored.values() if isinstance(x, BeliefPropagation)]
        factors = [x for x in factors if all(q.elementwise for q in x.receivers) and x.node.name in self.state.messages]
        owners = {variable: self.qfactor_of[variable] for factor in factors for variable in factor.variables}
        logs = {variable: log_marginal(owner, self.belief(owner), variable) for variable, owner in owners.items()}
        messages = {factor: self.state.messages[factor.node.name][0] for factor in factors if factor.size}
        return Decimation(messages, logs) if messages else None

    def linearization(self, converged: bool) -> Linearization:
        return Linearization(self.batching.graph, self.state, converged, dict(self._program.rules))
