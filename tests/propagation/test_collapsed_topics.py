"""The collapsed rule for topic models, against enumeration, a plain loop and held-out words."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import gammaln, logsumexp

import vmp
from vmp.engine.rules import counting

DOCUMENTS, WORDS = np.array([0, 1, 0, 2, 1, 0, 2, 2, 1, 3, 3, 0]), np.array([0, 3, 1, 2, 2, 0, 3, 1, 3, 0, 2, 1])
ALPHA, ETA = np.array([0.8, 1.3]), np.array([[2.5, 1.5, 0.7, 0.6], [0.6, 0.9, 1.6, 2.2]])  # no two topics are alike
TIGHT = {"tol": 1e-10, "param_tol": 1e-7, "restarts": 1}


def by_hand(documents=DOCUMENTS, words=WORDS, alpha=ALPHA, eta=ETA):
    g = vmp.FactorGraph()
    token, topic = g.plate("token", len(words)), g.plate("topic", len(eta))
    mix = g.add("mix", vmp.Dirichlet(alpha(g) if callable(alpha) else alpha), g.plate("doc", documents.max() + 1))
    topics = g.add("topics", vmp.Dirichlet(g.data("seeds", eta, topic)), topic)
    z = g.add("z", vmp.Categorical(mix[g.data("of", documents, token)]), token)
    g.add("word", vmp.Categorical(topics[z]), token, observed=words)
    return g


def tables(shares):
    return ALPHA + np.eye(4)[DOCUMENTS].T @ shares, ETA + shares.swapaxes(-1, -2) @ np.eye(4)[WORDS]


def log_beta(concentration):
    return gammaln(concentration).sum(-1) - gammaln(concentration.sum(-1))


def planted(documents, length, seed=0, topics=6, words=300, alpha=0.2):
    rng = np.random.default_rng(seed)
    truth = rng.dirichlet(np.full(words, 0.05), topics)
    chances = rng.dirichlet(np.full(topics, alpha), documents) @ truth
    return rng.multinomial(length, chances), truth, chances


def loss(fit, chances):
    """The mean KL divergence of each document's next word from the truth."""
    return (chances * np.log((chances + 1e-300) / (fit["proportions"].mean @ fit["topics"].mean))).sum(1).mean()


@pytest.fixture(scope="module")
def corpus():
    counts, truth, chances = planted(1500, 8)
    return counts, truth, chances, vmp.infer(vmp.models.lda(counts, 6))


@pytest.mark.parametrize("schedule", ["cyclic", "random", "residual", "splash", "by name", "damped"])
def test_every_schedule_reaches_the_fixed_point_of_a_plain_loop(schedule):
    shares = np.full((12, 2), 0.5)
    for n in list(range(12)) * 100:
        shares[n] = 0
        mix, topics = tables(shares)
        shares[n] = (weights := mix[DOCUMENTS[n]] * topics[:, WORDS[n]] / topics.sum(1)) / weights.sum()
    own = {"by name": lambda _: ["z", "mix", "topics"], "damped": lambda _: [vmp.schedules.Together("z", step=0.5)]}
    fit = vmp.infer(by_hand(), own.get(schedule, schedule), **TIGHT)
    assert fit.converged and "CVB0" in fit.approximation["p(word)"].form
    assert_allclose(fit["z"].probs, shares, atol=1e-6)
    assert_allclose(fit["mix"].params["concentration"], tables(shares)[0], atol=1e-6)
    assert_allclose(fit["topics"].params["concentration"], tables(shares)[1], atol=1e-6)


