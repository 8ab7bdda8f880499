"""Remedies for a q, a message rule or an option that the model cannot take."""

import numpy as np

import vmp

from .following import BITS, X, Y, copies, follows, graph, seen, walk


@follows("Join only variables that are added together")
def test_a_joint_of_a_product(way):
    g, row, a, b = graph()
    c = g.add("c", vmp.Normal(0, sd=1))
    seen(g, a * b * g.data("x", X, row) + c).joint(a, (b, c)[way])
    return g


@follows("Repeat that plate's elements", "leave the variable out of the joint")
def test_a_gaussian_joint_across_counts(way):
    g, row, a, b = graph(**copies(way == 1))
    v = g.add("v", vmp.Normal(0, sd=1), row)
    seen(g, a + b + v).joint(a, b, *[v] * (way < 2))
    return g


@follows("Repeat that plate's elements", "leave the variable out of the joint")
def test_a_discrete_joint_across_counts(way):
    g, row, *_ = graph(**copies(way == 1))
    u, v, w = g.add("u", vmp.Bernoulli(0.5)), g.add("v", vmp.Bernoulli(0.5)), g.add("w", vmp.Bernoulli(0.5), row)
    seen(g, u + v + w).joint(u, v, *[w] * (way < 2))
    return g


@follows("Leave it out of g.joint")
def test_a_joint_with_gaps_that_nothing_reads(way):
    g, _, a, b = graph()
    seen(g, a + b, values=np.r_[np.nan, Y[1:]]).joint(a, b, *[g["y"]] * (1 - way))
    return g


@follows("Join fewer variables", 'drop g.joint and let q="auto" choose')
def test_a_tree_too_large(way):
    g = vmp.FactorGraph()
    states = [g.add(f"z{i}", vmp.Categorical(np.full(40, 1 / 40))) for i in range(7)]
    for i, j in zip(*np.triu_indices(7, 1)):
        g.factor(f"pair {i} {j}", vmp.Potential(0.1 * np.eye(40), states[i], states[j]))
    if way < 2:
        g.joint(*states[: (7, 2)[way]])
    return g


@follows("Leave it out of g.joint", "write the factor as a table with vmp.Potential")
def test_a_black_box_on_a_tree(way):
    g = vmp.FactorGraph()
    u, v = g.add("u", vmp.Bernoulli(0.3)), g.add("v", vmp.Bernoulli(0.6))
    g.factor("agree", vmp.Potential(np.eye(2), u, v) if way == 2 else vmp.BlackBox(lambda u, v: 1.0 * (u == v), u, v))
    if way != 1:
        g.joint(u, v)
    return g


@follows("Change the factor", "drop the joint")
def test_a_mean_apart_from_its_precision(way):
    g, *_ = graph()
    precision = g.add("precision", vmp.Gamma(2, rate=1))
    mean = g.add("mean", vmp.Normal(0, precision=precision))
    seen(g, mean, precision=precision if way == 1 else 1.0)
    if way < 2:
        g.joint(mean, precision)
    return g


@follows("Change those factors", "drop the joint")
def test_a_joint_precision_with_another_prior(way):
    g, *_ = graph()
    precision = g.add("precision", vmp.Gamma(2, rate=1) if way == 1 else vmp.HalfNormal(2.0))
    mean = g.add("mean", vmp.Normal(0, precision=precision))
    seen(g, mean, precision=precision)
    if way < 2:
        g.joint(mean, precision)
    return g


@follows("Leave the precision out")
def test_a_chain_joint_with_a_precision(way):
    g, *_ = graph()
    level, precision = walk(g), g.add("precision", vmp.Gamma(2, rate=1))
    seen(g, level, precision=precision).joint(level, *[precision] * (1 - way))
    return g


@follows("Name all of one joint's latent variables in one call")
def test_joints_that_overlap(way):
    g, _, a, b = graph()
    seen(g, a + b + (c := g.add("c", vmp.Normal(0, sd=1))))
    for members in [(a, b, c)] if way else [(a, b), (b, c)]:
        g.joint(*members)
    return g


@follows("Put its coordinates on a plate", "pass joint=False to g.chain")
def test_a_chain_of_vectors_of_bits(way):
    g, row, *_ = graph()
    unit = (g.plate("unit", 2),) if way == 1 else ()
    first = vmp.Bernoulli(0.5 if unit else [0.5, 0.5])
    bits = g.chain("bits", first, lambda previous: vmp.Bernoulli(logits=previous), row, plates=unit, joint=way < 2)
    return seen(g, bits, (*unit, row), np.array([X, Y]) if unit else np.c_[X, Y])


