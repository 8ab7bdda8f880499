"""What the engine relies on of a chain or a joint, on models that combine them with everything else."""

import pickle

import numpy as np
import pytest

import vmp


def on_plates(**sizes):
    g = vmp.FactorGraph()
    lengths = {"time": [9, 1, 14]}
    return g, *(g.plate(name, size, lengths=lengths.get(name)) for name, size in sizes.items())


def learned_chain(g, name, state, time, plates=(), observed=None):
    start = g.add(f"{name} start", vmp.Dirichlet(np.full(len(state), 1.5)))
    transition = g.add(f"{name} transition", vmp.Dirichlet(np.full(len(state), 0.8)), (state, *plates))
    return g.chain(name, vmp.Categorical(start), lambda z: vmp.Categorical(transition[z]), time, plates, observed)


def factorial_hmm(rng):
    g, time, source, state = on_plates(time=24, source=3, state=2)
    z, level = learned_chain(g, "z", state, time, [source]), g.add("level", vmp.Normal(0, sd=2), (state, source))
    g.add("y", vmp.Normal(vmp.sum(level[z], over=source), sd=0.6), time, 2 * rng.normal(size=24))
    return g


def emission_reads_the_step_before(rng):
    """An observed chain whose coefficient is switched, by a partly known state."""
    g, time, state = on_plates(time=24, state=2)
    z = learned_chain(g, "z", state, time, observed=np.where(rng.random(24) < 0.2, 1, np.nan))
    slope, y = g.add("slope", vmp.Normal(0, sd=0.8), state), rng.normal(size=24)
    y[[3, 4, 9, 23]] = np.nan
    g.chain("y", vmp.Normal(0.3, sd=2), lambda y: vmp.Normal(slope[z] * y, sd=0.6), time, observed=y)
    return g


def transitions_chosen_by_an_input(rng):
    g, time, season, state = on_plates(time=24, season=3, state=2)
    table = g.add("table", vmp.Dirichlet([1.2, 0.7]), (season, state))
    when, rate = g.data("when", rng.integers(3, size=24), time), g.add("rate", vmp.Gamma(2, rate=0.7), state)
    z = g.chain("z", vmp.Categorical([0.3, 0.7]), lambda z: vmp.Categorical(table[when, z]), time)
    g.add("y", vmp.Poisson(rate[z]), time, rng.poisson(3, 24))
    return g


def binary_chain(rng):
    g, time, state = on_plates(time=24, state=2)
    stay = g.add("stay", vmp.Beta(2, 1.5), state)
    z = g.chain("z", vmp.Bernoulli(0.3), lambda z: vmp.Bernoulli(stay[z]), time)
    g.add("y", vmp.Normal(2.5 * z, sd=0.8), time, rng.normal(1, 1.5, 24))
    return g


def dynamics_by_rows(rng):
    g, time, row, unit = on_plates(time=24, row=2, unit=2)
    rows, noise = g.add("rows", vmp.Normal(np.zeros(2), sd=0.6), row), g.add("noise", vmp.Gamma([2, 3], rate=1.5), unit)
    basis = g.data("basis", np.eye(2), row)
    x = g.chain(
        "x",
        vmp.Normal(np.ones(2), sd=2),
        lambda x: vmp.Normal(vmp.sum(basis * (rows @ x), over=row), precision=noise),
        time,
        unit,
    )
    g.add("y", vmp.Normal(x[..., 0] - 0.5 * x[..., 1], sd=0.6), (unit, time), rng.normal(size=(2, 24)))
    return g


def summed_trends(rng):
    g, time, part = on_plates(time=24, part=2)
    drift, keep = g.add("drift", vmp.Gamma(2, rate=0.7), part), g.data("keep", [1.0, -0.8], part)
    x = g.chain("x", vmp.Normal(0, sd=2), lambda x: vmp.Normal(keep * x, precision=drift), time, part)
    g.add("y", vmp.Normal(vmp.sum(x, over=part), sd=0.6), time, 1e3 + rng.normal(size=24))
    return g


def irregular_visits(rng):
    g, time, visit = on_plates(time=24, visit=30)
    drift, gap = g.add("drift", vmp.Gamma(2, rate=0.7)), g.data("gap", rng.uniform(0.5, 2, 24), time)
    x = g.chain("x", vmp.Normal(np.zeros((2, 2)), sd=2), lambda x: vmp.Normal(x, precision=drift / gap), time)
    seen = np.ones(2) @ x[g.data("when", rng.integers(24, size=30), visit)]
    g.add("y", vmp.Normal(seen, sd=0.6), visit, rng.normal(size=(30, 2)))
    return g


