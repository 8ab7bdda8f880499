"""Simulation from the prior: the exact posterior's 95% intervals cover the truth in 95% of the runs.

Coefficients are Normal(0, 1) and sds HalfNormal(1). The data is drawn with NumPy alone.
"""

from collections import defaultdict
from functools import partial

import numpy as np
from scipy.special import expit

import vmp


def mixed(family, groups, each, rng):
    who, x = np.repeat(np.arange(groups), each), rng.normal(size=groups * each)
    truth = {"intercept": rng.normal(), "slope": rng.normal(), "group_sd": abs(rng.normal())}
    mean = truth["intercept"] + truth["slope"] * x + truth["group_sd"] * rng.normal(size=groups)[who]
    g = vmp.FactorGraph()
    row, group = g.plate("row", len(x)), g.plate("group", groups)
    effect = g.add("effect", vmp.Normal(0, sd=g.add("group_sd", vmp.HalfNormal(1.0))), group)
    intercept, slope = (g.add(name, vmp.Normal(0, sd=1)) for name in ("intercept", "slope"))
    predictor = intercept + slope * g.data("x", x, row) + effect[g.data("who", who, row)]
    if family == "linear":
        truth["noise_sd"] = abs(rng.normal())
        rows = vmp.Normal(predictor, sd=g.add("noise_sd", vmp.HalfNormal(1.0)))
        y = rng.normal(mean, truth["noise_sd"])
    elif family == "logistic":
        rows, y = vmp.Bernoulli(logits=predictor), rng.random(len(x)) < expit(mean)
    else:
        rows, y = vmp.Poisson(vmp.exp(predictor)), rng.poisson(np.exp(mean))
    g.add("y", rows, row, observed=y)
    return g, truth


def local_level(steps, rng):
    truth = {"drift_sd": abs(rng.normal()), "noise_sd": abs(rng.normal())}
    path = rng.normal() + np.r_[0, np.cumsum(truth["drift_sd"] * rng.normal(size=steps - 1))]
    g = vmp.FactorGraph()
    time, (drift, noise) = g.plate("time", steps), (g.add(name, vmp.HalfNormal(1.0)) for name in truth)
    level = g.chain("level", vmp.Normal(0, sd=1), lambda previous: vmp.Normal(previous, sd=drift), along=time)
    g.add("y", vmp.Normal(level, sd=noise), time, observed=rng.normal(path, truth["noise_sd"]))
    return g, truth | {"level": path[-1]}


MODELS = {
    "linear": partial(mixed, "linear", 6, 4),
    "logistic": partial(mixed, "logistic", 20, 4),
    "poisson": partial(mixed, "poisson", 10, 3),
    "local level": partial(local_level, 40),
}


def coverage(model, runs, q="auto"):
    """By parameter, the share of the runs whose interval holds the truth. Of the level, that is its last value."""
    hits = defaultdict(list)
    for seed in range(runs):
        graph, truth = MODELS[model](np.random.default_rng(seed))
        fit = vmp.infer(graph, q=q)
        for name, value in truth.items():
            lower, upper = (np.ravel(end)[-1] for end in fit[name].interval(0.95))
            hits[name].append(lower < value < upper)
    return {name: float(np.mean(own)) for name, own in hits.items()}


if __name__ == "__main__":  # it takes several minutes
    for model in MODELS:
        print(model, *(f"{name} {share:.1%}" for name, share in coverage(model, 500).items()), sep=", ")
