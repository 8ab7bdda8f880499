"""The topics of 300 Australian news stories.

The Lee corpus (M. Lee, B. Pincombe and M. Welsh, 2005) comes with gensim. Needs gensim and scikit-learn.
"""

from pathlib import Path

import numpy as np
from gensim.test.utils import datapath
from sklearn.feature_extraction.text import CountVectorizer

import vmp

stories = Path(datapath("lee_background.cor")).read_text(encoding="utf-8").splitlines()
vectorizer = CountVectorizer(stop_words="english", min_df=3, max_df=0.3, token_pattern="[a-z]{3,}")
counts = vectorizer.fit_transform(stories)
vocabulary = vectorizer.get_feature_names_out()

fit = vmp.infer(vmp.models.lda(counts, topics=8))

print(f"{counts.sum():,} tokens, {len(vocabulary):,} words, ELBO per token {fit.elbo / counts.sum():.3f}")
shares, topics = fit["proportions"].mean.mean(0), fit["topics"].mean
for k in np.argsort(-shares):
    print(f"{shares[k]:4.0%}", *vocabulary[np.argsort(-topics[k])[:9]])
