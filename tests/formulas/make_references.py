"""Writes references.json: `python -m tests.formulas.make_references [names]`. It uses nothing of vmp.

Each model is written out in NumPyro with the default priors that docs/regression.md states, and sampled by NUTS. Each
quantity gets its mean, its sd and the ends of its 95% interval.
"""

import json
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
from formulaic import model_matrix
from jax.scipy import special
from numpyro import deterministic, factor, sample
from numpyro import distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

from .problems import CURVE_AT, PROBLEMS

PATH = Path(__file__).with_name("references.json")


def design(formula, table):
    X = model_matrix(formula, table).iloc[:, 1:]
    return X.to_numpy(float), np.where(["[T." in name for name in X], 0.5, X.std(ddof=0))


def weighted(formula, table, reach, prefix=""):
    """The covariates' share of each row, less its mean; and that mean."""
    X, scales = design(formula, table)
    if not X.shape[1]:
        return 0.0, 0.0
    weights = deterministic(
        f"{prefix}weights", sample(f"_{prefix}w", dist.Normal(0, reach * np.ones(len(scales)))) / scales
    )
    return (X - X.mean(0)) @ weights, X.mean(0) @ weights


def fixed(formula, table, centre=0.0, reach=2.5, prefix=""):
    share, average = weighted(formula, table, reach, prefix)
    level = sample(f"_{prefix}level", dist.Normal(centre, reach))
    deterministic(f"{prefix}intercept", level - average)
    return level + share


def real(formula, table, y):
    """The fixed effects of a real response, and the scale of its spreads."""
    X, y = np.c_[np.ones(len(y)), design(formula, table)[0]], np.asarray(y, float)
    return fixed(formula, table, y.mean(), 10 * y.std()), np.std(y - X @ np.linalg.lstsq(X, y)[0])


def grouped(name, labels, scale, centred=False):
    (levels, codes), sd = np.unique(labels, return_inverse=True), sample(name, dist.Exponential(1 / scale))
    return (1 if centred else sd) * sample(f"_{name}", dist.Normal(np.zeros(len(levels)), sd if centred else 1))[codes]


def noise(scale):
    factor("_floor", -((1e-3 * scale / (sd := sample("noise_sd", dist.Exponential(1 / scale)))) ** 2))
    return sd


def positive(name):
    return sample(name, dist.Gamma(0.5, 1e-3))


def observe(distribution, y):
    sample("y", distribution, obs=np.asarray(y, float))


def uncorrelated(t):
    mean, scale = real("Days", t, t.Reaction)
    days, codes = t.Days.to_numpy(float), np.unique(t.Subject, return_inverse=True)[1]
    sds = sample("Subject_sd", dist.Exponential(days.std() / scale / np.array([np.hypot(days.mean(), days.std()), 1])))
    effects = (sds * sample("_u", dist.Normal(np.zeros((18, 2)), 1)))[codes]
    observe(dist.Normal(mean + effects[:, 0] + effects[:, 1] * days, noise(scale)), t.Reaction)


def nested(t):
    mean, scale = real("1", t, t.strength)
    covariance = noise(scale) ** 2 * np.eye(len(t))  # with the effects integrated out
    for name, labels in {"batch_sd": t.batch.to_numpy(), "batch:cask_sd": (t.batch + t.cask).to_numpy()}.items():
        covariance += sample(name, dist.Exponential(1 / scale)) ** 2 * (labels[:, None] == labels)
    observe(dist.MultivariateNormal(mean * np.ones(len(t)), covariance), t.strength)


def crossed(t):
    mean, scale = real("1", t, t.diameter)
    mean += grouped("plate_sd", t.plate, scale, True) + grouped("sample_sd", t["sample"], scale, True)
    observe(dist.Normal(mean, noise(scale)), t.diameter)


def smooth(t):
    """A cubic regression spline, from its values and second derivatives at the knots."""
    x, (line, scale) = t.times.to_numpy(), real("times", t, t.accel)
    values, ties = np.unique(x, return_counts=True)
    ranks = np.cumsum(ties**0.5) - ties**0.5 / 2
    widths = np.diff(knots := np.interp(np.linspace(ranks[0], ranks[-1], 20), ranks, values))
    D = np.diff(np.diff(np.eye(20), axis=0) / widths[:, None], axis=0)
    B = np.diag(widths[:-1] + widths[1:]) / 3 + (np.diag(widths[1:-1], 1) + np.diag(widths[1:-1], -1)) / 6
    second = np.pad(np.linalg.solve(B, D), [(1, 1), (0, 0)])

    def basis(x):
        j = np.clip(np.searchsorted(knots, x) - 1, 0, 18)
        a, h = ((x - knots[j]) / widths[j])[:, None], widths[j, None]
        curved = ((1 - a) ** 3 - (1 - a)) * second[j] + (a**3 - a) * second[j + 1]
        return (1 - a) * np.eye(20)[j] + a * np.eye(20)[j + 1] + h**2 / 6 * curved

    values, vectors = np.linalg.eigh(D.T @ np.linalg.solve(B, D))
    Z, new = (basis(at) @ vectors[:, 2:] / np.sqrt(values[2:]) for at in (x, np.array(CURVE_AT)))
    lines = np.linalg.lstsq(np.vander(x, 2), Z)[0]
    Z, new = Z - np.vander(x, 2) @ lines, new - np.vander(CURVE_AT, 2) @ lines
    effect = sample("s(times)_sd", dist.Exponential(1 / scale)) * sample("_u", dist.Normal(np.zeros(18), 1))
    effect /= np.sqrt(np.square(Z).sum(1).mean())
    deterministic("curve", jnp.interp(np.array(CURVE_AT), x, line) + new @ effect)
    observe(dist.Normal(line + Z @ effect, noise(scale)), t.accel)


