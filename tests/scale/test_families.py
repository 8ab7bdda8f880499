"""Likelihoods of several predictors, through formulas, in pieces and on a device."""

import numpy as np
import pandas as pd
import pytest

import vmp

from ..device.test_device import rows  # noqa: F401 (a fixture)

FAMILIES = {
    "weibull": ("Surv(time, time < 3) ~ x + kind", {}),
    "beta": ("share ~ x + kind", {}),
    "zero_inflated_poisson": ("count ~ x + kind", {}),
    "gaussian": ("y ~ x + kind", {"censored": (0, None), "truncated": (None, 9)}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_way_agrees_with_a_plain_run(family, rows):  # noqa: F811
    rng, n, (formula, options) = np.random.default_rng(0), 900, FAMILIES[family]
    x, kind = rng.normal(size=n), rng.choice(["a", "b"], n)
    mean = np.exp(0.5 * x + 0.4 * (kind == "b"))
    table = pd.DataFrame({"x": x, "kind": kind, "time": np.minimum(mean * rng.weibull(1.5, n), 3)})
    table["share"], table["count"] = rng.beta(4 * mean, 4), rng.poisson(mean) * (rng.random(n) > 0.3)
    table["y"] = np.maximum(np.log(mean) + rng.normal(size=n), 0)
    graph, first = (vmp.models.regression(formula, part, family, **options) for part in (table, table[:450]))
    plain, stream = vmp.infer(graph)["weights"], vmp.Stream(first, "row").update(table[450:])
    for fit in (stream.posterior(), vmp.infer_stochastic(graph, "row", 300, 4), vmp.infer(graph, device="cuda")):
        assert (np.abs(fit["weights"].mean - plain.mean) < 0.3 * plain.sd).all()
        np.testing.assert_allclose(fit["weights"].sd, plain.sd, rtol=0.1)
