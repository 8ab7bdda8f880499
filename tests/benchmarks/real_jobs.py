"""For each ready-made model: our call, the rival's, and one function that scores both on held-out rows.

A score is the log density at the fitted parameters, which for vmp are posterior means.
"""

from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO

import numpy as np
import pandas as pd
from scipy import special, stats

import vmp

from .harness import Call
from .real_race import Side, no_worse, race, split


def _ours(build, read):
    return Side("vmp", lambda: vmp.infer(build()), read)


def _means(*names):
    return lambda fit: [fit[name].mean for name in names]


def _size(table):
    return f"{len(table):,}" + (f" × {table.shape[1]}" if table.ndim > 1 else "")


def _gaussians(X, means, precisions):
    """Log densities (rows, components)."""
    roots = np.linalg.cholesky(precisions)
    squares = np.square((X - means[:, None]) @ roots).sum(-1).T
    return np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(1) - (squares + X.shape[1] * np.log(2 * np.pi)) / 2


def mixture(name, table, components):
    from sklearn.mixture import GaussianMixture

    X, unseen = split(table.astype(float))

    def score(weights, means, precisions):
        return special.logsumexp(_gaussians(unseen.to_numpy(), means, precisions), axis=1, b=weights)

    ours = _ours(lambda: vmp.models.gaussian_mixture(X, components), _means("weights", "mean", "precision"))
    rival = Side(
        "scikit-learn",
        lambda starts: GaussianMixture(components, n_init=starts, random_state=0).fit(X),
        lambda model: (model.weights_, model.means_, model.precisions_),
    )
    return race(f"Mixture, {name}, {_size(X)}, K {components}", ours, rival, score, restarts=True)


def hmm(name, series, states):
    from hmmlearn.hmm import GaussianHMM

    whole = np.asarray(series, float).reshape(len(series), -1)
    X = whole[: int(0.8 * len(whole))]

    def score(chances, transition, means, precisions):
        """Each later step given all before it, by the forward recursion."""
        scores = []
        for emitted in _gaussians(whole, means, precisions):
            scores.append(special.logsumexp(emitted, b=chances + 1e-300))
            chances = np.exp(emitted - scores[-1] + np.log(chances + 1e-300)) @ transition
        return np.array(scores[len(X) :])

    def best(starts):
        models = [GaussianHMM(states, "full", implementation="scaling", random_state=seed) for seed in range(starts)]
        return max((model.fit(X) for model in models), key=lambda model: model.monitor_.history[-1])

    ours = _ours(lambda: vmp.models.hmm(X, states), _means("start", "transition", "mean", "precision"))
    rival = Side("hmmlearn", best, lambda m: (m.startprob_, m.transmat_, m.means_, np.linalg.inv(m.covars_)))
    return race(f"HMM, {name}, {_size(X)}, K {states}", ours, rival, score, restarts=True)


def factor_model(name, table, rank, model="factor_analysis"):
    from sklearn.decomposition import PCA, FactorAnalysis

    X, unseen = split(table.astype(float))

    def read(fit):
        mean, loadings, noise = _means("mean", "loadings", "noise")(fit)
        return mean, loadings @ loadings.T + np.eye(len(mean)) / noise

    def score(mean, covariance):
        return _gaussians(unseen.to_numpy(), mean[None], np.linalg.inv(covariance)[None])[:, 0]

    kind, title = (PCA, "PCA") if model == "pca" else (FactorAnalysis, "Factor analysis")
    rival = Side("scikit-learn", lambda: kind(rank).fit(X), lambda fitted: (fitted.mean_, fitted.get_covariance()))
    ours = _ours(lambda: getattr(vmp.models, model)(X, rank), read)
    return race(f"{title}, {name}, {_size(X)}, rank {rank}", ours, rival, score)


