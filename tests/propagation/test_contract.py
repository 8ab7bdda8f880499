"""Stored messages as a part of the engine: choosing, blocks, state and files."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

import vmp

X = np.array([-1.5, -0.4, 0.3, 0.8, 1.1, 2.0, -0.9, 0.1])
Y = np.array([0, 0, 1, 0, 1, 1, 0, 1])


def probit(rule="ep", y=Y, shift=0.0, joint=True):
    g = vmp.FactorGraph()
    row = g.plate("row", len(X))
    a, b = g.add("a", vmp.Normal(shift, sd=2)), g.add("b", vmp.Normal(0.5, sd=3))
    g.add("y", vmp.Bernoulli(probits=a + b * g.data("x", X, row) - shift), row, observed=y, rule=rule)
    if joint:
        g.joint(a, b)
    return g


def infer(graph, *schedule, **options):
    """With no conditioning, so that the fit is EP's own."""
    return vmp.infer(graph, *schedule, q="mean-field", **options)


def exact(y=Y):
    """The log evidence, and each variable's mean and sd, on a grid."""
    a, b = np.meshgrid(np.linspace(-10, 10, 301), np.linspace(-10, 20, 451), indexing="ij")
    logs = stats.norm.logpdf(a, 0, 2) + stats.norm.logpdf(b, 0.5, 3)
    logs = logs + sum(special.log_ndtr((2 * t - 1) * (a + b * x)) for x, t in zip(X, y) if not np.isnan(t))
    weights = special.softmax(logs)
    moments = [((weights * v).sum(), np.sqrt((weights * v * v).sum() - (weights * v).sum() ** 2)) for v in (a, b)]
    return special.logsumexp(logs) + 2 * np.log(20 / 300), np.array(moments)


def moments(fit):
    return np.array([(fit[name].mean, fit[name].sd) for name in "ab"])


@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize("schedule", ["cyclic", "random", "residual", vmp.schedules.Cyclic(["a", "b"])])
def test_every_schedule_reaches_the_posterior(joint, schedule):
    fit, (evidence, truth) = infer(probit(joint=joint), schedule), exact()
    assert fit.converged
    assert (abs(moments(fit) - truth) < truth[:, 1:] * [0.01 if joint else 0.1, 0.1]).all()
    assert fit.log_evidence == pytest.approx(evidence, abs=0.05)
    assert fit.elbo < evidence and fit.trace[-1] == fit.log_evidence


def test_it_is_the_fixed_point_of_the_textbooks_sequential_loop():
    """Rasmussen and Williams (2006), section 3.6."""
    rows, sites = np.stack([np.ones(8), X], 1) * (2 * Y - 1)[:, None], np.zeros((8, 2))
    for i in np.tile(np.arange(8), 50):
        cov = np.linalg.inv(np.diag([1 / 4, 1 / 9]) + rows.T @ (sites[:, 1:] * rows))
        mean = cov @ ([0, 0.5 / 9] + rows.T @ sites[:, 0])
        cavity = np.array([rows[i] @ mean, 1]) / (rows[i] @ cov @ rows[i]) - sites[i]
        m, v = cavity[0] / cavity[1], 1 / cavity[1]
        z = m / np.sqrt(1 + v)
        ratio = stats.norm._pdf(z) / special.ndtr(z)
        sites[i] = np.array([m + v * ratio / np.sqrt(1 + v), 1]) / (v - v * v * ratio * (z + ratio) / (1 + v)) - cavity
    found = moments(infer(probit(), param_tol=1e-8))
    assert found == pytest.approx(np.stack([mean, np.sqrt(cov.diagonal())], 1), abs=1e-7)


def test_the_elbo_is_that_of_the_model_at_the_same_q():
    fit = infer(probit())
    textbook = vmp.Engine(probit("vmp"))
    textbook.load(fit.saved)
    assert fit.elbo == pytest.approx(textbook.elbo(), abs=1e-7)
    assert sum(fit.resume().elbo_terms().values()) == pytest.approx(fit.elbo)


def test_a_factors_own_rule_holds_and_the_runs_serves_the_rest():
    assert vmp.Engine(probit("vmp"), rule="ep").monotone
    assert not vmp.Engine(probit("ep"), rule="vmp").monotone
    assert vmp.Engine(probit(None), q="mean-field").monotone
    fit = infer(probit(None), rule="ep")
    assert [x.variables for x in fit.approximation.rules] == [("p(y)",)]
    assert "p(y): expectation propagation" in str(fit.approximation)
    with pytest.raises(vmp.ModelError, match="rule is one of"):
        infer(probit(None), rule="EP")


