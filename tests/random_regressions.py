"""Seeded small models that cross likelihoods with effects, priors of spreads, gaps, counts, gates and constraints.

Each is also a function of independent standard Normal numbers, written in SciPy, so that importance sampling gives its
exact posterior and evidence.
"""

from functools import cached_property

import networkx as nx
import numpy as np
from scipy import linalg, sparse, special, stats

import vmp

ROWS, GROUPS = 40, 5
SPREADS = {
    "known": None,
    "HalfNormal": (vmp.HalfNormal(1.0), stats.halfnorm()),
    "HalfCauchy": (vmp.HalfCauchy(0.5), stats.halfcauchy(scale=0.5)),
    "Exponential": (vmp.Exponential(1.5), stats.expon(scale=1 / 1.5)),
    "Gamma": (vmp.Gamma(3, rate=4), stats.gamma(3, scale=0.25)),
    "LogNormal": (vmp.LogNormal(-0.3, sd=0.5), stats.lognorm(0.5, scale=np.exp(-0.3))),
}
_MAP = nx.Graph([(0, 1), (1, 2), (2, 3), (3, 4), (0, 2)])
_LAPLACIAN = nx.laplacian_matrix(_MAP).toarray()
_STEPS = [np.diff(np.eye(GROUPS), order, axis=0) for order in (1, 2)]
_PROPER = 0.7 * _LAPLACIAN + 0.5 * np.eye(GROUPS)
EFFECTS = {  # the density, and its structure matrix
    "none": None,
    "independent": (lambda sd: vmp.Normal(0, sd=sd), np.eye(GROUPS)),
    "walk": (lambda sd: vmp.RandomWalk(1, sd=sd), _STEPS[0].T @ _STEPS[0]),
    "smooth walk": (lambda sd: vmp.RandomWalk(2, sd=sd, constrain="all"), _STEPS[1].T @ _STEPS[1]),
    "ICAR": (lambda sd: vmp.ICAR(_MAP, sd=sd), _LAPLACIAN),
    "field": (lambda sd: vmp.GaussianField(sparse.csr_array(_PROPER), sd=sd), _PROPER),
}


class _Inflated:
    def __init__(self, count):
        self.count = count

    def rvs(self, random_state):
        counts = self.count.rvs(random_state=random_state)
        return counts * (random_state.random(counts.shape) > 0.25)

    def logpmf(self, y):
        return np.log(0.25 * (y == 0) + 0.75 * np.exp(self.count.logpmf(y)))


class _Clipped:
    def __init__(self, inner, lower, upper):
        self.inner, self.lower, self.upper = inner, lower, upper

    def rvs(self, random_state):
        return np.clip(self.inner.rvs(random_state=random_state), self.lower, self.upper)

    def logpdf(self, y):
        logs = self.inner.logpdf(y)
        for ends, tail in ((y <= self.lower, self.inner.cdf), (y >= self.upper, self.inner.sf)):
            logs = np.where(ends, np.log(tail(y)), logs) if ends.any() else logs
        return logs


class _Levels:
    def __init__(self, cdf, eta):
        self.below = np.stack([0 * eta, *(cdf(cut - eta) for cut in _CUTS), 1 + 0 * eta])

    def rvs(self, random_state):
        return (random_state.random(self.below.shape[1:]) > self.below[1:]).sum(0)

    def logpmf(self, y):
        return np.log(np.choose(y.astype(int), np.diff(self.below, axis=0)))


def _negative_binomial(eta, a):
    return stats.nbinom(3 * a, 3 * a / (3 * a + np.exp(eta + 1)))


def _weibull(eta, a):
    return stats.weibull_min(1 / a, scale=np.exp(eta))


