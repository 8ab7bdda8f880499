"""Remedies for mistakes in writing a model."""

from functools import reduce
from operator import add

import numpy as np

import vmp

from .following import BITS, X, Y, copies, follows, graph, seen, walk


@follows("Give it a prior with g.factor(..., out=...)")
def test_a_variable_in_no_factor(way):
    g, _, a, _ = graph()
    v = g.variable("v", vmp.families.Gaussian())
    if way:
        g.factor("prior", vmp.Normal(0, sd=1), out=v)
    return seen(g, a)


@follows("Give it one with g.factor(..., out=...)")
def test_a_variable_with_no_prior(way):
    g, *_ = graph()
    v = g.variable("v", vmp.families.Gamma())
    if way:
        g.factor("prior", vmp.Gamma(2, rate=1), out=v)
    return seen(g, 0, precision=v)


@follows("use g.chain")
def test_a_variable_in_its_own_density(way):
    g, row, *_ = graph()
    if way:
        return seen(g, walk(g))
    v = g.variable("v", vmp.families.Gaussian(), row)
    return g.factor("step", vmp.Normal(v, sd=1), row, out=v)


@follows("go in g.factor")
def test_a_factor_that_is_no_distribution(way):
    g, _, a, _ = graph()
    (g.add, g.factor)[way]("tails", vmp.BlackBox(lambda value: -(value**4), a))
    return g


@follows("Add it to this one")
def test_a_node_of_another_graph(way):
    g, _, a, _ = graph()
    return seen(g, (graph()[2], a)[way])


@follows("g.plate(name, size)")
def test_a_plate_that_is_none(way):
    g, row, a, _ = graph()
    return seen(g, a, (graph()[1], row)[way])


@follows("look them up from a plate of pairs")
def test_a_plate_twice(way):
    g, row, *_ = graph()
    v = g.add("v", vmp.Normal(0, sd=1), row)
    if not way:
        return seen(g, v, (row, row), np.ones((6, 6)))
    pair = g.plate("pair", 36)
    i, j = (g.data(name, index.ravel(), pair) for name, index in zip("ij", np.indices((6, 6))))
    return seen(g, v[i] - v[j], pair, np.subtract.outer(Y, Y).ravel())


@follows("g.data(name, values, plates=...)")
def test_an_array_that_varies_along_a_plate(way):
    g, row, *_ = graph()
    w = g.add("w", vmp.Normal(np.zeros(2), sd=1))
    return seen(g, w + (g.data("x", X, row) if way else X), values=np.c_[Y, Y])


@follows("g.data(name, values, plates=...)")
def test_a_number_that_varies_along_a_plate(way):
    g, row, *_ = graph()
    df = g.data("df", Y + 3, row) if way else Y + 3
    g.add("W", vmp.Wishart(df, np.eye(2)), row)
    return g


@follows("reshape the array", "list its plates in plates=")
def test_observations_of_another_shape(way):
    g, row, a, _ = graph()
    return seen(g, a, (row, g.plate("one", 1)) if way == 2 else row, Y if way == 1 else Y[:, None])


@follows("Drop that row", "make this an observed variable")
def test_a_gap_in_known_values(way):
    g, row, a, _ = graph()
    x = np.r_[np.nan, X[1:]]
    if way == 1:
        rest = g.plate("rest", 5)
        return seen(g, a * g.data("x", x[1:], rest), rest, Y[1:])
    return seen(g, a * (g.add("x", vmp.Normal(0, sd=1), row, observed=x) if way else g.data("x", x, row)))


@follows("Mark all of that value missing", "complete it")
def test_part_of_a_vector_of_counts(way):
    g, row, *_ = graph()
    counts = np.tile([1.0, 2.0], (6, 1))
    counts[0] = ([1, np.nan], np.nan, [1, 2])[way]
    g.add("counts", vmp.Multinomial(3, g.add("p", vmp.Dirichlet([1, 1]))), row, observed=counts)
    return g


@follows("Put them on a plate, as one variable")
def test_a_list_of_nodes(way):
    g, row, a, b = graph()
    means = g.add("means", vmp.Normal(0, sd=1), g.plate("kind", 2))
    return seen(g, means[g.add("z", vmp.Bernoulli(0.5), row)] if way else [a, b])


@follows("vmp.sum(a * b, over=plate)")
def test_a_product_over_a_plate(way):
    g, row, *_ = graph()
    x, w = g.data("x", np.c_[X, Y], (row, column := g.plate("column", 2))), g.add("w", vmp.Normal(0, sd=1), column)
    return seen(g, vmp.sum(x * w, over=column) if way else x @ w)


@follows("v[..., k]")
def test_a_coordinate(way):
    g, *_ = graph()
    w = g.add("w", vmp.Normal(np.zeros(2), sd=1))
    return seen(g, w[..., 1] if way else w[1])


