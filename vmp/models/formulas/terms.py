"""The right side of a formula, as the nodes of a linear predictor."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from ...errors import DataError, ModelError
from ...factors import ICAR, Exponential, Normal
from ...graph.data.labels import Labels, listed
from ...graph.data.tables import Table
from ...graph.definitions import Definition
from ...graph.design import ROWS, Design, Grouping, compact
from ...graph.design.transforms import Recipe
from ...graph.evaluate import evaluate
from ...graph.expressions import Constant, as_expression
from ..effects import Predictor, add_levels
from ..fields import add_bym2
from . import splines
from .factors import Categorical, Factors, apply
from .matrices import Matrix
from .syntax import GroupTerm, Term, Terms, function_of

AREAL = "bym2", "icar"


@dataclass
class Smooth:
    """`lines` are the fixed terms that its penalty leaves free."""

    name: str
    basis: Recipe
    lines: list[Term]
    by: Categorical | None


class TermBuilder:
    """Adds one formula's terms to a `predictor`, under names that begin with `prefix`, and records their recipes."""

    def __init__(self, predictor: Predictor, factors: Factors, design: Design, terms: Terms, prefix: str = "") -> None:
        self.predictor, self._factors, self._design, self._terms, self._prefix = (
            predictor,
            factors,
            design,
            terms,
            prefix,
        )
        self._g, self._syntax, self._run = predictor.g, factors.syntax, factors.run
        self.offsets: list[Recipe] = []
        self.given: list[int] = []  # the weights whose prior is the caller's
        self._smooths: list[Smooth] = []
        self._areal: list[tuple[str, ast.expr]] = []
        self._fixed: dict[frozenset[str], Term] = {}
        self._shares: dict[str, Any] = {}  # of each smooth's lines in the predictor
        for term in terms.fixed:
            self._sort(term)

    def _sort(self, term: Term) -> None:
        nodes = [self._syntax.tree(code) for code in term]
        if (kind := next((x for x in map(function_of, nodes) if x in ("s", "offset", *AREAL)), None)) is None:
            self._fixed.setdefault(frozenset(term), term)
        elif len(term) > 1:
            remedy = "Write s(x, by=z)" if kind == "s" else "Give it a term of its own"
            raise ModelError(f"{self._syntax.label(term)}: {kind}() cannot be in an interaction. {remedy}.")
        elif kind == "offset":
            self.offsets.append(self._factors.call(lambda x: self._factors.numbers(x)[0], nodes[0]))
        elif kind in AREAL:
            self._areal.append((kind, self._factors.call(lambda area: area, nodes[0])))
        else:
            self._smooths.append(smooth := self._factors.call(self._smooth, nodes[0]))
            self._fixed |= {frozenset(x): x for x in smooth.lines if frozenset(x) not in self._fixed}

    def _smooth(
        self, x: Any, z: Any = None, *, k: Any = None, by: Any = None, bs: Any = "tp", period: Any = None
    ) -> Smooth:
        factors, covariates = self._factors, [x] if z is None else [x, z]
        kind, size, period = map(factors.constant, (bs, k, period))
        if kind not in ("tp", "cr", "cc") or (z is not None and (kind != "tp" or period is not None)):
            raise ModelError('bs is "tp"; or, for one covariate, "cr", which is the same, or "cc" for a cyclic smooth.')
        if z is None:
            values = factors.measure(recipe := factors.numbers(x)[0])
            period = float(np.ptp(values)) if kind == "cc" and period is None else period
            basis = ["piecewise", recipe, *splines.penalised(values, 20 if size is None else size, period)]
        else:
            axes = [factors.standardised(factors.numbers(each)[0]) for each in covariates]
            points = np.stack(list(map(self._run, axes)), 1)
            basis = ["surface", *axes, *splines.penalised_surface(points, 50 if size is None else size)]
        lines: list[Term] = [] if period else [(ast.unparse(each),) for each in covariates]
        name = ", ".join(map(self._syntax.label, covariates))
        if by is None:
            return Smooth(f"s({name})", basis, lines, None)
        name, lines = f"s({name}, by={self._syntax.label(by)})", [(ast.unparse(by), *x) for x in ((), *lines)]
        if isinstance(factor := factors[ast.unparse(by)], Categorical):
            return Smooth(name, basis, lines, factor)
        recipe, values = factors.numbers(by)
        return Smooth(name, ["product", basis, apply("divide", recipe, np.sqrt(np.mean(values**2)) or 1)], lines, None)

    def _data(self, name: str, recipe: Recipe, columns: Any = ()) -> Any:
        self._design.inputs[name] = recipe
        node = self._g.data(name, Table(self._run(recipe), is_private=recipe[0] == "matrix"), ROWS)
        node.columns = tuple(columns)
        return node

    @property
    def offset(self) -> Any:
        return sum(map(self._run, self.offsets), 0.0)

    def add_fixed(self, centre: Any, reach: Any, priors: dict[str, Any], has_cutpoints: bool = False) -> Any:
        """Takes the terms' own priors out of `priors`. Returns the design matrix, or None."""
        prefix, intercept, terms = self._prefix, self._terms.intercept or has_cutpoints, self._fixed.values()
        matrix = Matrix(self._factors, sorted(terms, key=len), intercept)
        name = prefix + ("level" if matrix.shifted else "intercept") if intercept and not has_cutpoints else None
        if not matrix.names:
            self.predictor.add_fixed(name, centre, reach)
            return None
        data, inputs = self._data(f"{prefix}X", recipe := matrix.recipe(), matrix.names), matrix.units()
        places: dict[str, Any] = {column: k for k, column in enumerate(matrix.names)}
        places = {self._syntax.label(term): tuple(own) for term, own in matrix.positions.items() if own} | places
        places = {prefix + label: own for label, own in places.items()}
        places = {x: own for label, own in places.items() for x in (compact(label), label.replace("[T.", "["))} | places
        sds = (reach if intercept else np.hypot(reach, 3 * centre)) / inputs.scale
        prior, self.given = _prior(sds, places, priors)
        self.predictor.add_fixed(name, centre, reach, data, inputs.centre, prior, vector := f"{prefix}weights")
        (weights := self._g[vector]).columns = data.columns
        self._design.terms |= {label: (vector, own) for label, own in places.items()}
        for smooth in self._smooths:
            lines = {frozenset(x) for x in smooth.lines}
            lines |= {x - frozenset(smooth.lines[0]) for x in lines} if smooth.by else set()
            own = [k for term, positions in matrix.positions.items() if frozenset(term) in lines for k in positions]
            chosen = np.isin(np.arange(len(matrix.names)), own) * weights
            self._shares[smooth.name] = data @ chosen - inputs.centre @ chosen
        return self._run(recipe)

    def add_others(self, scale: Any, network: Any) -> None:
        """The smooths, the areal and group terms, and the offset. `scale` is that of the priors of their sds."""
        g, predictor, prefix = self._g, self.predictor, self._prefix
        for smooth in self._smooths:
            name, who = prefix + smooth.name, None
            if f"{name}_basis" in g.nodes:
                raise ModelError(f"the formula has {smooth.name} twice. Keep one.")
            if smooth.by is not None:
                self._design.inputs[f"{name}_label"] = smooth.by.recipe
                who = add_levels(g, f"{name}_levels", f"{name}_label", self._run(smooth.by.recipe))
            predictor.add_smooth(name, self._data(f"{name}_basis", smooth.basis), scale, who)
            self.name_quantity(smooth.name, predictor.parts[-1] + self._shares.get(smooth.name, 0.0))
        for kind, node in self._areal:
            self._add_areal(kind, node, scale, network)
        for grouping, terms in self._by_grouping().items():
            for count, term in enumerate(terms, 1):
                self._add_group(grouping, term, count, scale)
        self._design.details += [x.name for x in predictor.effects if x.name.endswith(("_effect", "_field"))]
        if self.offsets:
            predictor.parts.append(self._data(f"{prefix}offset", reduce(partial(apply, "add"), self.offsets)))
        self.name_quantity("linear_predictor", predictor.value)

    def _add_areal(self, kind: str, node: ast.expr, scale: Any, network: Any) -> None:
        g, label = self._g, self._syntax.label(node)
        if not hasattr(network, "edges"):
            raise ModelError(f"{kind}({label}) needs network=, a NetworkX graph whose nodes are the areas' labels.")
        areas, name = Labels.of(network.nodes), self._prefix + label
        present = self._run(["labels", recipe := self._factors.recipe(node)]).used().levels
        if (absent := areas.find(Labels(present)) < 0).any():
            raise DataError(f"the network has no node for {listed(present[absent])} of {label!r}. Add those to it.")
        recipe = self._design.inputs[f"{name}_area"] = self._factors.categorical(recipe, label, areas.values).recipe
        where = add_levels(g, plate := f"{name}_areas", f"{name}_area", self._run(recipe))
        if kind == "bym2":
            effects = [add_bym2(g, name, network, plate, float(scale)), g[f"{name}_field"]]
        else:
            sd = g.add(f"{name}_field_sd", Exponential(1 / scale))
            effects = [g.add(f"{name}_field", ICAR(network, sd=sd, scale=True), plate)]
        self.predictor.effects += effects
        self.predictor.parts.append(effects[0][where])

    def name_quantity(self, name: str, expression: Any) -> None:
        name = self._prefix + name
        self._design.quantities[compact(name)] = Definition((as_expression(expression),), name, summary=False)

    def _by_grouping(self) -> dict[Term, list[GroupTerm]]:
        """Terms of one grouping that correlate nothing become one, as (1 | g) + (0 + x | g) is (1 + x || g)."""
        found: dict[Term, list[GroupTerm]] = {}
        for term in self._terms.groups:
            for grouping in term.groupings:
                own = found.setdefault(next((x for x in found if set(x) == set(grouping)), grouping), [])
                own += [term] * all((x.effects, x.correlated) != (term.effects, term.correlated) for x in own)
        for grouping, terms in found.items():
            if terms[1:] and all(map(self._correlates_nothing, terms)):
                fixed = list(dict.fromkeys(x for term in terms for x in term.effects.fixed))
                effects = Terms(any(term.effects.intercept for term in terms), fixed, [])
                found[grouping] = [GroupTerm(effects, [grouping], False)]
        return found

    def _correlates_nothing(self, term: GroupTerm) -> bool:
        factors = [self._factors[code] for own in term.effects.fixed for code in own]
        is_plain = all(len(getattr(x, "suffixes", ())) == 1 for x in factors)
        return is_plain and (not term.correlated or term.effects.intercept + len(term.effects.fixed) == 1)

    def _add_group(self, grouping: Term, term: GroupTerm, count: int, scale: Any) -> None:
        label, effects = self._syntax.label(grouping), term.effects
        name = self._prefix + label + (f"_{count}" if count > 1 else "")
        if name.removeprefix(self._prefix) == "noise":
            raise ModelError("a grouping cannot be called 'noise', because noise_sd is the response's. Rename it.")
        recipe = ["combined", *(["labels", self._factors.recipe(self._syntax.tree(x))] for x in grouping)]
        own = Grouping(label, f"{name}_label", f"{name}_levels", f"{name}_effect")
        self._design.inputs[own.labels] = recipe
        self._design.groupings.append(own)
        who, data = add_levels(self._g, own.plate, own.labels, self._run(recipe)), None
        if (matrix := Matrix(self._factors, effects.fixed, effects.intercept)).names:
            columns = matrix.recipe(may_be_sparse=False)
            is_scalar = len(matrix.names) == 1 and not effects.intercept
            data = self._data(f"{name}_covariates", *((["only", columns],) if is_scalar else (columns, matrix.names)))
        self.predictor.add_group(name, who, scale, data, effects.intercept, term.correlated)


def _prior(sds: np.ndarray, places: Mapping[str, Any], priors: dict[str, Any]) -> tuple[Normal, list[int]]:
    """Of the weights. A term or a column that `priors` names takes that Normal; their positions come second."""
    means, given = np.zeros(len(sds)), []
    for name in [name for name in priors if isinstance(name, str) and places.keys() & {name, compact(name)}]:
        prior, own = priors.pop(name), np.array(places[name if name in places else compact(name)])
        if not (isinstance(prior, Normal) and all(type(x) is Constant for x in prior.arguments.values())):
            raise ModelError(f"the prior of the term {name!r} must be a vmp.Normal of known numbers.")
        if prior.family.shape not in ((), own.shape):
            raise ModelError(f"the prior of {name!r} has the shape {prior.family.shape}, and needs {own.shape}.")
        given += own.ravel().tolist()
        for port, x in prior.arguments.items():
            values = evaluate(x)[0]
            if port != "mean" and not (values > 0).all():
                raise ModelError(f"the prior of {name!r} needs a positive {port}.")
            (means if port == "mean" else sds)[own] = values ** {"variance": 0.5, "precision": -0.5}.get(port, 1)
    return Normal(means if means.any() else 0, sd=sds), given
