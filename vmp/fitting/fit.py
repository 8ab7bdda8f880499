"""The result of inference."""

from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np

from ..engine.core import Core
from ..errors import UnknownName
from ..families.categorical import Discrete
from ..families.partly_observed import PartlyObserved
from ..graph.design import ROWS, question
from ..graph.expressions import Expression
from ..graph.factor_graph import FactorGraph
from ..graph.groups import AUTO, PREDICTIVE
from ..graph.nodes import Variable
from ..kernels.threads import using_threads
from ..posterior import sampling
from ..posterior.approximation import Approximation
from ..posterior.beliefs import Posterior
from ..posterior.correction.bounds import bounds_of
from ..posterior.correction.choosing import corrections_of
from ..posterior.correction.marginals import CorrectedMarginal
from ..posterior.correction.shifts import Corrections
from ..posterior.export import to_arviz
from ..posterior.expressions import drawn_jointly, marginal_of, predict_defined
from ..posterior.levels import in_levels
from ..posterior.linear_response import linear_response
from ..posterior.loo.estimate import LeaveOneOut
from ..posterior.marginal import Marginal, answer
from ..posterior.prediction.forecast import forecast
from ..posterior.prediction.predict import predict
from ..posterior.prediction.query import Query
from ..posterior.prediction.score import score
from ..posterior.summary import summarize
from ..posterior.trust.findings import findings_of
from ..posterior.trust.psis import psis
from ..posterior.trust.verdicts import Check
from . import describing
from .history import History, Restart