@follows("vmp.between(x, a, b)")
def test_a_chained_comparison(way):
    g, _, a, _ = graph()
    g.constrain("inside", vmp.between(a, 0, 1) if way else 0 < a < 1)
    return g


@follows("index by it: v[z]")
def test_a_choice_by_if(way):
    g, row, a, b = graph()
    z, means = g.add("z", vmp.Bernoulli(0.5), row), g.add("means", vmp.Normal(0, sd=1), g.plate("kind", 2))
    return seen(g, means[z] if way else a if z else b)


@follows("Put the choices on a plate: v[z]")
def test_a_latent_coordinate(way):
    g, row, *_ = graph()
    z = g.add("z", vmp.Categorical([0.5, 0.5]), row)
    table = [[0.9, 0.1], [0.1, 0.9]]
    probs = g.data("v", table, g.plate("kind", 2))[z] if way else g.data("v", table)[..., z]
    g.add("y", vmp.Categorical(probs), row, observed=BITS)
    return g


@follows("Make the two sizes equal")
def test_more_states_than_elements(way):
    g, row, *_ = graph()
    v = g.add("v", vmp.Normal(0, sd=1), g.plate("kind", 2 + way))
    return seen(g, v[g.add("z", vmp.Categorical(np.full(3, 1 / 3)), row)])


@follows("Observe it", "pass n as a number")
def test_a_latent_count_with_several_sizes(way):
    g, row, *_ = graph()
    n = 3 if way == 2 else g.data("n", BITS + 2, row)
    g.add("k", vmp.Binomial(n, g.add("p", vmp.Beta(1, 1))), row, observed=BITS if way == 1 else None)
    return g


@follows("separate variables")
def test_a_variable_that_multiplies_itself(way):
    g, _, a, b = graph()
    return seen(g, a * (a, b)[way])


@follows("Write the density as a vmp.BlackBox", "observe their logs")
def test_gaussian_noise_around_an_exponential(way):
    g, row, a, _ = graph()
    y = np.exp(Y)
    if way == 1:
        g.factor("y", vmp.BlackBox(lambda u, y: -((y - np.exp(u)[..., None]) ** 2) / 2, a, g.data("seen", y, row)), row)
        return g
    return seen(g, a, values=np.log(y)) if way else seen(g, vmp.exp(a), values=y)


@follows("Use a single parent", "a product of parents and known values")
def test_a_sum_as_a_precision(way):
    g, *_ = graph()
    s, t = g.add("s", vmp.Gamma(2, rate=1)), g.add("t", vmp.Gamma(2, rate=1))
    return seen(g, 0, precision=(s + t, s, 2 * s * t)[way])


@follows("with @", "vmp.sum")
def test_a_long_sum(way):
    g, row, *_ = graph()
    table = np.random.default_rng(0).normal(size=(6, 400))
    if way == 1:
        return seen(g, g.data("X", table, row) @ g.add("w", vmp.Normal(np.zeros(400), sd=1)))
    if way == 2:
        w = g.add("w", vmp.Normal(0, sd=1), column := g.plate("column", 400))
        return seen(g, vmp.sum(g.data("X", table, (row, column)) * w, over=column))
    terms = [g.add(f"w{i}", vmp.Normal(0, sd=1)) for i in range(400)]
    return seen(g, reduce(add, [reduce(add, terms[i : i + 20]) for i in range(0, 400, 20)]))


@follows("Repeat its elements")
def test_a_sum_over_counts(way):
    g, row, *_ = graph(**copies(way))
    return seen(g, vmp.sum(g.add("v", vmp.Normal(0, sd=1), row), over=row), (), 2.0)


@follows("Drop the counts and repeat the elements")
def test_a_look_up_into_counts(way):
    g, row, *_ = graph(**copies(way))
    return seen(g, g.add("v", vmp.Normal(0, sd=1), row)[0], (), 2.0)


@follows("Give each label once")
def test_a_repeated_label(way):
    g, *_ = graph()
    return seen(g, g.add("v", vmp.Normal(0, sd=1), g.plate("kind", ["u", "uv"[way]]))["u"])


@follows("Give one of those", "None to mark it missing")
def test_an_unknown_state(way):
    g = vmp.FactorGraph()
    rain = g.add("rain", vmp.Table([0.8, 0.2], states=["no", "yes"]))
    g.add("wet", vmp.Table([[0.9, 0.1], [0.2, 0.8]], rain, states=["no", "yes"]), observed=("Yes", "yes", None)[way])
    return g


@follows("as an argument of its own")
def test_a_tables_parents_in_a_list(way):
    g = vmp.FactorGraph()
    parents = [g.add(name, vmp.Table([0.8, 0.2])) for name in "uv"]
    g.add("w", vmp.Table(np.full((2, 2, 2), 0.5), *(parents if way else [parents])), observed=1)
    return g


