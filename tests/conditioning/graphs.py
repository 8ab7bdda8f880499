"""The reference problems as factor graphs, and a fit's errors against references.json."""

import json
from functools import cache
from pathlib import Path

import numpy as np

import vmp

from . import problems

REFERENCES = json.loads(Path(__file__).with_name("references.json").read_text())


def spread(g, name, scale, gammas=False):
    """The argument of a Normal whose sd is HalfCauchy(scale). With `gammas`, it is a precision: a mixture of Gammas."""
    if not gammas:
        return {"sd": g.add(f"{name}_sd", vmp.HalfCauchy(scale))}
    mixing = g.add(f"{name}_mixing", vmp.Gamma(0.5, rate=scale**-2.0))
    return {"precision": g.add(f"{name}_precision", vmp.Gamma(0.5, rate=mixing))}


def mixed(m, gammas=False):
    g = vmp.FactorGraph()
    row = g.plate("row", len(m.y))
    X = g.data("X", m.X, row)
    predictor = X @ g.add("beta", vmp.Normal(np.zeros(m.X.shape[1]), sd=m.reach))
    for name, codes in m.groups.items():
        levels, who = g.plate(f"{name}_levels", int(codes.max()) + 1), g.data(name, codes, row)
        if m.slope is None:
            effect = g.add(f"{name}_effect", vmp.Normal(0, **spread(g, name, m.scale, gammas)), levels)
            predictor = predictor + effect[who]
        else:
            matrix = g.add(f"{name}_precision", vmp.Wishart(3, np.diag(m.wishart)))
            predictor = (
                predictor + X @ g.add(f"{name}_effect", vmp.MultivariateNormal(0, precision=matrix), levels)[who]
            )
    if m.family == "poisson":
        rows = vmp.Poisson(vmp.exp(predictor))
    elif m.family == "logistic" and m.trials is None:
        rows = vmp.Bernoulli(logits=predictor)
    elif m.family == "logistic":
        rows = vmp.Binomial(g.data("trials", m.trials, row), logits=predictor)
    elif m.se is None:
        rows = vmp.Normal(predictor, **spread(g, "noise", m.scale, gammas))
    else:
        rows = vmp.Normal(predictor, sd=g.data("se", m.se, row))
    g.add("y", rows, row, observed=m.y)
    return g


def many(m):
    g = vmp.FactorGraph()
    row = g.plate("row", len(m.y))
    predictor = g.data("X", m.X, row) @ g.add("beta", vmp.Normal(np.zeros(m.X.shape[1]), sd=5))
    for name, (codes, Z, kind) in m.terms.items():
        ones = np.ones(order := Z.shape[1])
        if kind == "alike":
            prior = vmp.Normal(0 * ones, sd=g.add(f"{name}_sd", vmp.Exponential(1.0)))
        elif kind == "lkj":
            sds, matrix = g.add(f"{name}_sd", vmp.Exponential(ones)), g.add(f"{name}_correlation", vmp.LKJ(order))
            prior = vmp.MultivariateNormal(0, sd=sds, correlation=matrix)
        else:
            prior = vmp.MultivariateNormal(0, precision=g.add(f"{name}_precision", vmp.HuangWand(ones)))
        effect = g.add(f"{name}_effect", prior, g.plate(f"{name}_levels", int(codes.max()) + 1) if codes.any() else ())
        predictor += g.data(f"{name}_columns", Z, row) @ (effect[g.data(name, codes, row)] if codes.any() else effect)
    if m.family != "normal":
        rows = vmp.Poisson(vmp.exp(predictor)) if m.family == "poisson" else vmp.Bernoulli(logits=predictor)
    elif m.noise is None:
        rows = vmp.Normal(predictor, sd=g.add("noise_sd", vmp.Exponential(1.0)))
    elif m.pooled:
        prior = vmp.Normal(0, sd=g.add("log_noise_sd", vmp.Exponential(1.0)))
        own = g.add("log_noise", prior, g.plate("kinds", int(m.noise.max()) + 1))[g.data("kind", m.noise, row)]
        rows = vmp.Normal(predictor, sd=vmp.exp(g.add("centre", vmp.Normal(0, sd=1)) + own))
    else:
        sds = g.add("noise_sd", vmp.Exponential(1.0), g.plate("kinds", int(m.noise.max()) + 1))
        rows = vmp.Normal(predictor, sd=sds[g.data("kind", m.noise, row)])
    g.add("y", rows, row, observed=m.y)
    return g