def test_a_rule_that_cannot_serve_is_refused():
    g = vmp.FactorGraph()
    g.add("y", vmp.Normal(0, precision=g.add("tau", vmp.Gamma(1, rate=1))), observed=1.0, rule="ep")
    with pytest.raises(vmp.ModelError, match="p\\(y\\).*latent Gamma variable 'tau'"):
        vmp.infer(g)


def test_messages_are_blocks_and_add_up_to_the_belief():
    engine = vmp.Engine(probit(joint=False), q="mean-field")
    block = engine.blocks[0]
    assert (block.name, block.variables, block.size) == ("p(y)", ("a", "b"), 8)
    assert {other.name for other in engine.neighbors(block)} == {"a", "b"}
    engine.update("p(y)", elements=[2])
    assert engine.residual("p(y)", per_element=True)[2] < 1e-20 < engine.residual(block)
    message, belief = engine.message("p(y)", "b"), engine.posterior()["b"]
    assert -2 * message["square"] + 1 / 9 == pytest.approx(1 / belief.var)
    assert message["x"] + 0.5 / 9 == pytest.approx(belief.mean / belief.var)


def test_a_step_goes_part_of_the_way():
    whole, half = (vmp.Engine(probit(), q="mean-field") for _ in range(2))
    whole.update("p(y)", step=1), half.update("p(y)", step=0.5)
    assert half.message("p(y)", "b")["x"] == pytest.approx(0.5 * whole.message("p(y)", "b")["x"])


def test_messages_are_state(tmp_path):
    fit = infer(probit())
    fit.save(tmp_path / "fit.vmp")
    for other in (vmp.load(tmp_path / "fit.vmp"), pickle.loads(pickle.dumps(fit))):
        assert (other.log_evidence, other.elbo) == (fit.log_evidence, fit.elbo)
        assert other.resume().log_evidence() == pytest.approx(fit.log_evidence)
        assert other.resume().residual("p(y)") < 1e-6
        assert other.graph["p(y)"].factor.message_rule == "ep"
    assert infer(fit.graph, init=fit).sweeps <= 3
    fit.save(tmp_path / "bare.vmp", data=False)
    assert vmp.load(tmp_path / "bare.vmp").log_evidence == fit.log_evidence
    engine = fit.resume()
    state = engine.state()
    engine.stored(engine.blocks[0]).commit([np.zeros((1, 2, 8))])
    engine.restore(state)
    assert engine.log_evidence() == pytest.approx(fit.log_evidence)


def test_new_observations_keep_the_messages_warm():
    engine, gapped = vmp.Engine(probit(y=np.where(X > 1.9, np.nan, Y)), changing=["y"]), np.where(X < -1, np.nan, 1 - Y)
    engine.update("p(y)")
    assert engine.set_values({"y": gapped})
    for _ in range(30):
        engine.update("p(y)")
    fresh = infer(probit(y=gapped))
    assert moments(engine.posterior()) == pytest.approx(moments(fresh), abs=1e-3)
    assert engine.log_evidence() == pytest.approx(exact(gapped)[0], abs=0.05)


@pytest.mark.parametrize("joint", [True, False])
def test_messages_follow_a_moved_origin(joint):
    near, far = infer(probit(joint=joint)), infer(probit(shift=1e9, joint=joint))
    assert moments(far) - [[1e9, 0], [0, 0]] == pytest.approx(moments(near), abs=2e-3)
    assert far.log_evidence == pytest.approx(near.log_evidence, abs=1e-4)


def test_minibatches_reach_the_fixed_point_of_a_declared_rule():
    fit = vmp.infer_stochastic(probit(), over="row", batch_size=4, epochs=40)
    whole = vmp.infer(probit(), q="mean-field")
    assert fit["b"].mean == pytest.approx(whole["b"].mean, abs=0.05 * whole["b"].sd)
    assert fit["b"].sd == pytest.approx(whole["b"].sd, rel=0.03)
    assert fit.log_evidence == pytest.approx(whole.log_evidence, abs=0.02)
