"""Text, tables and SVG as HTML. Whatever a user named passes through here, and stays text."""

import json
import re
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from ...errors import abridged
from ..text import short

PAGE = 25  # rows


def text(value: Any, length: int = 600) -> str:
    return escape(short(value, length))


def paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<p>{text(line)}</p>" for line in lines if line)


def listed(names: Sequence[Any], most: int = 6) -> str:
    most += len(names) == most + 1
    return abridged([*(short(name, 60) for name in names[:most]), *names[most:]], most)


def data(value: Any) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False).replace("<", "\\u003c")


def table(head: Sequence[str], rows: Sequence[Sequence[str]], kind: str = "numbers") -> str:
    """The first page is HTML. A longer table carries all its rows as data, which tables.js searches and pages."""
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows[:PAGE])
    top = "".join(f'<th scope="col">{escape(name)}</th>' for name in head)
    whole = f'<script type="application/json">{data(rows)}</script>' if len(rows) > PAGE else ""
    grid = f'<table class="{kind}"><thead><tr>{top}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="table"><div class="wide">{grid}</div>{whole}</div>'


def inline(svg: str) -> str:
    """HTML needs none of an SVG file's preamble, namespaces, comments or titles."""
    svg = re.sub(r"<!--.*?-->|<(title|metadata|style)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    head, rest = svg.split(">", 1)
    return re.sub(r'\sxmlns(:\w+)?="[^"]*"', "", head) + ">" + rest
