"""Logistic and Poisson regression, from arrays to a posterior, against NumPyro and statsmodels."""

import time

import numpy as np
import statsmodels.api as sm
from scipy.special import expit

import vmp

from .harness import Call, Row, in_turn

_PRIOR_SD = 10.0
_CLOSE = 0.1  # posterior sds


def _data(rows, features, family="logistic"):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    eta = X @ rng.normal(size=features) * 1.5 / np.sqrt(features)
    return X, (rng.random(rows) < expit(eta) if family == "logistic" else rng.poisson(np.exp(eta / 2))).astype(float)


def _posterior(X, y, family="logistic"):
    g = vmp.FactorGraph()
    row = g.plate("row", len(y))
    eta = g.data("X", X, row) @ g.add("weights", vmp.Normal(np.zeros(X.shape[1]), sd=_PRIOR_SD))
    g.add("y", vmp.Bernoulli(logits=eta) if family == "logistic" else vmp.Poisson(vmp.exp(eta)), row, observed=y)
    weights = vmp.infer(g)["weights"]
    return weights.mean, weights.sd


def _distance(ours, theirs):
    return max(np.abs((theirs[0] - ours[0]) / ours[1]).max(), np.abs(theirs[1] / ours[1] - 1).max())


def _against_statsmodels(rows, features, family, required):
    X, y = _data(rows, features, family)

    def maximum_likelihood():
        result = (sm.Logit if family == "logistic" else sm.Poisson)(y, X).fit(disp=0)
        return result.params, result.bse

    ours, theirs = Call(lambda: _posterior(X, y, family)), Call(maximum_likelihood)
    seconds = in_turn(ours, theirs, repeats=3)
    assert _distance(ours.result, theirs.result) < 0.3  # a posterior mean is not quite a mode
    work = f"{family.capitalize()} regression, N {rows:,}, D {features}: whole posterior"
    return Row(work, "statsmodels' maximum likelihood", *seconds, required=required)


def case_statsmodels():
    yield _against_statsmodels(100_000, 30, "logistic", 0.5)
    yield _against_statsmodels(100_000, 30, "poisson", 0.5)
    yield _against_statsmodels(500_000, 5, "logistic", 0.5)
    yield _against_statsmodels(1_000, 5, "logistic", None)


def numpyro_seconds(X, y, target, rate=0.03, half_life=100, limit=15.0):
    """The time that SVI with a full covariance takes to come close to `target`, without compiling; and how close."""
    import jax
    import numpyro
    from numpyro import distributions, infer

    jax.config.update("jax_enable_x64", True)

    def model(X, y):
        weights = numpyro.sample("weights", distributions.Normal(0, _PRIOR_SD).expand([X.shape[1]]).to_event(1))
        numpyro.sample("y", distributions.Bernoulli(logits=X @ weights), obs=y)

    start = infer.init_to_value(values={"weights": np.zeros(X.shape[1])})
    guide = infer.autoguide.AutoMultivariateNormal(model, init_loc_fn=start, init_scale=2 / np.sqrt(len(y)))
    optimizer = numpyro.optim.Adam(lambda step: rate / (1 + step / half_life) ** 2)
    svi, data = infer.SVI(model, guide, optimizer, infer.Trace_ELBO()), (jax.numpy.array(X), jax.numpy.array(y))
    steps = jax.jit(lambda state, data: jax.lax.scan(lambda s, _: svi.update(s, *data), state, length=50)[0])
    state = svi.init(jax.random.PRNGKey(0), *data)
    jax.block_until_ready(steps(state, data))
    spent, distance = 0.0, np.inf
    while distance > _CLOSE and spent < limit:
        began = time.perf_counter()
        state = jax.block_until_ready(steps(state, data))
        spent += time.perf_counter() - began
        params = {name: np.asarray(value) for name, value in svi.get_params(state).items()}
        distance = _distance(target, (params["auto_loc"], np.linalg.norm(params["auto_scale_tril"], axis=1)))
    return spent, distance


def case_numpyro():
    X, y = _data(100_000, 30)
    ours = Call(lambda: _posterior(X, y))
    (seconds,) = in_turn(ours, repeats=3)
    theirs, distance = numpyro_seconds(X, y, ours.result)
    note = "The peer's rate is tuned, and it is stopped as soon as it is close."
    if distance > _CLOSE:
        note = f"The peer was stopped while still {distance:.2f} sd away."
    work = "Logistic regression, N 100,000, D 30: whole fit, to 0.1 sd"
    yield Row(work, "NumPyro SVI, full covariance", seconds, theirs, 20, 100, note, peer_finished=distance <= _CLOSE)
