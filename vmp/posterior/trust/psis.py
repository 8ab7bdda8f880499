"""`fit.psis()`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...kernels import special
from ...options import generator, require_count
from ..beliefs import entries
from ..loo.units import require_data
from .findings import findings_of
from .importance import log_ratios, weighed
from .verdicts import DOUBTFUL, POOR

_DRAWS, _TRIAL, _LARGE = 4000, 200, 2000  # draws; and the numbers in a model that repay a trial
_HOPELESS, _FEW = 1.5, 5.0  # a Pareto shape and effective draws; 200 draws give the shape to about 0.3
_SOME, _UNSURE = 800, (0.35, 1.0)  # draws; and the shapes at which more of them might change the verdict
_REPAIRABLE = 0.4  # sds; weights can make up for a smaller error


@dataclass(frozen=True)
class ImportanceCheck:
    """q as a proposal for the exact posterior.

    Attributes
    ----------
    k : float
        The Pareto shape of the weights' tail.
    effective_draws : float
        What the smoothed weights are worth, out of `draws`.
    log_evidence : float
        An estimate of what the `elbo` bounds. Trust it only if the verdict is not "unreliable".
    verdict : str
        "good" for k under 0.5, "usable" under 0.7, and otherwise "unreliable"; but lower if there is an `objection`.
    objection : str
        What `fit.check()` finds wrong. Weights say nothing of the states and the tails that q never draws.
    """

    k: float
    effective_draws: float
    draws: int
    log_evidence: float
    elbo: float
    verdict: str
    objection: str = ""

    def __repr__(self) -> str:
        return (
            f"Pareto k = {self.k:.2f}: q is {self.verdict} as a stand-in for the joint posterior\n"
            f"  effective draws {self.effective_draws:,.0f} of {self.draws:,}\n"
            f"  log evidence    {self.log_evidence:.6g} (the ELBO is {self.elbo:.6g})"
        ) + f"\n  {self.objection}" * bool(self.objection)


def _enough_ratios(fit: Any, seed: Any) -> np.ndarray:
    if sum(map(entries, fit.graph.variables)) < _LARGE:
        return log_ratios(fit, _DRAWS, seed)[0]
    trial = log_ratios(fit, _TRIAL, rng := generator(seed))[0]
    weights, k = weighed(trial)
    if k > _HOPELESS and weights @ weights > 1 / _FEW:
        return trial
    ratios = np.concatenate([trial, log_ratios(fit, _SOME - _TRIAL, rng)[0]])
    if not _UNSURE[0] < weighed(ratios)[1] < _UNSURE[1]:
        return ratios
    return np.concatenate([ratios, log_ratios(fit, _DRAWS - _SOME, rng)[0]])


def psis(fit: Any, draws: int | None = None, seed: Any = 0) -> ImportanceCheck:
    """How well q stands in for the joint posterior, by Pareto-smoothed importance sampling.

    It weighs q's own draws, before any correction by linear response. `check` judges each variable.

    Parameters
    ----------
    draws : int, optional
        At least 100. By default 4,000; or for a large model 200 or 800, if those leave no doubt of the verdict.
    seed : int or numpy.random.Generator

    Returns
    -------
    ImportanceCheck
        The `verdict`, the Pareto shape `k`, `effective_draws`, and an estimate of the `log_evidence`.
    """
    require_data(fit, "importance sampling")
    if draws is not None:
        require_count("draws", draws, 100)  # for the tail of the weights
    ratios = _enough_ratios(fit, seed) if draws is None else log_ratios(fit, draws, seed)[0]
    draws = len(ratios)
    evidence, (weights, k) = float(special.softmax(ratios)[1][0] - np.log(draws)), weighed(ratios)
    verdict, objection = "good" if k < 0.5 else "usable" if k < 0.7 else "unreliable", ""
    findings = findings_of(fit) if verdict != "unreliable" else {}
    if faults := {name: x for name, x in findings.items() if x.verdict in (DOUBTFUL, POOR)}:
        name = max(faults, key=lambda name: faults[name].error)
        verdict = "usable" if faults[name].error < _REPAIRABLE else "unreliable"
        objection = f"{name}: {faults[name].reason}"
    return ImportanceCheck(k, float(1 / (weights @ weights)), draws, evidence, fit.elbo, verdict, objection)
