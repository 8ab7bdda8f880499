"""Default answers on random chains and effects, against importance sampling. VMP_CROSSED=a:b sets the seeds."""

import os

import numpy as np
import pytest
from pytest import approx

import vmp
from tests.random_gaussians import RandomGaussians

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = [1, 2, 7, 8, 25, 34]
if "VMP_CROSSED" in os.environ:
    SEEDS = list(range(*map(int, os.environ["VMP_CROSSED"].split(":"))))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_answer_is_the_posterior(seed, tmp_path):
    model = RandomGaussians(seed, 6000 if "VMP_CROSSED" in os.environ else 2000)
    exact, evidence, draws = model.posterior()
    vmp.infer(model.graph()).save(tmp_path / "fit.vmp")
    fit, slack = vmp.load(tmp_path / "fit.vmp"), 0.12 + 3 * draws**-0.5
    assert fit.converged and fit.log_evidence == approx(evidence, abs=2 * slack), model
    for name, (mean, sd) in exact.items():
        found = [fit.predict("y") if name == "y" else fit[name]]
        if (
            name == "y"
            and set(model.parts) - {"scaled"}
            and set(model.parts) <= {"walk", "trend", "autoregression", "scaled"}
        ):
            found.append(fit.forecast("y", 2))
        means, sds = (np.concatenate([np.ravel(getattr(x, read)) for x in found]) for read in ("mean", "sd"))
        mean, sd = mean.ravel()[: len(means)], sd.ravel()[: len(means)]
        assert (abs(means - mean) <= slack * sd + 1e-6).all() and sds == approx(sd, rel=slack, abs=1e-6), (name, model)
