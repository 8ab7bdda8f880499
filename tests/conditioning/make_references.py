"""Writes references.json: `python -m tests.conditioning.make_references [names]`. It uses nothing of vmp.

A model that is linear and Gaussian given a few numbers is integrated on a grid over those. The others are sampled by
NumPyro's NUTS. Each quantity gets its mean, its sd and the ends of its 95% interval.
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy import interpolate, optimize, special, stats

from . import problems

PATH = Path(__file__).with_name("references.json")


def half_cauchy(log_sd, scale):
    return stats.halfcauchy.logpdf(np.exp(log_sd), scale=scale) + log_sd


def linear(prior, design, noise, y, shown):
    """For y ~ Normal(design x, 1 / noise) and x ~ Normal(0, 1 / prior): log p(y), and the moments of x[:shown]."""
    weighted = design.mT * noise[:, None, :]
    precision, projected = prior + weighted @ design, weighted @ y
    targets = np.broadcast_to(np.eye(prior.shape[-1], shown), (*precision.shape[:2], shown))
    solved = np.linalg.solve(precision, np.concatenate([projected[..., None], targets], -1))
    logs = np.linalg.slogdet(prior)[1] - np.linalg.slogdet(precision)[1] + np.log(noise / (2 * np.pi)).sum(1)
    logs += (solved[..., 0] * projected).sum(1) - noise @ y**2
    return logs / 2, solved[:, :shown, 0], np.diagonal(solved[:, :shown, 1:], axis1=1, axis2=2)


def on_grid(axes, evaluate, names):
    """`axes` maps a name to its grid and to the function of that grid which is reported."""
    points = np.stack(np.meshgrid(*(grid for grid, _ in axes.values()), indexing="ij"), -1)
    flat = points.reshape(-1, len(axes))
    logs, means, variances = map(np.concatenate, zip(*map(evaluate, np.array_split(flat, 1 + len(flat) // 500))))
    logs = logs + sum(
        x.ravel() for x in np.meshgrid(*(np.log(np.gradient(g)) for g, _ in axes.values()), indexing="ij")
    )
    weights, found = special.softmax(logs), {"log_evidence": special.logsumexp(logs)}
    for i, name in enumerate(names):
        mean, sds = weights @ means[:, i], variances[:, i] ** 0.5
        sd = (weights @ (sds**2 + (means[:, i] - mean) ** 2)) ** 0.5

        def excess(at, level, i=i, sds=sds):
            return weights @ special.ndtr((at - means[:, i]) / sds) - level

        found[name] = [mean, sd, *(optimize.brentq(excess, mean - 9 * sd, mean + 9 * sd, (x,)) for x in (0.025, 0.975))]
    for i, (name, (grid, shown)) in enumerate(axes.items()):
        masses = np.moveaxis(weights.reshape(points.shape[:-1]), i, 0).reshape(len(grid), -1).sum(1)
        fine = np.linspace(grid[0], grid[-1], 20_000)
        density = special.softmax(interpolate.CubicSpline(grid, np.log(masses / np.gradient(grid) + 1e-30))(fine))
        mean = density @ shown(fine)
        ends = shown(np.interp([0.025, 0.975], np.cumsum(density), fine))
        found[name] = [mean, (density @ (shown(fine) - mean) ** 2) ** 0.5, *ends]
    return found


def sds(centre, count, below=8.0, above=5.0, fineness=0.8):
    """Log sds that lie closest together at a centre."""
    ends = np.arcsinh(np.array([-below, above]) / fineness)
    return np.log(centre) + fineness * np.sinh(np.linspace(*ends, count)), np.exp


def diagonal(entries):
    return entries[:, :, None] * np.eye(entries.shape[1])


def gaussian_mixed(m):
    levels, p = [np.eye(x.max() + 1)[x] for x in m.groups.values()], m.X.shape[1]
    design, count = np.hstack([m.X, *levels])[None], {1: 400, 2: 45}[len(levels)] // (1 + 2 * (len(m.y) == 30))
    axes = {f"{name}_sd": sds(m.scale / 2, count) for name in m.groups}
    if m.se is None:
        residual = m.y - design[0] @ np.linalg.lstsq(design[0], m.y)[0]
        axes["noise_sd"] = sds(residual.std() * 1.2, 30, 0.7, 1.0)

    def evaluate(z):
        spreads = np.hstack(
            [np.full((len(z), p), m.reach), *(np.exp(z[:, [i]]) + 0 * x[0] for i, x in enumerate(levels))]
        )
        noise = np.exp(-2 * z[:, -1:]) + 0 * m.y if m.se is None else m.se**-2 + 0 * z
        logs, *moments = linear(diagonal(spreads**-2), design, noise, m.y, p)
        return logs + half_cauchy(z, m.scale).sum(1), *moments

    return on_grid(axes, evaluate, [f"beta[{i}]" for i in range(p)])


def sleepstudy(m):
    levels = np.eye(18)[m.groups["subject"]]
    design = np.hstack([m.X, (levels[:, :, None] * m.X[:, None, :]).reshape(180, 36)])[None]
    axes = {"subject_sd[0]": sds(24, 17, 1.5, 1.4), "subject_sd[1]": sds(6, 17, 1.4, 1.4)}
    axes |= {"subject_correlation": (np.linspace(-1.5, 2.0, 17), np.tanh), "noise_sd": sds(26, 11, 0.3, 0.3)}

    def evaluate(z):
        a, b, r = np.exp(z[:, 0]), np.exp(z[:, 1]), np.tanh(z[:, 2])
        covariance = np.array([[a * a, r * a * b], [r * a * b, b * b]])
        prior = np.zeros((len(z), 38, 38))
        prior[:, :2, :2] = np.eye(2) / m.reach**2
        prior[:, 2:, 2:] = np.kron(np.eye(18), np.linalg.inv(covariance.transpose(2, 0, 1)))
        logs, *moments = linear(prior, design, np.exp(-2 * z[:, 3:]) + 0 * m.y, m.y, 2)
        logs += stats.invwishart.logpdf(covariance, 3, np.diag(1 / np.array(m.wishart)))
        return logs + np.log(4 * (a * b) ** 3 * (1 - r * r)) + half_cauchy(z[:, 3], m.scale), *moments

    return on_grid(axes, evaluate, ["beta[0]", "beta[1]"])


def nile():
    y, steps = problems.nile() - 1000, np.diff(np.eye(100), axis=0)

    def evaluate(z):
        prior = np.exp(-2 * z[:, 0, None, None]) * (steps.T @ steps) + np.diag(np.eye(100)[0]) / 1000**2
        logs, means, variances = linear(prior, np.eye(100)[None], np.exp(-2 * z[:, 1:]) + 0 * y, y, 1)
        return logs + half_cauchy(z, 100).sum(1), means + 1000, variances

    return on_grid({"drift_sd": sds(40, 50, 3.5, 2), "noise_sd": sds(120, 50, 1.5, 0.7, 0.3)}, evaluate, ["level[0]"])


def errors_in_variables():
    pairs = np.column_stack(problems.errors_in_variables())

    def evaluate(z):
        """Each pair is Gaussian about (centre, intercept + slope centre). Whitened, that is a regression."""
        b, spread, noise = z[:, 0], np.exp(2 * z[:, 1]), np.exp(2 * z[:, 2])
        covariance = np.array([[spread + 0.49, b * spread], [b * spread, b * b * spread + noise]]).transpose(2, 0, 1)
        loading = np.array([[0 * b, 1 + 0 * b], [1 + 0 * b, b]]).transpose(2, 0, 1)
        inverse, n = np.linalg.inv(covariance), len(pairs)
        precision, projected = np.eye(2) / 25 + n * loading.mT @ inverse @ loading, loading.mT @ inverse @ pairs.sum(0)
        posterior = np.linalg.inv(precision)
        means = np.einsum("kij,kj->ki", posterior, projected)
        logs = (means * projected).sum(1) - (inverse * (pairs.T @ pairs)).sum((1, 2))
        logs -= n * np.linalg.slogdet(2 * np.pi * covariance)[1] + np.linalg.slogdet(25 * precision)[1]
        logs = logs / 2 + stats.norm.logpdf(b, 0, 5) + half_cauchy(z[:, 1:], 1).sum(1)
        return logs, means, np.diagonal(posterior, axis1=1, axis2=2)

    axes = {"slope": (np.linspace(0.2, 4.5, 110), np.asarray), "x_sd": sds(0.9, 50, 1.3, 0.8)}
    return on_grid(axes | {"noise_sd": sds(1.0, 70, 8, 1, 0.3)}, evaluate, ["intercept", "centre"])


def nuts(model, draws=5000, chains=4, **options):
    import jax
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)
    sampler = NUTS(model, **{"target_accept_prob": 0.9} | options)
    run = MCMC(
        sampler, num_warmup=1000, num_samples=draws, num_chains=chains, chain_method="vectorized", progress_bar=False
    )
    run.run(jax.random.PRNGKey(0))
    found = {}
    for name, values in run.get_samples().items():
        for index in np.ndindex(values.shape[1:]) if not name.startswith("_") else ():
            x = np.asarray(values[(slice(None), *index)])
            found[name + (str(list(index)) if index else "")] = [x.mean(), x.std(), *np.quantile(x, [0.025, 0.975])]
    return found


def generalised(m):
    """The NumPyro model of a `Mixed`."""
    import numpyro
    import numpyro.distributions as dist

    def model():
        predictor = m.X @ numpyro.sample("beta", dist.Normal(0, m.reach).expand([m.X.shape[1]]))
        for name, codes in m.groups.items():
            sd = numpyro.sample(f"{name}_sd", dist.HalfCauchy(m.scale))
            predictor += sd * numpyro.sample(f"_{name}", dist.Normal(0, 1).expand([int(codes.max()) + 1]))[codes]
        if m.family == "normal":
            rows = dist.Normal(
                predictor, numpyro.sample("noise_sd", dist.HalfCauchy(m.scale)) if m.se is None else m.se
            )
        elif m.family == "poisson":
            rows = dist.Poisson(np.e**predictor)
        else:
            rows = dist.Binomial(1 if m.trials is None else m.trials, logits=predictor)
        numpyro.sample("y", rows, obs=m.y)

    return model


def with_many_spreads(m):
    """The NumPyro model of a `Many`."""
    import jax.numpy as jnp
    import numpyro.distributions as dist
    from jax.scipy.linalg import block_diag
    from numpyro import deterministic, factor, sample

    def root_of(name, order, kind):
        if kind == "alike":
            return sample(f"{name}_sd", dist.Exponential(1.0)) * np.eye(order)
        sds = sample(f"{name}_sd", dist.Exponential(np.ones(order)))
        unit = sample(f"_{name}_root", dist.LKJCholesky(order))
        deterministic(f"{name}_correlation", (unit @ unit.T)[np.tril_indices(order, -1)])
        root = sds[:, None] * unit
        if kind == "huang_wand":  # in place of the sds' prior, with the Jacobian from them to the precision
            tails = (1 + order / 2) * jnp.log1p(2 * (jnp.linalg.inv(root) ** 2).sum(0))
            factor(
                f"_{name}_prior", (sds - tails + order * jnp.log(sds) - 2 * (order + 1) * jnp.log(jnp.diag(root))).sum()
            )
        return root

    def model():
        predictor = m.X @ sample("beta", dist.Normal(0, 5).expand([m.X.shape[1]]))
        for name, (codes, Z, kind) in m.terms.items():
            units = sample(f"_{name}", dist.Normal(0, 1).expand([int(codes.max()) + 1, Z.shape[1]]))
            predictor += ((units @ root_of(name, Z.shape[1], kind).T)[codes] * Z).sum(1)
        rows = dist.Poisson(jnp.exp(predictor)) if m.family == "poisson" else dist.Bernoulli(logits=predictor)
        sample("y", rows, obs=m.y)

    blocks = [(np.eye(x.max() + 1)[x][:, :, None] * Z[:, None]).reshape(len(x), -1) for x, Z, _ in m.terms.values()]
    columns, p = np.column_stack([*blocks, m.X, m.y]), m.X.shape[1]
    kinds = np.ones((1, len(m.y))) if m.noise is None else np.eye(m.noise.max() + 1)[m.noise].T
    squares = np.array([columns.T @ (columns * x[:, None]) for x in kinds])

    def collapsed():
        """The Gaussians are summed out, since NUTS sticks in their funnels, and beta is then drawn again."""
        if m.pooled:
            own = sample("log_noise_sd", dist.Exponential(1.0)) * sample("_own", dist.Normal(np.zeros(len(kinds)), 1))
            sds = jnp.exp(sample("centre", dist.Normal(0, 1)) + deterministic("log_noise", own))
        else:
            sds = jnp.ravel(sample("noise_sd", dist.Exponential(1.0 if m.noise is None else np.ones(len(kinds)))))
        priors, logs = [], -kinds.sum(1) @ jnp.log(sds)
        for name, (codes, Z, kind) in m.terms.items():
            inverse = jnp.linalg.inv(root := root_of(name, Z.shape[1], kind))
            priors.append(jnp.kron(np.eye(codes.max() + 1), inverse.T @ inverse))
            logs -= (codes.max() + 1) * jnp.log(jnp.diag(root)).sum()
        root = jnp.linalg.cholesky(jnp.tensordot(sds**-2, squares, 1) + block_diag(*priors, np.eye(p) / 25, 0.0))
        factor("y", logs - jnp.log(jnp.diag(root)[:-1]).sum() - root[-1, -1] ** 2 / 2)
        own, units = slice(-p - 1, -1), sample("_units", dist.Normal(0, 1).expand([p]))
        deterministic("beta", jnp.linalg.solve(root[own, own].T, root[-1, own] + units))

    return collapsed if m.family == "normal" else model


def known_in_sum():
    """The effects are summed out, since NUTS sticks where the noise is small."""
    import jax.numpy as jnp
    import numpyro.distributions as dist
    from numpyro import factor, sample

    m = problems.known_in_sum()
    values, vectors = np.linalg.eigh(1.0 * (m.terms["town"][0][:, None] == m.terms["town"][0]))

    def model():
        town, *own = (sample(f"{name}_sd", dist.Exponential(1.0)) for name in (*m.terms, "noise"))
        residuals = vectors.T @ m.y - (vectors.T @ m.X) @ sample("beta", dist.Normal(0, 5).expand([2]))
        factor("y", dist.Normal(0, jnp.sqrt(town**2 * abs(values) + sum(x**2 for x in own))).log_prob(residuals).sum())

    return nuts(model, target_accept_prob=0.97)


def horseshoe(rows=60):
    import numpyro
    import numpyro.distributions as dist

    X, y = problems.horseshoe(rows)

    def model():
        local = numpyro.sample("_local", dist.HalfCauchy(1.0).expand([X.shape[1]]))
        unit = numpyro.sample("_unit", dist.Normal(0, 1).expand([X.shape[1]]))
        beta = numpyro.deterministic("beta", numpyro.sample("global_sd", dist.HalfCauchy(1.0)) * local * unit)
        numpyro.sample("y", dist.Normal(X @ beta, numpyro.sample("noise_sd", dist.HalfCauchy(1.0))), obs=y)

    return nuts(model, 3000, target_accept_prob=0.97)


def tall_horseshoe():
    return horseshoe(200)


def reference(name):
    if name in problems.MANY and name not in globals():
        return nuts(with_many_spreads(problems.MANY[name]()), 20_000, 1, target_accept_prob=0.8)
    if name not in problems.MIXED:
        return globals()[name]()
    m = problems.MIXED[name]()
    return nuts(generalised(m)) if m.family != "normal" else gaussian_mixed(m) if m.slope is None else sleepstudy(m)


if __name__ == "__main__":
    for name in sys.argv[1:] or [
        *problems.MIXED,
        *problems.MANY,
        "nile",
        "errors_in_variables",
        "horseshoe",
        "tall_horseshoe",
    ]:
        found = {key: np.round(value, 5).tolist() for key, value in reference(name).items()}
        known = (json.loads(PATH.read_text()) if PATH.exists() else {}) | {name: found}
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in known.items())
        PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(name, found, flush=True)
