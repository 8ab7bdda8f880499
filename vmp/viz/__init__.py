"""Pictures of graphs, runs and posteriors. Graphviz and Matplotlib, the `viz` extra, load only when they draw."""

from .dot import to_dot
from .drawing import Picture, draw, mimebundle
from .network import to_networkx
from .page import report
from .posteriors import plot_density, plot_hinton, plot_intervals, plot_posterior
from .runs import plot_elbo, plot_residuals, plot_schedule

__all__ = [
    "Picture",
    "draw",
    "mimebundle",
    "plot_density",
    "plot_elbo",
    "plot_hinton",
    "plot_intervals",
    "plot_posterior",
    "plot_residuals",
    "plot_schedule",
    "report",
    "to_dot",
    "to_networkx",
]
