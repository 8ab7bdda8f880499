"""Reading a Gaussian chain's two densities as a state-space model, and judging whether it needs that form."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...errors import ModelError
from ...families import Gaussian
from ...families.base import with_ndim
from ...families.categorical import Discrete
from ...graph.evaluate import Values, along, evaluate, pinned
from ...graph.expressions import Add, Expression, Indexed, PlateSum, Previous, as_expression
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.nodes import Data, FactorNode, Variable, sizes
from ...graph.noiseless import noise_masks
from ...graph.traits import PRECISION_POWERS
from ...graph.validate import is_unknown, unknowns_in
from ...kernels import linalg
from ...kernels.roots import Root, square_root
from ...kernels.special import LOG_2PI

# Stiffness is a step's precision times its state's variance. The precision form loses about that factor in accuracy.
STIFF = 1e6  # from here on, a chain takes the state-space form
TOO_STIFF_TO_JOIN = 1e11  # a joint has only the precision form, which is worth a few lost digits
_DOUBLINGS = 6  # of the number of steps over which a state's prior variance is followed
_TRIALS = 2  # values of the latent parents, beyond one for each state of a gate


def is_gaussian(node: FactorNode) -> bool:
    """Whether a density is a Gaussian's, with a mean and one spread."""
    return traits_of(node).spread is not None


def _on_plates(expression: Expression, node: FactorNode, shape: tuple[int, ...], values: Values) -> np.ndarray:
    """(samples, *plates, size): the value, as wide as `shape`, and of length 1 where it does not vary."""
    array = along(evaluate(expression, values), expression.plates, node.plates)
    lead = array.shape[: 1 + len(node.plates)]
    return np.broadcast_to(with_ndim(array, len(lead) + len(shape)), lead + shape).reshape(*lead, math.prod(shape))


def _parents_at(expression: Expression, value: Callable[[Variable], Any]) -> dict[Variable, np.ndarray]:
    return {x: np.broadcast_to(value(x), (1, *x.full_shape)) for x in unknowns_in(expression)}