@follows("name a Gaussian chain in g.joint", "pass joint=False to g.chain")
def test_a_factor_on_distant_steps(way):
    g, *_ = graph()
    level = walk(g, joint=way < 2)
    seen(g, level[0] - level[4], (), 1.0)
    if way == 1:
        g.joint(level)
    return vmp.infer(g, q="mean-field")


@follows("Drop joint=False")
def test_no_noise_in_a_factorised_chain(way):
    g, row, *_ = graph()
    step = lambda previous: vmp.Normal(previous, sd=[1, 0])  # noqa: E731
    state = g.chain("state", vmp.Normal(np.zeros(2), sd=3), step, row, joint=bool(way))
    return seen(g, state[..., 0] + state[..., 1])


@follows("Give those coordinates some noise", "make the unknown one more coordinate of the state")
def test_a_learned_drift_with_no_noise(way):
    g, row, a, _ = graph()
    if way == 2:
        step = lambda previous: vmp.Normal(np.array([[1, 1], [0, 1]]) @ previous, sd=[0, 0])  # noqa: E731
        return seen(g, g.chain("state", vmp.Normal(np.zeros(2), sd=3), step, row)[..., 0])
    return seen(g, g.chain("state", vmp.Normal(0, sd=3), lambda x: vmp.Normal(x + a, sd=0.1 * way), row))


@follows("Drop that row", "use one index for both")
def test_an_element_that_meets_itself(way):
    g, row, *_ = graph()
    v, parents = g.add("v", vmp.Normal(0, sd=1), row), [0, 0, 1, 2, 3, 4]
    if way == 2:
        return seen(g, v[g.data("parent", parents, row)] - v[g.data("own", np.arange(6), row)])
    return vmp.infer(seen(g, v[g.data("parent", [5 * way, *parents[1:]], row)] - v), q="mean-field")


@follows("Pass their combination as one input", "drop the joint")
def test_two_inputs_of_one_joint(way):
    g, row, *_ = graph()
    v, after = g.add("v", vmp.Normal(0, sd=1), row), g.plate("other", 2)
    w = g.add("w", vmp.Normal(0, sd=1), after)
    apart = vmp.BlackBox(lambda v, w: -((v[:, :, None] + w[:, None]) ** 2), v, w)
    g.factor("box", vmp.BlackBox(lambda total: -(total**2), v + w) if way == 1 else apart, (row, after))
    if way < 2:
        g.joint(v, w)
    return g


@follows("Correct the data", "replace the exact zeros in the model by small numbers")
def test_impossible_data(way):
    g, row, a, _ = graph()
    g.add("bit", vmp.Bernoulli(1e-9 * (way == 2)), row, observed=BITS * (way != 1))
    return seen(g, a)


@follows("Correct the data", "replace the tables' zeros by small numbers")
def test_impossible_evidence(way):
    g, small = vmp.FactorGraph(), 1e-9 * (way == 2)
    rain = g.add("rain", vmp.Table([0.8, 0.2]))
    g.add("wet", vmp.Table([[1 - small, small]] * 2, rain), observed=int(way != 1))
    return g


@follows("Drop one that contradicts the rest", "add noise, as vmp.Bernoulli(probits=...) does")
def test_contradictory_constraints(way):
    g, _, a, _ = graph()
    g.constrain("over", a > 1)
    if way == 0:
        g.constrain("under", a < 0)
    if way == 2:
        g.add("under", vmp.Bernoulli(probits=-a), observed=1)
    return g


@follows("Drop that row", "name 'v' in g.joint")
def test_a_constraint_on_one_element_twice(way):
    g, row, *_ = graph()
    v, rest = g.add("v", vmp.Normal(0, sd=1), row), g.plate("pair", 3 - (way == 1))
    first, second = g.data("i", [0, 1, 2][: len(rest)], rest), g.data("j", [1, 2, 2][: len(rest)], rest)
    g.constrain("order", v[first] + v[second] > 0, plates=rest)
    if way == 2:
        g.joint(v)
    return vmp.infer(g, q="mean-field")


@follows("Leave out rule=")
def test_ep_for_a_factor_that_cannot_take_it(way):
    g, row, *_ = graph()
    g.add("bit", vmp.Bernoulli(g.add("p", vmp.Beta(1, 1))), row, observed=BITS, rule=("ep", None)[way])
    return g


