"""Taking a program's state apart to save it, and putting saved state back in place."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from hpctrain.checkpoint import generators, tensors, tree
from hpctrain.checkpoint.dtensors import writers
from hpctrain.checkpoint.dtensors.local import Sharding, checked_shard, is_dtensor, local_part
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.guard.protocol.values import Spec, bytes_of, is_tensor, spec_of, storage_of

Role = Literal["parameter", "buffer", "other"]


@dataclass
class PerRank:
    """Marks state that differs between ranks. Each rank gets its own `value` back.

    Attributes:
        value: This rank's state.
        resize: What a resume on another number of ranks does. With "refuse" it raises
            `InputError`, unless the state was the same on all ranks. With "keep", the ranks that
            existed get their saved state, and new ranks keep the state that they have.
    """

    value: Any
    resize: Literal["refuse", "keep"] = "refuse"


@dataclass
class RandomState(PerRank):
    """Marks saved states of generators. On another rank count they are treated as generators."""

    resize: Literal["refuse", "keep"] = "keep"


@dataclass
class Sharded:
    """Marks the rows of a table that this rank holds: `values[i]` is the row with id `ids[i]`.

    Attributes:
        ids: A 1-D array of integers.
        values: An array or tensor, or a dict of them, such as weights and their optimizer state.
        owner: A function of the ids and the number of ranks, which returns a rank for each id. On
            another rank count, a row goes to that rank. Without `owner`, a row goes to the rank
            that lists its id in `ids`.
    """

    ids: Any
    values: Any
    owner: Callable[[np.ndarray, int], Any] | None = None

    def columns(self) -> dict[str, Any]:
        """Return the arrays by their names in a file."""
        if isinstance(self.values, Mapping):
            return {tree.child("values", name): array for name, array in self.values.items()}
        return {"values": self.values}


class Restored(Sharded):
    """Rows that a resume has read for one table. Nothing else holds them, so it may keep them."""


@dataclass
class Leaf:
    """A dense array or tensor in the state."""

    value: Any
    spec: Spec
    has_fixed_shape: bool = False  # A checkpoint with another shape or type is refused.
    role: Role = "other"
    is_live: bool = True  # Writing to it changes the program's state, and nothing else.

    @property
    def is_buffer(self) -> bool:
        """Whether it is a module's buffer. The ranks' buffers may differ, and rank 0's is saved."""
        return self.role == "buffer"

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(bytes_of(storage_of(self.value, self.spec)).data)


@dataclass(kw_only=True)
class Shard(Leaf):
    """This rank's part of a DTensor."""

    whole: Spec
    sharding: Sharding


@dataclass
class Parts:
    """A state's outline as JSON, and the things that the outline refers to, by their paths."""

    outline: Any = None
    arrays: dict[str, Leaf] = field(default_factory=dict)
    shards: dict[str, Shard] = field(default_factory=dict)
    sharded: dict[str, Sharded] = field(default_factory=dict)
    private: dict[str, Parts] = field(default_factory=dict)
    marked: dict[str, Any] = field(default_factory=dict)  # These are PerRanks and generators.
    module_tables: set[str] = field(default_factory=set)  # These `sharded` paths are in modules.
    empty: set[str] = field(default_factory=set)  # Rank 0 may have gathered these empty dicts.

    def digests(self) -> dict[str, str]:
        """Return a digest of each thing that must be the same on all ranks."""
        outline = xxhash.xxh3_128_hexdigest(json.dumps(self.outline).encode())
        arrays = {path: leaf.digest() for path, leaf in self.arrays.items() if not leaf.is_buffer}
        return arrays | {"": outline}

    def fingerprint(self) -> str:
        """Return a digest of everything that this rank holds, except its generators."""
        pieces = [json.dumps(self.outline), *(leaf.digest() for leaf in self.arrays.values())]
        pieces += [shard.digest() for shard in self.shards.values()]
        for table in self.sharded.values():
            pieces.append(take_apart([table.ids, table.values]).fingerprint())
        for path, part in self.private.items():
            if isinstance(self.marked[path], PerRank):
                pieces.append(part.fingerprint())
        return xxhash.xxh3_128_hexdigest("".join(pieces).encode())

    def generators(self) -> dict[str, Any]:
        marked = self.marked.items()
        return {path: value for path, value in marked if generators.is_generator(value)}


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class _Owner(NamedTuple):
    """The object whose `state_dict`, or the sparse tensor whose arrays, are being encoded."""

    roles: Mapping[str, Role]
    is_module: bool
    is_live: bool