def latent_class(name, table, classes):
    from stepmix import StepMix

    X, unseen = split(table.apply(lambda column: pd.factorize(column, sort=True)[0]))

    def score(weights, profile):
        chances = profile[:, np.arange(X.shape[1]), unseen.to_numpy()]
        return special.logsumexp(np.log(chances).sum(-1), axis=0, b=weights[:, None])

    def fit(starts):
        model = StepMix(classes, measurement="categorical", n_init=starts, random_state=0, verbose=0, progress_bar=0)
        return model.fit(X)

    def read(model):
        found = model.get_parameters()
        table = pd.DataFrame(model.get_mm_df()).xs("pis", level="param").droplevel(0)
        profile = np.full((classes, X.shape[1], X.max().max() + 1), 1e-15)
        for label, chances in table.iterrows():
            question, answer = label.rsplit("_", 1)
            profile[:, X.columns.get_loc(question), int(answer)] = chances
        return found["weights"], profile

    ours = _ours(lambda: vmp.models.latent_class(X, classes), _means("weights", "profile"))
    work = f"Latent classes, {name}, {_size(X)}, K {classes}"
    return race(work, ours, Side("StepMix", fit, read), score, restarts=True)


def _scoring(family, y):
    """From each row's predicted mean to its score, and how to show those."""
    y = np.asarray(y, float)
    if family == "gaussian":
        return (
            lambda mean: -np.square(y - mean) / (2 * y.var()),
            lambda scores: f"RMSE {np.sqrt(-2 * y.var() * scores.mean()):.4g}",
        )
    law = stats.bernoulli if family == "logistic" else stats.poisson
    return lambda mean: law.logpmf(y, mean), lambda scores: f"{scores.mean():.4f}"


def _categorical(table):
    return table.astype({name: "category" for name in table if not pd.api.types.is_numeric_dtype(table[name])})


def glm(name, table, response, family):
    from glum import GeneralizedLinearRegressor

    seen, unseen = split(_categorical(table))
    terms = [column for column in table if column != response]
    score, show = _scoring(family, unseen[response])
    model = {"family": {"logistic": "binomial"}.get(family, family), "alpha": 1e-6, "drop_first": True}
    ours = _ours(
        lambda: vmp.models.regression(f"{response} ~ {' + '.join(terms)}", seen, family=family),
        lambda fit: [fit.predict(response, unseen[terms]).mean],
    )
    rival = Side(
        "glum",
        lambda: GeneralizedLinearRegressor(**model).fit(seen[terms], seen[response]),
        lambda fitted: [fitted.predict(unseen[terms])],
    )
    return race(f"{family.capitalize()} regression, {name}, {_size(seen[terms])}", ours, rival, score, show=show)


def mixed(name, table, response, covariates, groups, family="gaussian"):
    from gpboost import GPModel

    seen, unseen = split(table[[response, *covariates, *groups]].dropna())
    score, show = _scoring(family, unseen[response])
    formula = f"{response} ~ " + " + ".join([*covariates, *(f"(1 | {group})" for group in groups)])

    def design(rows):
        return np.column_stack([np.ones(len(rows)), rows[covariates].to_numpy(float)])

    def fit():
        model = GPModel(group_data=seen[groups], likelihood={"logistic": "bernoulli_logit"}.get(family, family))
        model.fit(seen[response].to_numpy(float), design(seen))
        return model

    ours = _ours(
        lambda: vmp.models.regression(formula, seen, family=family),
        lambda fit: [fit.predict(response, unseen.drop(columns=response)).mean],
    )
    rival = Side("GPBoost", fit, lambda m: [m.predict(group_data_pred=unseen[groups], X_pred=design(unseen))["mu"]])
    levels = " + ".join(f"{seen[group].nunique():,}" for group in groups)
    work = f"{family.capitalize()} mixed model, {name}, {len(seen):,} rows, {levels} levels"
    return race(work, ours, rival, score, show=show)


