"""A kind of q-factor that is defined outside the package, on the public names alone."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vmp
from vmp import extend


@dataclass(eq=False)
class Bivariate:
    mean: np.ndarray
    cov: np.ndarray


class Pair(extend.QFactor):
    """Two scalar Gaussians with one covariance matrix. Their product is the statistic "product" of the first."""

    def absorb(self, term):
        own = [i for i, x in enumerate(term.atoms) if isinstance(x, extend.Moment) and x.variable in self.variables]
        return term.without(*own).times(extend.Moment(self.variables[0], "product", ())) if len(own) == 2 else term

    def neutral(self):
        return Bivariate(np.zeros(2), np.eye(2))

    def propose(self, messages):
        a, b = self.variables
        cross = messages[a, "product"]
        cov = np.linalg.inv(-np.array([[2 * messages[a, "square"], cross], [cross, 2 * messages[b, "square"]]]))
        return Bivariate(cov @ [messages.get((x, "x"), 0.0) for x in (a, b)], cov)

    def natural(self, belief):
        precision = np.linalg.inv(belief.cov)
        natural = {(self.variables[0], "product"): -precision[0, 1]}
        for i, variable in enumerate(self.variables):
            natural |= {(variable, "x"): precision[i] @ belief.mean, (variable, "square"): -precision[i, i] / 2}
        return natural

    def moment(self, key, over):
        i, second = self.variables.index(key[0]), self.belief.cov + np.outer(self.belief.mean, self.belief.mean)
        return np.asarray({"x": self.belief.mean[i], "square": second[i, i], "product": second[0, 1]}[key[1]])

    def entropies(self, belief):
        return np.asarray(np.linalg.slogdet(2 * np.pi * np.e * belief.cov)[1] / 2)

    def divergences(self, old, new):
        gap, ratio = old.mean - new.mean, np.linalg.solve(new.cov, old.cov)
        return np.asarray(ratio.trace() - 2 - np.linalg.slogdet(ratio)[1] + gap @ np.linalg.solve(new.cov, gap)) / 2

    def marginal(self, belief, variable):
        i = self.variables.index(variable)
        return variable.family.belief({"x": belief.mean[i] / belief.cov[i, i], "square": -0.5 / belief.cov[i, i]})

    def draw(self, belief, rng, samples, noise=None):
        return dict(zip(self.variables, rng.multivariate_normal(belief.mean, belief.cov, samples).T))

    def log_density(self, belief, values):
        return stats.multivariate_normal(belief.mean, belief.cov).logpdf(np.c_[*map(values.get, self.variables)])


X = np.array([4.0, 5.5, 6.0, 7.5, 8.0])
Y = np.array([3.1, 4.2, 4.0, 5.9, 5.7])
DESIGN = np.c_[np.ones(5), X]
COV = np.linalg.inv(DESIGN.T @ DESIGN / 0.49 + np.eye(2) / 9)
MEAN = COV @ DESIGN.T @ Y / 0.49


def line(noise=lambda g: 1 / 0.49, **kind):
    g = vmp.FactorGraph()
    row, a, b = g.plate("row", 5), g.add("a", vmp.Normal(0, sd=3)), g.add("b", vmp.Normal(0, sd=3))
    g.add("y", vmp.Normal(a + b * g.data("x", X, row), precision=noise(g)), row, Y)
    g.joint(a, b, **kind)
    return g


@pytest.mark.parametrize("schedule", ["cyclic", "random", "residual"])
def test_it_fits(schedule):
    fit = vmp.infer(line(kind=Pair), schedule)
    assert fit.elbo == pytest.approx(stats.multivariate_normal(cov=9 * DESIGN @ DESIGN.T + 0.49 * np.eye(5)).logpdf(Y))
    assert_allclose([fit["a"].mean, fit["b"].mean], MEAN)
    assert_allclose(fit.summary().to_pandas().sd, COV.diagonal() ** 0.5)


def test_it_learns_a_precision_as_the_built_in_joint_does():
    def noise(g):
        return g.add("noise", vmp.Gamma(2, rate=1.5))

    own, built_in = (vmp.infer(line(noise, **kind), q="mean-field") for kind in ({"kind": Pair}, {}))
    assert own.converged and own.elbo == pytest.approx(built_in.elbo, abs=1e-5)


def test_it_predicts_saves_and_draws(tmp_path):
    vmp.infer(line(kind=Pair)).save(tmp_path / "fit.vmp")
    with pytest.raises(vmp.ModelError, match="Pair"):
        vmp.load(tmp_path / "fit.vmp")
    fit, new = vmp.load(tmp_path / "fit.vmp", custom=[Pair]), np.array([1.0, 6.0])
    prediction = fit.predict("y", {"x": [6.0]})
    assert_allclose([prediction.mean[0], prediction.var[0]], [new @ MEAN, new @ COV @ new + 0.49], rtol=0.01)
    assert fit.approximation["a"].form == "one Pair" and "q(a, b)" in vmp.viz.to_dot(fit)
    assert fit.psis().log_evidence == pytest.approx(fit.elbo)


def test_a_kind_must_be_a_qfactor():
    with pytest.raises(vmp.ModelError, match="subclass of QFactor"):
        vmp.infer(line(kind=dict))
