"""The splits of OGB's link data sets: their held-out edges and their negatives."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hpctrain.errors import InputError
from hpctrain.tables.formats import streams
from hpctrain.tables.formats.streams import AnyPath

_ENDS = (("source_node", "target_node"), ("head", "tail"))
_NEGATIVES = {"edge_neg": "shared", "target_node_neg": "tails", "tail_neg": "tails"}
_NEGATIVES["head_neg"] = "heads"


class HeldOut(NamedTuple):
    """One split. Ids count within their node types."""

    name: str
    edges: np.ndarray  # Its shape is (2, n).
    relations: np.ndarray | None  # These are OGB's numbers.
    # "shared" has pairs. "tails" and "heads" have a row of other ends for each edge.
    negatives: dict[str, np.ndarray]


def read_splits(find: Callable[[str], AnyPath | None]) -> dict[str, HeldOut]:
    """Return the "val" and "test" edges, or nothing if the split's files do not list edges."""
    found: dict[str, HeldOut] = {}
    whole = find("split_dict")
    content = _load(whole) if whole else {}
    for split, stem in (("val", "valid"), ("test", "test")):
        path = whole or find(stem)
        if path and streams.suffix_of(path) == ".pt":
            entry = content.get(stem) if whole else _load(path)
            found[split] = _held_out(str(path), entry if isinstance(entry, Mapping) else {})
    return found


def _load(path: AnyPath) -> Mapping[str, Any]:
    """Read a dict of tensors or NumPy arrays. torch's loader refuses all other objects."""
    import torch

    reconstruct = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "ilqfdU")]
    allowed += [
        (reconstruct, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")
    ]
    with streams.opened(path) as file:
        data = io.BytesIO(file.read())
    with streams.explaining(path), torch.serialization.safe_globals(allowed):
        try:
            content = torch.load(data, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            content = None
    if not isinstance(content, Mapping):
        raise InputError(
            f"{path} holds pickled objects other than arrays, which are never loaded.\n"
            "Download the data set again."
        )
    return content


def _held_out(name: str, entry: Mapping[str, Any]) -> HeldOut:
    arrays = {key: np.asarray(value) for key, value in entry.items()}
    ends = next((pair for pair in _ENDS if set(pair) <= set(arrays)), None)
    sides = [arrays[key] for key in ends] if ends else list(arrays.get("edge", np.empty(0)).T)
    negatives = {kind: arrays[key] for key, kind in _NEGATIVES.items() if key in arrays}
    relations = arrays.get("relation")
    fits = len(sides) == 2 and sides[0].ndim == 1 and sides[0].shape == sides[1].shape
    fits = fits and (relations is None or relations.shape == sides[0].shape)
    for kind, array in negatives.items() if fits else ():
        is_shaped = array.shape[1:] == (2,) if kind == "shared" else len(array) == len(sides[0])
        fits = fits and array.ndim == 2 and is_shaped
    if not fits or any(array.dtype.kind not in "iu" for array in (*sides, *negatives.values())):
        raise InputError(
            f"{name} does not list edges as OGB does: it has {', '.join(arrays) or 'nothing'}.\n"
            "Download the data set again."
        )
    return HeldOut(name, np.stack(sides), relations, negatives)


def as_keys(
    held_out: HeldOut, relations: np.ndarray, heads: np.ndarray, tails: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a split's edges and negatives as a store keeps them, with nodes as source rows.

    `relations` has each edge's relation. `heads` and `tails` have, for each edge, the first row and
    the number of the nodes of that end's type.
    """

    def keys(ids: np.ndarray, types: np.ndarray) -> np.ndarray:
        if ((ids < 0) | (ids >= types[:, 1:])).any():
            raise InputError(
                f"{held_out.name} names a node that is out of range.\nDownload the data set again."
            )
        return ids + types[:, :1]

    src, dst = keys(held_out.edges[0, :, None], heads), keys(held_out.edges[1, :, None], tails)
    found = {"edges": np.hstack([src, dst, relations[:, None]])}
    for kind, ids in held_out.negatives.items():
        if kind == "shared":
            found[kind] = np.hstack([keys(ids[:, :1], heads[:1]), keys(ids[:, 1:], tails[:1])])
        else:
            found[kind] = keys(ids, heads if kind == "heads" else tails)
    return found
