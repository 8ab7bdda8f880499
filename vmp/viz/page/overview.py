"""What a report says of the fit as a whole: its title, how it ended, what q is, and whether to trust it."""

from typing import Any

from ...fitting.fit import Fit
from ...fitting.recording import Record
from ...posterior.trust.verdicts import DOUBTFUL, POOR, VERDICTS, Check
from ..text import number, short
from .markup import listed, paragraphs, table, text

_ENDINGS = {
    "max_sweeps": "It reached max_sweeps while it was still moving.",
    "oscillating": "Its messages kept oscillating.",
    "callback": "A callback stopped it.",
    "interrupted": "It was interrupted.",
    "not run": "It is an engine's state, which no run has tested.",
}


def title(fit: Fit) -> str:
    graph = fit.graph
    if graph.design is not None and graph.design.formula:
        return graph.design.formula
    observed = [x.name for x in graph.variables if x.observed is not None]
    latent = [x.name for x in graph.variables if x.observed is None]
    return f"Posterior of {listed(latent or observed, 4) or 'an empty model'}" + f" given {listed(observed, 3)}" * bool(
        observed and latent
    )


def _is_bound(fit: Fit) -> bool:
    """Where messages are stored or values averaged over, the best figure is an estimate and no bound."""
    return fit.mixture is None and fit.log_evidence == fit.elbo


def objective(fit: Fit, record: Record | None) -> str:
    """What the trace holds."""
    plain = record is not None and all(rule == "vmp" for rule, _ in fit.graph.rules.values())
    return "ELBO" if plain or _is_bound(fit) else "Log evidence"


def warning(fit: Fit) -> str:
    if fit.converged:
        return ""
    why = _ENDINGS.get(fit.stop_reason, f"It ended with {fit.stop_reason!r}.")
    advice = "The numbers below may be far from the answer. Go on with vmp.infer(fit.graph, init=fit)."
    return f'<p class="warning" role="alert"><strong>This fit did not converge.</strong> {text(why)} {advice}</p>'


def facts(fit: Fit, record: Record | None, check: Check) -> str:
    found = {
        "Ended": fit.stop_reason.replace("_", " "),
        "ELBO" if _is_bound(fit) else "Log evidence": f"{number(fit.log_evidence, 7)} nats",
        "Schedule": "none recorded" if record is None else record.schedule or "not named",
        "q": fit.graph.q or "mean-field",
        "Trusted": f"{sum(map(bool, check.values())):,} of {len(check):,}",
    }
    if record is not None:
        found |= {"Sweeps": f"{fit.sweeps:,}", "Element updates": f"{fit.updates:,}"}
    if fit.mixture is not None and fit.mixture.names:
        found["Conditioned on"] = listed(fit.mixture.names, 3)
    bad = {"Ended": not fit.converged, "Trusted": any(x.verdict in (DOUBTFUL, POOR) for x in check.values())}
    marks = {name: ' class="bad"' * bad.get(name, False) for name in found}
    return "".join(f"<div{marks[name]}><dt>{name}</dt><dd>{text(value)}</dd></div>" for name, value in found.items())


def approximation(fit: Fit) -> str:
    found = fit.approximation
    rows = [[listed(x.variables), short(x.form, 300), short(x.reason, 400)] for x in found.choices + found.rules]
    return (
        table(["of", "q, or the rule for messages", "because"], rows, "words")
        if rows
        else paragraphs(["Nothing is latent."])
    )


def verdicts(check: Check) -> str:
    """The worst first, and those with the same finding together."""
    alike: dict[tuple[str, str], list[Any]] = {}
    for name, x in sorted(check.items(), key=lambda pair: -VERDICTS.index(pair[1].verdict)):
        alike.setdefault((x.verdict, x.reason), []).append(name)
    rows = [[listed(names), verdict, short(reason, 600)] for (verdict, reason), names in alike.items()]
    return table(["of", "verdict", "because"], rows, "words") if rows else ""