def local_level(y, centre=1000, reach=1000, scale=100):
    g = vmp.FactorGraph()
    time, drift = g.plate("time", len(y)), spread(g, "drift", scale)
    level = g.chain("level", vmp.Normal(centre, sd=reach), lambda x: vmp.Normal(x, **drift), along=time)
    g.add("y", vmp.Normal(level, **spread(g, "noise", scale)), time, observed=y)
    return g


def errors_in_variables():
    (seen, y), g = problems.errors_in_variables(), vmp.FactorGraph()
    row = g.plate("row", len(y))
    intercept, slope, centre = (g.add(name, vmp.Normal(0, sd=5)) for name in ("intercept", "slope", "centre"))
    x = g.add("x", vmp.Normal(centre, **spread(g, "x", 1)), row)
    g.add("seen", vmp.Normal(x, sd=0.7), row, observed=seen)
    g.add("y", vmp.Normal(intercept + slope * x, **spread(g, "noise", 1)), row, observed=y)
    return g


def horseshoe(rows=60):
    (X, y), g = problems.horseshoe(rows), vmp.FactorGraph()
    row, ones = g.plate("row", len(y)), np.ones(X.shape[1])
    beta = g.add("beta", vmp.Normal(0, sd=spread(g, "global", 1)["sd"] * spread(g, "local", ones)["sd"]))
    g.add("y", vmp.Normal(g.data("X", X, row) @ beta, **spread(g, "noise", 1)), row, observed=y)
    return g


def tall_horseshoe():
    return horseshoe(200)


def graph(name):
    if name in problems.MANY:
        return many(problems.MANY[name]())
    if name in problems.MIXED:
        return mixed(problems.MIXED[name]())
    return local_level(problems.nile()) if name == "nile" else globals()[name]()


@cache
def fitted(name):
    return vmp.infer(graph(name))


def _of_draws(x):
    return x.mean(), x.std(), *np.quantile(x, [0.025, 0.975])


def estimate(fit, quantity):
    """The mean, the sd and the 95% interval of a quantity such as "beta[1]", "noise_sd" or "subject_correlation"."""
    name, _, index = quantity.rstrip("]").partition("[")
    index = (int(index),) if index else ()
    if name.endswith("correlation") and index:  # which counts the pairs under the diagonal
        row = int((1 + (1 + 8 * index[0]) ** 0.5) / 2)
        index = row, index[0] - row * (row - 1) // 2
    if name in fit:
        marginal = fit[name]
        return [np.asarray(x)[index] for x in (marginal.mean, marginal.sd, *marginal.interval())]
    stem, _, kind = name.rpartition("_")
    draws = fit.sample(40_000, f"{stem}_precision", seed=0)
    if draws.ndim == 1:
        return _of_draws(draws**-0.5)
    covariance = np.linalg.inv(draws)
    sds = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    if kind == "sd":
        return _of_draws(sds[:, index[0]])
    i, j = index or (1, 0)
    return _of_draws(covariance[:, i, j] / sds[:, i] / sds[:, j])


def errors(fit, name):
    """By quantity: the errors of the mean, in sds; of the sd, relative; and of the interval's worse end, in sds."""
    found = {}
    for quantity, (mean, sd, *ends) in ((k, v) for k, v in REFERENCES[name].items() if k != "log_evidence"):
        own = estimate(fit, quantity)
        found[quantity] = (own[0] - mean) / sd, own[1] / sd - 1, max((np.array(own[2:]) - ends) / sd, key=abs)
    return found
