"""A fit whose posterior is a weighted sum of fits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph.nodes import Variable
from ...kernels.threads import using_threads
from ...posterior.approximation import Approximation, Choice
from ...posterior.conditioned.mixture import FitMixture
from ...posterior.marginal import Marginal, answer
from ...posterior.prediction.local import evidence, with_priors
from ...posterior.prediction.query import Query
from ...posterior.sampling import likeliest_states, named_states
from ...posterior.trust.importance import log_q
from ..fit import Fit

_FEW = 4  # parts, each of which can afford its own linear response


class ConditionedFit(Fit):
    """Every answer comes from the `mixture`. The trace and the beliefs that a run resumes from are the `first` fit's.

    `reasons` says, by name, why each variable is conditioned on.
    """

    def __init__(
        self,
        first: Fit,
        mixture: FitMixture,
        reasons: Mapping[str, str],
        log_evidence: float,
        elbo: float | None = None,
        stop_reason: str | None = None,
    ) -> None:
        self.first, self.mixture, self.reasons, self.log_evidence = first, mixture, dict(reasons), log_evidence
        self.graph, self.updates = mixture.graph, first.updates
        self.history = replace(first.history, stop_reason=stop_reason or first.stop_reason)
        self.elbo, self.elbo_se = first.elbo if elbo is None else elbo, first.elbo_se
        for part in {first, *mixture.parts} - set(mixture.parts if len(mixture.parts) <= _FEW else ()):
            part._uncorrected = "it is one of many refits."

    saved: Any = property(lambda self: self.first.saved)
    _posterior: Any = property(lambda self: self.first._posterior)

    def resume(self) -> Any:
        return self.first.resume()

    def _posterior_of(self, name: Any) -> Any:
        return self.mixture

    def _is_predicted(self, variable: Any) -> bool:
        return False  # a part predicts it

    def __contains__(self, name: Any) -> bool:
        if self.graph.defines(name):
            return True
        return name in self.graph and isinstance(self.graph[name], Variable) and self.graph[name] in self.mixture

    @answer
    def __getitem__(self, name: Any) -> Marginal:
        if self._is_derived(name):
            return super().__getitem__(name)
        name = getattr(name, "name", name)
        return self.mixture[self.graph[name]] if name in self else self.first[name]

    @property
    def approximation(self) -> Approximation:
        mixture, own = self.mixture, dict[str, list[str]]()
        for name, reason in self.reasons.items():
            own.setdefault(reason, []).append(name)
        form = f"conditioned on, at {len(mixture.parts)} " + ("points" if mixture.cloud else "states")
        if mixture.cloud and mixture.is_sampled:
            form = f"integrated exactly, at {len(mixture.cloud.masses):,} points"
        choices = [Choice(tuple(names), form, reason) for reason, names in own.items()]
        order = np.argsort(-mixture.weights)[: 1 if mixture.cloud else None]
        within = [mixture.parts[k].approximation for k in order]
        for choice in sorted((x for one in within for x in one.choices), key=lambda x: not x.reason):
            listed = {name for x in choices for name in x.variables}
            if rest := tuple(name for name in choice.variables if name not in listed):
                choices.append(choice if choice.reason else choice._replace(variables=rest))
        return Approximation(self.graph.q, tuple(choices), tuple(dict.fromkeys(x for one in within for x in one.rules)))

    def most_probable(self) -> dict[str, np.ndarray]:
        with using_threads():
            states = _likeliest(self, set())[1]
        return {x.name: named_states(x, states[x.name]) for x in self.graph.variables if x.name in states}

    def linear_response(self, name: Any, *others: Any) -> Any:
        from ...posterior.conditioned.covariance import MixedCovariance
        from ...posterior.linear_response import marginals_of

        return MixedCovariance.of(self, marginals_of(self, (name, *others)))

    def _predict(self, name: Any, data: Any, draws: int | None, seed: Any) -> Marginal:
        if (name := getattr(name, "name", name)) in self.mixture.names and not (data and self.graph[name].plates):
            return self[name]
        if (source := self._source(data)) is not None:
            return Fit._predict(source, name, data, draws, seed)
        known = self.mixture.known_to
        return self.mixture.predictive(name, lambda x, **each: x._predict(name, known(x, data), **each), draws, seed)

    @answer
    def forecast(self, name: Any, steps: int, data: Any = None, *, draws: int | None = None, seed: Any = 0) -> Marginal:
        def ask(part: Fit, **each: Any) -> Marginal:
            return part.forecast(getattr(name, "name", name), steps, self.mixture.known_to(part, data), **each)

        return self.mixture.predictive(name, ask, draws, seed)

    def _score(self, data: Any, over: Any, draws: int | None, seed: Any) -> Any:
        if (source := self._source(data, getattr(over, "name", over))) is not None:
            return Fit._score(source, data, over, draws, seed)
        return self.mixture.score(data, over, draws, seed)

    def _source(self, data: Any, over: str | None = None) -> Fit | None:
        """The fit whose own draws answer a question; or None for the average of the parts' answers.

        A part takes what is conditioned on for data, so on a new plate it would not recall the fitted elements.
        """
        mixture = self.mixture
        own = (self.graph[name] for name in mixture.names if name in self.graph)  # not the copies of skewed ones
        plates = {plate for variable in own for plate in variable.plates} if mixture.cloud else set()
        if not (mixture.is_sampled or plates):
            return None
        query = Query(self.graph, self, data, over=over)
        recalls, unknown = not plates.isdisjoint(query.rebound.fitted), with_priors(query, evidence(query))[1]
        if any(over is None or not x.plates or over in (plate.name for plate in x.plates) for x in unknown):
            return self.first if recalls else None  # new elements learn from their data, which takes a fit's beliefs
        return self if mixture.is_sampled or recalls else None


def _likeliest(fit: Fit, free: set[str]) -> tuple[float, dict[str, np.ndarray]]:
    """The most probable states, and their log probability but for the `free` variables.

    Those are on plates and in only some submodels, each of which would otherwise lose for having many joint states.
    """
    if (mixture := fit.mixture) is None:
        states, query = likeliest_states(fit), Query(fit.graph, fit)
        counted = [x for x in states if x.name not in free and query.posterior_of(x)]
        log = log_q(query, {x: np.asarray(own)[None] for x, own in states.items()}, 1, counted)[0]
        return float(log), {x.name: own for x, own in states.items()}
    if mixture.states:
        plated = (x.name for x in fit.graph.variables if x.plates and x.is_discrete)
        free = free | {name for name in plated if not all(name in part.graph for part in mixture.parts)}
    best: tuple[float, dict[str, np.ndarray]] = -np.inf, {}
    for k in np.argsort(-mixture.log_weights, kind="stable"):
        if mixture.log_weights[k] > best[0]:
            log, own = _likeliest(mixture.parts[k], free)
            given = {name: values[k] for name, values in mixture.states.items()}
            best = max(best, (mixture.log_weights[k] + log, given | own), key=lambda pair: pair[0])
    return best
