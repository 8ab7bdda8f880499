"""Pictures of graphs, runs and posteriors. Graphviz and Matplotlib, the `viz` extra, load only when they draw."""

from typing import Any


def to_networkx(graph: Any, **options: Any) -> Any:
    raise NotImplementedError


def to_dot(subject: Any, **options: Any) -> str:
    raise NotImplementedError


def draw(subject: Any, path: Any = None, **options: Any) -> Any:
    raise NotImplementedError


def report(fit: Any, path: Any) -> Any:
    raise NotImplementedError


def mimebundle(subject: Any) -> dict[str, str]:
    return {"text/plain": repr(subject)}
