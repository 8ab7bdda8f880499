"""A conditioned fit in a file: its first run as any other, and then the parts of its mixture."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ...io.model import ModelReader, ModelWriter
from ...io.posterior import Stated
from ...io.values import Reader, Writer
from ...posterior.conditioned.cloud import Cloud
from ...posterior.conditioned.coordinates import Space, coordinates_for
from ...posterior.conditioned.mixture import FitMixture
from ...posterior.correction.shifts import Corrections
from ..fit import Fit
from ..saving import beliefs_of, document_of, fit_of, hidden_nodes, with_pairs
from .fit import ConditionedFit
from .refits import PointFit, Points


def conditioned_document(fit: Any, values: Writer, hidden: Collection[str]) -> dict[str, Any]:
    """`hidden` names the nodes whose values, and the plates whose labels, stay out of the file."""
    mixture = fit.mixture
    entry = values.each({"reasons": fit.reasons, "log_weights": mixture.log_weights, "states": mixture.states})
    entry |= values.each({"elbo": float(fit.elbo), "log_evidence": float(fit.log_evidence), "ended": fit.stop_reason})
    entry |= values.each({"shapes": mixture.shapes} if mixture.shapes else {})
    if mixture.cloud:
        points = mixture.parts[0].points
        entry["cloud"] = values.each(
            {name: getattr(mixture.cloud, name) for name in ("coordinates", "masses", "points", "names")}
        )
        entry["evidences"] = values.encode(np.array([part.log_evidence for part in mixture.parts]))
        entry["given"] = ModelWriter(values, hidden_nodes(points.graph, hidden)).graph(points.graph)
        entry["beliefs"] = [[x.encoded(values) for x in beliefs_of(own, hidden)] for own in points.posteriors]
        if mixture.parts[0]._corrections.shifts:
            entry["corrections"] = [values.encode(x._corrections.stated(x._corrections.shifts)) for x in mixture.parts]
    else:
        entry["parts"] = [document_of(part, values, hidden) for part in mixture.parts]
    if fit.graph.conditions:
        entry["whole"] = ModelWriter(values, hidden_nodes(fit.graph, hidden)).graph(fit.graph)
        return {"conditioning": entry}
    return {"conditioning": entry | {"first": document_of(fit.first, values, hidden)}}


def conditioned_fit(entry: dict[str, Any], values: Reader, custom: list[str]) -> Fit:
    log_weights, cloud = values.decode(entry["log_weights"]), None
    parts: list[Fit]
    if "cloud" in entry:
        arrays, graph = values.each(entry["cloud"]), ModelReader(values).graph(entry["given"])
        space = Space([x for name in arrays["names"] if (x := coordinates_for(graph[name]))])
        cloud = Cloud(space, arrays["coordinates"], arrays["masses"], arrays["points"], np.exp(log_weights))
        beliefs = [[Stated.decoded(x, values) for x in own] for own in entry["beliefs"]]
        points = Points.stated(with_pairs(graph, beliefs[0]), space.values(cloud.points), beliefs)
        parts = [
            PointFit(points, position, float(log)) for position, log in enumerate(values.decode(entry["evidences"]))
        ]
        for part, stated in zip(parts, entry.get("corrections", ())):
            part._corrections = Corrections.restored(values.decode(stated), lambda name: graph[name].full_shape)
        if cloud.coordinates.shape != (len(cloud.masses), cloud.points.shape[1]) or not (
            len(cloud.points) == len(points.posteriors) == len(parts)
        ):
            raise ValueError("the points that it is conditioned on do not match its beliefs")
    else:
        parts = [fit_of(document, values, custom) for document in entry["parts"]]
    if log_weights.shape != (len(parts),) or np.isnan(log_weights).any():
        raise ValueError("its weights do not match its parts")
    first = fit_of(entry["first"], values, custom) if "first" in entry else parts[log_weights.argmax()]
    whole = ModelReader(values).graph(entry["whole"]) if "whole" in entry else first.graph
    shapes = values.decode(entry["shapes"]) if "shapes" in entry else {}
    if any(x.shape[:-1] != (3, *whole[name].full_shape) or not np.isfinite(x).all() for name, x in shapes.items()):
        raise ValueError("its marginals do not match its variables")
    mixture = FitMixture(whole, parts, log_weights, cloud, values.decode(entry["states"]), shapes)
    for name in (name for name in mixture.names if name in whole):  # a damaged file is refused when it is loaded
        if not np.isfinite(mixture.marginal(whole[name]).mean).all():
            raise ValueError(f"the marginal of {name!r} is not a distribution")
    if cloud and cloud.names != [part.name for part in cloud.space.parts if graph[part.name].complete]:
        raise ValueError("its parts do not observe what it is conditioned on")
    evidence, elbo = (float(values.decode(entry[name])) for name in ("log_evidence", "elbo"))
    return ConditionedFit(first, mixture, values.decode(entry["reasons"]), evidence, elbo, entry["ended"])
