"""A verdict on each variable. One is approved only on evidence, and a fault that can move means spreads to the rest."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine.rules.collapsed import is_collapsed
from ...errors import DataError, ModelError
from ...families import Gamma, Gaussian, Wishart
from ...families.categorical import Discrete
from ...families.widened import PROPORTIONS
from ...graph.evaluate import evaluate
from ...graph.groups import AUTO
from ...graph.nodes import Variable
from ...kernels import linalg
from ..beliefs import entries
from ..loo.units import require_data
from ..prediction.query import Query, multiplies_unknowns
from ..sampling import variables_of
from . import measures
from .measures import largest
from .verdicts import DOUBTFUL, EXACT, GOOD, POOR, UNCHECKED, Finding, worst

_MEAN, _SD = 0.1, 0.1  # the errors that are allowed, in sds
_SHARP, _VAGUE = 0.1, 0.25  # a positive variable's sd over its mean
_ASYMMETRY, _ASYMMETRY_EACH = 0.03, 0.003  # in all, which a skew of 0.4 gives; and for each of many numbers
_DIVERGENCE = 0.05  # for each number, where EP has matched the moments
_POWERS = {"precision": -0.5, "scale": 1.0, "sd": 1.0}  # that turn an argument into a spread
_CURVED = 3.0  # times q's sd, beyond which linear response is not relied on for a product
_COLLAPSED = 1e-4  # of the observations' sd
_FEW_CHOICES, _RIVAL, _PARTS = 10, 3.0, 4  # discrete elements; nats; states of a conditioned fit that are examined


def findings_of(fit: Any, responds: bool = True) -> dict[str, Finding]:
    """`responds` is false for a refit, which has no engine of its own to linearise."""
    names = [*fit, *fit.graph.definitions]
    if fit.caveat:
        return dict.fromkeys(names, Finding(DOUBTFUL, fit.caveat))
    try:
        require_data(fit, "a check")
    except (DataError, ModelError) as error:
        return dict.fromkeys(names, Finding(UNCHECKED, str(error)))
    if not fit.converged:
        reason = f'the run did not converge ("{fit.stop_reason}"). Go on with vmp.infer(fit.graph, init=fit).'
        return dict.fromkeys(names, Finding(DOUBTFUL, reason))
    found = _of_mixture(fit) if fit.mixture is not None else _Examination(fit, responds).findings()
    query = Query(fit.graph, fit)
    for name in (name for name in names if name not in found):
        node = fit.graph[name]
        parents = variables_of(node) if fit.graph.defines(name) else query.parents(node)
        sources = {x.name: found[x.name] for x in query.ancestry(parents) if x.name in found}
        weakest = worst([Finding(EXACT, ""), *sources.values()])
        source = next((x for x in sources if sources[x] is weakest), None)
        reason = "it follows from exact values." if source is None else f"it follows from {source!r}."
        found[name] = replace(weakest, reason=reason)
    return {name: found[name] for name in names}


def _of_mixture(fit: Any) -> dict[str, Finding]:
    mixture, found = fit.mixture, defaultdict[str, list[Finding]](list)
    order = np.argsort(-mixture.weights)[: 1 if mixture.cloud else _PARTS]
    for part in (mixture.parts[k] for k in order if k == order[0] or mixture.weights[k] > 0.01):
        for name, finding in findings_of(part, responds=not mixture.cloud).items():
            found[name].append(finding)
    for part in mixture.parts if fit.graph.conditions else ():  # some variables exist only in unlikely states
        if not found.keys() >= set(part):
            found.update({name: [x] for name, x in findings_of(part).items() if name not in found})
    findings = {name: worst(own) for name, own in found.items()}
    faulty = [name for name, x in findings.items() if x.verdict in (DOUBTFUL, POOR)]
    if mixture.names:
        given = Finding(GOOD, f"it is exact given {', '.join(mixture.names)}, over which it is averaged.", 0.0)
        findings = {name: given if x.verdict == EXACT else x for name, x in findings.items()}
    how = "it was weighed by its exact density" if mixture.is_sampled else "the rest of the model was fitted again"
    own = Finding(GOOD, f"{how} at each of its values.", 0.0)
    rough = [name for name, x in findings.items() if not x and isinstance(fit.graph[name].family, Gaussian)]
    if faulty:
        own = Finding(DOUBTFUL, f"it is weighed by the fit of {faulty[0]!r}, which is in doubt.")
    elif rough := [name for name in rough if name not in fit.graph.definitions]:
        own = Finding(UNCHECKED, f"it is weighed by the fit of {rough[0]!r}, which is unchecked.")
    return findings | dict.fromkeys(mixture.names, own)


def _vagueness(variable: Variable, mean: Any, sd: Any) -> Any:
    """Each sd over the distance to the edge of the support; 0 where there is no edge."""
    with np.errstate(all="ignore"):
        if isinstance(variable.family, Wishart):
            return sd / np.sqrt(linalg.outer(linalg.diagonal(mean)))
        if isinstance(variable.family, PROPORTIONS):
            return sd / np.minimum(mean, 1 - mean)
        return 0.0 * sd if isinstance(variable.family, Gaussian) else sd / (np.abs(mean) if mean.min() > 0 else 1.0)


class _Examination:
    """Of the variables that have beliefs in an ordinary fit."""

    def __init__(self, fit: Any, responds: bool) -> None:
        self._fit, self._snapshot = fit, fit._posterior.snapshot
        self._members = defaultdict[Any, list[Variable]](list)
        for variable in (x for x in fit.graph.variables if not x.complete and x in fit._posterior):
            self._members[fit._posterior.qfactor(variable)].append(variable)
        self._heard = {qfactor: self._snapshot.heard(qfactor) for qfactor in self._members}
        self._inexact = [x for x in self._members if self._heard[x] or x in self._snapshot.receivers]
        self._responds, self._notes = responds, dict[str, str]()
        self._remedy = "" if fit.graph.q == AUTO else ' Fit with q="auto".'

    def findings(self) -> dict[str, Finding]:
        exact = Finding(EXACT, "its q is the exact posterior.", 0.0)
        found = {x.name: exact for own in self._members.values() for x in own}
        if not self._inexact:
            return found
        self._sds = measures.responses(self._fit, self._notes) if self._responds else {}
        self._weighing = measures.weighing(self._fit, [x for own in self._members.values() for x in own])
        faults = {qfactor: fault for qfactor in self._inexact if (fault := self._fault(qfactor)) is not None}
        causes = self._reached(faults)
        for qfactor in self._inexact:
            for variable in self._members[qfactor]:
                own = self._own(qfactor, variable)
                if qfactor in faults and own.verdict != POOR:
                    own = Finding(DOUBTFUL, faults[qfactor] + self._remedy)
                elif qfactor in faults:
                    own = Finding(POOR, own.reason)  # the error that was measured may be the smaller part
                elif qfactor in causes and own.verdict != POOR:
                    own = Finding(DOUBTFUL, f"it depends on {self._name(causes[qfactor])!r}, which is in doubt.")
                found[variable.name] = own
        return found

    def _name(self, qfactor: Any) -> str:
        return self._members[qfactor][0].name

    def _reached(self, faults: dict[Any, str]) -> dict[Any, Any]:
        """For each q-factor that is connected to a faulty one, the nearest."""
        causes = {qfactor: qfactor for qfactor in faults}
        for qfactor in (waiting := list(faults)):  # which grows
            for other in (x for x in self._heard[qfactor] if x not in causes):
                causes[other] = causes[qfactor]
                waiting.append(other)
        return causes

    # Faults that can move the means of other variables

    def _fault(self, qfactor: Any) -> str | None:
        best = self._fit.restarts and max(start.elbo for start in self._fit.restarts)
        if any(x.optimum not in (0, None) and 0.01 < best - x.elbo < _RIVAL for x in self._fit.restarts):
            return "another start found a different optimum that is nearly as good, and q describes only one."
        if qfactor.discrete:
            return self._discrete_fault(qfactor)
        for variable in (x for x in self._members[qfactor] if x.name in self._sds):
            own, sd = self._fit[variable.name].uncorrected, self._sds[variable.name]
            vague = (_vagueness(variable, np.asarray(own.mean), sd) > _VAGUE) & (sd > (1 + _SD) * own.sd)
            if np.any(vague) and not self._is_confirmed(variable):
                return "the data leave it vague, and q is apart from the variables that it trades off with."
        return self._nonlinear_fault(qfactor)

    def _discrete_fault(self, qfactor: Any) -> str | None:
        for other in self._heard[qfactor]:
            if other.discrete:
                whom = "its own elements" if other is qfactor else repr(self._name(other))
                return f"q is apart from {whom}, and discrete variables then lock into one of their joint states."
            own_plates = set(other.variables[0].plates) & set(qfactor.variables[0].plates)
            if qfactor.weight < _FEW_CHOICES or own_plates:
                return f"q is apart from {self._name(other)!r}, so its states are not weighed by their evidence."
        return None

    def _nonlinear_fault(self, qfactor: Any) -> str | None:
        members = self._members[qfactor]
        nonlinear = qfactor in self._snapshot.nonconjugate and qfactor not in self._snapshot.receivers
        if nonlinear and any(map(self._has_collapsed, members)):
            return "it leaves the data almost no noise, as when heavy tails let a fit collapse onto tied values."
        if not nonlinear or qfactor.gaussians != qfactor.variables or all(map(self._is_confirmed, members)):
            return None
        found = measures.asymmetry(self._fit, members)
        if np.isnan(found):
            self._sds = {name: sd for name, sd in self._sds.items() if all(name != x.name for x in members)}
        elif found > max(_ASYMMETRY, _ASYMMETRY_EACH * sum(map(entries, members))):
            return "its exact density is not symmetric about q's mean, so a Gaussian misplaces its intervals."
        return None

    def _has_collapsed(self, variable: Variable) -> bool:
        """Whether it is the spread of some observations, and a vanishing share of their own."""
        nodes = self._fit.graph.factors_of(variable) if isinstance(variable.family, Gamma) else ()
        for node in (x for x in nodes if x.out is not None and x.out.complete and isinstance(x.out.family, Gaussian)):
            for port in (
                x for x in _POWERS if x in node.factor.arguments and variable in node.factor.arguments[x].walk()
            ):
                means = {x: measures.typical(self._fit, x) for x in node.parents if not x.complete}
                noise = np.abs(evaluate(node.factor.arguments[port], means)) ** _POWERS[port]
                if noise.max() < _COLLAPSED * np.std(node.variables[0].numbers):
                    return True
        return False

    def _is_confirmed(self, variable: Variable) -> bool:
        mean, sd = self._weighing.errors.get(variable.name, (np.inf, np.inf))
        return mean <= _MEAN and sd <= _SD

    # One variable's own evidence

    def _own(self, qfactor: Any, variable: Variable) -> Finding:
        name, stored = variable.name, qfactor in self._snapshot.receivers
        if stored and is_collapsed(self._fit.graph):
            return Finding(UNCHECKED, "the collapsed rule matches expected counts, and leaves out their spread.")
        if isinstance(variable.family, Discrete):
            if stored:
                return Finding(
                    UNCHECKED, "belief propagation is exact on a tree, and has no bound where there are loops."
                )
            return Finding(GOOD, "its states are weighed exactly, given variables that many observations inform.", 0.0)
        shown, response = self._fit[name], self._sds.get(name)
        with np.errstate(all="ignore"):
            short = 0.0 if response is None else largest(1 - shown.sd / response)
        if short > _SD:
            return Finding(
                POOR, f"linear response finds its sd up to {1 / (1 - short):.2g} times too small.{self._remedy}", short
            )
        if name in self._weighing.errors:
            mean, sd = self._weighing.errors[name]
            if self._is_confirmed(variable):
                return Finding(GOOD, "importance sampling confirms its mean and sd.", max(mean, sd))
            measured = f"its mean off by {mean:.2g} sds" if mean > sd else f"its sd off by {sd:.0%}"
            return Finding(POOR, f"importance sampling finds {measured}.{self._remedy}", max(mean, sd))
        return self._unweighed(qfactor, variable, short)

    def _unweighed(self, qfactor: Any, variable: Variable, short: float) -> Finding:
        name, heard = variable.name, [x for x in self._heard[qfactor] if x is not qfactor]
        stored, nonlinear = qfactor in self._snapshot.receivers, qfactor in self._snapshot.nonconjugate
        if stored and self._weighing.divergence > _DIVERGENCE:
            return Finding(
                UNCHECKED, "expectation propagation matched its moments, but q is too rough to confirm them."
            )
        if nonlinear and not stored and not isinstance(variable.family, Gaussian) and not self._is_sharp(qfactor):
            return Finding(UNCHECKED, "it is vague, and its family may not have the shape of its posterior.")
        if name in self._sds:
            if self._is_multiplied(variable) and np.any(self._sds[name] > _CURVED * self._fit[name].uncorrected.sd):
                return Finding(
                    DOUBTFUL, "it trades off with what it multiplies, along a curve that no Gaussian follows."
                )
            how = (
                "its sd is that of linear response"
                if name in self._fit._corrections.shifts
                else "linear response confirms its sd"
            )
            return Finding(GOOD, f"{how}, and nothing that it depends on is in doubt.", short)
        apart = qfactor in self._heard[qfactor] and not stored
        if isinstance(variable.family, Gaussian) and not apart and all(map(self._is_sharp, heard)):
            how = "expectation propagation matched its moments" if stored else "its q is exact"
            return Finding(GOOD, f"{how}{', given spreads that are sharp' * bool(heard)}.", 0.0)
        note = self._notes.get(name, "it is too large to test.").replace(
            " To wait for it, use summary(correct=True).", ""
        )
        return Finding(DOUBTFUL if "optimum" in note or "saddle" in note else UNCHECKED, note)

    def _is_multiplied(self, variable: Variable) -> bool:
        parts = (part for node in self._fit.graph.factors_of(variable) for part in node.walk())
        return any(multiplies_unknowns(part) and variable in part.walk() for part in parts)

    def _is_sharp(self, qfactor: Any) -> bool:
        if qfactor.gaussians or qfactor.discrete:
            return False
        marginals = ((x, self._fit[x.name]) for x in self._members[qfactor])
        return all(largest(_vagueness(x, np.asarray(own.mean), own.sd)) < _SHARP for x, own in marginals)