@follows("use Normal(mean, sd=sd)")
def test_an_sd_with_no_correlation(way):
    g, row, *_ = graph()
    sd = g.add("sd", vmp.HalfNormal([1.0, 1.0]))
    g.add("y", (vmp.MultivariateNormal, vmp.Normal)[way](np.zeros(2), sd=sd), row, observed=np.c_[X, Y])
    return g


@follows("Correct one of the two", "mark the count missing")
def test_a_count_with_no_exposure(way):
    g, row, a, _ = graph()
    mean = g.data("exposure", [0, 1, 1, 1, 1, 1], row) * vmp.exp(a)
    g.add("y", vmp.NegativeBinomial(mean, dispersion=2.0), row, observed=[(3, 0, np.nan)[way], 1, 4, 0, 2, 2])
    return g


@follows("Change the model with g.observe", "g.replace")
def test_assigning_to_a_node(way):
    g, _, a, _ = graph()
    seen(g, a)
    if way == 1:
        g.observe("y", X)
    elif way == 2:
        g.replace("y", vmp.Normal(a, sd=2))
    else:
        g["y"].observed = X
    return g


@follows("use g.observe")
def test_replacing_known_values(way):
    g, row, a, _ = graph()
    seen(g, a * g.data("x", X, row))
    g.observe("x", -X) if way else g.replace("x", vmp.Normal(0, sd=1))
    return g


@follows("Edit your own graph", "fit.graph.copy()")
def test_editing_a_fits_graph(way):
    g, _, a, _ = graph()
    fitted = vmp.infer(seen(g, a)).graph
    (edited := (fitted, g, fitted.copy())[way]).observe("y", X)
    return edited


@follows("Remove those too", "replace them first")
def test_removing_a_parent(way):
    g, _, a, b = graph()
    seen(g, a)
    if way == 2:
        g.replace("y", vmp.Normal(b, sd=1))
    g.remove("a", *["y"] * (way == 1))
    return g


@follows("Remove the chain", "use g.replace")
def test_removing_half_of_a_chain(way):
    g, *_ = graph()
    first = g.densities(walk(g))[0].name
    g.replace(first, vmp.Normal(1, sd=1)) if way == 2 else g.remove((first, "level")[way])
    return g


def _submodels():
    g, row, a, b = graph()
    return g, row, a, g.add("which", vmp.Bernoulli(0.5))


@follows("index the parameters by the variable, as in mean[z]")
def test_submodels_for_each_row(way):
    g, row, *_ = graph()
    z, mean = g.add("z", vmp.Bernoulli(0.5), row), g.add("mean", vmp.Normal(0, sd=1), g.plate("kind", 2))
    if way:
        return seen(g, mean[z])
    with g.when(z, 0):
        return seen(g, 0)


@follows("Give this one another name")
def test_one_name_with_two_families(way):
    g, _, _, which = _submodels()
    with g.when(which, 0):
        seen(g, g.add("v", vmp.Normal(0, sd=1)))
    with g.when(which, 1):
        return seen(g, 0, precision=g.add("vw"[way], vmp.Gamma(2, rate=1)))


@follows("Give both the same", "use another name")
def test_one_name_with_two_observations(way):
    g, row, a, which = _submodels()
    with g.when(which, 0):
        seen(g, 0)
    with g.when(which, 1):
        g.add("yyx"[way], vmp.Normal(a, sd=1), row, observed=(X, Y, X)[way])
    return g


@follows("Add both under the same g.when", "add the variable outside it")
def test_reading_a_variable_of_a_submodel(way):
    g, _, a, which = _submodels()
    with g.when(which, 0):
        v = g.add("v", vmp.Normal(0, sd=1))
        if way == 1:
            return seen(g, v)
    return seen(g, a if way else v)


@follows("Define it on variables outside g.when")
def test_a_quantity_of_one_submodel(way):
    g, _, a, which = _submodels()
    with g.when(which, 0):
        v = g.add("v", vmp.Normal(0, sd=1))
    g.define("twice", 2 * (v, a)[way])
    return vmp.infer(seen(g, a))["twice"]


@follows("Use vmp.infer")
def test_an_engine_of_submodels(way):
    g, _, a, which = _submodels()
    for state, mean in enumerate([0, a]):
        with g.when(which, state):
            seen(g, mean)
    return (vmp.Engine, vmp.infer)[way](g)


@follows("Compare it, as in z == 2")
def test_three_states_as_a_truth_value(way):
    g = vmp.FactorGraph()
    z, on = g.add("z", vmp.Categorical(np.full(3, 1 / 3))), g.add("on", vmp.Bernoulli(0.5))
    g.constrain("either", (z == 2 if way else z) | on)
    return g