def take_apart(state: Any, root: str = "", private: bool = False) -> Parts:
    """Describe `state` without copying its arrays. Raise `InputError` if it cannot be saved."""
    parts = Parts()
    owners = [_Owner({}, False, True)]

    def encode_inside(owner: _Owner, content: Any, path: str) -> Any:
        owners.append(owner)
        try:
            return tree.encode(content, path, special)
        finally:
            owners.pop()

    def role_of(value: Any, path: str) -> Role:
        is_trained = is_tensor(value) and value.requires_grad and value.is_leaf
        return owners[-1].roles.get(path, "parameter" if is_trained else "other")

    def special(value: Any, path: str) -> dict[str, Any] | None:
        owner = owners[-1]
        if tensors.is_uninitialized(value):
            return tensors.describe_uninitialized(value)
        if is_dtensor(value):
            shard = parts.shards[path] = _shard_of(value, path, role_of(value, path), private)
            return {"dtensor": path, **describe(shard.whole), **shard.sharding.describe(path)}
        if spec := spec_of(value):
            role = role_of(value, path)
            has_fixed_shape = owner.is_module and role != "buffer"
            parts.arrays[path] = Leaf(value, spec, has_fixed_shape, role, owner.is_live)
            return {"array": path, **describe(spec)}
        if tensors.is_sparse(value):
            node, arrays = tensors.split_sparse(value)
            roles = {tree.child(path, name): role_of(value, path) for name in arrays}
            return node | {"arrays": encode_inside(_Owner(roles, False, False), arrays, path)}
        if isinstance(value, Sharded) and not private:
            parts.sharded[path] = value
            if owner.is_module:
                parts.module_tables.add(path)
            return {"sharded": path, **_describe_table(value, path)}
        if isinstance(value, PerRank) or generators.is_generator(value):
            marked = isinstance(value, PerRank)
            inner = value.value if marked else generators.get_state(value)
            if private:
                return tree.encode(inner, path, special)
            parts.private[path], parts.marked[path] = take_apart(inner, path, True), value
            return {"private": path}
        if is_module(value):
            roles = {tree.child(path, name): role for name, _, role in _tensors_of(value)}
            content = _module_state(value, path)
            return encode_inside(_Owner(roles, True, owner.is_live), content, path)
        if is_stateful(value):
            content = value.state_dict()
            if tensors.is_distributed() and not hasattr(value, "param_groups"):
                parts.empty.update(_empty_dicts(content, path))
            return encode_inside(_Owner({}, False, False), content, path)
        return None

    parts.outline = tree.encode(state, root, special)
    return parts


def _empty_dicts(content: Any, path: str) -> list[str]:
    entries = {path: content}
    if isinstance(content, Mapping):
        entries |= {tree.child(path, key): entry for key, entry in content.items()}
    return [name for name, entry in entries.items() if isinstance(entry, dict) and not entry]


def _shard_of(tensor: Any, path: str, role: Role, private: bool) -> Shard:
    if private:
        raise InputError(
            f"the state's {path} is a DTensor inside a PerRank.\n"
            "Put it into the state as it is, or save its to_local()."
        )
    sharding = Sharding.of(tensor)
    sharding.describe(path)  # This refuses an unknown placement.
    local = checked_shard(tensor, path)
    spec = spec_of(local)
    assert spec is not None
    whole = spec._replace(shape=tuple(tensor.shape))
    return Shard(local, spec, role=role, whole=whole, sharding=sharding)


def _tensors_of(module: Any) -> Iterator[tuple[str, Any, Role]]:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        yield name, parameter, "parameter"
    for name, buffer in module.named_buffers(remove_duplicate=False):
        yield name, buffer, "buffer"


def _module_state(module: Any, path: str) -> Any:
    try:
        return module.state_dict()
    except ValueError as error:  # A lazy layer needs LazyModuleMixin for this call.
        lazy = [name for name, value, _ in _tensors_of(module) if tensors.is_uninitialized(value)]
        if not lazy:
            raise
        raise InputError(
            f"the state's {tree.child(path, lazy[0])} is not initialized, and its module cannot "
            "be saved like that.\nRun one forward pass on every rank before the run starts."
        ) from error


def describe(spec: Spec) -> dict[str, Any]:
    return {"dtype": spec.dtype, "shape": list(spec.shape), "torch": spec.device is not None}


def spec_in(node: Mapping[str, Any]) -> Spec:
    return Spec(node["dtype"], tuple(node["shape"]), "cpu" if node["torch"] else None)


def _describe_table(table: Sharded, path: str) -> dict[str, Any]:
    ids = spec_of(table.ids)
    if ids is None or len(ids.shape) != 1 or ids.storage.kind not in "iu":
        raise InputError(f"the ids of the state's {path} must be a 1-D array of integers.")
    columns = {}
    for name, array in table.columns().items():
        spec = spec_of(array)
        if spec is None or spec.shape[:1] != ids.shape:
            raise InputError(
                f"the state's {path} has {ids.shape[0]} ids, so its {name} must be an array of as "
                f"many rows, not {spec.describe() if spec else type(array).__name__}."
            )
        columns[name] = describe(spec._replace(shape=spec.shape[1:]))
    keys = list(table.values) if isinstance(table.values, Mapping) else None
    return {"keys": keys, "columns": columns}