def switching(rng):
    return vmp.models.switching_linear_dynamical_system(rng.normal(size=(24, 3)), lengths=[9, 1, 14])


def joint_under_a_gate(rng):
    g, row, state, group = on_plates(row=80, state=2, group=50)
    z = g.add("z", vmp.Categorical([0.4, 0.6]), row)
    level = g.add("level", vmp.Normal(0, sd=3), state)
    effect = g.add("effect", vmp.Normal(0, precision=g.add("spread", vmp.Gamma(2, rate=0.7))), group)
    y = np.where(rng.random(80) < 0.1, np.nan, 2 * rng.normal(size=80))
    g.add("y", vmp.Normal(level[z] + effect[g.data("who", rng.integers(50, size=80), row)], sd=0.6), row, y)
    g.joint(level, effect)
    return g


def joint_on_a_coupled_plate(rng):
    g, game, team = on_plates(game=20, team=5)
    home = rng.integers(5, size=20)
    home, away = g.data("home", home, game), g.data("away", (home + rng.integers(1, 5, 20)) % 5, game)
    attack = g.add("attack", vmp.Normal(0, sd=2), team)
    defence = g.add("defence", vmp.Normal(0.5 * attack, sd=0.8), team)
    g.add("y", vmp.Normal(attack[home] - defence[away], sd=0.6), game, rng.normal(size=20))
    g.joint(attack, defence)
    return g


MODELS = [
    factorial_hmm,
    emission_reads_the_step_before,
    transitions_chosen_by_an_input,
    binary_chain,
    dynamics_by_rows,
    summed_trends,
    irregular_visits,
    switching,
    joint_under_a_gate,
    joint_on_a_coupled_plate,
]


@pytest.fixture(params=MODELS)
def engine(request):
    return vmp.Engine(request.param(np.random.default_rng(0)))


def structured(engine):
    return [qfactor for qfactor in engine.program.qfactors if qfactor.correlated]


def test_each_update_gains_its_residual(engine):
    for block in engine.blocks * 2:
        before, residual = engine.elbo(), engine.residual(block)
        engine.update(block)
        assert engine.elbo() - before == pytest.approx(residual, rel=1e-7, abs=1e-7)
    assert sum(engine.elbo_terms().values()) == pytest.approx(engine.elbo(), abs=1e-7)
    assert pickle.loads(pickle.dumps(engine)).elbo() == pytest.approx(engine.elbo(), abs=1e-9)


def test_natural_parameters_give_the_belief_back_also_about_another_origin(engine):
    before = engine.elbo()
    gaussians = [variable for qfactor in structured(engine) for variable in qfactor.gaussians]
    engine.move_origins({v: engine.program.origins.get(v, 0.0) + np.full(v.shape, 0.7) for v in gaussians})
    for qfactor in structured(engine):
        engine.assign(qfactor, qfactor.propose(qfactor.natural(qfactor.belief)))
    assert engine.elbo() == pytest.approx(before, abs=1e-7)


def test_draws_average_to_the_entropy(engine):
    for block in engine.blocks:
        engine.update(block)
    for qfactor in structured(engine):
        densities = qfactor.log_density(qfactor.belief, qfactor.draw(qfactor.belief, np.random.default_rng(0), 500))
        assert -densities.mean() == pytest.approx(qfactor.entropy(), abs=4 * densities.std() / 500**0.5 + 1e-3)
        if hasattr(qfactor, "sequence_entropies"):
            np.testing.assert_allclose(
                qfactor.sequence_entropies(qfactor.belief).sum(-1), qfactor.entropies(qfactor.belief), atol=1e-9
            )


@pytest.mark.parametrize("schedule", ["random", "residual"])
@pytest.mark.parametrize("model", [transitions_chosen_by_an_input, irregular_visits, joint_on_a_coupled_plate])
def test_schedules_agree(model, schedule):
    g = model(np.random.default_rng(0))
    assert vmp.infer(g, schedule).elbo == pytest.approx(vmp.infer(g).elbo, abs=1e-3)


def test_steps_that_are_not_neighbours_multiply_only_in_a_joint():
    g, time = on_plates(time=24)
    x = g.chain("x", vmp.Normal(0, sd=1), lambda x: vmp.Normal(x, sd=1), time)
    g.add("total", vmp.Normal(vmp.sum(x, over=time), sd=1), observed=3.0)
    with pytest.raises(vmp.ModelError, match=r"p\(total\).*g.joint"):
        vmp.infer(g)
    g.joint(x)
    variance = 1 + sum(k * k for length in time.lengths for k in range(length + 1))
    assert vmp.infer(g).elbo == pytest.approx(-0.5 * (9 / variance + np.log(2 * np.pi * variance)), abs=1e-10)