@follows("Split it into shorter conditions, with a variable for each part")
def test_a_long_sum_of_truth_values(way):
    g = vmp.FactorGraph()
    bits = [g.add(f"bit {i}", vmp.Bernoulli(0.1)) for i in range(18)]
    if way:
        parts = [g.add(f"part {i}", vmp.Categorical(np.full(7, 1 / 7))) for i in range(3)]
        for i, part in enumerate(parts):
            g.constrain(f"sum {i}", reduce(add, bits[6 * i : 6 * i + 6]) == part)
    g.constrain("few", reduce(add, parts if way else bits) <= 2)
    return g


def _box(*inputs, plates=(), **options):
    return vmp.BlackBox(lambda *values: -sum(x**2 for x in values), *inputs, **options), plates


@follows("Repeat its elements")
def test_a_black_box_on_counts(way):
    g, row, *_ = graph(**copies(way))
    g.factor("box", *_box(g.add("v", vmp.Normal(0, sd=1), row), plates=row))
    return g


@follows("Pass that variable as an input of its own, and choose by it inside log_density")
def test_a_gate_in_a_black_boxs_input(way):
    g, *_ = graph()
    z, v = g.add("z", vmp.Bernoulli(0.5)), g.add("v", vmp.Normal(0, sd=1), g.plate("kind", 2))
    g.factor("box", vmp.BlackBox(lambda z, u, w: -(np.where(z, w, u) ** 2), z, v[0], v[1]) if way else _box(v[z])[0])
    return g


@follows("Pass its parts, and combine them inside log_density")
def test_a_product_as_a_black_boxs_input(way):
    g, _, a, b = graph()
    g.factor("box", vmp.BlackBox(lambda a, b: -((a * b - 2) ** 2), a, b) if way else _box(a * b)[0])
    return g


@follows("Pass its parts, and combine them inside log_density")
def test_a_multiple_of_a_positive_input(way):
    g, *_ = graph()
    s = g.add("s", vmp.Gamma(2, rate=1))
    g.factor("box", vmp.BlackBox(lambda s: -((2 * s) ** 2), s) if way else _box(2 * s)[0])
    return g


@follows("Pass it once")
def test_an_input_twice(way):
    g, *_ = graph()
    s = g.add("s", vmp.Gamma(2, rate=1))
    g.factor("box", *_box(*[s] * (2 - way)))
    return g


@follows('use "auto"', '"score"')
def test_reparameterizing_with_no_gradient(way):
    g, _, a, _ = graph()
    g.factor("box", *_box(a, method=("reparameterize", "auto", "score")[way]))
    return g


@follows('Use method="auto"')
def test_quadrature_in_many_dimensions(way):
    g, *_ = graph()
    w = g.add("w", vmp.Normal(np.zeros(6), sd=1))
    g.factor("box", vmp.BlackBox(lambda w: -(w**2).sum(-1), w, method=("quadrature", "auto")[way]))
    return g


@follows("Give grad=", "pass only what each element reads")
def test_a_wide_input_with_no_gradient(way):
    g, *_ = graph()
    w, x = g.add("w", vmp.Normal(np.zeros(41), sd=1)), np.full(41, 0.1)
    gradient = (lambda w: -2 * (w @ x)[..., None] * x) if way else None
    g.factor("box", _box(x @ w)[0] if way == 2 else vmp.BlackBox(lambda w: -((w @ x) ** 2), w, grad=gradient))
    return g


@follows("Correct grad", "leave it out")
def test_a_wrong_gradient(way):
    g, _, a, _ = graph()
    g.factor("box", *_box(a, grad=(lambda a: 2 * a, lambda a: -2 * a, None)[way]))
    return g


@follows("Return a tuple with one for each, and None for a known")
def test_too_few_gradients(way):
    g, _, a, _ = graph()
    g.factor("box", *_box(a, g.data("c", 1.0), grad=lambda a, c: (-2 * a, None)[: 1 + way]))
    return g


@follows("Sum over any other axis", "list its plate in plates=")
def test_a_log_density_of_another_shape(way):
    g, row, a, _ = graph()
    each = lambda a: -((a[..., None] - Y) ** 2)  # noqa: E731
    g.factor("box", vmp.BlackBox((lambda a: each(a).sum(-1)) if way == 1 else each, a), row if way == 2 else ())
    return g


@follows("a Gamma, Beta or Dirichlet variable for an input that is constrained")
def test_a_log_density_that_is_not_finite(way):
    g, _, a, _ = graph()
    with np.errstate(invalid="ignore"):
        g.factor("box", vmp.BlackBox(lambda x: 3 * np.log(x), g.add("s", vmp.Gamma(2, rate=1)) if way else a))
        return vmp.infer(g)
