"""The methods of `Fit` that show it. `viz` sits above a fit, so it is imported when asked for."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import abridged

if TYPE_CHECKING:
    from .fit import Fit


def draw(fit: "Fit", path: Any = None, **options: Any) -> Any:
    """A picture of the graph with its posteriors.

    Parameters
    ----------
    path : str or path, optional
        A file to write, whose suffix chooses the format.
    **options
        Those of `vmp.viz.draw`.

    Returns
    -------
    Drawing
    """
    from .. import viz

    return viz.draw(fit, path, **options)


def report(fit: "Fit", path: Any, *, rows: bool = False, title: str | None = None) -> Any:
    """Writes an HTML page about the model and the run.

    Parameters
    ----------
    path : str or path
    rows : bool
        Whether to print the labels of the data's rows, and the numbers of the variables that lie on them.
    title : str, optional
        By default a regression's formula, or else the names of the variables.

    Returns
    -------
    pathlib.Path
    """
    from .. import viz

    return viz.report(fit, path, rows=rows, title=title)


def mimebundle(fit: "Fit", include: Any = None, exclude: Any = None) -> Any:
    from .. import viz

    return viz.mimebundle(fit)


def listing(fit: "Fit") -> str:
    listed = abridged(list(fit), 12)
    error = f" ± {fit.elbo_se:.2g}" if fit.elbo_se else ""
    bound = f"log_evidence={fit.log_evidence:.10g}" if fit.elbo == -np.inf else f"elbo={fit.elbo:.10g}"
    return f"Fit({bound}{error}, {fit.stop_reason} after {fit.sweeps} sweeps; variables: {listed})"
