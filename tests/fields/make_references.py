"""Writes references.json by MCMC: `python -m tests.fields.make_references [names]`. It uses nothing of vmp.

Each quantity gets its mean, its sd and the ends of its 95% interval. The map is sampled by NumPyro's NUTS. A series is
one dense Gaussian given its parameters, which Metropolis steps sample.
Its parts are recorded at every twelfth step, and its forecast repeats the last twelve rows of `X`.
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import linalg, signal, special, stats
from sklearn.mixture import GaussianMixture

from . import problems

PATH = Path(__file__).with_name("references.json")
numpyro.enable_x64()


def nuts(model, draws, **options):
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model, **options), num_warmup=500, num_samples=draws, progress_bar=False
    )
    mcmc.run(jax.random.PRNGKey(0))
    found = {name: np.asarray(x) for name, x in mcmc.get_samples().items()}
    sizes = {name: int(np.min(numpyro.diagnostics.effective_sample_size(x[None]))) for name, x in found.items()}
    print("effective draws", sizes)
    return found


def sids(y, network, X, exposure):
    laplacian = nx.laplacian_matrix(network, list(y.index)).toarray()
    values, vectors = np.linalg.eigh(laplacian)
    basis = vectors[:, 1:] / np.sqrt(values[1:])
    basis /= np.sqrt(stats.gmean((basis**2).sum(1)))
    y, x, exposure = (np.asarray(one, float) for one in (y, X, exposure))

    def model():
        shared, own = (numpyro.sample(f"area_{part}_sd", dist.HalfNormal(0.5**0.5)) for part in ("field", "own"))
        z, noise = (numpyro.sample(name, dist.Normal(jnp.zeros(size))) for name, size in [("z", 99), ("e", 100)])
        effect = numpyro.deterministic("area_effect", shared * (basis @ z) + own * noise)
        slope = numpyro.sample("weights", dist.Normal(0, 2.5 / x.std()))
        level = numpyro.sample("level", dist.Normal(np.log(y.sum() / exposure.sum()), 2.5))
        intercept = numpyro.deterministic("intercept", level - slope * x.mean())
        numpyro.deterministic("area_mixing", (shared / numpyro.deterministic("area_sd", jnp.hypot(shared, own))) ** 2)
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(intercept + slope * x + effect)), obs=y)

    return {
        name: x for name, x in nuts(model, 30_000, target_accept_prob=0.9).items() if name not in ("z", "e", "level")
    }


def metropolis(log_density, point, rng, stages):
    """Random-walk steps, and independent proposals from a mixture that was fitted to the stage before."""
    chain, now = point * (1 + 0.3 * rng.normal(size=(200, len(point)))), log_density(point)
    for draws in 2000, 3000, 5000, *stages:
        mixture = GaussianMixture(12, reg_covar=1e-8, random_state=0).fit(chain)
        laws = [stats.multivariate_t(m, 1.2 * c, df=5) for m, c in zip(mixture.means_, mixture.covariances_)]
        pool = np.concatenate([law.rvs(draws, random_state=rng)[:, None] for law in laws], 1)
        fresh = pool[np.arange(draws), rng.choice(12, draws, p=mixture.weights_)]
        pairs = chain[rng.integers(len(chain), size=(2, draws))]
        walks, chain = (pairs[0] - pairs[1]) * rng.choice([0.15, 0.5], (draws, 1)), []

        def proposed(points):
            return special.logsumexp([law.logpdf(points) + np.log(w) for law, w in zip(laws, mixture.weights_)], 0)  # noqa: B023

        here = proposed(point)
        for step, there in enumerate(proposed(fresh)):
            walking = step % 4 == 0 or (draws < 5000 and step % 4 != 1)
            trial = point + walks[step] if walking else fresh[step]
            if np.log(rng.random()) < (new := log_density(trial)) - now + (0 if walking else here - there):
                point, now, here = trial, new, proposed(trial) if walking else there
            chain.append(point)
        chain = np.array(chain)
    print("effective draws", numpyro.diagnostics.effective_sample_size(chain[None]).round(), flush=True)
    return chain


def responses(polynomial, length):
    """(length, length): each step's response to the shock of each, where `polynomial` in the lag makes them white."""
    return linalg.solve_triangular(
        linalg.toeplitz(np.pad(polynomial, (0, length))[:length], np.zeros(length)), np.eye(length), lower=True
    )


