"""Making a prediction's edges carry the same columns as the training edges."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from hpctrain.errors import InputError
from hpctrain.graph.settings import SourceSettings
from hpctrain.graph.sources.edge_columns import FLAGS
from hpctrain.text import plain_name


def as_in_training(
    source: SourceSettings, schema: Mapping[str, Any], with_time: bool
) -> SourceSettings:
    """Fill in the flags that were left out, and put the same features in the same order."""
    trained = schema.get("edge_flags", {})
    features, given = tuple(trained.get("features", ())), source.edge_features
    is_same = sorted(map(plain_name, given)) == sorted(map(plain_name, features))
    (weight,), (time,) = (trained.get(role, [None]) for role in ("weights", "times"))
    return dataclasses.replace(
        source,
        edge_weight=source.edge_weight or weight,
        edge_features=features if is_same or not given else given,
        edge_time=source.edge_time or (time if with_time else None),
    )


def compare(trained: Mapping[str, Any], own: Mapping[str, Any], where: str) -> list[str]:
    """Given two graphs' schemas, refuse columns that have changed places, or are missing.

    Return a warning for each column that only has another name.
    """
    flags, own_flags = (schema.get("edge_flags", {}) for schema in (trained, own))
    known, warnings = {plain_name(name) for names in flags.values() for name in names}, []
    for role in ("weights", "features"):
        for old, new in zip(flags.get(role, ()), own_flags.get(role, ()), strict=False):
            change = f"{FLAGS[role]} was {old!r} in training, but is {new!r} in {where}"
            if plain_name(new) in known - {plain_name(old)}:
                raise InputError(f"{change}.\nGive predict the graph's files, without these flags.")
            if plain_name(new) != plain_name(old):
                warnings.append(f"warning: {change}. They are taken to be the same.")
    used = {name for role in ("weights", "features") for name in flags.get(role, ())}
    for relation, names in own.get("edge_columns", {}).items() if not warnings else ():
        had = used.intersection(trained.get("edge_columns", {}).get(relation, ()))
        if lacking := sorted(
            name for name in had if plain_name(name) not in map(plain_name, names)
        ):
            raise InputError(
                f"{relation} had the column {lacking[0]!r} in training, but lacks it in {where}."
                "\nAdd the column."
            )
    return warnings
