"""Each continuous distribution, recorded in each way, against SciPy at known parameters and against a grid."""

import numpy as np
import pytest
from scipy import special, stats

import vmp

N = 40
RNG = np.random.default_rng(1)
X = RNG.normal(size=N)

# Each of a predictor and a positive number: the factor, SciPy's distribution, and the positive number's true value.
LAWS = {
    "normal": (lambda f, a: vmp.Normal(f, sd=a), stats.norm, 0.7),
    "student": (lambda f, a: vmp.StudentT(5, f, scale=a), lambda f, a: stats.t(5, f, a), 0.7),
    "gamma": (lambda f, a: vmp.Gamma(a, rate=a * vmp.exp(-f)), lambda f, a: stats.gamma(a, scale=np.exp(f) / a), 3.0),
    "log-normal": (lambda f, a: vmp.LogNormal(f, sd=a), lambda f, a: stats.lognorm(a, scale=np.exp(f)), 0.7),
    "weibull": (lambda f, a: vmp.Weibull(a, scale=vmp.exp(f)), lambda f, a: stats.weibull_min(a, scale=np.exp(f)), 1.6),
    "exponential": (lambda f, a: vmp.Exponential(a * vmp.exp(-f)), lambda f, a: stats.expon(scale=np.exp(f) / a), 1.3),
    "beta": (
        lambda f, a: vmp.Beta(logits=f, precision=a),
        lambda f, a: stats.beta(a * special.expit(f), a * special.expit(-f)),
        6.0,
    ),
}
WAYS = ["limits", "event", "until", "truncated", "late entry"]


class Case:
    """`y` is what was recorded: each true value lies from `low` to `high`, given that it is within the `bounds`."""

    def __init__(self, law, way):
        self.factor, self.scipy, self.a = LAWS[law]
        self.way, rng, truth = way, np.random.default_rng(2), self.scipy(0.6 * X, self.a)
        self.limits = lower, upper = self.scipy(0.0, self.a).ppf([0.15, 0.85])
        self.bounds = {"truncated": (lower, upper), "late entry": (truth.ppf(0.3 * rng.random(N)), np.inf)}
        self.bounds = self.bounds.get(way, (-np.inf, np.inf))
        levels = rng.uniform(*map(truth.cdf, self.bounds))
        self.y = self.low = self.high = y = truth.ppf(levels)
        self.data, kind = {"x": X}, np.arange(N) % 4
        if way == "limits":
            self.low = np.where(y <= lower, -np.inf, np.minimum(y, upper))
            self.high = np.where(y >= upper, np.inf, np.maximum(y, lower))
        elif way == "until":
            self.y = self.low = np.where(kind < 2, y, truth.ppf(0.7 * levels))
            self.high = np.choose(kind, [y, y, truth.ppf(0.3 + 0.7 * levels), np.inf])
            self.data |= {"until": np.where(kind < 3, self.high, 0.0), "event": kind < 3}
        elif way in ("event", "late entry"):
            self.data["event"], self.high = kind > 0, np.where(kind > 0, y, np.inf)
        if way == "late entry":
            self.data["entry"] = self.bounds[0]

    def graph(self, slope=None, a=None, y=None, counts=None):
        g = vmp.FactorGraph()
        row = g.plate("row", N, counts=counts)
        data = {name: g.data(name, values, row) for name, values in self.data.items()}
        slope = g.add("slope", vmp.Normal(0, sd=2)) if slope is None else slope
        factor = self.factor(slope * data["x"], g.add("a", vmp.Gamma(2, rate=0.5)) if a is None else a)
        if self.way in ("truncated", "late entry"):
            factor = vmp.Truncated(factor, *([data["entry"]] if "entry" in data else self.limits))
        if self.way == "limits":
            factor = vmp.Censored(factor, *self.limits)
        elif "event" in data or "until" in data:
            factor = vmp.Censored(factor, event=data.get("event"), until=data.get("until"))
        g.add("y", factor, row, observed=self.y if y is None else y)
        return g

    def logs(self, slope, a):
        frozen = self.scipy(slope * X, a)
        with np.errstate(all="ignore"):
            between, within = (np.log(frozen.sf(lo) - frozen.sf(hi)) for lo, hi in ((self.low, self.high), self.bounds))
            logs = np.where(self.low == self.high, frozen.logpdf(self.y), between) - within
        return np.where(np.isfinite(logs), logs, -1e3)

    def posterior(self):
        """The values of the slope and of `a` on a grid, their probabilities, and the log evidence."""
        slopes, logs = np.linspace(-3, 4, 57), np.log(self.a) + np.linspace(-2.5, 3, 45)
        slope, a = np.meshgrid(slopes, np.exp(logs))
        joint = self.logs(slope[..., None], a[..., None]).sum(-1) + stats.norm.logpdf(slope, 0, 2)
        joint += stats.gamma.logpdf(a, 2, scale=2) + np.log(a)
        return {"slope": slope, "a": a}, special.softmax(joint), special.logsumexp(joint) + 2 * np.log(0.125)


def errors(fit, case):
    """The largest error of a mean, in sds, and the largest relative error of an sd."""
    grids, weights, _ = case.posterior()
    found = []
    for name, values in grids.items():
        sd = np.sqrt(np.sum(weights * (values - (mean := np.sum(weights * values))) ** 2))
        found.append([abs(fit[name].mean - mean) / sd, abs(fit[name].sd / sd - 1)])
    return np.max(found, 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("law", LAWS)
def test_at_known_parameters(law, way):
    case = Case(law, way)
    fit, logs = vmp.infer(case.graph(0.6, case.a)), case.logs(0.6, case.a)
    assert fit.elbo == pytest.approx(logs.sum())
    assert fit.score(case.data | {"y": case.y}) == pytest.approx(logs)
    frozen, found = case.scipy(0.6 * X, case.a), fit.predict("y")
    first, last = map(frozen.cdf, case.bounds)
    steps = np.linspace(-6, 6, 241)[:, None]  # the probits of levels

    def quantiles(levels):
        values = frozen.ppf(first + levels * (last - first))
        return np.clip(values, *case.limits) if way == "limits" else values

    values, weights = quantiles(special.ndtr(steps)), special.softmax(-0.5 * steps[:, 0] ** 2)
    assert found.mean == pytest.approx(mean := weights @ values, abs=1e-3)
    assert found.sd == pytest.approx(np.sqrt(weights @ (values - mean) ** 2), rel=0.01)
    assert np.array(found.interval(0.8)) == pytest.approx(quantiles(np.array([[0.1], [0.9]])))
    assert abs(((found.sample(200, seed=0) - mean) / found.sd).mean()) < 0.05


@pytest.mark.parametrize(
    ("law", "way"),
    [
        ("normal", "late entry"),
        ("student", "limits"),
        ("gamma", "truncated"),
        ("log-normal", "until"),
        ("weibull", "late entry"),
        ("exponential", "limits"),
        ("beta", "event"),
    ],
)
def test_a_small_posterior(law, way):
    case = Case(law, way)
    fit = vmp.infer(case.graph())
    assert fit.converged and np.less(errors(fit, case), (0.1, 0.1)).all()
    assert fit.log_evidence == pytest.approx(case.posterior()[2], abs=0.3)
