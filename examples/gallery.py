"""Draws the pictures of docs/pictures.md: `python examples/gallery.py docs/pictures`."""

import sys
from pathlib import Path

import networkx as nx
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

import vmp
from vmp import viz

folder = Path(sys.argv[1] if sys.argv[1:] else "pictures")
folder.mkdir(parents=True, exist_ok=True)
rng = np.random.default_rng(0)


def save_plots(name, *plots):
    """Each plot is a function of the axes."""
    figure = Figure(figsize=(4.8 * len(plots), 3.0), layout=ConstrainedLayoutEngine(wspace=0.06))
    for plot, ax in zip(plots, figure.subplots(1, len(plots), squeeze=False)[0]):
        plot(ax)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gallery"}):
        figure.savefig(folder / f"{name}.svg", metadata={"Date": None})


# A mixture: a gate, a joint q, and its fit
eruptions = np.loadtxt(Path(__file__).parent / "data/faithful.csv", delimiter=",", skiprows=1)
mixture = vmp.models.gaussian_mixture(eruptions, 6)
mixture.draw(folder / "mixture.svg")
fit = vmp.infer(vmp.models.gaussian_mixture(eruptions, 2))
fit.draw(folder / "mixture-fit.svg")

# Crossing plates, and look-ups
table = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 10)) + 0.3 * rng.normal(size=(200, 10))
pca = vmp.models.pca(table, rank=6)
pca.draw(folder / "pca.svg")
vmp.models.lda(rng.poisson(0.5, size=(40, 60)), topics=5).draw(folder / "lda.svg")

# A chain, in plate form and unrolled
chain = vmp.FactorGraph()
time = chain.plate("time", 4)
drift = chain.add("drift", vmp.Gamma(1, rate=1))
level = chain.chain("level", vmp.Normal(0, sd=10), lambda previous: vmp.Normal(previous, precision=drift), along=time)
chain.add("y", vmp.Normal(level, sd=1), plates=time, observed=[0.3, 1.1, 0.8, 1.9])
chain.draw(folder / "chain.svg")
chain.draw(folder / "unrolled.svg", unroll=True)

# A graph built in a loop, folded and close up
loop = vmp.FactorGraph()
drift, x = loop.add("drift", vmp.Gamma(1, rate=1)), loop.add("x0", vmp.Normal(0, sd=10))
for t, value in enumerate(np.cumsum(rng.normal(size=500)), 1):
    x = loop.add(f"x{t}", vmp.Normal(x, precision=drift))
    loop.add(f"y{t}", vmp.Normal(x, sd=1), observed=value)
loop.draw(folder / "folded.svg")
loop.draw(folder / "neighbourhood.svg", around="x250")

# A Bayesian network with evidence
lawn = vmp.FactorGraph()
cloudy = lawn.add("cloudy", vmp.Table([0.5, 0.5], states=["no", "yes"]))
sprinkler = lawn.add("sprinkler", vmp.Table([[0.5, 0.5], [0.9, 0.1]], cloudy, states=["off", "on"]))
rain = lawn.add("rain", vmp.Table([[0.8, 0.2], [0.2, 0.8]], cloudy, states=["no", "yes"]))
wetting = [[[1.0, 0.0], [0.1, 0.9]], [[0.1, 0.9], [0.01, 0.99]]]
lawn.add("grass", vmp.Table(wetting, sprinkler, rain, states=["dry", "wet"]), observed="wet")
vmp.infer(lawn).draw(folder / "sprinkler.svg")

# A submodel with a constraint
trial = vmp.FactorGraph()
works = trial.add("works", vmp.Bernoulli(0.5))
with trial.when(works, 1):
    effect = trial.add("effect", vmp.Normal(0, sd=2))
    trial.constrain("helps", effect > 0)
    trial.add("gain", vmp.Normal(effect, sd=1), observed=2.1)
with trial.when(works, 0):
    trial.add("gain", vmp.Normal(0, sd=1), observed=2.1)
vmp.infer(trial).draw(folder / "submodels.svg")

# An undirected graph
small = vmp.models.markov_random_field(nx.grid_2d_graph(4, 4), np.zeros((16, 2)), coupling=0.7)
small.draw(folder / "grid.svg", unroll=True)

# Runs
grid = vmp.models.markov_random_field(nx.grid_2d_graph(30, 30), rng.normal(size=(900, 2)), coupling=0.7)
runs = {name: vmp.infer(grid, name, restarts=1, accelerate=False) for name in ("cyclic", "residual")}
shuffled = vmp.infer(mixture, "random", restarts=1)
save_plots("elbo", lambda ax: viz.plot_elbo(runs, ax), lambda ax: viz.plot_elbo(runs, ax, by="update", gap=True))
field = vmp.models.markov_random_field(nx.grid_2d_graph(8, 8), rng.normal(size=(64, 2)), coupling=0.7)
splashes = vmp.infer(field, vmp.schedules.Splash(), rule="bp")
save_plots("elements", lambda ax: viz.plot_schedule(splashes, ax, sweeps=4))
save_plots("schedule", lambda ax: viz.plot_schedule(shuffled, ax), lambda ax: viz.plot_residuals(shuffled, ax))

# Posteriors
components = vmp.infer(pca)
save_plots(
    "posteriors",
    lambda ax: viz.plot_density(fit["weights"], ax),
    lambda ax: viz.plot_intervals(components["mean"], ax),
)
save_plots("hinton", lambda ax: viz.plot_hinton(components["loadings"], ax))

print(f"Wrote {len(list(folder.glob('*.svg')))} pictures to {folder}")
