"""Safeguarded steps, for the q-factors that non-conjugate factors read.

Such a q-factor's messages are the gradient of the ELBO by its mean parameters, so its proposal is a
natural-gradient step of length 1. That may overshoot. The step is shortened until the q-factor's share
of the ELBO has risen.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import gammaincinv

from ..errors import NumericalError
from ..families import Gamma
from ..families.powers import is_further
from ..graph.expansion.axes import aligned
from ..graph.expansion.polynomial import Function, Moment, Rule, Term
from ..graph.nodes import FactorNode, Variable, sizes
from ..kernels.contraction.tensors import Tensor
from .centring import SINGULAR
from .newton import newton_steps
from .program import Owner, Program
from .qfactors.base import Messages, QFactor, mixed

_SHARP = 1e30  # times the precision: as good as a point, however vague the belief was
_SHARP_SHAPE = 10.0
_OVERFLOW = 1e200  # nats; a link has reached its ceiling
_ENOUGH = 0.6  # of the gain that a conjugate factor would have given; under this, shorter steps are tried too
ROUNDING = 8 * math.ulp(1.0)
_WALL, _STEEP = 1.2, 1000.0  # times that gain, and nats for each coordinate; over both, longer steps are tried
_SLACK, _MOST_SLACK = 3e-8, 1e-3  # nats by which a rough rule may misjudge a step: for each row, and in all
_NEAR = 0.05  # nats of divergence
_LENGTHS = [1.0, 0.5, 0.25, *(0.25 * 0.3**i for i in range(1, 12)), *(10.0**-i for i in range(8, 40, 2))]

Energy = Callable[[QFactor], tuple[float, float]]  # the terms that hold a q-factor, and their rounding error


def _curved(term: Term) -> Iterator[Moment]:
    """The moments in which a term's tangent is not a lower bound."""
    for atom in (atom for atom in term.atoms if isinstance(atom, Function)):
        for position, polynomial in enumerate(atom.inputs):
            for inner in polynomial:
                yield from inner.moments() if position in atom.rule.curved else _curved(inner)


class _Search:
    """Tries beliefs in place of a q-factor's current one, and keeps the `best`, which gains the `most`."""

    def __init__(self, qfactor: QFactor, elements: np.ndarray | None, energy: Energy, error: float) -> None:
        self._qfactor, self._elements, self._energy, self._error = qfactor, elements, energy, error
        self.before, noise = energy(qfactor)
        self._old, self._entropy = qfactor.belief, qfactor.entropy()
        self._noise = noise + ROUNDING * abs(self._entropy)
        self.best, self.most = qfactor.belief, -self._noise
        self._promised, self.length = math.inf, 0.0  # of the last step

    def _try(self, trial: Any) -> tuple[float, float]:
        """What a belief gains, and how far away it is in nats."""
        qfactor = self._qfactor
        if self._elements is not None:
            qfactor.commit(self._old)
            trial = qfactor.blend(trial, self._elements)
        if not math.isfinite(entropy := qfactor.entropy_of(trial)):
            return -math.inf, math.inf
        qfactor.commit(trial, entropy)
        distance = max(min(qfactor.divergence(self._old, trial), qfactor.divergence(trial, self._old)), 0.0)
        try:
            gain = (self._energy(qfactor)[0] - self.before) + (entropy - self._entropy)
        except NumericalError:
            if distance < _NEAR:  # this is no overshoot, and a fault must not quietly hold q back
                raise
            return -math.inf, distance
        gain += self._error * min(1.0, 4 * math.sqrt(distance))  # an estimate has the benefit of the doubt
        if gain > self.most:
            self.best, self.most = trial, gain
        return gain, distance

    def along(self, path: Callable[[float], Any], lengths: list[float] = _LENGTHS, enough: float = _ENOUGH) -> bool:
        """Shortens the step while that helps. Returns whether the whole step would do."""
        last = -math.inf
        for length in lengths:
            gain, distance = self._try(path(length))
            promised = distance / length  # what a conjugate factor would have given
            self._promised, self.length = promised, length
            if gain + self._noise >= enough * promised or promised <= self._noise or last >= max(gain, 0.0):
                return length == 1
            last = gain
        return False

    def beyond(self, path: Callable[[float], Any]) -> None:
        """Doubles a whole step while that helps, if it gained as Newton's does down an exponential: one unit a step."""
        if self.most > max(_WALL * self._promised, _STEEP * self._qfactor.weight):
            for length in 2.0 ** np.arange(1, 12):
                if self.most >= self._try(path(length))[0]:
                    break


