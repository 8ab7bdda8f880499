"""What the Matplotlib plots share. Series differ in dashes and markers as well as colour, so they read in greyscale."""

from collections.abc import Sequence
from typing import Any

from .dot import ACCENT
from .text import extra, short

_COLOURS = (ACCENT, "#d9770b", "#1b1b1b", "#3d9970", "#a23b72", "#8c8c8c", "#5fa8d3")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"


def axes(ax: Any, height: float = 3.2) -> Any:
    """The axes given, or those of a new figure."""
    if ax is None:
        _, ax = extra("matplotlib.pyplot").subplots(figsize=(6.0, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def line(series: int) -> dict[str, Any]:
    return {"color": _COLOURS[series % len(_COLOURS)], "linestyle": _DASHES[series % len(_DASHES)], "linewidth": 1.5}


def marker(series: int) -> dict[str, Any]:
    return {"marker": _MARKERS[series % len(_MARKERS)], "markersize": 3.5}


def literal(name: Any) -> str:
    """Matplotlib would read the text between two dollar signs as mathematics."""
    return short(name, 36).replace("$", r"\$")


def legend(ax: Any, handles: Sequence[Any], names: Sequence[Any]) -> None:
    """Beside the axes, where it hides nothing."""
    box = ax.legend(handles, ["x"] * len(names), loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    for text, name in zip(box.get_texts(), names):
        text.set_text(literal(name))  # set late: a legend drops labels that start with an underscore


def whole_ticks(axis: Any) -> None:
    axis.set_major_locator(extra("matplotlib.ticker").MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5]))
