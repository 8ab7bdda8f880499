"""Latent Dirichlet allocation."""

from typing import Any

import numpy as np
from scipy import sparse

from ..errors import DataError
from ..factors import Categorical, Dirichlet
from ..graph.data.labels import Labels
from ..graph.data.new_data import Codes
from ..graph.data.partitions import nonzeros, on_all_rows
from ..graph.data.tables import Table, is_dask
from ..graph.factor_graph import FactorGraph
from ..graph.plates import Plate
from .inputs import count_table, require_size
from .priors import Priors, with_priors


def lda(
    counts: Any, topics: int = 10, *, alpha: float | None = None, eta: float | None = None, priors: Priors = None
) -> FactorGraph:
    """Latent Dirichlet allocation (Blei, Ng and Jordan, 2003).

    Parameters
    ----------
    counts : (documents, words)
        Usually a SciPy sparse matrix. A Dask frame or array, dense or of sparse chunks, stays lazy. The cost
        follows the nonzeros.
    topics
        Their number.
    alpha, eta
        The prior concentrations of `proportions` and of `topics`. By default `vmp.infer` learns them, as the variables
        `alpha` (topics,) and `eta` of the fit. Where it takes the textbook rule, both default to 1 / topics.
    priors : dict, optional
        From a variable's name to a distribution, in place of the default.

    Returns
    -------
    FactorGraph
        With `proportions` (documents, topics) and `topics` (topics, words). New documents go in through `lda_data`.

    Examples
    --------
    >>> counts = [[9, 8, 0, 0], [7, 9, 0, 0], [0, 0, 9, 8], [0, 0, 8, 9]]
    >>> fit = vmp.infer(vmp.models.lda(counts, topics=2))
    >>> fit["topics"].mean.shape
    (2, 4)
    """
    require_size("topics", topics)
    if is_dask(counts) and counts.ndim == 2:
        size, (rows, columns, values) = nonzeros(counts, lambda part: _nonzeros(part)[0])
        names = getattr(counts, "columns", None)
        blank = Table(np.zeros((1, counts.shape[1])), () if names is None else (None, Labels.of(names)))
        tokens = {"token": Plate(len(values), values), "document": rows, "word": columns}
        return on_all_rows(lda(blank, topics, alpha=alpha, eta=eta, priors=priors), "documents", Plate(size), tokens)
    entries, counts = _nonzeros(counts)
    g = FactorGraph()
    documents, topic = g.plate("documents", counts.elements(0)), g.plate("topic", topics)
    token = g.plate("token", entries.nnz, counts=entries.data)  # a word's repeats in one document are one element
    document = g.data("document", documents.index[entries.row], plates=token)

    proportions = g.add("proportions", _prior(alpha, topics, topics, "alpha", (topics,)), plates=documents)
    words = g.add("topics", _prior(eta, entries.shape[1], topics, "eta", ()), plates=topic)
    z = g.add("z", Categorical(proportions[document]), plates=token)
    word = g.add("word", Categorical(words[z]), plates=token, observed=entries.col)
    if (vocabulary := counts.labels(1)) is not None:
        word.columns = words.columns = tuple(vocabulary.values.tolist())
    return with_priors(g, priors)


def _prior(value: float | None, size: int, topics: int, name: str, shape: tuple[int, ...]) -> Dirichlet:
    prior = Dirichlet(np.full(size, 1 / topics if value is None else value))
    if value is None:
        prior.learned_as = name, shape
    return prior


def lda_data(counts: Any) -> dict[str, Any]:
    """New documents, as the data that an `lda` fit predicts or scores.

    Parameters
    ----------
    counts : (documents, words)
        Named columns are matched to the fitted words, and may be only some of them.

    Returns
    -------
    dict
        For `fit.predict`, `fit.score` or `Stream.update`.

    Examples
    --------
    >>> counts = [[9, 8, 0, 0], [7, 9, 0, 0], [0, 0, 9, 8], [0, 0, 8, 9]]
    >>> fit = vmp.infer(vmp.models.lda(counts, topics=2))
    >>> fit.predict("proportions", vmp.models.lda_data([[5, 5, 0, 0]])).mean.shape
    (1, 2)
    """
    entries, counts = _nonzeros(counts)
    documents = Plate(len(counts)).changed(table_index=counts.labels(0))  # they are new, whatever they are called
    token, word = Plate(entries.nnz, counts=entries.data), Codes.among(entries.col, counts.labels(1))
    return {"documents": documents, "token": token, "document": entries.row, "word": word}


def _nonzeros(counts: Any) -> tuple[Any, Table]:
    counts = count_table("counts", counts, ("documents", "word"))
    entries = sparse.csr_array(counts.values).tocoo()
    if (bad := np.flatnonzero(~np.isfinite(entries.data) | (entries.data < 0))).size:
        position = int(entries.row[bad[0]]), int(entries.col[bad[0]])
        raise DataError(
            f"'counts': {entries.data[bad[0]]} at position {position} is not a count. Give 0 for no tokens."
        )
    return entries, counts