class Stepper:
    """`qfactors` are those of a program that need safeguarding."""

    def __init__(self, program: Program, error: Callable[[QFactor | None], float] | None = None) -> None:
        """`error` replaces the method of that name, where the black boxes are evaluated elsewhere."""
        self._program, self._error = program, error
        terms = [term for polynomial in program.terms.values() for term in polynomial]
        self.qfactors = dict.fromkeys(program.qfactor_of[moment.variable] for term in terms for moment in _curved(term))
        rough = [(x, term) for term in terms for x in term.atoms if isinstance(x, Function) and x.rule.rough]
        self._slack = {
            program.qfactor_of[moment.variable]: min(_SLACK * math.prod(axis.size for axis in atom.batch), _MOST_SLACK)
            for atom, term in rough
            for moment in term.moments()
        }
        self._stalled: dict[QFactor, Any] = {}  # the belief at which its last step gained nothing
        self._misled: dict[QFactor, Messages] = {}  # estimated messages, toward which no step gained
        self._shares: dict[tuple[QFactor, frozenset[Owner] | None], list[tuple[float, Tensor]]] = {}
        self._errors = [
            program.tensor([Term(term.coefficient, (atom._replace(rule=Rule(atom.rule.error)),))]).tensor
            for term in terms
            for atom in term.atoms
            if isinstance(atom, Function) and atom.rule.error is not None
        ]

    def _is_estimated(self, qfactor: QFactor) -> bool:
        return any(qfactor.source in tensor.sources for tensor in self._errors)

    def error(self, qfactor: QFactor | None = None) -> float:
        """The standard error of the black boxes' terms, or of those that hold a q-factor. They share their draws."""
        if self._error and self._errors:
            return self._error(qfactor)
        return sum(float(x.get()) for x in self._errors if qfactor is None or qfactor.source in x.sources) + 0.0

    def energy(self, qfactor: QFactor, among: frozenset[Owner] | None = None) -> tuple[float, float]:
        """The sum of the terms that hold a q-factor, from all nodes or from some; and its rounding error."""
        program = self._program
        if (qfactor, among) not in self._shares:
            owners = dict.fromkeys(
                owner for owner, _, _ in program.incoming[qfactor] if among is None or owner in among
            )
            products = (program.product(term, ()) for owner in owners for term in program.terms[owner])
            self._shares[qfactor, among] = [(w, x) for w, (x, _) in products if w and qfactor.source in x.sources]
        values = [weight * float(tensor.get()) for weight, tensor in self._shares[qfactor, among]]
        size = sum(map(abs, values))
        return (math.fsum(values), ROUNDING * size) if size < _OVERFLOW else (-math.inf, 0.0)

    def widest_input(self, node: FactorNode) -> float:
        """The largest sd of a Gaussian inside a factor's links; infinite if it has any other function of q, or none."""
        program, variances = self._program, []
        for atom in (x for term in program.terms[node] for x in term.unknowns if isinstance(x, Function)):
            if not atom.rule.gaussian:
                return math.inf
            inputs = (program.tensor(atom.inputs[i], atom.batch) for i in atom.rule.curved)
            moments = [aligned(np.asarray(tensor.get()), axes, atom.batch) for tensor, axes in inputs]
            variances += [np.max(b - a * a, initial=0.0) for a, b in zip(moments[::2], moments[1::2])]
        return math.sqrt(max(variances, default=math.inf))

    def sharpen(self, qfactor: QFactor) -> None:
        """Narrows a belief about its mean. Under a vague one, E[exp(x)] overflows and gradients say little."""
        variable = qfactor.variables[0]
        if qfactor in self.qfactors and isinstance(variable.family, Gamma):
            self._move_to_start(qfactor, variable)
        if qfactor.elementwise and (tamed := qfactor.belief.tamed()):
            qfactor.commit(qfactor.propose({(variable, name): value for name, value in tamed.items()}))
        if qfactor not in self.qfactors:
            return
        if self._is_estimated(qfactor):
            self._narrow_while_it_pays(qfactor)
        elif qfactor.gaussians:
            qfactor.commit(qfactor.tempered(qfactor.natural(qfactor.belief), _SHARP))
        elif isinstance(variable.family, Gamma):
            self._sharpen_positive(qfactor, variable)

    def _factors(self, qfactor: QFactor) -> set[FactorNode]:
        return {owner for owner, _, _ in self._program.incoming[qfactor] if isinstance(owner, FactorNode)}

    def _move_to_start(self, qfactor: QFactor, variable: Variable) -> None:
        """A vague Gamma prior's mean may be a shape in the hundreds, at which the data are all but impossible."""
        ports = (
            x.factor.ports[k] for x in self._factors(qfactor) for k, v in x.factor.arguments.items() if v is variable
        )
        starts, natural = [port.start for port in ports if port.start], qfactor.natural(qfactor.belief)
        if starts and not any(x.any() for (_, statistic), x in natural.items() if is_further(statistic)):
            shape, rate = natural[variable, "log"], -natural[variable, "x"]
            least, most = gammaincinv(shape, 0.01), np.maximum(gammaincinv(shape, 0.99), shape)
            natural[variable, "x"] = -shape * rate / np.clip(max(starts) * rate, least, most)
            qfactor.commit(qfactor.propose(natural))

    def _sharpen_positive(self, qfactor: QFactor, variable: Variable) -> None:
        """It starts as sharp as a share of its rows would make it, since a wide belief needs many nodes for each."""
        rows = max((math.prod(sizes(x.plates)) for x in self._factors(qfactor)), default=0) / max(qfactor.size, 1)
        natural, belief = qfactor.natural(qfactor.belief), qfactor.belief
        shape = natural[variable, "log"] if len(natural) == 2 else belief.log_sd**-2
        qfactor.commit(qfactor.tempered(natural, np.maximum(max(_SHARP_SHAPE, rows / 10) / shape, 1.0)))

    def _narrow_while_it_pays(self, qfactor: QFactor) -> None:
        """A black box is known only by its values, which a point would not tell apart."""
        if qfactor.discrete:
            return
        natural, best, most = qfactor.natural(qfactor.belief), qfactor.belief, -math.inf
        for power in 100.0 ** np.arange(12):
            qfactor.commit(qfactor.tempered(natural, power))
            try:
                share = self.energy(qfactor)[0] + qfactor.entropy()
            except NumericalError:
                continue  # a vague belief may reach where the user's function overflows
            if share <= most:
                break
            best, most = qfactor.belief, share
        qfactor.commit(best if most > -math.inf else qfactor.tempered(natural, 100.0))

    def newton_step(self, qfactor: QFactor, elements: np.ndarray | None, energy: Energy) -> float:
        """Moves along a ridge, and returns the gain."""
        search = _Search(qfactor, elements, energy, self.error(qfactor))
        try:
            within = newton_steps(qfactor, elements, ROUNDING * abs(search.before))
            search.along(lambda x: qfactor.propose(within(x)), _LENGTHS[:7], enough=0.0)
        finally:
            qfactor.commit(search.best)
        return search.most

    def step(
        self, qfactor: QFactor, elements: np.ndarray | None, energy: Energy, on_ridge: Callable[[], float] | None = None
    ) -> Messages:
        """Moves a q-factor, or some of its elements, as far as pays toward the messages, which it returns.

        If that is a short way, it goes on by a `newton_step`, or by calling `on_ridge`.
        """
        if not math.isfinite(energy(qfactor)[0]):
            for other in self.qfactors:
                if other.source in qfactor.heard:
                    self.sharpen(other)
        old, messages, proposal = qfactor.snapshot(), qfactor.messages(), qfactor.proposal()
        search = _Search(qfactor, elements, energy, self.error(qfactor) + self._slack.get(qfactor, 0.0))
        if not (math.isfinite(search.before) and all(np.isfinite(message).all() for message in messages.values())):
            raise NumericalError(
                f"{qfactor.name!r}: a factor that reads it is not finite near its current mean. Check that no "
                "exponent is in the hundreds there, or start it elsewhere with init=."
            )
        widening = qfactor.entropy_of(proposal) - qfactor.entropy()
        try:
            # Nearly all of a much narrower belief survives any mixing, so then its mean is moved instead.
            if qfactor.gaussians and widening > 5 * qfactor.weight:
                search.along(lambda x: proposal if x == 1 else _toward(qfactor, old, messages, x))
            if search.best is old:
                natural = qfactor.natural(old)
                full = search.along(lambda x: proposal if x == 1 else qfactor.propose(mixed(natural, messages, x)))
                if full and qfactor.gaussians and search.best is not old:
                    search.beyond(lambda x: _moved(qfactor, proposal, old, 1 - x))
                at_hand = not messages.keys().isdisjoint(qfactor.inboxes)  # and not on a cluster's workers
                rounding = ROUNDING * abs(search.before)
                # Each of Newton's probes is a pass over the rows, which many rows repay only on a sharp ridge.
                full |= search.length >= 0.25 and self._slack.get(qfactor, 0.0) > _MOST_SLACK / 10
                if at_hand and not full and 1000 * rounding < search.most < 1 + 0.01 * qfactor.size:
                    qfactor.commit(search.best)
                    search.most += on_ridge() if on_ridge else self.newton_step(qfactor, elements, energy)
                    search.best = qfactor.belief
        finally:
            qfactor.commit(search.best)
        if qfactor in self._slack:
            is_stalled = search.most < _MOST_SLACK / 100 and search.length < 0.1
            self._stalled[qfactor] = search.best if is_stalled and elements is None else None
        if search.best is old and elements is None and self._is_estimated(qfactor):
            self._misled[qfactor] = {key: np.array(message) for key, message in messages.items()}
        # Links give a Gaussian a positive curvature, so only rounding can spoil it. A rough rule may curve either way.
        is_stuck = search.best is old if qfactor in self._slack else search.most < 0.1
        if qfactor.gaussians and is_stuck and not self._is_estimated(qfactor) and not math.isfinite(widening):
            raise NumericalError(SINGULAR.format(qfactor.name))
        return messages

    def gains(self, qfactor: QFactor) -> np.ndarray:
        """An estimate of what each element's update would gain, with the shape of the q-factor."""
        if self._stalled.get(qfactor) is qfactor.belief:  # a rough rule's gradient may promise what its value lacks
            return np.zeros(qfactor.shape)
        old, trial = qfactor.belief, qfactor.proposal()
        for length in _LENGTHS:
            if length < 1:
                trial = qfactor.propose(mixed(qfactor.natural(old), qfactor.messages(), length))
            if np.isfinite(found := qfactor.divergences(old, trial)).all():
                found = np.minimum(found, qfactor.divergences(trial, old)) / length**2
                found = np.broadcast_to(qfactor.counted(np.maximum(found, 0.0)), qfactor.shape)
                return np.zeros(qfactor.shape) if self._is_noise(qfactor, float(found.sum())) else found
        return np.full(qfactor.shape, math.inf)

    def _is_noise(self, qfactor: QFactor, gain: float) -> bool:
        """Whether these very messages have failed to bring a gain, which is within the error for each coordinate."""
        if (tried := self._misled.get(qfactor)) is None or gain > qfactor.weight * self.error(qfactor):
            return False
        return all(np.array_equal(tried.get(key, ()), message) for key, message in qfactor.messages().items())


def _toward(qfactor: QFactor, old: Any, messages: Messages, length: float) -> Any:
    """The mean and the covariance that lie `length` of the way from a point at the old mean to the proposal."""
    return _moved(qfactor, qfactor.tempered(messages, 1 / length), old, 1 - length)


def _moved(qfactor: QFactor, belief: Any, old: Any, share: float) -> Any:
    """With its mean moved by a share of the way to the old one."""
    for variable in qfactor.gaussians:
        back = qfactor.deviation(old, variable) - qfactor.deviation(belief, variable)
        belief = qfactor.shifted(belief, variable, share * back)
    return belief