@follows("Leave out rule=", "fit all the data at once, with vmp.infer")
def test_ep_in_minibatches(way):
    g, _, a, _ = graph()
    g.add("bit", vmp.Bernoulli(probits=a), observed=1, rule=None if way == 1 else "ep")
    return seen(g, a) if way == 2 else vmp.infer_stochastic(seen(g, a), over="row", batch_size=3)


@follows("Give it a known value")
def test_a_learned_prior_under_a_potential(way):
    g = vmp.FactorGraph()
    u, v = g.add("u", vmp.Bernoulli(0.3 if way else g.add("p", vmp.Beta(1, 1)))), g.add("v", vmp.Bernoulli(0.5))
    g.factor("agree", vmp.Potential(np.eye(2), u, v))
    return g


def _field(table):
    g, row, a, b = graph()
    u, v = (g.variable(name, vmp.families.Categorical(2), row, observed=x) for name, x in zip("uv", (BITS, Y > 0)))
    g.factor("agree", vmp.Potential(table(g, a, b), u, v), row)
    return g


@follows("Write it as a sum of weights times data")
def test_a_product_of_weights(way):
    return _field(lambda g, a, b: a * np.eye(2) + b * np.tri(2) if way else a * b * np.eye(2))


@follows("Put its known entries in a g.data")
def test_weights_with_gaps(way):
    def table(g, a, b):
        if way:
            return g.data("known", [[0.0, 1.0], [1.0, 0.0]]) + a * np.eye(2)
        return g.add("table", vmp.Normal(np.zeros((2, 2)), sd=1), observed=[[np.nan, 1], [1, np.nan]])

    return _field(table)


@follows("Leave it out")
def test_annealing_with_nothing_discrete(way):
    g, _, a, _ = graph()
    return vmp.infer(seen(g, a), **{} if way else {"anneal": 5})


@follows('Pass rule="vmp"')
def test_moves_with_stored_messages(way):
    g, row, a, _ = graph()
    g.add("bit", vmp.Bernoulli(probits=a), row, observed=BITS)
    seen(g, g.add("mean", vmp.Normal(0, sd=3), g.plate("kind", 2))[g.add("z", vmp.Categorical([0.5, 0.5]), row)])
    return vmp.infer(g, moves=True, rule=("ep", "vmp")[way])


@follows("use infer_stochastic")
def test_over_with_no_cluster(way):
    g, _, a, _ = graph()
    return (vmp.infer, vmp.infer_stochastic)[way](seen(g, a), over="row")


@follows("List it in changing=")
def test_setting_a_constant(way):
    g, _, a, _ = graph()
    engine = vmp.Engine(seen(g, a), changing=["y"] * way)
    engine.set_values({"y": X})
    return engine.elbo()


@follows('pass q="mean-field"')
def test_the_message_of_an_unobserved_child(way):
    g, _, a, _ = graph()
    g.add("child", vmp.Poisson(vmp.exp(a)))
    return np.hstack(list(vmp.Engine(seen(g, a), q=("auto", "mean-field")[way]).message("p(child)", "a").values()))


@follows("Finish it with vmp.infer(fit.graph, init=fit, tol=1e-4)")
def test_a_response_before_the_optimum(way):
    g, _, a, b = graph()
    fit = vmp.Engine(seen(g, a + b, values=Y + 30), q="mean-field").posterior()
    return (vmp.infer(fit.graph, init=fit, tol=1e-4) if way else fit).linear_response("a")["a"].sd


@follows("Repeat the elements")
def test_the_response_of_counted_elements(way):
    g, row, a, _ = graph(**copies(way))
    fit = vmp.infer(seen(g, a + g.add("v", vmp.Bernoulli(0.5), row)), q="mean-field")
    return fit.linear_response("v")["v"].sd


@follows("Name it in the call to linear_response")
def test_a_response_that_was_not_asked_for(way):
    g, _, a, b = graph()
    return vmp.infer(seen(g, a + b)).linear_response(*"ab"[: 1 + way])["b"].sd


@follows("Give starting values for global variables", "an earlier fit")
def test_a_local_start_of_minibatches(way):
    g = vmp.models.gaussian_mixture(np.random.default_rng(0).normal(size=(40_000, 1)), 1)
    init = ({"z": np.zeros(40_000, int)}, {"mean": [[0.0]]}, vmp.infer(g))[way]
    return vmp.infer_stochastic(g, over="point", epochs=0.1, init=init)["mean"]
