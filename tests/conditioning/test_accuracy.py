"""The default fit against exact grids and long NUTS runs, and against simulation from the prior."""

import numpy as np
import pytest

import vmp

from . import graphs, problems, simulation

# Of a mean, in sds; of an sd, relative; and of an end of the 95% interval, in sds.
LIMITS = dict.fromkeys(graphs.REFERENCES, (0.05, 0.05, 0.25)) | {
    "grouseticks": (0.2, 0.05, 0.3),
    **dict.fromkeys(problems.MANY, (0.1, 0.1, 0.3)),
    "noise_by_child": (0.1, 0.15, 0.4),  # the worst of 27 long tails, which four rows each inform
}


def assert_near_the_reference(fit, name):
    for quantity, found in graphs.errors(fit, name).items():
        assert (np.abs(found) < LIMITS[name]).all(), (quantity, found)
    assert (
        fit.elbo
        < fit.log_evidence
        == pytest.approx(graphs.REFERENCES[name].get("log_evidence", fit.log_evidence), abs=0.05)
    )


@pytest.mark.parametrize("name", graphs.REFERENCES)
def test_the_default_fit_is_near_the_reference(name):
    assert_near_the_reference(graphs.fitted(name), name)


def test_a_precision_under_a_mixture_of_gammas_gives_the_same_posterior():
    fit = vmp.infer(graphs.mixed(problems.eight_schools(), gammas=True))
    assert fit.mixture.names == ["school_precision"]  # its rate's q is exact, given it
    assert_near_the_reference(fit, "eight_schools")
    assert np.allclose(np.array(fit["school_precision"].interval())[::-1] ** -0.5, [0.124, 11.93], rtol=0.02)


def test_draws_and_files_keep_the_tails_of_a_horseshoe(tmp_path):
    graphs.fitted("horseshoe").save(tmp_path / "fit.vmp", data=False)
    found = vmp.load(tmp_path / "fit.vmp")["beta"]
    _, sd, *ends = np.transpose([graphs.REFERENCES["horseshoe"][f"beta[{k}]"] for k in range(20)])
    draws = found.sample(10_000, seed=0)
    assert (abs(np.array(found.interval()) - ends) < 0.25 * sd).all()
    assert (abs(np.quantile(draws, [0.025, 0.975], 0) - ends) < 0.3 * sd).all()
    assert (abs(found.cov - np.cov(draws.T)) < 0.12 * np.outer(sd, sd)).all()


def test_the_units_do_not_matter():
    m = problems.dyestuff2()
    small = problems.Mixed(1e-8 * m.y, m.X, 1e-8 * m.reach, 1e-8 * m.scale, m.groups)
    found, usual = vmp.infer(graphs.mixed(small))["batch_sd"], graphs.fitted("dyestuff2")["batch_sd"]
    assert np.allclose(1e8 * np.array(found.interval()), usual.interval(), rtol=0.02)


def test_intervals_cover_a_truth_drawn_from_the_prior():
    assert min(simulation.coverage("poisson", 12).values()) >= 10 / 12
