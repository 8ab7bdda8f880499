"""A large model's rough refits, against a grid over the binomial counts that its rows add up to."""

import numpy as np
import pytest
from scipy import special, stats

import vmp
from vmp.fitting.conditioning import refits, rough

ROWS, WINS = 2000, np.array([1060, 975, 1010, 940, 1030, 995])


@pytest.fixture(scope="module")
def exact():
    """The means and sds of the sd and of the first effect, and the log evidence."""
    sds, effects = np.geomspace(3e-4, 3, 300), np.linspace(-0.4, 0.4, 2401)
    logs = WINS[:, None] * effects - ROWS * np.logaddexp(0, effects) + stats.norm.logpdf(effects, 0, sds[:, None, None])
    each = special.logsumexp(logs, -1) + np.log(effects[1] - effects[0])
    joint = each.sum(1) + stats.expon.logpdf(sds, scale=0.2) + np.log(sds * np.log(sds[1] / sds[0]))
    masses = special.softmax(joint)
    pairs = (sds, masses), (effects, masses @ special.softmax(logs[:, 0], -1))
    return [(p @ x, np.sqrt(p @ (x - p @ x) ** 2)) for x, p in pairs], special.logsumexp(joint)


@pytest.mark.parametrize(
    ("limits", "true_refits"),
    [({}, range(8)), ({"_ALIKE": 0.0}, range(8, 30)), ({"_ALIKE": 0.0, "_NEAR": 0.0}, range(14, 60))],
    ids=["accepted", "corrected", "replaced"],
)
def test_many_binary_rows_give_their_counts_posterior(exact, monkeypatch, limits, true_refits):
    g = vmp.FactorGraph()
    group, row = g.plate("group", len(WINS)), g.plate("row", ROWS * len(WINS))
    effect = g.add("effect", vmp.Normal(0, sd=g.add("sd", vmp.Exponential(5.0))), group)
    logit = effect[g.data("who", np.arange(len(WINS)).repeat(ROWS), row)]
    g.add("won", vmp.Bernoulli(logits=logit), row, observed=(np.arange(ROWS) < WINS[:, None]).ravel())
    calls, converge = [], refits.converge
    monkeypatch.setattr(refits, "converge", lambda *given: calls.append(1) or converge(*given))
    for name, value in limits.items():
        monkeypatch.setattr(rough, name, value)

    fit = vmp.infer(g)
    found = (fit["sd"].mean, fit["sd"].sd), (fit["effect"].mean[0], fit["effect"].sd[0])
    for (mean, sd), (right_mean, right_sd) in zip(found, exact[0]):
        assert abs(mean - right_mean) < 0.03 * right_sd and sd == pytest.approx(right_sd, rel=0.03)
    assert fit.log_evidence == pytest.approx(exact[1], abs=0.02) and len(calls) in true_refits
