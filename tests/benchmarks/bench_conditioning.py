"""Conditioning against NUTS, and its cost where it is skipped."""

import numpy as np

import vmp
from vmp.fitting.search.restarts import search
from vmp.fitting.settings import Settings

from ..conditioning import graphs, make_references, problems
from .harness import Call, Row, in_turn, seconds


def _against_nuts(name):
    """NUTS has NumPyro's defaults, non-centred effects, and four chains of 1,000 + 1,000 steps; with compiling."""
    import jax
    from numpyro.infer import MCMC, NUTS

    m = problems.MIXED[name]()
    ours = Call(lambda: vmp.infer(graphs.mixed(m)))
    run = MCMC(
        NUTS(make_references.generalised(m)), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False
    )

    def sample():
        run.run(jax.random.PRNGKey(0))
        jax.block_until_ready(run.get_samples())

    (time,), theirs = in_turn(ours, repeats=3), seconds(sample)
    mean, sd, end = np.abs(list(graphs.errors(ours.result, name).values())).max(0)
    note = f"Worst errors: mean {mean:.2f} sds, sd {sd:.0%}, interval end {end:.2f} sds."
    as_good = mean < 0.2 and sd < 0.15 and end < 0.4
    return Row(
        f"Hierarchical model, {name}, {len(m.y):,} rows", "NumPyro NUTS", time, theirs, 30, 300, note, as_good=as_good
    )


def case_nuts():
    yield from map(_against_nuts, ["eight_schools", "cbpp"])


def case_nuts_more():
    yield from map(_against_nuts, ["pastes", "bacteria", "ohio", "grouseticks"])


def case_skipped():
    rng = np.random.default_rng(0)
    X, who = rng.normal(size=(100_000, 5)), rng.integers(1000, size=100_000)
    y = X.sum(1) + rng.normal(size=1000)[who] + rng.normal(size=100_000)
    models = {
        "linear mixed model, 100,000 rows": vmp.models.linear_mixed_model(X, y, {"who": who}),
        "logistic mixed model, 100,000 rows": vmp.models.glm(X, y > 0, groups={"who": who}),
        "logistic regression, 1,000 rows": vmp.models.glm(X[:1000], y[:1000] > 0),
        "Gaussian mixture, 1,000 rows": vmp.models.gaussian_mixture(X[:1000], 3),
    }
    settings = Settings()
    for work, graph in models.items():
        whole, run = Call(lambda g=graph: vmp.infer(g)), Call(lambda g=graph: search(vmp.Engine(g), settings))
        times = in_turn(whole, run, repeats=3)
        assert whole.result.mixture is None
        yield Row(f"Deciding not to condition, {work}", "its run alone", *times, 1 / 1.2, 1)