def test_it_is_nearer_the_exact_posterior_than_mean_field():
    states = np.eye(2)[list(itertools.product([0, 1], repeat=12))]
    mix, topics = tables(states)
    logs = (log_beta(mix) - log_beta(ALPHA)).sum(1) + (log_beta(topics) - log_beta(ETA)).sum(1)
    evidence = logsumexp(logs)
    exact = np.einsum("s,snk->nk", np.exp(logs - evidence), states)
    fit, textbook = vmp.infer(by_hand()), vmp.infer(by_hand(), q="mean-field")
    assert not textbook.approximation.rules and not vmp.infer(by_hand(), rule="vmp").approximation.rules
    assert np.abs(fit["z"].probs - exact).max() < 0.5 * np.abs(textbook["z"].probs - exact).max()
    assert abs(fit.log_evidence - evidence) < 0.5 * (evidence - textbook.elbo)

    shares = fit["z"].probs  # the ELBO of these, with the best Dirichlets
    mix, topics = tables(shares)
    bound = (log_beta(mix) - log_beta(ALPHA)).sum() + (log_beta(topics) - log_beta(ETA)).sum()
    assert fit.elbo == pytest.approx(bound - (shares * np.log(shares)).sum()) and fit.elbo < evidence
    engine = fit.resume()
    assert sum(engine.elbo_terms().values()) == pytest.approx(fit.elbo)
    assert_allclose(engine.message("p(word)", "topics")["log"], topics - ETA)
    assert_allclose(engine.message("p(z)", "mix")["log"] + engine.message("p(mix)", "mix")["log"] + 1, mix)
    assert vmp.infer(by_hand(), q="mean-field", rule="bp").log_evidence == pytest.approx(fit.log_evidence)


@pytest.mark.parametrize("length", [6, 600], ids=["stored gate", "large gate"])
def test_documents_by_positions_are_the_same_model(length):
    words = np.random.default_rng(0).integers(4, size=(30, length))
    g = vmp.FactorGraph()
    doc, position, topic = g.plate("doc", 30), g.plate("position", length), g.plate("topic", 2)
    topics = g.add("topics", vmp.Dirichlet(g.data("seeds", 100 * ETA, topic)), topic)
    z = g.add("z", vmp.Categorical(g.add("mix", vmp.Dirichlet(10 * ALPHA), doc)), (doc, position))
    g.add("word", vmp.Categorical(topics[z]), (doc, position), observed=words)
    flat = by_hand(np.repeat(np.arange(30), length), words.ravel(), 10 * ALPHA, 100 * ETA)
    one, other = vmp.infer(g, **TIGHT), vmp.infer(flat, **TIGHT)
    assert one.approximation.rules and one.elbo == pytest.approx(other.elbo)
    assert_allclose(one["mix"].mean, other["mix"].mean, atol=1e-5)


def test_short_documents_are_predicted_better_than_by_mean_field(corpus):
    counts, truth, chances, fit = corpus
    assert fit.converged and np.corrcoef(truth, fit["topics"].mean)[:6, 6:].max(1).min() > 0.97
    assert loss(fit, chances) < 0.95 * loss(vmp.infer(vmp.models.lda(counts, 6), q="mean-field", restarts=1), chances)
    assert_allclose(fit["proportions"].params["concentration"].sum(1), 8 + fit["alpha"].mean.sum())
    assert fit.elbo < fit.log_evidence < 0


@pytest.mark.parametrize("alpha", [0.05, 0.6])
def test_a_concentration_is_learned_unless_it_is_given(alpha):
    counts = planted(1500, 12, alpha=alpha)[0]
    fit = vmp.infer(vmp.models.lda(counts, 6))
    assert 1 / 1.6 < fit["alpha"].mean.mean() / alpha < 1.6 and 0.015 < fit["eta"].mean < 0.15
    given = vmp.infer(vmp.models.lda(counts[:200], 6, alpha=alpha))
    assert "alpha" not in given and "eta" in given
    assert_allclose(given["proportions"].params["concentration"].sum(1), 12 + 6 * alpha)

    documents, words = (np.repeat(x, counts[counts > 0]) for x in counts.nonzero())
    shared = by_hand(documents, words, lambda g: g.add("a", vmp.Gamma(1, rate=1)) * np.ones(6), np.full((6, 300), 0.05))
    assert 1 / 1.6 < vmp.infer(shared)["a"].mean / alpha < 1.6


def test_a_corpus_too_large_to_store_its_shares_does_as_well(corpus, monkeypatch):
    from vmp.kernels.assignments import collapsed

    counts, _, chances, stored = corpus
    monkeypatch.setattr(counting, "STORED", 0)
    monkeypatch.setattr(collapsed, "_PART", 2**12)
    one, two = (vmp.infer(vmp.models.lda(counts, 6), threads=threads) for threads in (1, 2))
    assert np.array_equal(one["topics"].mean, two["topics"].mean)
    assert one.converged and loss(one, chances) < 1.03 * loss(stored, chances)
    assert one.log_evidence == pytest.approx(stored.log_evidence, rel=0.01)


