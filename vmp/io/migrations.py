"""Bringing the document of an older file up to the present format."""

from typing import Any

from ..graph.groups import CHAIN, FACTORIZED, GAUSSIAN, MEAN_FIELD, SCALED

VERSION = 2
Document = dict[str, Any]


def _from_1(document: Document) -> None:
    """Version 1 lists `chains` and `joints`, all declared, in place of `groups`."""
    model = document["model"]
    families = {node["variable"]: node.get("class") for node in model["nodes"] if "variable" in node}
    latent = {node["variable"] for node in model["nodes"] if node.get("observed", "") is None}
    groups = [(CHAIN, [name]) for name in model.pop("chains")]
    stepped = (node["out"] for node in model["nodes"] if node.get("steps") == "later")
    groups += [(FACTORIZED, [name]) for name in stepped if (CHAIN, [name]) not in groups and name in latent]
    groups += [(SCALED if families[x[-1]] in ("Gamma", "Wishart") else GAUSSIAN, x) for x in model.pop("joints")]
    model["q"] = MEAN_FIELD
    model["groups"] = [{"kind": kind, "variables": names, "across": [], "reason": ""} for kind, names in groups]


def migrated(document: Document) -> Document:
    if document["version"] < 2:
        _from_1(document)
    return document
