"""Each family and kind of term on real data, against NUTS under the documented default priors."""

import json
from pathlib import Path

import numpy as np
import pytest

import vmp

from .problems import CURVE_AT, PROBLEMS

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text())


def errors(fit, name):
    """Of each mean, in the reference's sds; of each sd, relative; and of the worse end of each interval, in sds."""
    for quantity, (mean, sd, *ends) in ((key, np.array(x)) for key, x in REFERENCES[name].items()):
        found = fit.predict("linear_predictor", {"times": CURVE_AT}) if quantity == "curve" else fit[quantity]
        off = np.abs(np.array(found.interval()) - ends).max(0)
        yield quantity, np.array([np.max(np.abs(x) / sd) for x in (found.mean - mean, found.sd - sd, off)])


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
