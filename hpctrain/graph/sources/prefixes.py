"""Flags of the form TYPE=FILE and SRC:REL:DST=FILE."""

from __future__ import annotations

import os
import re
from pathlib import Path

from hpctrain.errors import InputError
from hpctrain.graph.graph_types import Relation


def split_prefix(text: str) -> tuple[str, Path]:
    """Return the prefix, or "" if there is none, and the path. A path that exists has none."""
    found = re.fullmatch(r"(?s)([^=/]+)=(.+)", text)
    if found and not os.path.lexists(text):
        return found[1], Path(os.path.expanduser(found[2]))  # A shell leaves this ~ as it is.
    return "", Path(text)


def relation_of(prefix: str, text: str) -> Relation:
    """Return the relation that the prefix of `--edges TEXT` names."""
    parts = [part.strip() for part in prefix.split(":")]
    if len(parts) != 3 or not all(parts):
        raise InputError(
            f"--edges {text} does not name a relation, and a typed graph needs one for each file.\n"
            "Write it as SRC:REL:DST=FILE, such as user:buys:item=purchases.csv."
        )
    return Relation(*parts)
