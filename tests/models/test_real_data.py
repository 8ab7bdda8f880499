import runpy

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits

import vmp
from tests.pages import ROOT

FAITHFUL = np.loadtxt(ROOT / "examples/data/faithful.csv", delimiter=",", skiprows=1)


@pytest.mark.parametrize("schedule", ["cyclic", "random", "residual"])
def test_old_faithful_reaches_scikit_learns_answer_from_any_seed(schedule):
    graph = vmp.models.gaussian_mixture(stats.zscore(FAITHFUL), 6, spread=1)
    for seed in range(12):
        fit = vmp.infer(graph, schedule, seed=seed)
        sizes = fit["z"].probs.sum(0)
        order = np.argsort(-sizes)
        assert fit.converged
        np.testing.assert_allclose(sizes[order], [174.862, 97.138, 0, 0, 0, 0], atol=2e-3)
        np.testing.assert_allclose(fit["mean"].mean[order[:2]], [[0.702, 0.667], [-1.258, -1.195]], atol=1e-3)


def test_the_example_prints_its_two_clusters(capsys):
    runpy.run_path(str(ROOT / "examples/old_faithful.py"))
    heading, first, second = capsys.readouterr().out.splitlines()
    assert heading.startswith("2 clusters") and "174.9 eruptions" in first and "97.1 eruptions" in second


@pytest.mark.parametrize("model", [vmp.models.gaussian_mixture, vmp.models.dirichlet_process_mixture])
def test_default_priors_find_old_faithfuls_two_kinds(model):
    sizes = np.sort(vmp.infer(model(FAITHFUL))["z"].probs.sum(0))
    np.testing.assert_allclose(sizes[-2:], [97, 175], atol=1)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_digits_fit_despite_constant_columns(covariance):
    X, digit = load_digits(return_X_y=True)
    graph = vmp.models.gaussian_mixture(X, 10, covariance=covariance)
    fit = vmp.infer(graph, restarts=1)
    assert fit.converged and np.diff(fit.trace).min() > -1e-6
    assert fit.elbo > vmp.Engine(graph, init={"z": digit}).elbo()
