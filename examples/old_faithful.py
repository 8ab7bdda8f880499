"""How many kinds of eruption does Old Faithful have? Start with six Gaussians, and let the data decide."""

from pathlib import Path

import numpy as np

import vmp

X = np.loadtxt(Path(__file__).parent / "data" / "faithful.csv", delimiter=",", skiprows=1)

g = vmp.FactorGraph()
component = g.plate("component", 6)
point = g.plate("point", len(X))

weights = g.add("weights", vmp.Dirichlet(np.full(6, 1e-3)))
precision = g.add("precision", vmp.Wishart(df=2, scale=np.diag(1 / X.var(0))), plates=component)
mean = g.add("mean", vmp.MultivariateNormal(X.mean(0), precision=precision), plates=component)
z = g.add("z", vmp.Categorical(weights), plates=point)
g.add("x", vmp.MultivariateNormal(mean[z], precision=precision[z]), plates=point, observed=X)
g.joint(mean, precision)

fit = vmp.infer(g)

sizes = fit["z"].probs.sum(0)
found = [k for k in np.argsort(-sizes) if sizes[k] > 1]
print(f"{len(found)} clusters in {len(X)} eruptions (ELBO {fit.elbo:.2f})")
for k in found:
    (length, wait), (length_sd, wait_sd) = fit["mean"].mean[k], fit["mean"].sd[k]
    print(f"  {sizes[k]:5.1f} eruptions of {length:.2f} ± {length_sd:.2f} min, {wait:.1f} ± {wait_sd:.1f} min apart")
