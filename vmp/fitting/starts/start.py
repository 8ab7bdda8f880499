"""The first beliefs: priors, then a seeded look at the data, then one update of everything else."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from ...engine.checks import parents_first
from ...engine.products import products_of, summed_rates
from ...engine.qfactors.base import QFactor
from ...engine.shortcuts.one_start import is_gaussian_mixture
from ...engine.states import sure_of
from ...errors import NumericalError
from ...families import Dirichlet, Gaussian
from ...families.base import with_ndim
from ...families.categorical import Discrete
from ...graph.evaluate import along, evaluate
from ...graph.groups import DISCRETE
from ...graph.nodes import FactorNode, Variable, sizes
from ...graph.validate import is_unknown
from ..fit import Fit
from . import bilinear
from .gates import Features, covariates, gate_features, row_blends, selections, states_of
from .improper import is_flat, require_pinned, start_flat
from .low_rank import Solved, start_low_rank
from .warm_start import set_from_fit, set_from_values
from .windows import chain_labels

_MOST_ROUNDS = 100
_MINGLING = 10
_CLOSELY = 0.002  # under a seeded gate, an intercept must not stand in for a slope that is still on its way


class Start:
    """Starts an engine, as many times as there are restarts."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.graph = engine, engine.folded
        self.latent = [v for v in parents_first(self.graph) if v in engine.qfactor_of]
        self.features: dict[Variable, Features | None] = {}
        self._priors: Any = None
        self._solved: Solved | None = None
        self.was_given = False

    def _qfactor(self, variable: Variable) -> QFactor:
        return self.engine.qfactor_of[variable]

    @cached_property
    def gates(self) -> dict[Variable, list[tuple[Variable, Any]]]:
        """The discrete variables that choose among latent ones, largest first: what each chooses, on which plate."""
        gates = {}
        for gate in sorted(self.latent, key=lambda variable: -self._qfactor(variable).weight):
            if isinstance(gate.family, Discrete) and gate.family.states > 1 and self._qfactor(gate).weight:
                chosen = [
                    (operand, part.used[place])
                    for node in self.graph.factors_of(gate)
                    for part, place in selections(node, gate)
                    for operand in part.children[0].operands()
                    if operand in self.engine.qfactor_of
                ]
                if chosen and not self._is_alone(self._qfactor(gate)):
                    gates[gate] = chosen
        return gates  # type: ignore[return-value]

    @cached_property
    def rates(self) -> list[Variable]:
        """The Gamma variables in sums of rates."""
        summed = summed_rates(self.engine)
        return [variable for variable in self.latent if variable in summed]

    @cached_property
    def products(self) -> dict[tuple[Variable, ...], FactorNode]:
        """The sets of Gaussians that multiply each other, each with a factor in which they do."""
        return products_of(self.engine)

    @cached_property
    def _fields(self) -> list[Variable]:
        """The discrete variables whose elements pull on each other, as in a Markov random field."""
        qfactors = (
            (variable, self._qfactor(variable)) for variable in self.latent if isinstance(variable.family, Discrete)
        )
        undirected = {v for node in self.graph.factors if node.factor.undirected for v in node.variables}
        undirected -= {v for block in self.engine.blocks if block.factor for v in block.factor.variables}  # no saddle
        alone = cache(self._is_alone)
        pulled = (v for v, x in qfactors if (v in undirected and not alone(x)) or x.source in x.heard)
        return [variable for variable in pulled if variable not in self.gates]

    @cached_property
    def switches(self) -> list[Variable]:
        """The first variable of each junction tree that has no gate but reads continuous beliefs.

        Like sources that are switched on and off, its nodes may be interchangeable, and an exact update keeps ties.
        """
        gated = set(map(self._qfactor, self.gates))
        continuous = {self._qfactor(v).source for v in self.latent if not isinstance(v.family, Discrete)}
        trees = dict.fromkeys(self._qfactor(v) for v in self.latent if self.graph.groups.kind_of(v) == DISCRETE)
        return [tree.variables[0] for tree in trees if tree not in gated and not continuous.isdisjoint(tree.heard)]

    @property
    def has_many_optima(self) -> bool:
        """Whether another attempt could start, and so end, elsewhere."""
        return bool(self.gates or self.products or self.rates or self._fields or self.switches)

    @property
    def is_spectral(self) -> bool:
        """Whether the start has made its own search among a factor model's optima, so that one is enough."""
        return self._solved is not None and self._solved.has_searched

    @property
    def is_solved(self) -> bool:
        """Whether a solver made the last start, and ran until it converged."""
        return self._solved is not None

    def _solves(self, attempt: int) -> bool:
        """Whether a solver for the usual factor models has set every belief."""
        is_plain = not any(isinstance(variable.family, Discrete) for variable in self.latent)
        self._solved = start_low_rank(self, self.products, attempt) if is_plain else None
        return self._solved is not None

    def parameters(self, gate: Variable) -> int:
        """How many numbers its states choose among, all told."""
        return sum(math.prod(x.full_shape) for x in {variable for variable, _ in self.gates[gate]})

    def is_gaussian(self, gate: Variable) -> bool:
        """Whether each state is any Gaussian over the gate's features, which then show all that the model can."""
        features, chosen = self.features.get(gate), [variable for variable, _ in set(self.gates[gate])]
        if features is None or not features.measured or features.weights is not None or self._has_covariates(gate):
            return False
        return is_gaussian_mixture(self.graph, gate, chosen, features.rows.shape[1])

    def features_of(self, gate: Variable) -> Features | None:
        if gate not in self.features and gate.missing is None:
            state = self.engine.state()
            self.features[gate] = gate_features(self.engine, gate, {}, self.engine.rng)
            self.engine.restore(state)
        return self.features.get(gate)

    def completed_features(self, gate: Variable) -> Features | None:
        """The features, with draws from q as it is now in place of what is not observed."""
        return gate_features(self.engine, gate, {}, self.engine.rng, drawn=True)

    def begin(self, init: Fit | Mapping[str, Any] | None = None, attempt: int = 0) -> None:
        engine = self.engine
        with np.errstate(all="ignore"):
            self._take_priors()
            self.was_given |= init is not None
            if init is None and self._solves(attempt):
                engine.updates = 0
                return
            given = (
                set()
                if init is None
                else set_from_fit(engine, init)
                if isinstance(init, Fit)
                else set_from_values(engine, init)
            )
            free = [variable for variable in self.latent if variable not in given]
            gates = [gate for gate in self.gates if self._needs_seed(gate, given, attempt)]
            late = [gate for gate in gates if self._is_behind_product(gate)]
            self._seed_gates([gate for gate in gates if gate not in late], attempt)
            seeded = {*gates, *bilinear.start_products(self, self.products, given)}
            self._seed_gates(late, attempt)
            self._seed_rates(given)
            self._perturb((v for v in self._fields if v not in given), 1.0 if attempt else 1e-3)
            for tree in (self._qfactor(v) for v in self.switches if v not in given and not self._follows(v, given)):
                self._seed_switches(tree, attempt)
            for block in (x for x in engine.blocks if x.factor and {*given, *seeded}.intersection(x.factor.variables)):
                engine.stored(block).follow()
            # Discrete variables go first if anything tells their states apart; else they wait for the schedule.
            self.update(
                v for v in free if v not in seeded and isinstance(v.family, Discrete) and self._follows(v, given)
            )
            self.settle((v for v in free if not isinstance(v.family, Discrete)), _CLOSELY if gates else 1.0)
            for qfactor in dict.fromkeys(map(self._qfactor, gates)):
                self._mingle([gate for gate in gates if self._qfactor(gate) is qfactor and self._has_categories(gate)])
            if attempt % 2 == 0:
                self._harden(gates)
            stored = [engine.stored(block) for block in engine.blocks if block.factor and given]
            self.update(x.variables[0] for rule in stored if rule.forgets_start for x in rule.receivers)
        engine.updates = 0

    def is_pooled(self, gate: Variable) -> bool:
        """Whether its elements were seeded by their groups, as tokens are by their documents."""
        return (
            (features := self.features.get(gate)) is not None
            and features.groups is not None
            and features.labels is None
        )

    def _has_categories(self, gate: Variable) -> bool:
        if (features := self.features.get(gate)) is None or features.measured or gate in self.graph.groups.chains:
            return False
        return features.labels is not None or any(isinstance(x.family, Dirichlet) for x, _ in self.gates[gate])

    def _mingle(self, gates: list[Variable]) -> None:
        """A few sweeps in which a rare category can still change its state, for the gates of one q-factor.

        exp E[log p] is about a count less a half, so plain updates shut a word out of any topic that starts with
        little of it. Giving that half back ends thousands of nats higher.
        """
        if not gates:
            return
        heard, chosen = self._qfactor(gates[0]).heard, [variable for gate in gates for variable, _ in self.gates[gate]]
        tables = [v for v in self.latent if isinstance(v.family, Dirichlet) and self._qfactor(v).source in heard]
        others = [variable for variable in chosen if variable not in tables]
        for _ in range(_MINGLING):
            for qfactor in map(self._qfactor, tables):
                self.engine.assign(qfactor, qfactor.propose({key: x + 0.5 for key, x in qfactor.messages().items()}))
            self.update([*gates, *others])
        self.update(tables)

    def _harden(self, gates: list[Variable]) -> None:
        """Gives all of a node's links its likeliest membership, which no plain update would do for it."""
        mixed = {gate: x for gate in gates if (x := self.features.get(gate)) is not None and x.shares is not None}
        for gate, features in mixed.items():
            shares: Any = self._qfactor(features.shares).belief  # type: ignore[arg-type]
            likeliest = shares.mean.argmax(-1) if shares.family.shape else 1 * (shares.mean > 0.5)  # or of a Beta
            labels = likeliest.ravel()[features.groups].reshape(sizes(gate.plates))
            self.engine.assign(self._qfactor(gate), self._qfactor(gate).with_states(gate, labels))
        self.update(v for v in self.latent if mixed and not isinstance(v.family, Discrete))

    def take_prior(self, variable: Variable) -> None:
        members = self._qfactor(variable).variables
        densities = [node for member in members for node in self.graph.densities(member)]
        if any(map(is_flat, densities)):
            return start_flat(self.engine, variable, densities)
        typical = densities[0].factor.typical() if len(members) == len(densities) == 1 else None
        if typical is not None and not is_unknown(typical):
            qfactor, value = self._qfactor(variable), along(evaluate(typical), typical.plates, variable.plates)[0]
            value = np.broadcast_to(
                with_ndim(value, len(qfactor.shape + variable.shape)), qfactor.shape + variable.shape
            )
            return self.engine.assign(qfactor, qfactor.near({variable: value}))
        try:
            self.engine.assign(*self.engine.trusted(variable, [*densities, *members] if densities else None))
        except NumericalError:  # a chain's vague first state can be lost in rounding beside its steps, until data comes
            self.engine.assign(*self.engine.trusted(variable))

    def _follows(self, variable: Variable, given: set[Variable]) -> bool:
        if variable in self.gates:
            return variable.missing is None or bool(given)
        return any(self._qfactor(other).source in self._qfactor(variable).heard for other in given)

    def update(self, variables: Iterable[Variable]) -> None:
        for variable in dict.fromkeys(self._qfactor(variable).variables[0] for variable in list(variables)):
            for block in self.engine.blocks_of[variable]:
                self.engine.update(block)

    def settle(self, variables: Iterable[Variable], gain: float = 1.0) -> None:
        """Updates the means before the spreads, which a vague mean would inflate.

        Means that read each other go on until a round adds less than `gain` nats for each coordinate of q.
        """
        variables = list(variables)
        means = [variable for variable in variables if isinstance(variable.family, Gaussian)]
        reached, size = -np.inf, sum(qfactor.weight for qfactor in self.engine.qfactors)
        for _ in range(_MOST_ROUNDS if len(means) > 1 else len(means)):
            with self.engine.centring_once():
                self.update(means)
            before, reached = reached, self.engine.log_evidence() if len(means) > 1 else 0.0
            if reached - before < gain * size:
                break
        self.update(v for v in variables if not self._qfactor(v).gaussians)

    def _is_alone(self, qfactor: QFactor) -> bool:
        """Whether it is a junction tree that reads no belief, so that one update makes it exact."""
        is_tree = self.graph.groups.kind_of(qfactor.variables[0]) == DISCRETE
        return is_tree and not any(inbox.operand and inbox.operand.tensor.varies for inbox in qfactor.inboxes.values())

    def _take_priors(self) -> None:
        engine = self.engine
        if self._priors is not None:
            return engine.restore(self._priors)
        last = {self._qfactor(variable).variables[0]: variable for variable in self.latent}
        engine.start_messages()
        with engine.centring_once():
            for variable in self.latent:
                qfactor = self._qfactor(variable)
                if variable is not last[qfactor.variables[0]] or qfactor.implicit:
                    continue
                if self._is_alone(qfactor):
                    engine.assign(qfactor, qfactor.proposal())  # its prior would cost as much, and nothing reads it
                elif all(map(self.graph.densities, qfactor.variables)):
                    self.take_prior(variable)
                    engine.sharpen(variable)
        require_pinned(engine)
        self._priors = engine.state()
        return None

    # Breaking symmetry

    def _is_symmetric(self, gate: Variable) -> bool:
        """Whether all its states choose like priors."""
        for variable, plate in self.gates[gate]:
            if plate in variable.plates:
                mean = self._qfactor(variable).mean_of(variable)
                if any(variable in node.parents for node in self.graph.densities(gate)) and variable.shape:
                    mean = np.sort(mean, -1).round(12)  # the rows of a sticky transition differ only in their order
                gaps = abs(mean - mean.take([0], variable.plates.index(plate)))
                if (gaps > 1e-14 * abs(mean)).any():  # past rounding
                    return False
        return True

    def _needs_seed(self, gate: Variable, given: set[Variable], attempt: int) -> bool:
        is_free = given.isdisjoint([gate, *(variable for variable, _ in self.gates[gate])])
        return is_free and (attempt > 0 or self._is_symmetric(gate))

    def _is_behind_product(self, gate: Variable) -> bool:
        """Whether it sees the data only through a side of a product, which is zero until that is started."""
        sides = {gate, *(variable for key in self.products for variable in key)}
        return all(node.out in sides for node in self.graph.factors_of(gate))

    def _seed_gates(self, gates: list[Variable], attempt: int) -> None:
        engine, states, waiting = self.engine, dict[Variable, np.ndarray](), dict[Variable, np.ndarray]()
        for gate in gates:
            outs = (node.out for node in self.graph.factors_of(gate))
            if any(x is not None and x is not gate and x.observed is None for x in outs):
                self._set_states(waiting)  # its features read beliefs
                waiting = {}
            if gate not in self.features or len(self.gates) > 1 or attempt > 0 and self._has_covariates(gate):
                self.features[gate] = gate_features(engine, gate, states, engine.rng, attempt)
            features, count, shape = self.features[gate], states_of(gate), sizes(gate.plates)
            # Gates of one factor and one tree that started alike would stay alike, so each sees what the others leave.
            met = {x for node in self.graph.factors_of(gate) for x in node.variables if x.plates == gate.plates}
            for other in (x for x in states if x in met and self._qfactor(x) is self._qfactor(gate)):
                features = features and features.within(states[other].ravel())
            if gate in self.graph.groups.chains and features is not None and features.groups is None:
                labels = chain_labels(features, shape[-1], count, attempt, engine.rng)
            else:
                labels = features.cluster(count, engine.rng) if features else engine.rng.integers(count, size=shape)
            labels = labels.reshape(shape)
            if gate.missing is not None:
                labels = _matched(labels, gate, count)
            states[gate], waiting[gate] = labels[None], labels
        self._set_states(waiting)

    def _set_states(self, labels: Mapping[Variable, np.ndarray]) -> None:
        """The gates of one tree are set together, since each new belief costs a whole propagation."""
        for qfactor in dict.fromkeys(map(self._qfactor, labels)):
            own = [gate for gate in labels if self._qfactor(gate) is qfactor]
            if len(own) == 1:
                self.engine.assign(qfactor, qfactor.with_states(own[0], labels[own[0]]))
            else:
                self.engine.assign(qfactor, qfactor.near({x: x.family.statistics["onehot"](labels[x]) for x in own}))

    def _has_covariates(self, gate: Variable) -> bool:
        return any(covariates(node) for node in self.graph.factors_of(gate))

    def _seed_rates(self, given: set[Variable]) -> None:
        """The terms of a sum of rates are interchangeable, so each starts at its own size."""
        engine = self.engine
        rates = self.rates if given.isdisjoint(self.rates) else []
        blends = {v: blend for v in rates if (blend := row_blends(self.graph, v, engine.rng)) is not None}
        for variable in rates:
            qfactor = self._qfactor(variable)
            shape = variable.full_shape
            factors = blends.get(variable, engine.rng.gamma(*((1e3, 1e-3) if blends else (4.0, 0.25)), shape))
            engine.assign(qfactor, qfactor.near({variable: factors * qfactor.belief.mean}))
        self.update(v for v in rates if blends and v not in blends)

    def _seed_switches(self, tree: QFactor, attempt: int) -> None:
        """Every other start is soft, since what is off at every element falls back to its prior, and stays off."""
        engine = self.engine
        if attempt % 2 or any(variable in self.graph.groups.chains for variable in tree.variables):
            drawn = tree.draw(tree.belief, engine.rng, 1)
            return engine.assign(tree, sure_of(tree, {variable: states[0] for variable, states in drawn.items()}))
        noise = {key: 0.1 * engine.rng.standard_normal(inbox.shape) for key, inbox in tree.inboxes.items()}
        natural = tree.natural(tree.belief)
        return engine.assign(tree, tree.propose({key: natural[key] + noise[key] for key in natural}))

    def _perturb(self, variables: Iterable[Variable], size: float) -> None:
        """Under an undirected factor with no field, the uniform belief is a saddle."""
        for qfactor in dict.fromkeys(map(self._qfactor, variables)):
            if qfactor.time is None and not qfactor.implicit:
                natural = qfactor.natural(qfactor.belief)
                for variable in qfactor.variables:
                    noise = self.engine.rng.standard_normal(qfactor.inboxes[variable, "onehot"].shape)
                    natural[variable, "onehot"] = natural[variable, "onehot"] + size * noise
                self.engine.assign(qfactor, qfactor.propose(natural))


def _matched(labels: np.ndarray, gate: Variable, count: int) -> np.ndarray:
    """Renames clusters to agree best with the states that were observed."""
    from scipy.optimize import linear_sum_assignment

    assert gate.missing is not None
    agreement = np.zeros((count, count))
    np.add.at(agreement, (labels[~gate.missing], gate.codes(count)[~gate.missing]), 1)
    return linear_sum_assignment(-agreement)[1][labels]
