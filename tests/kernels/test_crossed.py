"""The solver for crossed effects, against dense algebra."""

import numpy as np
import pytest
from scipy import sparse, stats

import vmp
from vmp.kernels.precision import crossed

ROWS = 3000
RNG = np.random.default_rng(0)
X = RNG.normal(1, 1, ROWS)
SCHOOL = RNG.integers(3, size=ROWS)
# Pupils mostly meet their own school's raters, and a few raters meet very many.
WHO = {
    "pupil": 3 * RNG.integers(70, size=ROWS) + np.where(RNG.random(ROWS) < 0.03, 0, SCHOOL),
    "rater": 3 * (30 * RNG.random(ROWS) ** 3).astype(int) + SCHOOL,
    "item": RNG.integers(70, size=ROWS),
    "school": SCHOOL,
}
Y = RNG.normal(size=ROWS) + X + sum(RNG.normal(size=300)[who] for who in WHO.values())
CASES = {
    "two": {"rater": 1, "pupil": 1},
    "slopes": {"pupil": 2, "rater": 2},
    "four": {"school": 1, "pupil": 1, "item": 1, "rater": 1},
}


@pytest.fixture(autouse=True)
def never_exact(monkeypatch):
    monkeypatch.setattr(crossed, "dense_work", lambda size: np.inf)
    monkeypatch.setattr(crossed, "sparse_work", lambda *_: np.inf)


def model(widths, fixed=True, learned=False, binary=False):
    """The graph, and the design of all its coordinates."""
    g, basis = vmp.FactorGraph(), np.c_[np.ones(ROWS), X]
    row = g.plate("row", ROWS)
    x = g.data("x", basis, row)
    parts, columns = ([x @ g.add("fixed", vmp.Normal(np.zeros(2), sd=1))], [basis]) if fixed else ([], [])
    for name, width in widths.items():
        precision = g.add(f"{name} precision", vmp.Gamma(1, rate=1)) if learned else 1.0
        levels = g.plate(f"{name}s", WHO[name].max() + 1)
        effect = g.add(name, vmp.Normal(np.zeros(2) if width > 1 else 0, precision=precision), levels)
        effect = effect[g.data(f"which {name}", WHO[name], row)]
        parts.append(x @ effect if width > 1 else effect)
        columns.append((np.eye(len(levels))[WHO[name]][:, :, None] * basis[:, None, :width]).reshape(ROWS, -1))
    mean = sum(parts[1:], parts[0])
    g.add("y", vmp.Bernoulli(logits=mean) if binary else vmp.Normal(mean, sd=1), row, Y > 1 if binary else Y)
    return g, sparse.csr_array(np.hstack(columns))


@pytest.mark.parametrize(("case", "fixed"), [("two", False), *((case, True) for case in CASES)])
def test_the_means_are_exact_and_the_sds_are_near(case, fixed):
    (g, design), names = model(CASES[case], fixed), ["fixed"] * fixed + list(CASES[case])
    fit, precision = vmp.infer(g), (design.T @ design).toarray() + np.eye(design.shape[1])
    covariance, linear = np.linalg.inv(precision), design.T @ Y
    mean, sd = (np.concatenate([getattr(fit[name], x).ravel() for name in names]) for x in ("mean", "sd"))
    assert "low-rank" in fit.approximation["pupil"].form
    np.testing.assert_allclose(mean, covariance @ linear, atol=1e-6)
    np.testing.assert_allclose(sd, np.sqrt(covariance.diagonal()), rtol=0.06)
    np.testing.assert_allclose(sd[: 2 * fixed], np.sqrt(covariance.diagonal()[: 2 * fixed]), rtol=1e-6)

    # All that it answers is of one Gaussian, whose distance from the posterior is the ELBO's from the evidence.
    (qfactor,), size = (engine := fit.resume()).qfactors, len(mean)
    pattern, belief = qfactor.pattern, qfactor.belief
    own = pattern.inverse_rows(belief.precision, np.arange(size))
    rows, columns = RNG.integers(size, size=(2, 500))
    np.testing.assert_allclose(belief.covariance, own[pattern.rows, pattern.columns], atol=1e-12)
    np.testing.assert_allclose(
        pattern.inverse_at(belief.precision, None, rows, columns), own[rows, columns], atol=1e-12
    )
    draws = qfactor.draw(belief, np.random.default_rng(0), 5)
    flat = np.hstack([draws[variable].reshape(5, -1) for variable in qfactor.variables])
    np.testing.assert_allclose(qfactor.log_density(belief, draws), stats.multivariate_normal(mean, own).logpdf(flat))
    normals = np.random.default_rng(0).standard_normal((5, size))
    np.testing.assert_allclose(np.vecdot(flat - mean, np.linalg.solve(own, (flat - mean).T).T), (normals**2).sum(1))
    evidence = stats.norm.logpdf(Y).sum() + 0.5 * (linear @ covariance @ linear - np.linalg.slogdet(precision)[1])
    divergence = 0.5 * (np.vdot(precision, own) - size - np.linalg.slogdet(precision @ own)[1])
    assert engine.elbo() == pytest.approx(evidence - divergence, abs=1e-5)


@pytest.mark.parametrize("binary", [False, True])
def test_learned_spreads_predictions_and_files_agree_with_the_exact_joint(binary, tmp_path, monkeypatch):
    monkeypatch.setattr("vmp.fitting.conditioning.driver._refined", lambda fit, *_: fit)
    g = model(CASES["two"], learned=True, binary=binary)[0]
    g.joint(g["fixed"], g["pupil"], g["rater"])
    fit, exact = (vmp.infer(g, q=q, tol=1e-4, max_sweeps=40) for q in ("auto", "mean-field"))
    assert fit.converged and "low-rank" in str(fit.approximation) and "low-rank" not in str(exact.approximation)
    for name in fit:
        assert (np.abs(fit[name].mean - exact[name].mean) < 0.1 * exact[name].sd).all()
    fit.save(tmp_path / "fit", data=False)
    new = {"x": np.ones((50, 2)), "which pupil": WHO["pupil"][:50], "which rater": WHO["rater"][50:100]}
    ours, loaded, theirs = (x.predict("y", new) for x in (fit, vmp.load(tmp_path / "fit"), exact))
    np.testing.assert_allclose([loaded.mean, loaded.sd], [ours.mean, ours.sd], rtol=1e-6)
    np.testing.assert_allclose([ours.mean, ours.sd], [theirs.mean, theirs.sd], atol=0.02)
