"""One mixture, fitted three more ways: by minibatches from a memory map, as a stream, and on a Dask cluster."""

import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import vmp


def mixture(X):
    g = vmp.FactorGraph()
    component, point = g.plate("component", 3), g.plate("point", len(X))
    weights = g.add("weights", vmp.Dirichlet(np.ones(3)))
    precision = g.add("precision", vmp.Wishart(df=3, scale=np.eye(2)), plates=component)
    mean = g.add("mean", vmp.MultivariateNormal(np.zeros(2), precision=0.01 * precision), plates=component)
    z = g.add("z", vmp.Categorical(weights), plates=point)
    g.add("x", vmp.MultivariateNormal(mean[z], precision=precision[z]), plates=point, observed=X)
    g.joint(mean, precision)
    return g


def show(title, fit):
    print(f"{title:10} ELBO {fit.elbo:,.1f}, weights {np.sort(fit['weights'].mean).round(3)}")


if __name__ == "__main__":  # the cluster's processes import this file
    rng = np.random.default_rng(0)
    X = np.array([[0, 0], [6, 0], [0, 6]])[rng.choice(3, 100_000, p=[0.2, 0.3, 0.5])] + rng.normal(size=(100_000, 2))
    show("batch", vmp.infer(mixture(X), restarts=1))

    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder) / "points.npy", X)
        show("stochastic", vmp.infer_stochastic(mixture(np.load(path, mmap_mode="r")), over="point", epochs=2))

    first, *later = np.split(X, 20)
    stream = vmp.Stream(mixture(first), over="point")
    for batch in later:
        stream.update({"x": batch})
    show("stream", stream.posterior())

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client:
        fit = vmp.infer(mixture(X), over="point", client=client, restarts=1, moves=False)
    show("cluster", fit)
