"""Latent Dirichlet allocation, against scikit-learn and gensim."""

import resource
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer

import vmp

from .datasets import corpus
from .harness import Call, Row, in_turn, peak_megabytes, plain_fit, seconds, sweep_seconds

PATIENCE = 4.0  # seconds that a peer is given to match our perplexity


def _one_pass(topics):
    return LatentDirichletAllocation(topics, max_doc_update_iter=1, max_iter=1, random_state=0)


def _sweep(documents, words, topics, length):
    counts = corpus(documents, words, topics, length)
    graph, peer = vmp.models.lda(counts, topics), _one_pass(topics).fit(counts)
    # Its private step, since `fit` would add the start and a perplexity to the peer's time.
    peer_sweep = Call(lambda: peer._em_step(counts, total_samples=documents, batch_update=True))
    times = in_turn(lambda: sweep_seconds(graph, 4, q="mean-field"), peer_sweep, repeats=2)

    # The peer forgets the documents between passes, so the paths differ. From our posterior, it finds our ELBO.
    engine = vmp.Engine(graph, q="mean-field")
    engine.update("z")
    peer.components_, proportions = (engine.posterior()[x].params["concentration"] for x in ("topics", "proportions"))
    np.testing.assert_allclose(engine.elbo(), peer._approx_bound(counts, proportions, sub_sampling=False), rtol=1e-9)
    return Row(f"LDA sweep, {counts.nnz:,} nonzeros, K {topics}", "scikit-learn", *times, 8, 15)


def case_sweep():
    yield _sweep(10_000, 10_000, 50, 100)


def case_sweep_other_shape():
    yield _sweep(3_000, 20_000, 20, 200)


def case_memory():
    counts = corpus(10_000, 10_000, 50, 100)
    plain_fit(vmp.models.lda(counts[:2000], 50), 1)  # loads the compiled kernels
    ours = peak_megabytes(lambda: plain_fit(vmp.models.lda(counts, 50), 3))
    theirs = peak_megabytes(lambda: _one_pass(50).fit(counts))
    yield Row(f"LDA peak memory, {counts.nnz:,} nonzeros, K 50", "scikit-learn", ours, theirs, 1, unit="MB")


def case_ten_million_tokens():
    fit = plain_fit(vmp.models.lda(corpus(50_000, 50_000, 100, 200), 100), 3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    note = f"The whole process, with its data. A sweep takes {np.diff(fit.history.seconds)[-1]:.1f} s."
    yield Row("LDA peak memory, 10 million tokens, 50,000 words, K 100", "limit", peak, 2000, 1, note=note, unit="MB")


def _wikipedia():
    """Each article's tokens, split at random into nine tenths to fit and a tenth to score."""
    from gensim.test.utils import datapath

    lines = Path(datapath("head500.noblanks.cor")).read_text(encoding="utf-8").splitlines()
    counts = sparse.csr_array(CountVectorizer(min_df=5, max_df=0.5).fit_transform(lines))
    unseen = counts.copy()
    unseen.data = np.random.default_rng(0).binomial(counts.data, 0.1)
    return counts - unseen, unseen.tocoo()


def _perplexity(unseen, proportions, topics):
    proportions, topics = (table / table.sum(1, keepdims=True) for table in (proportions, topics))
    chances = np.einsum("nk,kn->n", proportions[unseen.row], topics[:, unseen.col])
    return np.exp(-(unseen.data @ np.log(chances)) / unseen.data.sum())


def _gensim(counts, topics):
    """Yields the time of each pass, and the estimates after it."""
    from gensim.matutils import Sparse2Corpus
    from gensim.models import LdaModel

    documents = list(Sparse2Corpus(counts, documents_columns=False))
    model = LdaModel(
        num_topics=topics, id2word=dict(enumerate(range(counts.shape[1]))), eval_every=None, random_state=0
    )
    while True:
        yield seconds(lambda: model.update(documents)), model.inference(documents)[0], model.get_topics()


def case_default_call():
    """The race with tomotopy is among the real data's."""
    counts, unseen = _wikipedia()
    work = f"LDA of {counts.sum():,} tokens of Wikipedia, K 20, default call"
    call = Call(lambda: vmp.infer(vmp.models.lda(counts, 20)))
    peer = Call(lambda: LatentDirichletAllocation(20, random_state=0).fit(counts))
    ours, theirs = in_turn(call, peer, repeats=1)
    score = _perplexity(unseen, call.result["proportions"].mean, call.result["topics"].mean)
    other = _perplexity(unseen, peer.result.transform(counts), peer.result.components_)
    note = f"Held-out perplexity {score:,.0f} against {other:,.0f}."
    yield Row(work, "scikit-learn", ours, theirs, 5, 20, note, as_good=score <= other)

    steps, theirs, other = _gensim(counts, 20), 0.0, np.inf
    while theirs < PATIENCE and other > score:
        spent, *estimates = next(steps)
        theirs, other = theirs + spent, _perplexity(unseen, *estimates)
    note = f"{'Its time to' if other <= score else 'It did not'} match our perplexity of {score:,.0f}."
    yield Row(work, "gensim", ours, theirs, goal=2, note=note, peer_finished=other <= score)
