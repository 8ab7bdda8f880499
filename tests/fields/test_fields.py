"""Fields and singular precisions against dense closed forms."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, sparse, stats

import vmp

NETWORK = nx.disjoint_union_all([nx.grid_2d_graph(7, 8), nx.cycle_graph(5), nx.path_graph(2), nx.empty_graph(2)])


def penalty(size, order, cyclic=False):
    step = np.roll(np.eye(size), 1, 1) - np.eye(size)
    steps = np.linalg.matrix_power(step, order) if cyclic else np.diff(np.eye(size), order, axis=0)
    return steps.T @ steps


def icar_covariance(network, scale=False):
    cov = np.linalg.pinv(nx.laplacian_matrix(network, sorted(network)).toarray(), hermitian=True)
    for nodes in map(list, nx.connected_components(network)):
        block = np.ix_(nodes, nodes)
        cov[block] = cov[block] if len(nodes) > 1 else 1.0
        cov[block] /= stats.gmean(cov[block].diagonal()) if scale else 1.0
    return cov


def rows(size, seed=0):
    """Some elements have no row, and some have several."""
    rng = np.random.default_rng(seed)
    where = rng.integers(size, size=size)
    return where, 3 + np.sin(where / 5) + rng.normal(size=size)


def model(prior, size, where, y, offset=0.0):
    g = vmp.FactorGraph()
    field, row = g.add("field", prior, g.plate("site", size)), g.plate("row", len(y))
    level = g.add("level", vmp.Normal(offset, sd=4))
    g.add("y", vmp.Normal(level + field[g.data("where", where, row)], sd=0.6), row, observed=y + offset)
    return g


def exact(cov, where, y):
    """The evidence, and the field's posterior mean and covariance."""
    total = cov[np.ix_(where, where)] + 16 + 0.36 * np.eye(len(y))
    gain = np.linalg.solve(total, cov[where]).T
    return stats.multivariate_normal(cov=total).logpdf(y), gain @ y, cov - gain @ cov[where]


PROPER = {
    "walk": lambda: (vmp.RandomWalk(sd=0.7), np.linalg.pinv(penalty(60, 1))),
    "short walk": lambda: (vmp.RandomWalk(precision=1 / 0.49), np.linalg.pinv(penalty(6, 1))),
    "smooth": lambda: (vmp.RandomWalk(2, sd=0.7, constrain="all"), np.linalg.pinv(penalty(60, 2))),
    "cycle": lambda: (vmp.RandomWalk(sd=0.7, cyclic=True), np.linalg.pinv(penalty(52, 1, True))),
    "smooth cycle": lambda: (vmp.RandomWalk(2, sd=0.7, cyclic=True), np.linalg.pinv(penalty(52, 2, True), 1e-12)),
    "two walks": lambda: (
        vmp.RandomWalk(sd=0.7, lengths=[20, 40]),
        np.linalg.pinv(linalg.block_diag(penalty(20, 1), penalty(40, 1))),
    ),
    "icar": lambda: (vmp.ICAR(NETWORK, sd=0.7), icar_covariance(NETWORK)),
    "scaled icar": lambda: (vmp.ICAR(NETWORK, sd=0.7, scale=True), icar_covariance(NETWORK, True)),
    "matrix": lambda: (
        vmp.GaussianField(penalty(16, 3), sd=0.7, constrain="all"),
        linalg.pinvh(penalty(16, 3)),
    ),
    "definite": lambda: (
        vmp.GaussianField(sparse.csr_array(penalty(60, 2) + np.eye(60)), sd=0.7),
        np.linalg.inv(penalty(60, 2) + np.eye(60)),
    ),
}


@pytest.mark.parametrize("name", PROPER)
def test_a_proper_field_is_exact(name):
    prior, cov = PROPER[name]()
    where, y = rows(len(cov))
    evidence, mean, spread = exact(0.49 * cov, where, y)
    fit = vmp.infer(model(prior, len(cov), where, y))
    assert fit.log_evidence == pytest.approx(evidence, abs=1e-6)
    np.testing.assert_allclose(fit["field"].mean, mean, atol=1e-6)
    np.testing.assert_allclose(fit["field"].var, spread.diagonal(), rtol=1e-6)