def affine_map(
    expression: Expression, chain: Variable, node: FactorNode, shape: tuple[int, ...], value: Callable[[Variable], Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix (*plates, size, D) and the offset (*plates, size) that map a state to an expression's value."""
    state = Variable(chain.name, chain.family, ())

    def alone(part: Expression) -> Expression | None:
        return state if part is chain or (isinstance(part, Indexed) and part.children[0] is chain) else None

    def linear(part: Expression) -> Expression:  # not the difference of two values, in which a large offset would round
        if state not in part.walk() or part is state:
            return part
        children = (0.0 * x if isinstance(part, Add) and state not in x.walk() else linear(x) for x in part.children)
        return part.with_children(*children)

    expression, size = expression.rewritten(alone), math.prod(chain.shape)
    values = _parents_at(expression, value)
    offset = _on_plates(expression, node, shape, values | {state: np.zeros((1, *chain.shape))})[0]
    if state not in values:
        return np.zeros((1,) * len(node.plates) + (offset.shape[-1], size)), offset
    matrix = _on_plates(linear(expression), node, shape, values | {state: np.eye(size).reshape(size, *chain.shape)})
    return _compact(np.moveaxis(matrix, 0, -1), len(node.plates)), offset


def _compact(array: np.ndarray, plates: int) -> np.ndarray:
    """With length 1 along each plate on which it is constant."""
    for axis in range(plates):
        if array.shape[axis] > 1 and (array == array.take([0], axis)).all():
            array = array.take([0], axis)
    return array


def _mixes_elements(expression: Expression, chain: Variable) -> bool:
    """Whether it reads the chain at other elements of its plates, or sums over them."""
    for part in (part for part in expression.walk() if isinstance(part, Indexed | PlateSum) and chain in part.walk()):
        used = part.used if isinstance(part, Indexed) else (part.over,)
        if not isinstance(part.children[-1], Previous) and not set(used).isdisjoint(chain.plates):
            return True
    return False


class Step:
    """One of a chain's two Gaussian densities, as `state = move @ state before + offset + root @ shock`."""

    def __init__(self, node: FactorNode) -> None:
        traits, arguments = traits_of(node), node.factor.arguments
        assert node.out is not None and traits.mean is not None and traits.spread is not None
        self._mean_port, (self.port, self._kind), self._is_vector = traits.mean, traits.spread, traits.correlated
        self.node, self.chain, self.mean, self.spread = node, node.out, arguments[traits.mean], arguments[self.port]
        self._eye = np.eye(math.prod(self.chain.shape))[(None,) * len(node.plates)]

    @cached_property
    def has_known_mean(self) -> bool:
        """Given the state before."""
        parents = (x for x in self.mean.walk() if isinstance(x, Variable) and x is not self.chain)
        return all(x.complete for x in parents) and not _mixes_elements(self.mean, self.chain)

    @property
    def changes(self) -> bool:
        """Whether its spread reads values that can be replaced."""
        return any(getattr(part, "changing", None) for part in self.spread.walk())

    def _spreads(self) -> np.ndarray:
        """(*plates, D, D) for a vector's density, and otherwise (*plates, size)."""
        if self._is_vector:
            return along(evaluate(self.spread), self.spread.plates, self.node.plates)[0]
        return _on_plates(self.spread, self.node, self.chain.shape, {})[0]

    def matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """The covariances and the precisions (*plates, D, D), where they are known. With no noise, both are zero."""
        if not self._is_vector:
            variances = self.variances()[..., None]
            return variances * self._eye, self._eye / np.where(variances > 0, variances, np.inf)
        spreads = self._spreads()
        whitener = square_root(spreads).whitener if self.node.on_support else None
        pair = spreads, linalg.invert(spreads)[0] if whitener is None else whitener.mT @ whitener
        return pair[::-1] if self._kind == "precision" else pair

    def variances(self) -> np.ndarray:
        """(*plates, size), where they are known."""
        if self._is_vector:
            return linalg.diagonal(self.matrices()[0])
        return self._spreads() ** -PRECISION_POWERS[self._kind]

    # The shocks

    def _root(self) -> Root:
        if self._is_vector and not is_unknown(self.spread):
            root, whitener, log_volume = square_root(self._spreads())
            return Root(root, whitener, log_volume) if self._kind == "cov" else Root(whitener.mT, root.mT, -log_volume)
        root = self._eye  # the shocks are then in the state's units, and their precision is a message
        for mask in () if self._is_vector else noise_masks(self.spread)[1]:
            root = (
                root * _compact(_on_plates(mask, self.node, self.chain.shape, {})[0], len(self.node.plates))[..., None]
            )
        return Root(root, root, np.zeros(root.shape[:-2]))

    @cached_property
    def root(self) -> Root:
        root = self._root()
        if self._is_vector and self.changes:
            pinned(self.spread, partial(self._still_serves, root) if self.has_known_mean else self._spreads)
        return root

    def _still_serves(self, root: Root) -> bool:
        """Whether the present matrix has the same range as this root, in whose units it is well conditioned."""
        if is_unknown(self.spread):
            return True
        now = self._root()
        shocks = root.whitener @ now.root
        whitened = shocks @ shocks.mT + self._eye * ~root.used[..., None]
        inflation = linalg.diagonal(linalg.invert(whitened)[0]) * linalg.diagonal(whitened)
        return bool((inflation < 1e4).all()) and _is_within(now.root, root)

    def shock_density(self, shock: Variable) -> Expression:
        """The log-density in terms of the shock, for a step whose mean is known."""
        node, centred = self.node, {self._mean_port: as_expression(0.0)}
        if not self._is_vector or is_unknown(self.spread):
            return (node.on_support or node.factor.log_density)(shock, **centred, **{self.port: self.spread})
        root, spread = self.root, as_expression(np.eye(shock.shape[0]))
        if self.changes:
            side = root.whitener if self._kind == "cov" else root.root.mT
            unused = self._known(self._eye * ~root.used[..., None])
            spread = self._known(side) @ self.spread @ self._known(side.mT) + unused
        constant = 0.5 * LOG_2PI * (~root.used).sum(-1) - root.log_volume
        return node.factor.log_density(shock, **centred, **{self.port: spread}) + self._known(constant)

    def _known(self, array: np.ndarray) -> Data:
        plates = self.node.plates
        same = tuple(axis for axis in range(len(plates)) if array.shape[axis] == 1)
        return Data(self.node.name, array.squeeze(same), tuple(x for axis, x in enumerate(plates) if axis not in same))

    # The mean

    def _affine(self, value: Callable[[Variable], Any]) -> tuple[np.ndarray, np.ndarray]:
        return affine_map(self.mean, self.chain, self.node, self.chain.shape, value)

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """`move` and `offset`. What is learned of them is left out: that acts through the shocks."""
        move, offset = self._affine(lambda _: 0)
        pinned(self.mean, lambda: np.concatenate([x.ravel() for x in self._affine(lambda _: 0)]))
        if not self.has_known_mean and self.node.on_support and not pinned(self.mean, self._learns_only_with_noise):
            raise ModelError(
                f"{self.node.name!r}: where a state has no noise, its mean must be a known function of the same "
                "chain's state before, or q could never move. Give those coordinates some noise, or make the unknown "
                "one more coordinate of the state, with no noise."
            )
        return move, offset

    def _learns_only_with_noise(self) -> bool:
        if _mixes_elements(self.mean, self.chain):
            return False
        rng, (move, offset) = np.random.default_rng(0), self._affine(lambda _: 0)
        states = max(getattr(x.family, "states", 0) for x in self.node.variables)

        def value(trial: int, parent: Variable) -> Any:
            shape = parent.full_shape
            if isinstance(parent.family, Discrete):
                return (
                    trial % parent.family.states if trial < states else rng.integers(parent.family.states, size=shape)
                )
            return rng.normal(size=shape) * (1 + np.abs(offset).max())

        trials = (self._affine(partial(value, trial)) for trial in range(states + _TRIALS))
        return all(_is_within(x, self.root) for a, b in trials for x in (a - move, (b - offset)[..., None]))


def _is_within(columns: np.ndarray, root: Root) -> bool:
    """Whether (..., D, C) lie in a root's range."""
    scale = np.abs(root.root) @ np.abs(root.whitener) @ np.abs(columns)
    return bool((np.abs(columns - root.root @ (root.whitener @ columns)) <= 1e-10 * scale).all())


def steps_of(chain: Variable, graph: FactorGraph) -> tuple[Step, Step] | None:
    """The first and the later step, if the chain is wholly latent and both are Gaussian."""
    densities = graph.densities(chain)
    if chain.observed is not None or len(densities) != 2 or not all(map(is_gaussian, densities)):
        return None
    first, later = sorted(densities, key=lambda node: node.steps != "first")
    return Step(first), Step(later)


def lacks_noise(variable: Variable, graph: FactorGraph) -> bool:
    return any(node.on_support for node in graph.densities(variable))


def is_noiseless_chain(variable: Variable, graph: FactorGraph) -> bool:
    """Whether it lacks noise in some direction, and can take the state-space form."""
    is_chain = variable in graph.groups.chains and all(sizes(variable.plates))
    return is_chain and lacks_noise(variable, graph) and steps_of(variable, graph) is not None


def require_noise(variable: Variable, graph: FactorGraph) -> None:
    """For a variable that is not to take the state-space form. A chain that has lost a density is only read."""
    if lacks_noise(variable, graph) and len(graph.densities(variable)) == 2 and all(sizes(variable.plates)):
        raise ModelError(
            f"{variable.name!r} has states with no noise, which only a q that is joint along its chain can hold. "
            "Drop joint=False, and leave it out of g.factorize."
        )


def needs_state_space(chain: Variable, graph: FactorGraph) -> bool:
    """A spread that can be replaced may become as small as any."""
    if (steps := steps_of(chain, graph)) is None:
        return False
    return lacks_noise(chain, graph) or (steps[1].changes and steps[1].has_known_mean) or is_stiff(chain, graph, STIFF)


@np.errstate(all="ignore")
def is_stiff(chain: Variable, graph: FactorGraph, limit: float) -> bool:
    """Whether its stiffness may be over a limit, judged by its prior and then by what one pass of readings tells."""
    steps = steps_of(chain, graph) if all(sizes(chain.plates)) else None
    if steps is None or not steps[1].has_known_mean or is_unknown(steps[1].spread):
        return False
    first, later = steps
    (covariances, precisions), size = later.matrices(), math.prod(chain.shape)
    precision = np.nanmax(linalg.diagonal(precisions).reshape(-1, size), 0)
    noise = covariances.reshape(-1, size, size).mean(0)
    move = later._affine(lambda _: 0)[0].reshape(-1, size, size)[-1]
    start = np.zeros(size) if is_unknown(first.spread) else first.variances().reshape(-1, size).max(0)
    power, gathered = move, noise
    for _ in range(min(_DOUBLINGS, chain.plates[-1].size.bit_length())):
        power, gathered = power @ power, gathered + power @ gathered @ power.T
    prior = np.fmax(start, power**2 @ start + gathered.diagonal())
    if (precision * prior).max() <= limit:
        return False
    information = seen = _information(chain, graph)
    for _ in range(size - 1):
        seen = move.T @ seen @ move
        information = information + seen
    return bool((precision * (noise.diagonal() + np.fmin(prior, 1 / information.diagonal()))).max() > limit)


def _information(chain: Variable, graph: FactorGraph) -> np.ndarray:
    """(D, D): roughly the precision that a state's children give it. A link's argument is taken as known to about 1."""
    size = math.prod(chain.shape)
    total = np.zeros((size, size))
    for node in (x for x in graph.factors_of(chain) if x.out is not None and x.out is not chain):
        out: Any = node.out
        for port, argument in node.factor.arguments.items():
            argument = argument if argument.exponent is None else argument.exponent
            parts = argument.walk()
            if chain not in parts or any(isinstance(x, PlateSum) or x.exponent is not None for x in parts):
                continue
            shape, variances = argument.shape, np.ones(1)
            if is_gaussian(node) and port == traits_of(node).mean and not is_unknown(Step(node).spread):
                shape, variances = out.shape, Step(node).variances()
            elif isinstance(out.family, Gaussian) and port == (traits_of(node).mean or "mean"):
                variances = np.full(1, np.inf if out.observed is None else np.var(out.observed) or np.inf)
            loadings = affine_map(argument, chain, node, shape, lambda x: 1 - isinstance(x.family, Discrete))[0]
            rows = loadings / np.sqrt(variances)[..., None]
            total += rows.reshape(-1, size).T @ rows.reshape(-1, size) / max(math.prod(rows.shape[:-2]), 1)
    return total