_CUTS = [-0.8, 0.1, 1.0]
LIKELIHOODS = {  # of a predictor and a positive number, in vmp and in SciPy
    "Normal": (lambda f, a: vmp.Normal(f, sd=a), stats.norm),
    "Weibull": (lambda f, a: vmp.Weibull(a**-1, scale=vmp.exp(f)), _weibull),
    "LogNormal": (lambda f, a: vmp.LogNormal(f, sd=a), lambda f, a: stats.lognorm(a, scale=np.exp(f))),
    "Beta": (
        lambda f, a: vmp.Beta(logits=f, precision=20 * a),
        lambda f, a: stats.beta(20 * a * special.expit(f), 20 * a * special.expit(-f)),
    ),
    "NegativeBinomial": (lambda f, a: vmp.NegativeBinomial(vmp.exp(f + 1), dispersion=3 * a), _negative_binomial),
    "inflated Poisson": (
        lambda f, a: vmp.ZeroInflated(vmp.Poisson(vmp.exp(f + 1)), p=0.25),
        lambda f, a: _Inflated(stats.poisson(np.exp(f + 1))),
    ),
    "inflated NegativeBinomial": (
        lambda f, a: vmp.ZeroInflated(vmp.NegativeBinomial(vmp.exp(f + 1), dispersion=3 * a), p=0.25),
        lambda f, a: _Inflated(_negative_binomial(f, a)),
    ),
    "truncated": (
        lambda f, a: vmp.Truncated(vmp.Normal(f, sd=a), lower=-1.0),
        lambda f, a: stats.truncnorm((-1 - f) / a, np.inf, f, a),
    ),
    "censored Normal": (
        lambda f, a: vmp.Censored(vmp.Normal(f, sd=a), lower=-0.5, upper=1.5),
        lambda f, a: _Clipped(stats.norm(f, a), -0.5, 1.5),
    ),
    "censored Weibull": (
        lambda f, a: vmp.Censored(vmp.Weibull(a**-1, scale=vmp.exp(f)), upper=2.0),
        lambda f, a: _Clipped(_weibull(f, a), -np.inf, 2.0),
    ),
    "ordinal logit": (lambda f, a: vmp.Ordinal(logits=f, cutpoints=_CUTS), lambda f, a: _Levels(special.expit, f)),
    "ordinal probit": (lambda f, a: vmp.Ordinal(probits=f, cutpoints=_CUTS), lambda f, a: _Levels(special.ndtr, f)),
    "probit": (lambda f, a: vmp.Bernoulli(probits=f), lambda f, a: stats.bernoulli(special.ndtr(f))),
}
POSITIVE = 1000  # from this seed on, the slope has the prior of a spread, and these likelihoods are used too
MORE = {
    "Poisson": (lambda f, a: vmp.Poisson(vmp.exp(f)), lambda f, a: stats.poisson(np.exp(f))),
    "logit": (lambda f, a: vmp.Bernoulli(logits=f), lambda f, a: stats.bernoulli(special.expit(f))),
    "StudentT": (lambda f, a: vmp.StudentT(4, f, scale=a), lambda f, a: stats.t(4, f, a)),
    "Laplace": (lambda f, a: vmp.Laplace(f, scale=a), stats.laplace),
}
_UNSPREAD = ("Poisson", "logit", "inflated Poisson", "ordinal logit", "ordinal probit", "probit")
FEATURES = ("sparse", "gaps", "counts", "constraint", "gate", "switch", "ep", "schedule")


