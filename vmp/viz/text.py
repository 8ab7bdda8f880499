"""Names and numbers as text that is safe to show."""

import math
import re
from importlib import import_module
from typing import Any

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def extra(module: str) -> Any:
    """A module of the `viz` extra."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"Drawing needs {module.split('.')[0]}: pip install 'vmp-inference[viz]'") from error


def visible(name: Any) -> str:
    """With control characters, which XML forbids or which reorder a line, spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(name))


def short(name: Any, length: int = 40) -> str:
    text = visible(name)
    return text if len(text) <= length else f"{text[: length - 9]}…{text[-8:]}"


def wrapped(name: str) -> str:
    """On several lines, broken between words, so that it fits a circle."""
    text = short(name, 60)
    width = max(9, round(1.7 * math.sqrt(len(text))))
    lines = [""]
    for word in re.findall(r"\[[^]]{1,12}]$|\[?[^ _[]{1,14}[ _]*|[ _[]+", text):  # a short index stays whole
        if lines[-1] and len((lines[-1] + word).rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return "\n".join(line.strip() for line in lines)


def number(value: float, digits: int = 3, zeros: bool = False) -> str:
    """To that many significant digits, with or without the trailing `zeros`."""
    whole = 10**digits - 1 < abs(value) < 1e7
    text = format(value + 0.0, ",.0f" if whole else f"{'#' * zeros}.{digits}g")
    return re.sub(r"\.?e\+?(-?)0*", r"e\1", text).rstrip(".").replace("-", "−").replace("inf", "∞")


def digits_for(value: float, sd: float) -> int:
    """The significant digits that show a value to about a tenth of its sd."""
    if not (0 < sd < math.inf and 0 < abs(value) < math.inf):
        return 3
    return min(max(math.floor(math.log10(abs(value))) - math.floor(math.log10(sd)) + 2, 1), 12)


def estimate(mean: float, sd: float) -> str:
    centre = "0" if abs(mean) <= sd / 200 < math.inf else number(mean, digits_for(mean, sd), zeros=True)
    return f"{centre} ± {number(sd, 2, zeros=True)}"