class Fit:
    """A posterior, and how it was reached. `fit[name]` is a variable's `Marginal`.

    `elbo` is the bound in nats with every constant, `graph` is the model as it was when fitted,
    and `updates` counts element updates.
    """

    elbo_se = 0.0  #: the ELBO's standard error, which is positive only where a black box is estimated
    holds_all_data = True  #: false for a stream's posterior, which has seen more than its graph holds
    sums_all_data = False  #: true if its graph then has a factor for the sufficient statistics of the rest
    caveat = ""  #: why a stream's posterior may be far from the fit of all its data, if it may
    mixture: Any = None  #: if q is conditioned on some variables, the weighted fits that every answer comes from
    _uncorrected = ""  # why linear response is no part of its answers, if it is not

    summary, linear_response, psis, to_arviz = summarize, linear_response, psis, to_arviz
    draw, report = describing.draw, describing.report
    __repr__, _repr_mimebundle_ = describing.listing, describing.mimebundle

    def __init__(self, engine: Core, history: History | None = None) -> None:
        engine = engine.fixed()
        self.graph, self.elbo, self.history = engine.graph, engine.elbo(), history or History()
        self.updates = self.history.updates[-1] if self.history.updates else engine.updates
        self.elbo_se = engine.elbo_se()
        self.saved = engine.__getstate__()
        self._posterior = Posterior.of(engine)
        if any(block.factor is not None for block in engine.blocks):
            self.log_evidence = engine.log_evidence()

    @cached_property
    def log_evidence(self) -> float:
        """The best estimate of the data's log probability under the model, which `vmp.compare` ranks by."""
        return self.elbo

    @property
    def trace(self) -> np.ndarray:
        """The ELBO after each sweep; or, where messages are stored, their estimate of the log evidence."""
        return np.array(self.history.trace)

    @property
    def sweeps(self) -> int:
        """How many sweeps the winning start made."""
        return len(self.history.trace)

    @property
    def stop_reason(self) -> str:
        """ "converged", "max_sweeps", "oscillating", "callback" or "interrupted"; or "not run", for an engine's."""
        return self.history.stop_reason

    @property
    def converged(self) -> bool:
        """Whether the run ended near a fixed point: within `tol` and `param_tol`, if they were given."""
        return self.stop_reason == "converged"

    @property
    def restarts(self) -> tuple[Restart, ...]:
        """How each start ended."""
        return self.history.restarts

    @property
    def approximation(self) -> Approximation:
        """What q made exact, joined or left apart, and why. Print it."""
        notes = self._corrections.notes if self._lacks_rows else {}
        return Approximation.of(self.graph, lambda x: self._posterior.qfactor(x).caveat, self.caveat, notes)

    @property
    def _lacks_rows(self) -> bool:
        """Whether some of the data is in its graph in no form, as in most streams."""
        return not (self.holds_all_data or self.sums_all_data)

    def resume(self) -> Core:
        """A new engine that holds this posterior."""
        engine = Core.__new__(Core)
        engine.__setstate__(self.saved)
        return engine

    @cached_property
    def _posterior(self) -> Posterior:
        return Posterior.of(self.resume())

    @cached_property
    def _corrections(self) -> Corrections:
        """Those of linear response, which are solved for when a spread is first read."""
        return corrections_of(self)

    def _posterior_of(self, name: Any) -> Posterior:
        """The beliefs that hold a variable; with no name, those of the global variables."""
        return self._posterior

    @property
    def compiled_graph(self) -> FactorGraph:
        """The graph with like nodes folded together."""
        return self._posterior.batching.graph

    def belief(self, variable: Variable) -> tuple[Any, Any]:
        """The q-factor of a variable of the compiled graph, and its belief."""
        return self._posterior.qfactor(variable), self._posterior.belief(variable)

    @answer
    def __getitem__(self, name: Any) -> Marginal:
        """q of a variable; or, through draws, of a defined quantity or an expression such as `p - q`."""
        if self._is_derived(name):
            return marginal_of(self, self.graph[name] if isinstance(name, str) else name)
        name = getattr(name, "name", name)
        if name not in self:
            observed = isinstance(self.graph.nodes.get(name), Variable)
            state = "is observed, so it has no posterior" if observed else "is not a variable"
            terms = self.graph["weights"].columns if self.graph.design and "weights" in self else ()
            also = f" The coefficients are {list(terms[:20])}." if terms else ""
            raise UnknownName(f"{name!r} {state}. The latent variables are {list(self)[:20]}.{also}")
        variable = self.graph[name]
        if self._is_predicted(variable):
            return self._predictive(variable)
        return self._marginal(variable, self._posterior_of(name))

    def _marginal(self, variable: Variable, posterior: Posterior) -> Marginal:
        own = Marginal(variable.name, variable.plates, posterior.marginal(variable), variable)
        if self.graph.q != AUTO or isinstance(variable.family, Discrete):
            return own
        return CorrectedMarginal(own, lambda: self._corrections, bounds_of(variable, self.graph.factors_of(variable)))

    def _is_derived(self, name: Any) -> bool:
        return bool(name.children) if isinstance(name, Expression) else self.graph.defines(name)

    def __contains__(self, name: Any) -> bool:
        if self.graph.defines(name):
            return True
        return name in self.graph and (self.graph[name] in self._posterior or self._is_predicted(self.graph[name]))

    def _is_predicted(self, variable: Any) -> bool:
        """Whether it has no belief because nothing that is observed depends on it, or on its gaps."""
        groups = self.graph.groups
        if not isinstance(variable, Variable) or variable.complete or variable in self._posterior:
            return False
        if variable.missing is None:
            return groups.kind_of(variable) == PREDICTIVE
        children = [node.out for node in self.graph.factors_of(variable) if node.out is not variable]
        if not children:  # a vector's missing coordinates were integrated out, or else its gaps left the model whole
            densities = self.graph.densities(variable)
            if densities and getattr(densities[0].factor, "predicts_gaps", False):
                return True
            return variable.has_partial_values() and densities[0].log_density().shape != variable.shape
        return all(child is not None and groups.kind_of(child) == PREDICTIVE for child in children)

    def _predictive(self, variable: Variable) -> Marginal:
        prediction = self.predict(variable.name)
        if variable.missing is None:
            return prediction
        gaps = PartlyObserved(variable.family, prediction.distribution, variable.missing, variable.numbers)
        own = Marginal(variable.name, variable.plates, gaps, variable)
        return in_levels(self.graph, drawn_jointly(own, Query(self.graph, self), variable))

    def __iter__(self) -> Iterator[str]:
        """The names of the latent variables. Those of the defined quantities are in `graph.definitions`."""
        return (variable.name for variable in self.graph.variables if variable.name in self)

    def most_probable(self) -> dict[str, np.ndarray]:
        """The jointly most probable states of the latent discrete variables.

        Returns
        -------
        dict
            Each one's states (*plates, *value), named if they have names. They maximise the log joint averaged over q
            of the continuous variables, whatever q is for the discrete ones. Where those are too entangled for a
            junction tree, the maximum is local. A variable that is only predicted has each element's likeliest state.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> a, b = (g.add(name, vmp.Bernoulli(p)) for name, p in [("a", 0.6), ("b", 0.7)])
        >>> _ = g.factor("not both", vmp.Potential([[0, 0], [0, -np.inf]], a, b))
        >>> {name: int(state) for name, state in vmp.infer(g).most_probable().items()}
        {'a': 0, 'b': 1}
        """
        with using_threads():
            return sampling.most_probable(self)

    @answer
    def predict(
        self, name: Any, data: Any = None, *, groups: Any = True, draws: int | None = None, seed: Any = 0
    ) -> Marginal:
        """The posterior predictive distribution of a variable, for new elements or for the fitted ones.

        It allows for the uncertainty of the parameters and for observation noise.

        Parameters
        ----------
        name : str or Variable
        data : mapping, optional
            Arrays (*plates, *value) by the name of a `g.data` or of an observed variable, with NaN for what is not
            known; and a `vmp.Plate` by the name of any plate with new elements. Those elements learn from the
            observations given. With no data, the answer is for the fitted elements, missing ones included.
            A model made from a formula takes a table, and does not read the response that it predicts.
        groups : bool or list of str
            For a model made from a formula: the groupings whose effects count. The others' are zero.
        draws : int, optional
            How many draws of the parents an answer with no closed form averages over. By default 1,000 to 40,000.
        seed : int or numpy.random.Generator
            For those draws.

        Returns
        -------
        Marginal
            Its `mean`, `sd` and `interval` are (*plates, *value), and its samples are joint over the elements.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> row, slope = g.plate("row", 3), g.add("slope", vmp.Normal(0, sd=1))
        >>> _ = g.add("y", vmp.Normal(slope * g.data("x", [1, 1, 1], row), sd=1), row, observed=[1.0, 3, 4])
        >>> new = vmp.infer(g).predict("y", {"x": [0, 2]})
        >>> new.mean, new.var
        (array([0., 4.]), array([1., 2.]))
        """
        return in_levels(self.graph, self._predict(*question(self.graph, name, data, groups), draws, seed))

    def _predict(self, name: Any, data: Any, draws: int | None, seed: Any) -> Marginal:
        with using_threads():
            return (predict_defined if self.graph.defines(name) else predict)(self, name, data, draws, seed)

    def score(self, data: Any, over: Any = None, *, groups: Any = True, draws: int | None = None, seed: Any = 0) -> Any:
        """The log predictive density of each new element.

        Parameters
        ----------
        data : mapping
            As for `predict`, with the observations to score. An entry that is NaN is integrated out.
        over : str or Plate, optional
            The plate whose elements are scored, each with the rows that look it up. By default, the outermost new one;
            or the rows, for a model made from a formula.
        groups : bool or list of str
            For a model made from a formula: the groupings whose effects count. The others' are zero.
        draws : int, optional
            How many draws of the parents an answer with no closed form averages over. By default 1,000 to 40,000.
        seed : int or numpy.random.Generator
            For those draws.

        Returns
        -------
        ndarray, shape (elements,), or float
            In nats; one for each sequence where a latent chain runs along the plate, and one number if no plate is
            new. Where an element's own variables cannot be summed out it is an estimate, or if they are many a lower
            bound; the page on prediction says which.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> _ = g.add("y", vmp.Bernoulli(g.add("p", vmp.Beta(1, 1))), g.plate("toss", 3), observed=[1, 1, 0])
        >>> np.exp(vmp.infer(g).score({"y": [1, 0]}))
        array([0.6, 0.4])
        """
        data = question(self.graph, None, data, groups)[1]
        return self._score(data, ROWS if over is None and self.graph.design else over, draws, seed)

    def _score(self, data: Any, over: Any, draws: int | None, seed: Any) -> Any:
        with using_threads():
            return score(self, data, over, draws, seed)

    @answer
    def forecast(self, name: Any, steps: int, data: Any = None, *, draws: int | None = None, seed: Any = 0) -> Marginal:
        """The predictive distribution of a variable past the end of every sequence.

        Parameters
        ----------
        name : str or Variable
            A variable on the plate that a chain runs along.
        steps : int
            How many steps to look ahead in each sequence.
        data : mapping, optional
            The `g.data` at those steps, and any observations there, with NaN where there are none.
        draws : int, optional
            How many draws of the parents an answer with no closed form averages over. By default 1,000 to 40,000.
        seed : int or numpy.random.Generator
            For those draws.

        Returns
        -------
        Marginal
            Along time it holds the first sequence's steps, then the second's. Its samples are whole paths.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> time = g.plate("time", 1)
        >>> level = g.chain("level", vmp.Normal(0, sd=1), lambda before: vmp.Normal(before, sd=1), along=time)
        >>> _ = g.add("y", vmp.Normal(level, sd=1), time, observed=[2.0])
        >>> vmp.infer(g).forecast("y", 3).var
        array([2.5, 3.5, 4.5])
        """
        with using_threads():
            return forecast(self, name, steps, data, draws, seed)

    def sample(self, n: int = 1, of: Any = None, seed: Any = None) -> Any:
        """Joint draws from q, which keep every dependence that it has.

        Parameters
        ----------
        n : int
            The number of draws.
        of : str or Expression, or a list of them, optional
            What to draw. By default, every latent variable and defined quantity.
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray, list or dict
            An array (n, *plates, *value); a list of them for a list; or, by default, a dict of them by name.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> a, b = g.add("a", vmp.Beta(9, 1)), g.add("b", vmp.Beta(1, 9))
        >>> print((vmp.infer(g).sample(100, a - b, seed=0) > 0).mean())
        1.0
        """
        return sampling.sample(
            Query(self.graph, self), [*self, *self.graph.definitions] if of is None else [], n, of, seed
        )

    def check(self) -> Check:
        """For each variable, whether to trust its posterior, and why.

        It reads q's structure, and measures q's errors by linear response, importance sampling and the asymmetry of
        the exact density. It judges the approximation, and not whether the model suits the data.

        Returns
        -------
        Check
            By name, each variable's `verdict`, `reason` and whether it is `trusted`. It is true if all are.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> a, b = g.add("a", vmp.Normal(0, sd=3)), g.add("b", vmp.Normal(0, sd=3))
        >>> _ = g.add("y", vmp.Normal(a + b, sd=1), observed=2.0)
        >>> vmp.infer(g).check()["a"].verdict, vmp.infer(g, q="mean-field").check()["a"].verdict
        ('exact', 'poor')
        """
        with using_threads():
            return Check(findings_of(self))

    def loo(
        self, names: Any = None, *, over: Any = None, draws: int | None = None, refits: int | None = None, seed: Any = 0
    ) -> LeaveOneOut:
        """Each observation's log predictive density given all the others, by Pareto-smoothed importance sampling.

        Variables of a row or of a small group, such as a mixture's assignments, are integrated out.

        Parameters
        ----------
        names : str or Variable, or a list of them, optional
            The observed variables, or a factor that stands for a likelihood. By default, all observed variables.
            Those on the same plates are left out together.
        over : str or Plate, optional
            Leave out one element of this plate at a time, with all the rows that lie on it or look it up.
        draws : int, optional
            By default 100 to 10,000, as the size of the data allows.
        refits : int, optional
            How many times, at the most, to fit again without an observation whose weights are unreliable.
            By default up to 20, as the size of the data allows.
        seed : int or numpy.random.Generator

        Returns
        -------
        LeaveOneOut
            `pointwise` has the shape of the observations' plates. `elpd` is its sum, and `se` the sum's standard error.

        Examples
        --------
        >>> g = vmp.FactorGraph()
        >>> _ = g.add("y", vmp.Bernoulli(g.add("p", vmp.Beta(9, 9))), g.plate("toss", 3), observed=[1, 1, 0])
        >>> np.exp(vmp.infer(g).loo().pointwise).round(2)
        array([0.5 , 0.5 , 0.45])
        """
        from .leaving_out import leave_one_out

        with using_threads():
            return leave_one_out(self, names, over, draws, refits, seed)

    def save(self, path: Any, **options: Any) -> None:
        """Writes the model and the posterior to one file, which `vmp.load` reads.

        Parameters
        ----------
        path : str or path
            An earlier file there is replaced only when the new one is whole.
        data : bool or list of str, default True
            False leaves out the observed values, `g.data` and the rows' labels. A list of names keeps just those.
        """
        from .saving import save

        save(self, path, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_posterior"}


def on_host(fit: Fit) -> Fit:
    """The fit with ordinary arrays, and without the compiled program that holds the card's memory."""
    state = fit.__getstate__()
    nodes = {id(node): node for node in (fit.graph, *fit.graph.nodes.values())}  # shared, not copied
    copy = type(fit).__new__(type(fit))
    vars(copy).update(deepcopy(state, nodes))
    return copy