def ard(name, table, response):
    from sklearn.linear_model import ARDRegression

    (X, y), (new, truth) = ((part.drop(columns=response), part[response]) for part in split(table.astype(float)))
    score, show = _scoring("gaussian", truth)
    ours = _ours(lambda: vmp.models.ard_regression(X, y), lambda fit: [fit.predict("y", {"X": new}).mean])
    rival = Side("scikit-learn", lambda: ARDRegression().fit(X, y), lambda model: [model.predict(new)])
    return race(f"ARD regression, {name}, {_size(X)}", ours, rival, score, show=show)


def softmax(name, table, response):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    coded = pd.get_dummies(table.drop(columns=response), drop_first=True).astype(float)
    (X, new), (y, truth) = split(coded), split(pd.factorize(table[response], sort=True)[0])
    ours = _ours(lambda: vmp.models.softmax_regression(X, y), lambda fit: [fit.predict("y", {"X": new}).probs])
    rival = Side(
        "scikit-learn",
        lambda: make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y),
        lambda model: [model.predict_proba(new)],
    )
    work = f"Softmax regression, {name}, {_size(X)}, {y.max() + 1} classes"
    return race(work, ours, rival, lambda chances: np.log(chances[np.arange(len(truth)), truth]))


def series(name, values, season=None):
    """A local level; or with a `season`, a trend and that season. Both sides' variances go through one filter."""
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    whole = np.asarray(values, float)
    y = whole[: int(0.8 * len(whole))]
    parts = {"level": "local level"} if season is None else {"level": "local linear trend", "seasonal": season}
    spreads = ["noise_sd", "drift_sd"] if season is None else ["noise_sd", "level_sd", "trend_sd", "season_sd"]

    def build():
        if season is None:
            return vmp.models.local_level(y)
        return vmp.models.structural_time_series(y, trend=True, seasons=[season])

    def score(variances):
        return UnobservedComponents(whole, **parts).filter(variances).llf_obs[len(y) :]

    ours = _ours(build, lambda fit: [np.square(_means(*spreads)(fit))])
    rival = Side("statsmodels", lambda: UnobservedComponents(y, **parts).fit(disp=False), lambda fit: [fit.params])
    return race(f"{'Local level' if season is None else 'Trend and season'}, {name}, {len(y):,}", ours, rival, score)


def topic_model(name, texts, topics, **vectorizing):
    """A tenth of the tokens are held out of their documents. tomotopy makes 500 iterations, with its defaults."""
    import tomotopy
    from scipy import sparse
    from sklearn.feature_extraction.text import CountVectorizer

    whole = sparse.csr_array(CountVectorizer(stop_words="english", **{"min_df": 2} | vectorizing).fit_transform(texts))
    unseen = whole.copy()
    unseen.data = np.random.default_rng(0).binomial(whole.data, 0.1)
    counts = whole - unseen
    rows, columns = counts.sum(1) > 0, counts.sum(0) > 0  # tomotopy has no estimate for the others
    counts, unseen = counts[rows][:, columns], unseen[rows][:, columns].tocoo()
    tokens = np.split(np.repeat(counts.indices, counts.data).astype(str), counts.sum(1).cumsum()[:-1])
    documents = [words.tolist() for words in tokens]

    def score(proportions, words):
        chances = np.einsum("nk,kn->n", proportions[unseen.row], words[:, unseen.col])
        return np.repeat(np.log(chances + 1e-300), unseen.data)

    def gibbs():
        model = tomotopy.LDAModel(k=topics, seed=0)
        for document in documents:
            model.add_doc(document)
        model.train(500)
        return model

    def estimates(model):
        words = np.zeros((topics, counts.shape[1]))
        words[:, [int(word) for word in model.used_vocabs]] = [model.get_topic_word_dist(k) for k in range(topics)]
        return np.array([document.get_topic_dist() for document in model.docs]), words

    work = f"LDA, {name}, {counts.shape[0]:,} documents, {counts.sum():,} tokens, K {topics}"
    ours = _ours(lambda: vmp.models.lda(counts, topics), _means("proportions", "topics"))
    row = race(work, ours, Side("tomotopy", gibbs, estimates), score, show=lambda logs: f"{np.exp(-logs.mean()):,.0f}")
    return replace(row, required=4, goal=15, note=f"perplexity {row.note}")


