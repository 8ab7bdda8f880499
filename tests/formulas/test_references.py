"""Each family and kind of term on real data, against NUTS under the documented default priors."""

import json
from pathlib import Path

import numpy as np
import pytest

import vmp

from .problems import CURVE_AT, PROBLEMS

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text())


def estimate(fit, quantity):
    """The mean, the sd and the interval's ends. The "rows" are every tenth one's predictor."""
    at = {"curve": {"times": CURVE_AT}, "rows": None}
    found = fit.predict("linear_predictor", at[quantity]) if quantity in at else fit[quantity]
    values = np.array([found.mean, found.sd, *found.interval()])
    return values[:, ::10] if quantity == "rows" else values


def errors(fit, name):
    """Of each mean, in the reference's sds; of each sd, relative; and of the worse end of each interval, in sds."""
    for quantity, expected in REFERENCES[name].items():
        off = (abs(estimate(fit, quantity) - expected) / expected[1]).reshape(4, -1).max(1)
        yield quantity, np.r_[off[:2], off[2:].max()]


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_default_fit_is_near_nuts(name):
    formula, table, family, options = PROBLEMS[name]
    fit = vmp.infer(vmp.models.regression(formula, table(), family, **options))
    for quantity, found in errors(fit, name):
        assert (found < [0.2, 0.15, 0.4]).all(), (quantity, found)


def test_survival_with_no_event():
    rng = np.random.default_rng(0)
    time, x = rng.exponential(size=300), rng.normal(size=300)
    table = {"time": time, "x": (x := (x - x.mean()) / x.std()), "died": np.zeros(300)}
    found = vmp.infer(vmp.models.regression("Surv(time, died) ~ x", table, "exponential"))["intercept"]
    b, w = np.linspace(2, 18, 400)[:, None], np.linspace(-6, 6, 300)
    logs = -((b - np.log(time.mean())) ** 2 + w**2) / (2 * 2.5**2) - np.exp(-b) * (np.exp(-np.outer(w, x)) @ time)
    mass, b = np.exp(logs).sum(1), b[:, 0]
    mean = np.average(b, weights=mass)
    assert (found.mean, found.sd) == pytest.approx((mean, np.average((b - mean) ** 2, weights=mass) ** 0.5), abs=0.15)
