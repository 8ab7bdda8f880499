"""New groups, documents and rows with variables of their own; and how often intervals hold held-out values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import vmp
from vmp.engine import local
from vmp.engine.shortcuts.lda import Admixture


def coverage(prediction, truth, where=...):
    lower, upper = prediction.interval(0.95)
    return ((lower <= truth) & (truth <= upper))[where]


def assert_covers(hits):
    assert 0.93 <= np.concatenate([np.ravel(x) for x in hits]).mean() <= 0.97


def test_regression_coverage_with_few_rows():
    rng, hits = np.random.default_rng(0), []
    for _ in range(100):
        X = rng.normal(size=(65, 5))
        y = X @ rng.normal(size=5) + rng.normal(size=65) / np.sqrt(rng.gamma(2, 0.5))
        g = vmp.FactorGraph()
        row, w = g.plate("row", 15), g.add("w", vmp.Normal(np.zeros(5), sd=1))
        noise = g.add("noise", vmp.Gamma(2, rate=2))
        g.add("y", vmp.Normal(g.data("X", X[:15], row) @ w, precision=noise), plates=row, observed=y[:15])
        hits.append(coverage(vmp.infer(g).predict("y", {"X": X[15:]}), y[15:]))
    assert_covers(hits)


def test_pca_imputation_coverage():
    rng = np.random.default_rng(1)
    truth = rng.normal(size=(800, 3)) @ rng.normal(size=(3, 15)) + 0.5 * rng.normal(size=(800, 15)) + 10
    hidden = rng.random(truth.shape) < 0.3
    X = np.where(hidden, np.nan, truth)
    fit = vmp.infer(vmp.models.pca(X[:400], 4), restarts=1)
    assert_covers([coverage(fit.predict("x"), truth[:400], hidden[:400])])
    new = fit.predict("x", {"x": X[400:]})
    assert_covers([coverage(new, truth[400:], hidden[400:])])
    assert np.std((new.mean - truth[400:])[hidden[400:]]) < 0.65  # the noise alone has sd 0.5


def mixed_model(y, who, groups, noise=None, spread=None, joint=False):
    g = vmp.FactorGraph()
    row, group = g.plate("row", len(y)), g.plate("group", groups)
    noise = g.add("noise", vmp.Gamma(1, rate=1)) if noise is None else noise
    spread = g.add("spread", vmp.Gamma(1, rate=1)) if spread is None else spread
    mean, u = g.add("mean", vmp.Normal(0, sd=10)), g.add("u", vmp.Normal(0, precision=spread), plates=group)
    g.add("y", vmp.Normal(mean + u[g.data("who", who, row)], precision=noise), plates=row, observed=y)
    if joint:
        g.joint(mean, u)
    return vmp.infer(g, q="mean-field")


@pytest.mark.parametrize("joint", [False, True])
def test_mixed_model_coverage(joint):
    rng, who = np.random.default_rng(2), np.repeat(np.arange(40), 4)
    fitted, unseen, glimpsed = [], [], []
    for _ in range(25):
        effects = 5 + 2 * rng.normal(size=(2, 40))
        y, again = effects[0, who] + rng.normal(size=(2, 160))
        fit, others = mixed_model(y, who, 40, joint=joint), effects[1, who] + rng.normal(size=160)
        fitted.append(coverage(fit.predict("y", {"who": who}), again))
        new = {"group": vmp.Plate(40), "who": who}
        strangers = fit.predict("y", {"group": vmp.Plate(160), "who": np.arange(160)}, draws=1000)
        unseen.append(coverage(strangers, 5 + 2 * rng.normal(size=160) + rng.normal(size=160)))
        hidden = np.arange(160) % 4 > 0
        glimpsed.append(coverage(fit.predict("y", new | {"y": np.where(hidden, np.nan, others)}), others, hidden))
    for hits in (fitted, unseen, glimpsed):
        assert_covers(hits)


def test_joint_gaussians_keep_their_covariance():
    who, y = np.array([0, 0, 1, 2, 2, 2]), np.array([1.0, 2, 5, -1, 0, 0.5])
    fit = mixed_model(y, np.array(list("abc"))[who], list("abc"), noise=2.0, spread=0.25, joint=True)
    design = np.c_[np.ones(3), np.eye(3)]
    cov = np.linalg.inv(np.diag([0.01, 0.25, 0.25, 0.25]) + 2 * design[who].T @ design[who])
    mean = 2 * cov @ design[who].T @ y
    prediction = fit.predict("y", {"who": ["a", "b", "c"]})
    assert_allclose([prediction.mean, prediction.var], [design @ mean, np.diag(design @ cov @ design.T) + 0.5])
    stranger = fit.predict("y", {"group": vmp.Plate(["z"]), "who": ["z"]})
    assert_allclose([stranger.mean[0], stranger.var[0]], [mean[0], cov[0, 0] + 4 + 0.5])
    with pytest.raises(vmp.DataError, match="'d'.*not a label"):
        fit.predict("y", {"who": ["d"]})


def test_score_of_new_groups_is_a_close_lower_bound():
    rng, who = np.random.default_rng(3), np.repeat(np.arange(300), 3)
    fit = mixed_model(2 * rng.normal(size=300)[who] + rng.normal(size=900), who, 300, noise=1.5, spread=0.25)
    data = {"group": vmp.Plate(2), "who": [1, 0, 1, 1, 0], "y": np.array([1.0, -3, 2, 0.5, -2])}
    mean, shared = fit["mean"].mean, 4 + fit["mean"].var
    parts = data["y"][[1, 4]], data["y"][[0, 2, 3]]
    exact = [stats.multivariate_normal(np.full(len(y), mean), shared + np.eye(len(y)) / 1.5).logpdf(y) for y in parts]
    assert (fit.score(data) <= exact).all()
    assert_allclose(fit.score(data), exact, atol=0.005)
    assert_allclose(fit.score(data, over="row"), stats.norm(mean, np.sqrt(shared + 1 / 1.5)).logpdf(data["y"]))


@pytest.fixture(scope="module")
def topics():
    rng = np.random.default_rng(4)
    words = rng.dirichlet(np.full(60, 0.1), 4)
    counts = np.array([rng.multinomial(150, mix @ words) for mix in rng.dirichlet(np.full(4, 0.3), 90)])
    return vmp.infer(vmp.models.lda(counts[:80], 4), q="mean-field", restarts=1), counts


def test_one_document_scores_as_many_copies_do(topics):
    fit, counts = topics
    one = fit.score(vmp.models.lda_data(counts[85:86]))
    assert one.shape == (1,)
    for copies in (100, 400):  # the larger batch never stores its tokens' topics
        assert_allclose(fit.score(vmp.models.lda_data(np.tile(counts[85], (copies, 1)))), one[0], rtol=1e-9)
    assert_allclose(fit.score(vmp.models.lda_data(counts[80:]))[5], one[0], rtol=1e-6)
    mixes = np.random.default_rng(0).dirichlet(np.full(4, 0.25), 200_000)
    logs = np.log(mixes @ fit["topics"].mean) @ counts[85]
    assert 0 < logs.max() + np.log(np.exp(logs - logs.max()).mean()) - one[0] < 0.05 * 150


def test_the_kernel_for_groups_agrees_with_plain_sweeps(topics, monkeypatch):
    fit, counts = topics
    data = vmp.models.lda_data(counts[80:])
    shuffled = np.random.default_rng(0).permutation(len(data["word"]))
    data |= {name: data[name][shuffled] for name in ("word", "document")}
    data["token"] = vmp.Plate(len(shuffled), data["token"].counts[shuffled])
    fast = fit.predict("proportions", data).mean, fit.score(data)
    monkeypatch.setattr(Admixture, "among", lambda *_: None)
    fit = vmp.Engine(fit.graph, init=fit, q="mean-field").posterior()  # which has kept nothing
    assert_allclose(fit.predict("proportions", data).mean, fast[0], atol=1e-4)
    assert_allclose(fit.score(data), fast[1], rtol=1e-8)


def test_new_documents_get_their_own_topics(topics):
    fit, counts = topics
    order = np.arange(80)[::-1]
    again = fit.predict("proportions", vmp.models.lda_data(counts[order]))
    assert np.median(np.abs(again.mean - fit["proportions"].mean[order]).max(1)) < 1e-3
    words = fit.predict("word", {"document": [7, 3]})  # two more tokens of fitted documents
    assert_allclose(words.probs, fit["proportions"].mean[[7, 3]] @ fit["topics"].mean)


def test_latent_classes_are_summed_out_over_the_answers_given():
    rng = np.random.default_rng(5)
    answers = rng.random((200, 4)) < np.where(rng.random((200, 1)) < 0.4, 0.9, 0.2)
    fit = vmp.infer(vmp.models.latent_class(answers.astype(int), 2))
    profile = fit["profile"].mean
    joint = fit["weights"].mean * profile[:, 0, 1] * profile[:, 1, 0] * profile[:, 3, 1]
    data = {"answer": [[1, 0, np.nan, 1]]}
    assert_allclose(fit.score(data), [np.log(joint.sum())])
    assert_allclose(fit.predict("z", data).probs, [joint / joint.sum()])
    assert_allclose(fit.predict("answer", data).probs[0, 2], joint @ profile[:, 2] / joint.sum())


def test_a_missing_covariate_is_inferred_from_its_child():
    g = vmp.FactorGraph()
    row = g.plate("row", 2)
    x = g.add("x", vmp.Normal(1, sd=2), plates=row, observed=[0.5, np.nan])
    g.add("y", vmp.Normal(3 * x, sd=1), plates=row, observed=[1.0, 9.0])
    fit, precision = vmp.infer(g), 9.25
    for prediction in (fit.predict("x"), fit.predict("x", {"x": [0.5, np.nan], "y": [0, 9.0]})):
        assert_allclose([prediction.mean, prediction.var], [[0.5, 27.25 / precision], [0, 1 / precision]])
    assert_allclose(fit.predict("x", {"x": [7.0], "y": [9.0]}).mean, [27.25 / precision])
    assert_allclose(fit.predict("x", {"y": [9.0]}).mean, [27.25 / precision])
    assert_allclose(fit.score({"y": [9.0]}), [stats.norm(3, np.sqrt(37)).logpdf(9)])
    blind = fit.predict("y", {"x": [2, np.nan]})
    assert_allclose([blind.mean, blind.var], [[6, 3], [1, 37]], rtol=0.03)


def test_a_fit_saved_without_its_data_predicts(tmp_path, topics):
    fit, counts = topics
    fit.save(tmp_path / "fit.vmp", data=False)
    data = vmp.models.lda_data(counts[80:])
    assert_allclose(vmp.load(tmp_path / "fit.vmp").score(data), fit.score(data))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: fit.predict("nothing"), vmp.ModelError, "not a variable"),
        (lambda fit: fit.predict("y", np.zeros(3)), vmp.DataError, "maps names"),
        (lambda fit: fit.predict("y", {"whom": [0]}), vmp.DataError, "'whom'"),
        (lambda fit: fit.predict("y", {"row": vmp.Plate(2)}), vmp.DataError, "needs values for 'who'"),
        (lambda fit: fit.predict("y", {"row": 2}), vmp.DataError, "vmp.Plate"),
        (lambda fit: fit.predict("y", {"group": vmp.Plate(2)}), vmp.DataError, "look-up 'who'"),
        (lambda fit: fit.predict("y", {"who": [0], "mean": 3.0}), vmp.DataError, "was fitted"),
        (lambda fit: fit.score({"who": [0, 1], "y": [[1.0], [2.0]]}), vmp.DataError, "shape"),
        (lambda fit: fit.score({"who": [0, 1], "y": [1.0]}), vmp.DataError, "shape"),
        (lambda fit: fit.score({"who": [0], "y": [np.inf]}), vmp.DataError, "not finite"),
        (lambda fit: fit.score({"who": [0]}), vmp.DataError, "no variable to score"),
        (lambda fit: fit.score({"who": [0], "y": [1.0]}, over="y"), vmp.ModelError, "must name a plate"),
        (lambda fit: fit.forecast("y", 3), vmp.ModelError, "fit.predict"),
        (lambda fit: fit.predict("y").log_density([1.0, 2.0]), vmp.DataError, "shape"),
    ],
)
def test_faults(call, error, message):
    with pytest.raises(error, match=message):
        call(mixed_model([1.0, 2.0, 4.0], [0, 1, 1], 2, noise=1.0, spread=1.0))


def test_no_rows():
    fit = mixed_model([1.0, 2.0, 4.0], [0, 1, 1], 2)
    none = {"who": np.zeros(0, dtype=int), "y": np.zeros(0)}
    assert fit.score(none).shape == fit.predict("y", none).interval()[0].shape == (0,)


@pytest.mark.parametrize("q", ["auto", "mean-field"])
def test_a_black_box_scores_as_the_factor_that_it_restates(q):
    rng, who = np.random.default_rng(6), np.repeat(np.arange(20), 3)
    y = rng.normal(size=20)[who] + rng.normal(size=60)
    g = vmp.FactorGraph()
    row, group = g.plate("row", 60), g.plate("group", 20)
    mean, u = g.add("mean", vmp.Normal(0, sd=10)), g.add("u", vmp.Normal(0, sd=1), plates=group)
    inputs = mean + u[g.data("who", who, row)], g.data("y", y, row)
    g.factor("likelihood", vmp.BlackBox(lambda m, y: -0.5 * ((y - m) ** 2 + np.log(2 * np.pi)), *inputs), plates=row)
    g.joint(mean, u)
    fit, plain = (vmp.infer(x, q=q) for x in (g, mixed_model(y, who, 20, noise=1.0, spread=1.0, joint=True).graph))
    data = {"who": [0, 1, 1], "y": [0.5, -1.0, 2.0]}
    assert_allclose(fit.score(data), plain.score(data), atol=0.02)
    data["group"] = vmp.Plate(2)
    assert_allclose(fit.score(data), plain.score(data), atol=0.02)
    assert_allclose(fit.predict("u", data).mean, plain.predict("u", data).mean, atol=0.01)


def test_a_large_batch_of_gated_rows_scores_as_a_small_one():
    rng, g = np.random.default_rng(7), vmp.FactorGraph()
    row, group, k = g.plate("row", 4), g.plate("group", 2), g.plate("k", 2)
    shares = g.add("shares", vmp.Dirichlet([0.7, 1.5]), plates=group)
    z = g.add("z", vmp.Categorical(shares[g.data("who", [0, 0, 1, 1], row)]), plates=row)
    mean = g.add("mean", vmp.Normal(g.data("guess", [-2, 2], k), sd=0.5), plates=k)
    g.add("y", vmp.Normal(mean[z], sd=1.3), plates=row, observed=[-2.0, -1, 3, -2])
    fit, y = vmp.infer(g), rng.normal(size=20_000) * 2
    few, many = (fit.score({"group": vmp.Plate(n // 5), "who": np.arange(n) // 5, "y": y[:n]}) for n in (20, 20_000))
    assert_allclose(many[:4], few, rtol=1e-7)


def test_rows_that_stop_one_by_one_agree_with_plain_sweeps(monkeypatch):
    rng = np.random.default_rng(8)
    counts = rng.poisson(rng.gamma(0.5, 2, (60, 3)) @ rng.gamma(0.5, 2, (3, 12)))
    fit = vmp.infer(vmp.models.poisson_factorization(counts[:40], 3), restarts=1, q="mean-field")  # so scores are ELBOs
    data = {"count": counts[40:]}
    scores, rows = fit.score(data), fit.predict("scores", data)
    assert fit.score({"count": counts[:0]}).shape == (0,)
    monkeypatch.setattr(local, "_by_rows", local._by_sweeps)
    assert_allclose(fit.score(data), scores, atol=1e-5)
    assert_allclose(fit.predict("scores", data).mean / rows.sd, rows.mean / rows.sd, atol=0.01)