def _thin_plate(first, second):
    """A root of the covariance of a spline with a knot at every point, less its plane, with a mean variance of 1."""
    points = np.stack([(x - x.mean()) / x.std(ddof=0) for x in (first, second)], 1)
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    planes = np.c_[np.ones(len(points)), points]
    rest = np.eye(len(points)) - planes @ np.linalg.pinv(planes)
    values, vectors = np.linalg.eigh(rest @ (distances**2 * np.log(distances + (distances == 0))) @ rest)
    return vectors[:, 3:] * np.sqrt(values[3:] * len(points) / values[3:].sum())


def _rough(name, root, sd):
    return sd * (root @ sample(f"_{name}", dist.Normal(np.zeros(root.shape[1]), 1)))


def _with_gaussian_parts(y, mean, shared, own, noise_variance):
    """The parts, whose covariances are `shared` and `own` times the identity, are summed out and then drawn again."""
    values, vectors = shared
    variances, residuals = values + own, vectors.T @ (np.asarray(y, float) - mean)
    factor("y", dist.Normal(0, jnp.sqrt(variances + noise_variance)).log_prob(residuals).sum())
    kept = variances / (variances + noise_variance)
    drawn = kept * residuals + jnp.sqrt(kept * noise_variance + 1e-300) * sample("_z", dist.Normal(np.zeros(len(y)), 1))
    deterministic("rows", (mean + vectors @ drawn)[::10])


def surface(t):
    (mean, scale), root = real("x + y", t, t.z), _thin_plate(t.x, t.y)
    values, vectors = np.linalg.eigh(root @ root.T)
    sd = sample("s(x, y)_sd", dist.Exponential(1 / scale))
    _with_gaussian_parts(t.z, mean, (sd**2 * abs(values), vectors), 0.0, noise(scale) ** 2)


def surface_of_counts(t):
    rough = _rough("u", _thin_plate(t.lat, t.long), sample("s(lat, long)_sd", dist.Exponential(1.0)))
    logs = fixed("mag + lat + long", t, np.log(t.stations.mean())) + rough
    deterministic("rows", logs[::10])
    observe(dist.Poisson(jnp.exp(logs)), t.stations)


def _field(t):
    """A root of the covariance of an intrinsic autoregression whose variances have a geometric mean of 1."""
    values, vectors = np.linalg.eigh(nx.laplacian_matrix(PROBLEMS["icar"].options["network"], list(t.county)).toarray())
    root = vectors[:, 1:] / np.sqrt(values[1:])
    return root / np.exp(0.5 * np.log((root**2).sum(1)).mean())


def _deaths(t, effects):
    logs = fixed("share", t, np.log(t.deaths.sum() / t.births.sum())) + effects
    deterministic("rows", logs[::10])
    observe(dist.Poisson(t.births.to_numpy() * jnp.exp(logs)), t.deaths)


def _two_sds(scale):
    shared, own = (sample(f"county_{part}_sd", dist.HalfNormal(scale / 2**0.5)) for part in ("field", "own"))
    deterministic("county_mixing", (shared / deterministic("county_sd", jnp.hypot(shared, own))) ** 2)
    return shared, own


def icar(t):
    _deaths(t, _rough("u", _field(t), sample("county_field_sd", dist.Exponential(1.0))))


def bym2(t):
    shared, own = _two_sds(1.0)
    _deaths(t, _rough("u", _field(t), shared) + _rough("v", np.eye(len(t)), own))


def bym2_with_noise(t):
    (mean, scale), (values, vectors) = real("share", t, t.root), np.linalg.eigh(_field(t) @ _field(t).T)
    shared, own = _two_sds(scale)
    _with_gaussian_parts(t.root, mean, (shared**2 * abs(values), vectors), own**2, noise(scale) ** 2)


def known_errors(t):
    mean, scale = real("1", t, t.effect)
    observe(dist.Normal(mean + grouped("study_sd", t.study, scale), t.se.to_numpy()), t.effect)


def varying_noise(t):
    mean, scale = real("speed", t, t.dist)
    observe(dist.Normal(mean, jnp.exp(fixed("speed", t, np.log(scale), prefix="noise_"))), t.dist)


def student(t):
    y = t.loss.to_numpy(float)
    sd = noise(1.4826 * np.median(np.abs(y - np.median(y))))
    observe(dist.StudentT(sample("df", dist.Gamma(2, 0.1)), real("air + water", t, y)[0], sd), y)


