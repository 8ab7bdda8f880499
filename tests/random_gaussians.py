"""Seeded small models that are linear and Gaussian given a few parameters: chains, correlated and crossed effects.

Given those, the oracle writes every Gaussian as a matrix times standard Normal numbers. It draws the parameters from
their priors in SciPy, and weighs each draw by its exact evidence.
"""

import numpy as np
from scipy import special, stats

import vmp

ROWS, AHEAD, GROUPS = 24, 2, 4
ALL = ROWS + AHEAD
PARTS = ("walk", "trend", "autoregression", "LKJ", "HuangWand", "Wishart", "crossed", "lasso", "covariate", "scaled")
PARTS += ("season", "horseshoe", "filled", "conjugate")
NOISES = {  # the prior of its sd
    "known": None,
    "NoisePrior": (vmp.NoisePrior(0.7), stats.expon(scale=0.7)),
    "LogNormal": (vmp.LogNormal(-0.4, sd=0.4), stats.lognorm(0.4, scale=np.exp(-0.4))),
}


class RandomGaussians:
    """A part returns a function that adds it to a graph, and its loadings (draws, ALL, sources) on the rows."""

    def __init__(self, seed, draws=6000):
        self.rng = rng = np.random.default_rng(seed)
        self.parts = list(dict.fromkeys([PARTS[seed % len(PARTS)], *rng.choice(PARTS, rng.integers(2)).tolist()]))
        self.parts = self.parts[:1] if set(self.parts) <= {"LKJ", "HuangWand", "Wishart"} else self.parts
        self.noise, self.draws = str(rng.choice(list(NOISES))), draws
        self.x, self.group, self.other = rng.normal(size=ALL), *rng.integers(GROUPS, size=(2, ALL))
        self.parameters, self.gaussians = (
            {},
            {},
        )  # (draws, ...); and a part's number with its loadings (draws, k, sources)
        self.sd = self._parameter("noise", NOISES[self.noise][1]) if NOISES[self.noise] else np.full(draws, 0.7)
        self.shift, self.builders, self.loadings = np.zeros((draws, ALL)), [], []
        self.constant = np.zeros(draws)  # the log density of the other observations
        for part in self.parts:
            build, loadings = getattr(self, f"_{part.lower()}")()
            self.builders.append(build)
            self.loadings.append(np.broadcast_to(loadings, (draws, *loadings.shape[-2:])))
        signal = sum(x[0] @ rng.normal(size=x.shape[-1]) for x in self.loadings)
        self.y = (self.shift[0] + signal + 0.7 * rng.normal(size=ALL))[:ROWS]
        self.y[rng.random(ROWS) < 0.25 * rng.integers(2)] = np.nan

    def __repr__(self):
        return f"{self.parts}; noise {self.noise}; {np.isnan(self.y).sum()} gaps"

    def _parameter(self, name, prior, shape=()):
        self.parameters[name] = prior.rvs((self.draws, *shape), random_state=self.rng)
        return self.parameters[name]

    def _named(self, name, loadings):
        self.gaussians[name] = len(self.loadings), loadings
        return loadings

    def _walk(self):
        sd = self._parameter("walk sd", stats.halfnorm(scale=0.4))

        def build(g):
            sd = g.add("walk sd", vmp.HalfNormal(0.4))
            return g.chain("walk", vmp.Normal(0, sd=1), lambda x: vmp.Normal(x, sd=sd), "row")

        steps = np.where(np.arange(ALL), sd[:, None], 1.0)
        return build, self._named("walk", np.tri(ALL) * steps[:, None])

    def _trend(self):
        """Its level has no noise."""
        sd, move = self._parameter("trend sd", stats.expon(scale=0.05)), np.array([[1.0, 1], [0, 1]])

        def build(g):
            variance = [0, 1] * g.add("trend sd", vmp.Exponential(20.0)) ** 2
            first = vmp.Normal(np.zeros(2), sd=[1, 0.1])
            return g.chain("trend", first, lambda x: vmp.Normal(move @ x, variance=variance), "row")[..., 0]

        slopes = np.tri(ALL) * np.where(np.arange(ALL), sd[:, None], 0.1)[:, None]
        return build, np.concatenate([np.ones((self.draws, ALL, 1)), np.tri(ALL, k=-1) @ slopes], -1)

    def _season(self):
        move = np.array([[-1.0, -1], [1, 0]])

        def build(g):
            first = vmp.Normal(np.zeros(2), sd=1)
            return g.chain("season", first, lambda x: vmp.Normal(move @ x, sd=[0.2, 0]), "row")[..., 0]

        rows = [np.eye(ALL + 1)[1], np.eye(ALL + 1)[0]]
        for shock in np.eye(ALL + 1)[2:]:
            rows.append(0.2 * shock - rows[-1] - rows[-2])
        return build, np.array(rows[1:])

    def _autoregression(self):
        phi = self._parameter("phi", stats.uniform(-1, 2), (1,))

        def build(g):
            phi = g.add("phi", vmp.Stationary(1))[..., 0]
            return g.chain("cycle", vmp.Normal(0, sd=0.8), lambda x: vmp.Normal(phi * x, sd=0.8), "row")

        lags = np.subtract.outer(np.arange(ALL), np.arange(ALL))
        return build, self._named("cycle", 0.8 * (lags >= 0) * phi[..., None] ** abs(lags))

    def _slopes(self, cov, density):
        """A correlated intercept and slope for each group."""
        root, design = np.linalg.cholesky(cov), np.c_[np.ones(ALL), self.x]
        effects = np.einsum("gh,dij->dgihj", np.eye(GROUPS), root).reshape(self.draws, GROUPS, 2, -1)
        self._named("effect", effects.reshape(self.draws, 2 * GROUPS, -1))

        def build(g):
            effect = g.add("effect", density(g), g.plate("groups", GROUPS))
            return g.data("design", design[:ROWS], "row") @ effect[g.data("group", self.group[:ROWS], "row")]

        return build, np.einsum("ni,dnis->dns", design, effects[:, self.group])

    def _lkj(self):
        sds, r = self._parameter("sds", stats.halfnorm(), (2,)), stats.beta(2, 2, -1, 2).rvs(self.draws, self.rng)
        self.parameters["R"] = np.where(np.eye(2), 1.0, r[:, None, None])

        def density(g):
            sds, R = g.add("sds", vmp.HalfNormal(np.ones(2))), g.add("R", vmp.LKJ(2, 2.0))
            return vmp.MultivariateNormal(0, sd=sds, correlation=R)

        return self._slopes(self.parameters["R"] * sds[:, None] * sds[..., None], density)

    def _huangwand(self):
        roots = (4 * stats.gamma.rvs(0.5, scale=1 / 0.6**2, size=(self.draws, 2), random_state=self.rng)) ** 0.5
        cov = stats.invwishart.rvs(3, np.eye(2), self.draws, self.rng) * roots[:, None] * roots[..., None]
        cov = cov * 0.6**4
        return self._slopes(cov, lambda g: vmp.MultivariateNormal(0, precision=g.add("P", vmp.HuangWand([0.6, 0.6]))))

    def _wishart(self):
        precision = self.parameters["P"] = stats.wishart.rvs(4, np.eye(2) / 2, self.draws, self.rng)
        prior = vmp.Wishart(4, np.eye(2) / 2)
        return self._slopes(np.linalg.inv(precision), lambda g: vmp.MultivariateNormal(0, precision=g.add("P", prior)))

    def _crossed(self):
        sd = self._parameter("first sd", stats.halfcauchy(scale=0.5))[:, None, None]
        both = self._named("first", sd * np.eye(GROUPS, 2 * GROUPS)), 0.6 * np.eye(GROUPS, 2 * GROUPS, GROUPS)

        def build(g):
            first = g.add("first", vmp.Normal(0, sd=g.add("first sd", vmp.HalfCauchy(0.5))), g.plate("firsts", GROUPS))
            second = g.add("second", vmp.Normal(0, sd=0.6), g.plate("seconds", GROUPS))
            return first[g.data("a", self.group[:ROWS], "row")] + second[g.data("b", self.other[:ROWS], "row")]

        return build, both[0][:, self.group] + both[1][self.other]

    def _lasso(self):
        """A Laplace is a Normal with an exponential variance."""
        sds, X = self.rng.exponential(2 * 0.4**2, (self.draws, 1, 2)) ** 0.5, self.rng.normal(size=(ALL, 2))

        def build(g):
            return g.data("X", X[:ROWS], "row") @ g.add("weights", vmp.Laplace(np.zeros(2), scale=0.4))

        return build, X @ self._named("weights", sds * np.eye(2))

    def _horseshoe(self):
        local, X = (
            stats.halfcauchy(0, 0.1).rvs((self.draws, 1, 7), self.rng).clip(0, 100),
            self.rng.normal(size=(ALL, 7)),
        )

        def build(g):
            sds = g.add("local", vmp.HalfCauchy(np.full(7, 0.1)))
            return g.data("Z", X[:ROWS], "row") @ g.add("sparse", vmp.Normal(0, sd=sds))

        return build, X @ self._named("sparse", local * np.eye(7))

    def _filled(self):
        """A covariate with gaps and a known slope, about a learned mean."""
        v, gaps = self.rng.normal(size=ALL), (self.rng.random(ALL) < 0.4) | (np.arange(ALL) >= ROWS)
        count = np.sum(~gaps)
        self.constant += stats.multivariate_normal.logpdf(v[~gaps], cov=np.eye(count) + 1)
        self.shift += 0.8 * np.where(gaps, v[~gaps].sum() / (1 + count), v)

        def build(g):
            density = vmp.Normal(g.add("centre", vmp.Normal(0, sd=1)), sd=1)
            return 0.8 * g.add("v", density, "row", np.where(gaps, np.nan, v)[:ROWS])

        return build, 0.8 * np.c_[gaps / np.sqrt(1 + count), np.eye(ALL)[:, gaps]]

    def _conjugate(self):
        """A level that is joint with its own precision."""
        precision = self._parameter("precision", stats.gamma(4, scale=1 / 2))

        def build(g):
            own = g.add("precision", vmp.Gamma(4, rate=2))
            g.joint(mean := g.add("mean", vmp.Normal(0, precision=own)), own)
            g.add("reading", vmp.Normal(mean, precision=own), observed=0.0)
            return 0.0

        self.constant += 0.5 * np.log(precision / (4 * np.pi))
        self._named("mean", (2 * precision[:, None, None]) ** -0.5)
        return build, np.zeros((ALL, 1))

    def _covariate(self):
        """It has gaps, and an unknown slope."""
        slope, u = self._parameter("slope", stats.norm(0.5, 0.5)), self.rng.normal(size=ALL)
        gaps = (self.rng.random(ALL) < 0.3) | (np.arange(ALL) >= ROWS)
        self.shift += np.outer(slope, u * ~gaps)
        self.constant += stats.norm.logpdf(u[~gaps]).sum()

        def build(g):
            seen = np.where(gaps, np.nan, u)[:ROWS]
            return g.add("slope", vmp.Normal(0.5, sd=0.5)) * g.add("u", vmp.Normal(0, sd=1), "row", seen)

        return build, slope[:, None, None] * np.eye(ALL)[:, gaps]

    def _scaled(self):
        """A level whose prior has the scale of the noise, as in a Normal-Gamma."""

        def build(g):
            return g.add("level", vmp.Normal(0, sd=2 * g.nodes.get("noise", 0.7)))

        return build, np.ones((ALL, 1)) * self._named("level", 2 * self.sd[:, None, None])

    def graph(self):
        g = vmp.FactorGraph()
        row = g.plate("row", ROWS)
        sd = g.add("noise", NOISES[self.noise][0]) if NOISES[self.noise] else 0.7
        first, *others = (build(g) for build in self.builders)
        g.add("y", vmp.Normal(sum(others, first), sd=sd), row, self.y)
        return g

    def posterior(self):
        """Means and sds by name, the log evidence, and the effective number of draws. `y` is its predictive."""
        seen, loadings = np.flatnonzero(~np.isnan(self.y)), np.concatenate(self.loadings, -1)
        rows, noise = loadings[:, seen], 1e-8 + self.sd[:, None] ** 2
        white = np.linalg.inv(np.linalg.cholesky(rows @ rows.mT + noise[..., None] * np.eye(len(seen))))
        residuals, gains = np.einsum("dij,dj->di", white, self.y[seen] - self.shift[:, seen]), white @ rows
        logs = (stats.norm.logpdf(residuals) + np.log(np.einsum("dii->di", white))).sum(1) + self.constant
        weights, starts = special.softmax(logs), np.cumsum([0, *(x.shape[-1] for x in self.loadings)])

        def given(own, gains):
            shared = own @ gains.mT
            return np.einsum("dki,di->dk", shared, residuals), (own**2).sum(-1) - (shared**2).sum(-1)

        def averaged(mean, var=0.0):
            first = np.tensordot(weights, mean, 1)
            return first, np.sqrt(np.tensordot(weights, (mean - first) ** 2 + var, 1))

        found = {name: averaged(draws) for name, draws in self.parameters.items()}
        for name, (part, own) in self.gaussians.items():
            found[name] = averaged(*given(own[:, :ROWS], gains[..., starts[part] : starts[part + 1]]))
        mean, var = given(loadings, gains)
        found["y"] = averaged(mean + self.shift, var + noise)
        return found, special.logsumexp(logs) - np.log(self.draws), 1 / (weights @ weights)
