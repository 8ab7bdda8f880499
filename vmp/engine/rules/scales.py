"""EP for a Gaussian whose every coordinate has its own latent spread, as under ARD or the horseshoe.

Mean-field q settles each spread on a small or a large value, and with as many coordinates as rows it fits noise.
Here each is integrated out by quadrature, which leaves a heavy-tailed prior for EP (Seeger, 2008). The spreads' own
beliefs are still mean-field: they follow the Gaussian, and it does not hear them.
"""

from functools import cached_property
from typing import Any

import numpy as np

from ...families import Gamma, Gaussian
from ...graph.evaluate import evaluate
from ...graph.expansion.axes import Axis
from ...graph.expansion.expectation import expected
from ...graph.expansion.polynomial import Polynomial, Table, Term, product, summed
from ...graph.expressions import Choice, Expression, PlateSum
from ...graph.factor import traits_of
from ...graph.factor_graph import FactorGraph
from ...graph.functions import log
from ...graph.nodes import FactorNode
from ...graph.traits import PRECISION_POWERS
from ...kernels import special
from ...kernels.contraction.changing import Changing
from ...kernels.quadrature import tilted
from .base import StoredMessages, Tables
from .ep import ExpectationPropagation
from .likelihoods import Likelihood, Tilt, Unsuited, scalar_tilt

_SCAN, _NODES = np.arange(-100.0, 101, 2.5), np.linspace(0, 1, 64)  # logs of a spread; and shares of its likely range
_RANGES = 1 / (1 + np.exp(-np.arange(-8.0, 4)))  # of the share of a cavity that a spread keeps
_DEPTH = 14.0  # nats
_NARROWING = 0.98  # the most of a cavity's variance that a site leaves, so that every cavity stays proper