def ratings(name, table, rank):
    """`table` has the columns user, item and rating. The rival is the fastest of `_recommenders` to match our RMSE.

    If none does, it is the most accurate, and its time is a lower bound.
    """
    table = table.assign(user=pd.factorize(table.user)[0], item=pd.factorize(table.item)[0])
    seen, unseen = split(table, 0.9)
    labels = {"users": table.user.unique(), "items": table.item.unique()}

    def score(predicted):
        return -np.square(predicted - unseen.rating.to_numpy())

    ours = _ours(
        lambda: vmp.models.matrix_factorization(seen.user, seen.item, seen.rating, rank, **labels),
        lambda fit: [fit.predict("rating", {"user": unseen.user, "item": unseen.item}).mean],
    )
    scores, tried = score(*ours.read(ours.fit())), []
    for rival in _recommenders(seen, unseen, rank, [len(x) for x in labels.values()]):
        taken = (call := Call(rival.fit))()
        others = score(*rival.read(call.result))
        tried.append((0, taken, rival) if no_worse(others, scores) else (1, -others.mean(), rival))
        if "myFM" in rival.name and not tried[-1][0]:
            break  # longer chains only take longer
    missed, _, rival = min(tried, key=lambda trial: trial[:2])
    work = f"Ratings, {name}, {len(seen):,}, rank {rank}"
    row = race(work, ours, rival, score, show=lambda errors: f"{np.sqrt(-errors.mean()):.4f}")
    return replace(row, required=2, goal=10, note=f"RMSE {row.note}", peer_finished=not missed)


def _recommenders(seen, unseen, rank, sizes):
    """cmfrec and Surprise at their defaults and with better penalties, and then myFM with ever longer chains."""
    import cmfrec
    import myfm
    import surprise
    from scipy import sparse

    named = seen.set_axis(["UserId", "ItemId", "Rating"], axis=1)
    for title, penalty in (("cmfrec", 10.0), ("cmfrec, tuned", np.array([5.0, 3, 14, 14, 1, 1]))):
        model = cmfrec.CMF(k=rank, lambda_=penalty, use_float=False, verbose=False)
        yield Side(title, partial(model.fit, named), lambda fit: [fit.predict(unseen.user, unseen.item)])

    def descent(**options):
        data = surprise.Dataset.load_from_df(seen, surprise.Reader(rating_scale=(seen.rating.min(), seen.rating.max())))
        return surprise.SVD(n_factors=rank, random_state=0, **options).fit(data.build_full_trainset())

    def estimates(fit):
        return [np.array([fit.predict(*pair).est for pair in zip(unseen.user, unseen.item)])]

    yield Side("Surprise", descent, estimates)
    yield Side("Surprise, tuned", partial(descent, n_epochs=60, lr_all=0.01, reg_all=0.1), estimates)

    def design(pairs):
        columns = np.c_[pairs.user, sizes[0] + pairs.item].ravel()
        return sparse.csr_matrix(
            (np.ones(len(columns)), columns, range(0, len(columns) + 1, 2)), (len(pairs), sum(sizes))
        )

    def gibbs(steps):
        with redirect_stderr(StringIO()):  # its progress bar
            return myfm.MyFMRegressor(rank).fit(design(seen), seen.rating.to_numpy(), n_iter=steps, group_shapes=sizes)

    for steps in (25, 50, 100, 200):
        yield Side(f"myFM, {steps} steps", partial(gibbs, steps), lambda fit: [fit.predict(design(unseen))])