def test_draws_predictions_and_files(tmp_path):
    cov, (where, y) = 0.49 * icar_covariance(NETWORK), rows(len(NETWORK))
    _, mean, spread = exact(cov, where, y)
    g = model(vmp.ICAR(NETWORK, sd=0.7), len(cov), where, y, offset=1e8)
    np.testing.assert_allclose(np.cov(vmp.sample_prior(g, 8000, "field", seed=0).T), cov, atol=0.04)
    fit = vmp.infer(g)
    assert sum(vmp.Engine(g).elbo_terms().values()) == pytest.approx(fit.elbo, abs=1e-5)
    fit.save(tmp_path / "fit.vmp", data=False)
    everywhere = np.arange(len(cov))
    gain = np.linalg.solve(cov[np.ix_(where, where)] + 16 + 0.36 * np.eye(len(y)), cov[where] + 16).T
    for one in fit, vmp.load(tmp_path / "fit.vmp"):
        draws = one.sample(8000, "field", seed=0)
        assert abs(draws[:, :56].sum(1)).max() < 1e-6
        np.testing.assert_allclose(draws.mean(0), mean, atol=0.04)
        np.testing.assert_allclose(np.cov(draws.T), spread, atol=0.03)
        new = one.predict("y", {"where": everywhere})
        np.testing.assert_allclose(new.mean - 1e8, gain @ y, atol=1e-5)
        np.testing.assert_allclose(new.var, (cov + 16 - gain @ (cov[where] + 16)).diagonal() + 0.36, rtol=1e-5)
    assert "ICAR" in g.to_dot() and fit.check()["field"].trusted
    with pytest.raises(vmp.DataError, match="cannot be split or take new ones"):
        fit.predict("y", {"where": [0, 70], "site": vmp.Plate(71)})


def flat_evidence(precision, where, y, noise):
    """With Lebesgue measure along the null space."""
    values, pick = np.linalg.eigvalsh(precision), np.eye(len(precision))[where]
    values = values[values > 1e-9]
    whole, linear = precision + pick.T @ pick / noise, pick.T @ y / noise
    volume = np.log(values / (2 * np.pi)).sum() - np.linalg.slogdet(whole / (2 * np.pi))[1]
    squares = y @ y / noise - linear @ np.linalg.solve(whole, linear)
    return 0.5 * (volume - len(y) * np.log(2 * np.pi * noise) - squares)


@pytest.mark.parametrize("form", ["dense", "sparse", "units", "data", "field"])
def test_a_singular_precision_has_its_rank_and_generalised_determinant(form):
    structure, (where, y) = penalty(25, 2), rows(25)
    units = np.exp(np.linspace(-1, 1, 25) * (form == "units"))
    structure = structure * np.outer(units, units)
    g = vmp.FactorGraph()
    row, tau = g.plate("row", 25), g.add("tau", vmp.Gamma(2, rate=0.1))
    if form == "field":
        field = g.add("field", vmp.RandomWalk(2, precision=tau, constrain=None), g.plate("site", 25))
        mean = field[g.data("where", where, row)]
    else:
        given = sparse.csr_array(structure) if form == "sparse" else structure
        given = g.data("structure", given) if form == "data" else given
        mean = g.data("pick", np.eye(25)[where], row) @ g.add("field", vmp.MultivariateNormal(0, precision=tau * given))
    g.add("y", vmp.Normal(mean, variance=0.8), row, observed=y)
    fit, taus = vmp.infer(g), np.geomspace(1e-2, 300, 200)
    weights = np.exp([flat_evidence(x * structure, where, y, 0.8) for x in taus]) * stats.gamma.pdf(taus, 2, scale=10)
    total = np.trapezoid(weights, taus)
    assert fit.log_evidence == pytest.approx(np.log(total), abs=0.01)
    assert fit["tau"].mean == pytest.approx(np.trapezoid(weights * taus, taus) / total, rel=0.01)
    with pytest.raises(vmp.ModelError, match="flat in some direction"):
        vmp.sample_prior(g, 2)


def test_a_smooth_walk_keeps_its_slope_free_under_any_q():
    where, y = rows(60)
    slope = (np.arange(60) - 29.5) / np.linalg.norm(np.arange(60) - 29.5)
    evidence, mean, _ = exact(0.04 * np.linalg.pinv(penalty(60, 2)) + 1e7 * np.outer(slope, slope), where, y + where)
    g = model(vmp.RandomWalk(2, sd=0.2), 60, where, y + where)
    assert vmp.infer(g).elbo == pytest.approx(evidence + 0.5 * np.log(2e7 * np.pi), abs=2e-3)
    np.testing.assert_allclose(vmp.infer(g, q="mean-field")["field"].mean, mean, atol=2e-3)