def test_new_documents_agree_with_sampling(corpus):
    fit, new = corpus[3], planted(1500, 8)[0][:20]
    mixes = np.random.default_rng(0).dirichlet(fit["alpha"].mean, 50_000)
    logs = np.log(mixes @ fit["topics"].mean) @ new.T
    scores = logsumexp(logs, 0) - np.log(len(mixes))
    assert np.abs(fit.score(vmp.models.lda_data(new)) - scores).mean() < 0.3
    exact = np.exp(logs - logsumexp(logs, 0)).T @ mixes
    assert np.abs(fit.predict("proportions", vmp.models.lda_data(new)).mean - exact).max(1).mean() < 0.03


def test_a_fit_is_saved_resumed_and_drawn(corpus, tmp_path):
    counts, _, chances, fit = corpus
    new = vmp.models.lda_data(counts[:5])
    fit.save(tmp_path / "whole.vmp"), fit.save(tmp_path / "bare.vmp", data=False)
    whole, bare = vmp.load(tmp_path / "whole.vmp"), vmp.load(tmp_path / "bare.vmp")
    for other in whole, bare, pickle.loads(pickle.dumps(fit)):
        assert (other.elbo, other.log_evidence) == (fit.elbo, fit.log_evidence)
        assert_allclose(other.score(new), fit.score(new))
    assert_allclose(whole["z"].probs, fit["z"].probs)
    assert whole.resume().elbo() == pytest.approx(fit.elbo)
    for init in fit, whole, {"topics": fit["topics"].mean}:
        again = vmp.infer(vmp.models.lda(counts, 6), init=init, seed=5)
        assert np.abs(again["topics"].mean - fit["topics"].mean).sum(1).max() < 0.05
    assert "alpha" in str(fit.draw()) + fit.draw()._repr_svg_() and "alpha" in str(fit.summary())


def test_new_observations_give_what_a_new_graph_does():
    g, other = by_hand(), WORDS[::-1].copy()
    for words in WORDS, other:
        g.observe("word", words)
        fit = vmp.infer(g, **TIGHT)
    assert_allclose(fit["topics"].mean, vmp.infer(by_hand(words=other), **TIGHT)["topics"].mean, atol=1e-6)

    g = vmp.models.lda(planted(40, 20)[0], 3)
    expected = vmp.infer(g)
    g.observe("word", g["word"].observed)
    for _ in range(2):
        assert_allclose(vmp.infer(g)["alpha"].mean, expected["alpha"].mean)


def test_minibatches_say_that_they_left_it_out():
    graph = vmp.models.lda(sparse.csr_array(planted(200, 20)[0]), 3)
    fit = vmp.infer_stochastic(graph, over="documents", batch_size=100)
    assert "alpha" not in fit and fit.approximation["p(word)"].form == "VMP"
    assert "collapsed" in fit.approximation["p(word)"].reason


def test_a_concentration_that_rounding_would_hide_keeps_the_textbook_rule():
    fit = vmp.infer(vmp.models.lda(planted(20, 10)[0], 2, alpha=1e-200), restarts=1)
    assert fit.approximation["p(word)"].form == "VMP" and fit.elbo < 0


def test_a_model_with_more_in_it_keeps_the_textbook_rule():
    g = vmp.models.lda(planted(20, 10)[0], 2)
    g.add("label", vmp.Categorical(g["proportions"]), "documents", observed=np.arange(20) % 2)
    fit = vmp.infer(g, restarts=1)
    assert fit.approximation["p(word)"].form == "VMP" and "alpha" not in fit
    assert "serves only a plain topic model" in fit.approximation["p(word)"].reason


def test_an_unread_documents_words_follow_the_learned_prior():
    counts, *_ = planted(60, 30)
    fit, new = vmp.infer(vmp.models.lda(counts, 6)), vmp.models.lda_data(counts[:2])
    del new["word"]
    alpha = fit.sample(20_000, "alpha", seed=0)
    expected = (alpha / alpha.sum(1, keepdims=True)).mean(0) @ fit["topics"].mean
    assert_allclose(fit.predict("word", new).probs[[0, -1]], [expected] * 2, rtol=0.02)