def binomial(t):
    logits = fixed("C(period)", t) + grouped("herd_sd", t.herd, 2.0)
    observe(dist.Binomial(t["size"].to_numpy(), logits=logits), t.incidence)


def probit(t):
    factor("y", special.log_ndtr((2 * t.low.to_numpy() - 1) * fixed("lwt + smoke + C(race)", t)).sum())


def poisson(t):
    share, average = weighted("Age", t, 2.5)
    deterministic(
        "intercept", (level := sample("_level", dist.Normal(np.log(t.Claims.sum() / t.Holders.sum()), 2.5))) - average
    )
    districts = sample("_districts", dist.Normal(level * np.ones(4), sample("District_sd", dist.Exponential(1.0))))
    predictor = share + districts[t.District.to_numpy() - 1]  # centred, or the chain never reaches the sd's tail
    observe(dist.Poisson(t.Holders.to_numpy() * jnp.exp(predictor)), t.Claims)


def negative_binomial(t):
    observe(
        dist.NegativeBinomial2(jnp.exp(fixed("Eth + Age", t, np.log(t.Days.mean()))), positive("dispersion")), t.Days
    )


def zero_inflated_poisson(t):
    counts = dist.Poisson(jnp.exp(fixed("fem + ment", t, np.log(t.art.mean()))))
    observe(dist.ZeroInflatedDistribution(counts, gate_logits=fixed("ment", t, prefix="zero_")), t.art)


def zero_inflated_negative_binomial(t):
    mean = jnp.exp(fixed("quality + ski", t, np.log(t.trips.mean())))
    counts = dist.NegativeBinomial2(mean, positive("dispersion"))
    observe(dist.ZeroInflatedDistribution(counts, gate_logits=fixed("quality", t, prefix="zero_")), t.trips)


def ordinal(t):
    share, average = weighted("temp + contact", t, 2.5)
    cuts = sample("_cuts", dist.ImproperUniform(dist.constraints.ordered_vector, (), (4,)))
    factor("_prior", dist.Normal(special.logit(np.arange(1, 5) / 5), 5).log_prob(cuts).sum())
    deterministic("cutpoints", cuts + average)
    sample("y", dist.OrderedLogistic(share + grouped("judge_sd", t.judge, 2.0), cuts), obs=t.rating.to_numpy() - 1)


def beta(t):
    mean, precision = special.expit(fixed("income + persons", t)), positive("precision")
    observe(dist.Beta(mean * precision, (1 - mean) * precision), t.food / t.income)


def gamma(t):
    shape = positive("shape")
    observe(dist.Gamma(shape, shape / jnp.exp(fixed("Temp + Wind", t, np.log(t.Ozone.mean())))), t.Ozone)


def weibull(t):
    shape, time = positive("shape"), t.time.to_numpy(float)
    z = shape * (np.log(time) - fixed("karno + celltype", t, np.log(time.mean())))
    factor("y", (t.status.to_numpy() * (z + jnp.log(shape)) - jnp.exp(z)).sum())


def lognormal(t):
    mean, scale = real("karno + celltype", t, logs := np.log(t.time.to_numpy(float)))
    z = (logs - mean) / (sd := noise(scale))
    factor("y", jnp.where(t.status.to_numpy(), -(z**2) / 2 - jnp.log(sd), special.log_ndtr(-z)).sum())


def tobit(t):
    mean, scale = real("yearsmarried + rating", t, y := t.affairs.to_numpy(float))
    z = (y - mean) / (sd := noise(scale))
    factor("y", jnp.where(y > 0, -(z**2) / 2 - jnp.log(sd), special.log_ndtr(z)).sum())


def truncated(t):
    mean, scale = real("lwt + smoke", t, t.bwt)
    observe(dist.TruncatedNormal(mean, noise(scale), low=2000.0), t.bwt)


def start(site):
    return np.ones(()) if site["name"] == "shape" else init_to_median(site)


def sampled(model, table):
    dense = model not in (icar, bym2, bym2_with_noise)  # too many coordinates to learn a matrix for
    kernel = NUTS(lambda: model(table), target_accept_prob=0.9, dense_mass=dense, init_strategy=partial(start))
    run = MCMC(kernel, num_warmup=1000, num_samples=8000, progress_bar=False)
    run.run(jax.random.key(0))
    draws = {name: np.asarray(x) for name, x in run.get_samples().items() if name[0] != "_"}
    print(model.__name__, min(numpyro.diagnostics.effective_sample_size(x[None]).min() for x in draws.values()))
    return {name: np.array([x.mean(0), x.std(0), *np.quantile(x, [0.025, 0.975], axis=0)]) for name, x in draws.items()}


if __name__ == "__main__":
    numpyro.enable_x64()
    for name in sys.argv[1:] or PROBLEMS:
        found = sampled(globals()[name], PROBLEMS[name].table())
        rounded = {key: np.vectorize(lambda x: float(f"{x:.5g}"))(x).tolist() for key, x in found.items()}
        known = (json.loads(PATH.read_text()) if PATH.exists() else {}) | {name: rounded}
        PATH.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(x)}' for key, x in known.items()) + "\n}\n")