def test_other_plates_hold_independent_fields_beside_gaps():
    y = np.random.default_rng(0).normal(size=(3, 20))
    y[1, 4:9] = np.nan
    g = vmp.FactorGraph()
    plates = g.plate("unit", 3), g.plate("time", 20)
    seen = g.add("seen", vmp.Normal(g.add("field", vmp.RandomWalk(sd=0.7), plates), sd=0.6), plates, observed=y)
    g.add("again", vmp.Normal(seen, sd=1e4), plates, observed=np.zeros((3, 20)))
    fit, cov = vmp.infer(g), 0.49 * np.linalg.pinv(penalty(20, 1))
    for own, found in zip(y, fit["field"].mean):
        at = np.isfinite(own)
        expected = cov[:, at] @ np.linalg.solve(cov[np.ix_(at, at)] + 0.36 * np.eye(at.sum()), own[at])
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_nodes_are_matched_by_label():
    network = nx.relabel_nodes(nx.grid_2d_graph(3, 4), "<{0[0]}&{0[1]}>".format)
    y = pd.Series(np.random.default_rng(0).normal(size=12), list(network))

    def means(labels, network):
        g = vmp.FactorGraph()
        area = g.plate("area", labels)
        g.add("y", vmp.Normal(g.add("field", vmp.ICAR(network, sd=1), area), sd=1), area, observed=y)
        return pd.Series(vmp.infer(g)["field"].mean, labels).sort_index()

    shuffled = list(y.sample(frac=1, random_state=0).index)
    pd.testing.assert_series_equal(means(shuffled, nx.MultiDiGraph(network)), means(list(network), network))
    with pytest.raises(vmp.DataError, match="nodes .* are not on the plate 'area'"):
        means(shuffled[1:], network)
    with pytest.raises(vmp.DataError, match="no node for .*extra"):
        means([*shuffled, "extra"], network)


def test_faults_are_named():
    g = vmp.FactorGraph()
    site = g.plate("site", 4)
    with pytest.raises(vmp.ModelError, match="semidefinite"):
        vmp.GaussianField([[1, 2], [2, 1]], sd=1)
    with pytest.raises(vmp.ModelError, match="along a plate"):
        g.add("field", vmp.RandomWalk(sd=1))
    with pytest.raises(vmp.DataError, match="even steps"):
        g.add("field", vmp.RandomWalk(sd=1), g.plate("age", [1, 2, 5]))
    with pytest.raises(vmp.DataError, match="gaps"):
        g.add("field", vmp.RandomWalk(sd=1), site, observed=[1, np.nan, 2, 3])
    field = g.add("field", vmp.ICAR(nx.Graph([(0, 1), (2, 3)]), sd=0.3, constrain=None), site)
    g.add("y", vmp.Normal(field, sd=1), site, observed=[1, 2, np.nan, np.nan])
    with pytest.raises(vmp.ModelError, match="'field': its prior is flat"):
        vmp.infer(g)
    g.replace("field", vmp.ICAR(nx.Graph([(0, 1), (2, 3)]), sd=0.3))
    assert vmp.infer(g)["field"].var[2] == pytest.approx(0.09 / 4)
    g.factorize("field")
    with pytest.raises(vmp.ModelError, match="g.factorize"):
        vmp.infer(g)


@pytest.mark.parametrize("rule", [None, "ep", "vmp"])
def test_a_flat_prior_takes_a_link_under_any_rule(rule):
    """Its two logits have a flat level, so the posterior is a sum over a grid."""
    g = vmp.FactorGraph()
    side, grid = g.plate("side", 2), np.linspace(-6, 6, 241)
    field = g.add("field", vmp.RandomWalk(sd=0.5, constrain=None), side)
    g.add("y", vmp.Binomial(12, logits=field), side, observed=[3, 8])
    left, right = stats.binom.pmf([[3], [8]], 12, stats.logistic.cdf(grid))
    joint = np.outer(left, right) * stats.norm.pdf(grid[:, None] - grid, scale=0.5)
    fit = vmp.infer(g, rule=rule)
    assert fit["field"].mean[0] == pytest.approx(grid @ joint.sum(1) / joint.sum(), abs=0.01)
    assert fit.log_evidence == pytest.approx(np.log(joint.sum() * 0.05**2 * 2**0.5), abs=0.01)