def series(y, trend=True, seasons=(), ar=0, X=None):
    y = np.asarray(y, float)
    count, total, seen = len(y), len(y) + 12, np.flatnonzero(np.isfinite(y))
    line = trend * (y[-1] - y[0]) / (count - 1) * np.arange(total)
    y = y - line[:count]
    centre, wide, scale = y[seen].mean(), 10 * y[seen].std(), np.sqrt(np.mean(np.diff(y[seen]) ** 2))
    walk, fixed, shaken = responses([1, -1], total), {"level": wide**2 * np.ones((total, total))}, {}
    shaken["level_sd"] = "level", walk[:, 1:] @ walk[:, 1:].T
    if trend:
        climbs = (walk - np.eye(total)) @ walk
        fixed["level"] += (10 * scale) ** 2 * np.outer(climbs[:, 0], climbs[:, 0])
        shaken["trend_sd"] = "level", climbs[:, 1:] @ climbs[:, 1:].T
    for period in seasons:  # the series begins with the first state's lags
        shocks = responses(np.ones(period), total + period - 2)
        first = np.vstack([np.eye(period - 1), -np.ones(period - 1)])[(np.arange(total) + period - 2) % period]
        later = shocks[period - 2 :, period - 1 :]
        fixed["season"], shaken["season_sd"] = wide**2 * first @ first.T, ("season", later @ later.T)
    if X is not None:
        X = np.asarray(X, float)
        standard = (np.r_[X, X[-12:]] - X.mean(0)) / X.std(0)
        fixed["regression"] = wide**2 * standard @ standard.T

    def covariances(given):
        parts = dict(fixed)
        for name, (part, matrix) in shaken.items():
            parts[part] = parts[part] + given[name] ** 2 * matrix
        if ar:
            shocks = signal.lfilter([1.0], np.r_[1, -given["ar"]], np.eye(1, total + 1)[0])
            rows = np.c_[shocks[:-1], given["ar"][-1] * np.r_[0, shocks[:-2]]][:, :ar]  # of order 1 or 2
            later = linalg.toeplitz(shocks[:-1], np.zeros(total))[:, 1:]
            parts["autoregression"] = given["ar_sd"] ** 2 * (9 * rows @ rows.T + later @ later.T)
        return parts, sum(parts.values()) + given["noise_sd"] ** 2 * np.eye(total)

    names = [*shaken, *["ar_sd"] * bool(ar), "noise_sd"]

    def named(point):
        return dict(zip(names, scale * point)) | ({"ar": point[len(names) :]} if ar else {})

    def log_density(point):
        given = named(point)
        if point[: len(names)].min() <= 0 or (ar and abs(np.roots(np.r_[1, -given["ar"]])).max() >= 1):
            return -np.inf
        root = linalg.cholesky(covariances(given)[1][seen][:, seen], lower=True, check_finite=False)
        errors = linalg.solve_triangular(root, y[seen] - centre, lower=True, check_finite=False)
        prior = -point[: len(names)].sum() - (1e-3 * scale / given["noise_sd"]) ** 2
        return prior - np.log(root.diagonal()).sum() - 0.5 * errors @ errors

    rng, at, drawn = np.random.default_rng(0), np.arange(0, count, 12), {}
    stages = (20_000, 40_000, 100_000) if trend and ar else (30_000,)  # those two trade places
    chain = list(map(named, metropolis(log_density, np.full(len(names) + ar, 0.2), rng, stages)))
    found = {name: np.array([given[name] for given in chain]) for name in chain[0]}
    for given in chain[:: len(chain) // 1000]:
        parts, whole = covariances(given)
        wanted = {
            name: (x.diagonal()[at], x[at][:, seen]) for name, x in parts.items() if X is None or name == "season"
        }
        wanted["forecast"] = whole.diagonal()[count:], whole[count:, seen]
        if X is not None:
            wanted["weights"] = (wide / X.std(0)) ** 2, wide**2 * (standard[seen] / X.std(0)).T
        factor = linalg.cho_factor(whole[np.ix_(seen, seen)])
        for name, (prior, cross) in wanted.items():
            gain = linalg.cho_solve(factor, cross.T).T
            mean = gain @ (y[seen] - centre) + {"level": centre + line[at], "forecast": centre + line[count:]}.get(
                name, 0
            )
            drawn.setdefault(name, []).extend(rng.normal(mean, np.sqrt(prior - (gain * cross).sum(1)), (40, len(mean))))
    return found | {name: np.array(x) for name, x in drawn.items()}


if __name__ == "__main__":
    for name in sys.argv[1:] or ["sids", *problems.SERIES]:
        draws = sids(**problems.sids()) if name == "sids" else series(**problems.SERIES[name]())
        summaries = {key: [x.mean(0), x.std(0), *np.quantile(x, [0.025, 0.975], axis=0)] for key, x in draws.items()}
        stored = json.loads(PATH.read_text()) if PATH.exists() else {}
        stored[name] = {key: np.vectorize(lambda x: float(f"{x:.5g}"))(x).tolist() for key, x in summaries.items()}
        PATH.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(x)}" for k, x in stored.items()) + "\n}\n")
