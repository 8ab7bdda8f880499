"""The densities of Gaussians that have no noise in some directions, taken over the directions that have."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..errors import ModelError
from ..kernels.roots import is_singular, square_root
from ..kernels.special import LOG_2PI
from .evaluate import evaluate, pinned
from .expressions import Apply, Expression, Product, as_expression
from .factor import Factor, traits_of
from .functions import placed_scalars, quadratic_form
from .nodes import FactorNode
from .validate import is_unknown, known_parts


def on_support(density: FactorNode) -> Callable[..., Expression] | None:
    """If a Gaussian has no noise in some direction, its `log_density` over those that have; else None."""
    traits = traits_of(density)
    if (mean := traits.mean) is None or traits.spread is None:
        return None
    port, kind = traits.spread
    if not traits.correlated:
        return _on_noisy_coordinates(density.factor, port)
    if kind != "cov" or not _is_singular(density.factor.arguments[port]):
        return None
    return lambda x, **arguments: _on_range(x, arguments[mean], arguments[port])


def _noisy(spreads: np.ndarray) -> np.ndarray:
    return 1.0 * ((spreads != 0) & (spreads != np.inf))


def _or_one(spreads: np.ndarray) -> np.ndarray:
    return np.where(_noisy(spreads), spreads, 1.0)


def _has_noise(spread: Expression) -> np.ndarray:
    return _noisy(evaluate(spread))


def noise_masks(spread: Expression) -> tuple[Expression, list[Expression]]:
    """The spread with 1 in place of each 0 or inf, and known factors whose product is 0 there and 1 elsewhere."""
    if all(pinned(part, partial(_has_noise, part)).all() for part in known_parts(spread)):
        return spread, []
    if not is_unknown(spread):
        return Apply((spread,), "or_one", _or_one), [Apply((spread,), "noisy", _noisy)]
    if placed := placed_scalars(spread):
        silent = np.sum([vector for vector, _ in placed], 0) == 0
        return (spread + silent, [as_expression(~silent)]) if silent.any() else (spread, [])
    if not (isinstance(spread, Product) and spread.elementwise):
        raise ModelError(_CHOSEN.format(spread))
    children, masks = zip(*map(noise_masks, spread.children))
    return spread.with_children(*children), [mask for own in masks for mask in own]


def _on_noisy_coordinates(normal: Factor, port: str) -> Callable[..., Expression] | None:
    safe, masks = noise_masks(normal.arguments[port])

    def log_density(x: Expression, **arguments: Any) -> Expression:
        density = normal.log_density(x, **(arguments | {port: safe}))
        for mask in masks:
            density = density * mask
        return density

    return log_density if masks else None


def _pseudo_inverse(covariances: np.ndarray) -> np.ndarray:
    whitener = square_root(covariances).whitener
    return whitener.mT @ whitener


def _log_normalizer(covariances: np.ndarray) -> np.ndarray:
    root = square_root(covariances)
    return root.log_volume + 0.5 * LOG_2PI * root.used.sum(-1)


def _on_range(x: Expression, mean: Expression, cov: Expression) -> Expression:
    precision = Apply((cov,), "pseudo_inverse", _pseudo_inverse, 2, 2)
    return -0.5 * quadratic_form(x - mean, precision) - Apply((cov,), "log_normalizer", _log_normalizer, 2)


def _is_singular(cov: Expression) -> bool:
    matrices = [part for part in known_parts(cov) if len(part.shape) == 2]
    if not pinned(cov, lambda: any(is_singular(evaluate(part)) for part in matrices)):
        return False
    if is_unknown(cov):
        raise ModelError(_CHOSEN.format(cov))
    return True


_CHOSEN = (
    "in {}, a latent variable chooses whether a state has noise, and q could never change that choice. Give every "
    "choice some noise; or, for coordinates that never have any, write Normal(mean, sd=choices[z] * zeros_and_ones)."
)