def put_back(live: Any, saved: Any, path: str = "") -> Any:
    """Give `live` the `saved` state, in place if possible. Return the object to keep."""
    if saved is live:
        return live
    if isinstance(live, PerRank):
        live.value = put_back(live.value, saved, path)
    elif isinstance(live, Sharded):
        live.ids = put_back(live.ids, saved.ids, path)
        live.values = put_back(live.values, saved.values, path)
    elif generators.is_generator(live):
        generators.set_state(live, saved)
    elif is_stateful(live):
        try:
            if is_module(live) and isinstance(saved, Mapping):
                for name, tensor, _ in _tensors_of(live):
                    tensors.prepare_to_copy(tensor, saved.get(name))
            live.load_state_dict(saved)
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(
                f"the state's {path} does not accept what was saved: {error}\n"
                "Build it as the saved run did, or use a new folder."
            ) from error
    elif isinstance(live, MutableMapping) and isinstance(saved, Mapping):
        entries = {
            key: put_back(live[key], entry, tree.child(path, key)) if key in live else entry
            for key, entry in saved.items()
        }
        live.clear()
        live.update(entries)
    elif isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        pairs = enumerate(zip(live, saved, strict=False))
        items = [put_back(*pair, tree.child(path, index)) for index, pair in pairs]
        items += saved[len(items) :]
        if isinstance(live, tuple):
            return getattr(type(live), "_make", type(live))(items)
        live[:] = items
    elif isinstance(live, set) or hasattr(live, "maxlen"):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
    elif is_dtensor(live) and is_dtensor(saved):
        local_part(live).copy_(local_part(saved).view_as(local_part(live)))
    elif any(
        tensors.is_uninitialized(value) or tensors.is_sparse(value) for value in (live, saved)
    ):
        return _put_sparse_or_lazy(live, saved)
    elif (spec := spec_of(live)) and (theirs := spec_of(saved)):
        return _put_array(live, spec, saved, theirs)
    else:
        return saved
    return live


def _put_sparse_or_lazy(live: Any, saved: Any) -> Any:
    if tensors.is_uninitialized(saved):
        return live
    tensors.prepare_to_copy(live, saved)
    if not is_tensor(live) or not is_tensor(saved):
        return saved
    if (live.layout, live.shape, live.dtype) != (saved.layout, saved.shape, saved.dtype):
        return saved.to(live.device)
    with sys.modules["torch"].no_grad():  # A detached sparse tensor would get its own arrays.
        return live.copy_(saved)


def _put_array(live: Any, spec: Spec, saved: Any, theirs: Spec) -> Any:
    saved = theirs._replace(device=spec.device).wrap(storage_of(saved, theirs))
    if not is_tensor(live):
        if spec[:2] != theirs[:2] or not live.flags.writeable:
            return saved
        live[...] = saved
    elif spec[:2] == theirs[:2]:
        live.detach().copy_(saved)
    else:
        live.data = saved
    return live


def broadcast_state(guard: Guard, state: Any) -> None:
    """Give every rank the replicated state of rank 0. Collective."""
    mine = take_apart(state)
    if guard.size == 1:
        return

    def special(node: dict[str, Any]) -> Any:
        if "dtensor" in node:
            shard = mine.shards[node["dtensor"]]
            return shard.sharding.wrap(shard.value, shard.whole.shape)
        if "array" not in node:
            return (mine.sharded | mine.marked).get(next(iter(node.values())))
        leaf = mine.arrays.get(node["array"])
        # The other arrays may have another size on this rank, as those of a sparse tensor do.
        is_given = leaf is not None and (leaf.is_live or guard.rank == 0)
        received = guard.broadcast(leaf.value if leaf and is_given else None)
        return put_back(leaf.value, received) if leaf and leaf.is_live else received

    outline, paths = guard.broadcast((mine.outline, list(mine.shards)))
    if missing := [path for path in paths if path not in mine.shards]:
        raise InputError(
            f"the state's {missing[0]} is a DTensor on rank 0, but not on rank {guard.rank}.\n"
            "Build the same state on all ranks."
        )
    if paths:
        writers.make_copies_equal(guard, {path: mine.shards[path] for path in paths})
    theirs = tree.decode(outline, special)
    # Under torch.distributed a load_state_dict may be collective, so rank 0 calls it too.
    if guard.rank != 0 or tensors.is_distributed():
        put_back(state, theirs)
