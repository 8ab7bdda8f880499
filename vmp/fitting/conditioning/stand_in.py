"""A cheap density of what is conditioned on: its exact prior, times a surface in place of its evidence."""

import math

import numpy as np

from ...families import Correlation, Gamma, Wishart
from ...graph.evaluate import evaluate
from ...graph.expressions import Expression
from ...kernels.linalg import diagonal
from ...posterior.conditioned.coordinates import Space
from ...posterior.prediction.log_factors import LogFactor
from ..fit import Fit
from .choosing import MOST, log_spreads, precision_power
from .exact import Exact
from .importance import Proposal
from .surface import Surface

_PILOT = 300  # draws of q


class StandIn:
    """Its points (n, d) are those of the `space`, but that `Exact` straightens the funnel of any log spreads.

    `logs` (d,) marks the logs of positive numbers. `first` is a proposal about the `starts` (K, d).
    """

    def __init__(
        self, fit: Fit, space: Space, starts: np.ndarray, scales: np.ndarray, rng: np.random.Generator
    ) -> None:
        graph, self.space = fit.graph, space
        self._variables = variables = [graph[x.name] for x in self.space.parts]
        own = (node for x in variables for node in graph.densities(x))
        self._priors = [LogFactor(x) for x in own if all(y.complete or y in variables for y in x.variables)]
        self._powers = {x.name: precision_power(x, graph) for x in variables if isinstance(x.family, Gamma)}
        self._precisions, self._sds = [x.name for x in variables if isinstance(x.family, Wishart)], dict[str, str]()
        for x in (x for x in variables if isinstance(x.family, Correlation)):
            beside = (y for node in graph.factors_of(x) for y in node.variables if y.name in self._powers)
            for sds in (y for y in beside if y.full_shape == x.full_shape[:-1]):
                self._sds[x.name] = sds.name
        sizes, self._start, self._scales = [x.size for x in space.parts], starts[0], scales
        self.logs = np.repeat([x.positive.any() for x in self.space.parts], sizes)
        self.starts, covariance = starts, np.diag(self._scales**2)
        self._exact, self._maps, spreads = None, list[np.ndarray](), {*self._powers, *self._precisions, *self._sds}
        for expression, (power, read) in log_spreads(graph).items():
            if set(read) <= set(variables):
                self._exact = Exact(fit, variables, None)
                if (found := self._log_variances(expression, power, rng)) is not None:
                    self._maps, spreads = [*self._maps, found], spreads | {x.name for x in read}
        if self._exact:
            pilot = self._exact.drawn(_PILOT, rng)
            widths = np.where(self.logs, self._scales, 1.3 * pilot.std(0))
            self.starts, covariance = pilot.mean(0)[None], np.corrcoef(pilot.T) * np.outer(widths, widths)
        self._others = np.repeat([x.name not in spreads for x in variables], sizes)
        self.first = Proposal(np.ones(len(self.starts)), self.starts, np.array([covariance] * len(self.starts)))
        self.surface, self.ceiling = Surface(*self.parted(self.starts[:1])[1:]), math.inf  # of the evidence

    def _log_variances(self, spread: Expression, power: int, rng: np.random.Generator) -> np.ndarray | None:
        """(1 + d, groups): their affine map from the space, if the rows fall in a few groups and it is one."""
        size = len(self._start)
        moves = np.r_[np.zeros((1, size)), np.eye(size), rng.standard_normal((1, size))]
        values = dict(zip(self._variables, self.space.values(self._start + moves * self._scales).values()))
        logs = -power * np.log(evaluate(spread, values)).reshape(len(moves), -1)
        logs = logs[:, np.unique(logs[-1].round(9), return_index=True)[1]]
        slopes = logs[1:-1] - logs[0]
        if logs.shape[1] > MOST or not np.allclose(logs[0] + moves[-1] @ slopes, logs[-1]):
            return None
        slopes /= self._scales[:, None]
        return np.r_[[logs[0] - self._start @ slopes], slopes]

    def in_space(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same points in the space's coordinates, and the log Jacobians (n,)."""
        return self._exact.in_space(points) if self._exact else (points, np.zeros(len(points)))

    def parted(self, points: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """The log prior (n,), and the surface's two arguments."""
        (points, logs), count = self.in_space(points), len(points)
        values, logs = self.space.values(points), logs + self.space.log_jacobian(points)
        for prior in self._priors:
            logs += prior(dict(zip(self._variables, values.values()))).reshape(count, -1).sum(1)
        variances = {name: values[name] ** -power for name, power in self._powers.items()}
        matrices = [np.linalg.inv(values[name]) for name in self._precisions]
        for name, own in self._sds.items():
            sds = np.sqrt(variances[own])
            matrices.append(values[name] * sds[..., None] * sds[..., None, :])
        alone = [x.reshape(count, -1) for name, x in variances.items() if name not in self._sds.values()]
        if alone := alone + [np.exp(x[0] + points @ x[1:]) for x in self._maps]:
            matrices.append(np.hstack(alone)[..., None, None])
        others = ((points - self._start) / (2 * self._scales))[:, self._others].T
        return logs, [np.ascontiguousarray(x.reshape(count, -1, *x.shape[-2:]).T) for x in matrices], others

    def __call__(self, points: np.ndarray) -> np.ndarray:
        try:
            logs, covariances, others = self.parted(points)
        except np.linalg.LinAlgError:  # far out, a correlation rounds to 1
            return np.concatenate(list(map(self, np.array_split(points, 2)))) if len(points) > 1 else -np.r_[np.inf]
        logs += np.minimum(self.surface(covariances, others), self.ceiling)
        return np.where(np.isfinite(logs), logs, -np.inf)

    def felt(self, points: np.ndarray) -> np.ndarray:
        """(n, k): the sds and correlations, with which the rest of the model moves more evenly than with their logs."""
        _, covariances, others = self.parted(points)
        found = [others.T]
        for x in (x.T for x in covariances):
            sds, (rows, columns) = np.sqrt(diagonal(x)), np.tril_indices(x.shape[-1], -1)
            found += [sds, x[..., rows, columns] / sds[..., rows] / sds[..., columns]]
        return np.hstack([x.reshape(len(points), -1) for x in found])