class ScaleMixture(Likelihood):
    """A Gaussian density's `precision`, which reads the positive variable `local` at each coordinate."""

    def __init__(self, node: FactorNode, graph: FactorGraph) -> None:
        out: Any = node.out
        is_prior = out is not None and out.observed is None and isinstance(out.family, Gaussian) and not node.steps
        traits = traits_of(node) if is_prior else None
        if traits is None or traits.correlated or traits.spread is None or traits.spread[1] not in PRECISION_POWERS:
            raise Unsuited("it is no Gaussian prior of independent coordinates")
        (port, kind), arguments = traits.spread, node.factor.arguments
        parts, mean = arguments[port].walk(), arguments[str(traits.mean)]
        read = {x for x in node.parents if not x.complete}
        if len(read) != 1 or (local := read.pop()) not in parts or not isinstance(local.family, Gamma):
            raise Unsuited("its spread is not its only latent argument")
        (self.prior, *others), mixes = graph.densities(local) or [node], (Choice, PlateSum)
        if (
            (local.plates, local.shape, local.observed) != (out.plates, out.shape, None)
            or (others or set(graph.factors_of(local)) != {node, self.prior} or self.prior is node)
            or not all(x.complete for x in self.prior.parents)
            or self.prior.log_density().shape != local.shape
            or any(isinstance(x, mixes) and local in x.walk() for x in parts)
            or any(plate.counts is not None for plate in node.plates)
        ):
            raise Unsuited("its coordinates have no spreads of their own, with known priors")
        super().__init__(node, (out - mean,), out.shape)
        self.local, self._log_prior, self._mean = local, self.prior.log_density(), mean
        self.precision: Expression = (
            arguments[port] if kind == "precision" else arguments[port] ** PRECISION_POWERS[kind]
        )

    def _at(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The prior's log density and the Gaussian's variance, at logs (nodes, *rows) of the spreads."""
        values = {self.local: np.exp(np.moveaxis(logs, range(1, 1 + len(self.own)), range(-len(self.own), 0)))}
        prior, precision = (self._as_rows(evaluate(x, values), x) for x in (self._log_prior, self.precision))
        return np.nan_to_num(prior + logs, nan=-1e300), 1 / precision

    @cached_property
    def _scanned(self) -> tuple[np.ndarray, np.ndarray]:
        return self._at(np.multiply.outer(_SCAN, np.ones(self.shape)))

    def tilt(self, mean: np.ndarray, cov: np.ndarray) -> Tilt:
        centre, cavity = mean[0], cov[0, 0]

        def joint(prior: np.ndarray, variance: np.ndarray) -> np.ndarray:
            return prior - 0.5 * (special.LOG_2PI + np.log(variance + cavity) + centre**2 / (variance + cavity))

        coarse = joint(*self._scanned)
        likely = coarse > coarse.max(0) - _DEPTH
        first, last = _SCAN[likely.argmax(0)] - 2.5, _SCAN[::-1][likely[::-1].argmax(0)] + 2.5
        prior, variance = self._at(first + np.multiply.outer(_NODES, last - first))
        logs = joint(prior, variance)
        weights = np.exp(logs - (peak := logs.max(0)))
        weights, total = weights / weights.sum(0), peak + np.log(weights.sum(0) * (last - first) * _NODES[1])
        kept = variance / (variance + cavity)
        self._last = weights, kept, centre, cavity
        share, squared = (weights * kept).sum(0), (weights * kept**2).sum(0)
        spread = np.minimum(share + (squared - share**2) * centre**2 / cavity, _NARROWING)
        return scalar_tilt(tilted.Tilted(total, (share - 1) * centre / np.sqrt(cavity), spread), cavity)

    def components(self) -> np.ndarray:
        """The last tilted density, as `Reshaped.sums`: a Gaussian for each range of shrinkage."""
        weights, kept, centre, cavity = self._last
        means, size = self.known(self._mean) + kept * centre, centre.size
        cells = np.searchsorted(_RANGES, kept).reshape(len(kept), -1) + (len(_RANGES) + 1) * np.arange(size)
        terms = weights, weights * means, weights * (means**2 + kept * cavity)
        sums = np.stack([np.bincount(cells.ravel(), x.ravel(), size * (len(_RANGES) + 1)) for x in terms])
        own = range(1, 1 + len(self.own))
        return np.moveaxis(sums.reshape(3, *self.shape, -1), own, [x + len(self.node.plates) for x in own])

    def expected_log(self, mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
        raise NotImplementedError("it depends on the spreads' beliefs, which the rule has.")


class LocalScales(ExpectationPropagation):
    """Conditioning asks for it, and no `rule=` does."""

    name, title = "scales", "expectation propagation, with each spread integrated out"
    options = ()  # type: ignore[assignment]
    likelihood_of = ScaleMixture  # type: ignore[assignment]
    expected_logs = StoredMessages.expected_logs
    _likelihood: ScaleMixture

    @classmethod
    def advantage(cls, node: FactorNode, graph: FactorGraph) -> str | None:
        return None

    @cached_property
    def _squares(self) -> Changing:
        """E[(x - mean)^2], which is all that the spreads hear."""
        return Changing(np.ones(self._likelihood.shape), often=True)

    @cached_property
    def _to_spreads(self) -> Polynomial:
        precision, own = self._likelihood.precision, tuple(map(Axis, self._likelihood.own))
        scope: Any = {plate: plate for plate in self.node.plates}
        half_log, whole = (self.program.expander.expand(x, scope, own) for x in (0.5 * log(precision), precision))
        squares = Term(-0.5, (Table(self._squares, own + self.node.plates),))
        return expected(summed(half_log + product(whole, [squares]), own))

    def terms(self) -> Polynomial:
        return super().terms() + self._to_spreads

    def _square(self) -> np.ndarray:
        mean, cov = self._sum([edge.moments() for edge in self._edges])
        return mean[0] ** 2 + cov[0, 0]

    def commit(self, tables: Tables) -> None:
        self._squares.set(np.maximum(self._square(), 1e-300))
        super().commit(tables)

    @cached_property
    def _shares(self) -> list[Any]:
        program, local = self.program, self._likelihood.local
        own = program.prepare(summed(self._to_spreads, self.node.plates))
        return [program.tensor(x).tensor for x in (own, program.terms[self._likelihood.prior], program.terms[local])]

    def corrections(self) -> np.ndarray:
        """The tilt has integrated the spreads out, so their share of the surrogate's ELBO comes off."""
        share = sum(float(x.get()) for x in self._shares) + self.program.qfactor_of[self._likelihood.local].entropy()
        return super().corrections() - share / self.size

    def marginals(self) -> dict[str, np.ndarray]:
        """The Gaussian has the moments of these, and lacks their peak and their tails."""
        self._match()
        return {self.node.variables[0].name: self._likelihood.components()}

    def first(self) -> Tables | None:
        return None

    def match_beliefs(self) -> bool:
        """Starts every coordinate from the same spread, since mean-field q's choices among them may be of noise."""
        (edge,), square = self._edges, self._square()
        known = (self._known() + edge.origin())[0]
        precision = 1 / np.maximum(square, np.median(square) + 0.1 * square.mean())
        self.commit([np.stack(np.broadcast_arrays(-precision * known, precision))[None]])
        return True