class RandomRegression:
    """With a "gate", each row may have a known shift. With a "switch", which is a `Table`, all rows may."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        likelihoods = LIKELIHOODS | (MORE if seed >= POSITIVE else {})
        self.likelihood = list(likelihoods)[seed % len(likelihoods)]
        self._density, self._frozen = likelihoods[self.likelihood]
        self.slope = list(SPREADS.values())[seed % len(SPREADS)] if seed >= POSITIVE else None
        self.effect, *spreads = (str(rng.choice(list(options))) for options in (EFFECTS, SPREADS, SPREADS))
        used = self.effect != "none", self.likelihood not in _UNSPREAD
        self.spreads = {name: x if is_used else "known" for name, x, is_used in zip(("sd", "a"), spreads, used)}
        self.features = {x for x in FEATURES if rng.random() < 0.22}
        self.X = np.c_[np.ones(ROWS), rng.normal(size=ROWS) * (rng.random(ROWS) < 0.6)]
        self.group = rng.integers(GROUPS, size=ROWS)
        self.counts = rng.integers(1, 4, ROWS) if "counts" in self.features else np.ones(ROWS, int)
        self.seen = rng.random(ROWS) > 0.25 * ("gaps" in self.features)
        eta = self.X @ [0.3, 0.5] + (self.effect != "none") * rng.normal(0, 0.5, GROUPS)[self.group]
        eta = eta + ("gate" in self.features) * (rng.random(ROWS) < 0.3)
        self.dose = rng.exponential(size=ROWS) if self.slope else np.zeros(ROWS)
        eta = eta + 0.2 * self.dose
        self.y = self._frozen(eta, 0.7).rvs(random_state=rng).astype(float)

    def __repr__(self):
        return f"{self.likelihood}; {self.effect}; {self.spreads}; {sorted(self.features)}; {bool(self.slope)}"

    def graph(self):
        g = vmp.FactorGraph()
        row = g.plate("row", ROWS, counts=self.counts if "counts" in self.features else None)
        sd, a = (g.add(name, SPREADS[x][0]) if SPREADS[x] else 0.7 for name, x in self.spreads.items())
        w = g.add("w", vmp.Normal(np.zeros(2), sd=1.5))
        eta = g.data("X", sparse.csr_array(self.X) if "sparse" in self.features else self.X, row) @ w
        if self.slope:
            eta = eta + g.add("slope", self.slope[0]) * g.data("dose", self.dose, row)
        if self.effect != "none":
            effect = g.add("effect", EFFECTS[self.effect][0](sd), g.plate("groups", GROUPS))
            eta = eta + effect[g.data("group", self.group, row)]
        if "gate" in self.features:
            eta = eta + g.data("shift", [0.0, 1.0], g.plate("side", 2))[g.add("z", vmp.Bernoulli(0.3), row)]
        if "switch" in self.features:
            switch = g.add("switch", vmp.Table([0.6, 0.4], states=["off", "on"]))
            eta = eta + g.data("jump", [0.0, 0.8], g.plate("position", 2))[switch]
        if "constraint" in self.features:
            g.constrain("rises", w[..., 1] > 0.3)
        g.add("y", self._density(eta, a), row, np.where(self.seen, self.y, np.nan))
        return g

    @property
    def options(self):
        return (
            {"rule": "ep"} if "ep" in self.features else {"schedule": "random"} if "schedule" in self.features else {}
        )

    # The oracle

    @cached_property
    def _root(self):
        """Of the effects' covariance, at an sd of 1."""
        values, vectors = linalg.eigh(EFFECTS[self.effect][1] if EFFECTS[self.effect] else np.zeros((GROUPS, GROUPS)))
        return vectors[:, values > 1e-9] * values[values > 1e-9] ** -0.5

    def _at(self, u):
        """The unknowns by name, and the log likelihood, at standard Normal numbers (draws, coordinates)."""
        found = {"w": 1.5 * u[:, :2]}
        found |= {
            k: SPREADS[x][1].ppf(special.ndtr(t)) for (k, x), t in zip(self.spreads.items(), u.T[2:]) if SPREADS[x]
        }
        sd, a = (np.reshape(found.get(name, 0.7), (-1, 1)) for name in self.spreads)
        effect = sd * (u[:, 4 : 4 + self._root.shape[1]] @ self._root.T)
        found |= {"slope": self.slope[1].ppf(special.ndtr(u[:, -1]))} if self.slope else {}
        eta = (found["w"] @ self.X.T + effect[:, self.group] + np.outer(found.get("slope", 0), self.dose))[:, self.seen]

        def rows(eta):
            frozen = self._frozen(eta, a)
            return (getattr(frozen, "logpmf", None) or frozen.logpdf)(self.y[self.seen])

        def total(eta):
            is_gated = "gate" in self.features
            logs = np.logaddexp(np.log(0.7) + rows(eta), np.log(0.3) + rows(eta + 1)) if is_gated else rows(eta)
            return np.nan_to_num(logs @ self.counts[self.seen], nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

        logs = total(eta)
        if "switch" in self.features:
            logs = np.logaddexp(np.log(0.6) + logs, np.log(0.4) + total(eta + 0.8))
        if "constraint" in self.features:
            logs = np.where(found["w"][:, 1] > 0.3, logs, -np.inf)
        return found | ({"effect": effect} if self.effect != "none" else {}), logs

    def posterior(self, draws):
        """Draws by name, their weights, and the log evidence. The proposal follows the funnel in slices of the sd."""
        rng, size = np.random.default_rng(0), 4 + self._root.shape[1] + bool(self.slope)
        parts = [stats.multivariate_t(np.zeros(size), df=6)]
        for count in [400] * 6 + [draws // 2] * 2 + [draws]:
            u = np.vstack([part.rvs(count // len(parts), random_state=rng) for part in parts])
            with np.errstate(all="ignore"):
                found, logs = self._at(u)
            proposed = special.logsumexp([part.logpdf(u) for part in parts], 0) - np.log(len(parts))
            logs = logs - 0.5 * (u * u + np.log(2 * np.pi)).sum(1) - proposed - np.log(len(u))
            tempered = (special.softmax(logs * 0.8**power) for power in range(99))
            weights, rank = next(x for x in tempered if x @ x < 20 / count), u[:, 2].argsort()
            ends = [(0, 1)] if count == 400 else [(0, 1), (0, 0.2), (0.1, 0.5), (0.5, 0.9), (0.8, 1)]
            slices = (rank[slice(*weights[rank].cumsum().searchsorted(x))] for x in ends)
            parts = [
                stats.multivariate_t(
                    np.average(u[x], 0, weights[x]), np.cov(u[x].T, aweights=weights[x]) + 1e-4 * np.eye(size), df=6
                )
                for x in slices
            ]
        return found, special.softmax(logs), special.logsumexp(logs)

    def errors(self, fit, posterior):
        """For each unknown, the worst error of an end of an 80% interval, in the exact interval's half-widths."""
        (found, weights, _), errors = posterior, {}
        for name, draws in found.items():
            exact = np.quantile(draws, [0.1, 0.9], 0, weights=weights, method="inverted_cdf")
            errors[name] = float((2 * abs(np.array(fit[name].interval(0.8)) - exact) / (exact[1] - exact[0])).max())
        return errors
