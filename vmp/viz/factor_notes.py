"""The lines beside a factor: its name, what it is, and its message rule."""

from typing import Any

from ..engine.rules.kinds import RULES, declared_rule
from ..factors import Potential
from ..factors.wrapping import Wrapping
from ..fitting.fit import Fit
from ..graph.expressions import Add, Apply, Constant, Expression, Product
from ..graph.factor import VMP
from ..graph.factor_graph import FactorGraph
from ..graph.logic import CONNECTIVES, Logic
from .diagram import Node
from .text import short

_STEPS = {"first": "first step", "later": "later steps"}
_RULES = {
    VMP: "VMP",
    "ep": "EP",
    "bp": "BP",
    "collapsed": "CVB0",
    "groups": "quadrature",
    "normalizer": "Laplace",
    "scales": "EP over spreads",
}
_OPERATORS = {"and": "&", "or": "|", "xor": "^", "equal": "==", "greater": ">", "at_least": ">="}


def rules_by_factor(subject: FactorGraph | Fit, graph: FactorGraph) -> dict[str, str]:
    """The rules that a fit chose, or that a graph declares."""
    if isinstance(subject, Fit):
        names = {kind.title: kind.name for kind in RULES}
        chosen = {name: names.get(x.form, x.form.lower()) for x in subject.approximation.rules for name in x.variables}
    else:
        chosen = {name: rule for name, (rule, _) in graph.rules.items()}
    return {x.name: rule for x in graph.factors if (rule := declared_rule(x, graph))} | chosen


def factor_notes(node: Node, names: bool, rule: str | None) -> list[str]:
    """A name that the user chose is always shown, and says more than "Potential" does."""
    source, factor = node.source, node.source.factor
    chosen = source.out is None or not source.name.startswith(f"p({source.out.name}")
    lines = [short(node.name if names else source.name)] if names or chosen else []
    if node.is_constraint:
        lines.append(short(_condition(factor), 36))
    elif not isinstance(factor, Potential):
        lines += _forms(factor)
    if node.element is None and source.steps:
        lines.append(_STEPS[source.steps])
    if node.element is None and getattr(factor, "ties_elements", False):
        lines.append(f"along {short(source.plates[-1].name, 20)}")
    return lines if rule is None else [*lines, rule_note(rule)]


def rule_note(rule: str) -> str:
    return f"by {_RULES.get(rule, rule)}"


def _forms(factor: Any) -> list[str]:
    return [type(factor).__name__, *(_forms(factor.distribution) if isinstance(factor, Wrapping) else ())]


def _condition(factor: Any) -> str:
    if isinstance(factor, Logic):
        return _written(factor.arguments["condition"])
    parts = {port: _written(x) for port, x in factor.arguments.items()}
    if "high" not in parts:
        return f"{parts['value']} > {parts['low']}"
    return " < ".join(parts[port] for port in ("low", "value", "high") if port in parts)


def _written(expression: Expression, nested: bool = False) -> str:
    """As one would type it."""
    parts = expression.children
    if isinstance(expression, Add):
        text = _written(parts[0])
        for part in parts[1:]:
            negated = _negated(part)
            text += f" + {_written(part)}" if negated is None else f" − {_written(negated, True)}"
    elif (negated := _negated(expression)) is not None:
        return "−" + _written(negated, True)
    elif isinstance(expression, Apply) and expression.name == "not":
        return "~" + _written(parts[0], True)
    elif isinstance(expression, Apply) and expression.name in _OPERATORS:
        text = f" {_OPERATORS[expression.name]} ".join(_written(part, expression.name in CONNECTIVES) for part in parts)
    else:
        return repr(expression)
    return f"({text})" if nested else text


def _negated(expression: Expression) -> Expression | None:
    """The x of -1 * x."""
    parts = expression.children if isinstance(expression, Product) else ()
    rest = [x for x in parts if not (isinstance(x, Constant) and not x.shape and x.values == -1)]
    return rest[0] if len(parts) == 2 and len(rest) == 1 else None
