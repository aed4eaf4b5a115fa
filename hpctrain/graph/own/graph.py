"""Minibatches of a partitioned graph for users' own models, in the form that PyG layers take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpctrain.errors import InputError
from hpctrain.graph.links.ends import Ends
from hpctrain.graph.links.splitting import split_edges
from hpctrain.graph.own import inference
from hpctrain.graph.own.inference import Outputs
from hpctrain.graph.own.loaders import (
    HeldOutLinkLoader,
    HeldOutLinks,
    NodeLoader,
    TrainingLinkLoader,
)
from hpctrain.graph.own.view import GraphView
from hpctrain.graph.sampling.loading import load_shard
from hpctrain.graph.sampling.seeds import SeedBatches
from hpctrain.graph.settings import StorageSettings
from hpctrain.graph.store import SPLITS, Store
from hpctrain.guard import Guard
from hpctrain.runs.position.loader import ResumableLoader


class Graph:
    """A machine's share of a partitioned graph, loaded from a store. Its ranks share one copy.

    Collective: every rank creates it, with the same options.

    Args:
        guard: The open guard or run.
        store: The store to load. It may have any number of parts.
        device: The device on which batches are returned.
        dtype: The type of the features in a batch.
        feature_cache: The fraction of the other machines' feature rows that each machine copies.
        half_features: Whether to keep the features in memory as float16.
        features_on_disk: Whether to read feature rows from the store only when they are needed.
        stage_dir: A folder on each node's local disk, to which the parts are copied first.
        task: With "link", the validation and test edges are held out as `train graph` does it, and
            the loaders yield links.
        target: The relation to predict, as "src:name:dst". The default is all but the reverses.
        num_negatives: The negatives that each link comes with. They have a random destination of
            the right type. Outside training, they are never real edges.
        split_seed: The random seed for a split of the links by chance.

    Raises:
        InputError: The store is damaged, the share does not fit in memory, or a feature is too
            large for float16.
    """

    def __init__(
        self,
        guard: Guard,
        store: Store,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        feature_cache: float = 0.1,
        half_features: bool = False,
        features_on_disk: bool = False,
        stage_dir: str | None = None,
        task: str | None = None,
        target: str | None = None,
        num_negatives: int = 1,
        split_seed: int = 0,
    ) -> None:
        if task not in (None, "link") or num_negatives < 0 or (target and not task):
            raise InputError(
                f"task is {task!r}, target is {target!r} and num_negatives is {num_negatives}.\n"
                'Give task="link" or nothing. Only links take a target and 0 or more negatives.'
            )
        storage = StorageSettings(feature_cache, half_features, features_on_disk, stage_dir)
        store = Store.open(guard, store.path, stage_dir)
        self._load = functools.partial(
            load_shard, guard, store, dtype, storage, torch.device(device)
        )
        shard, self._storage = self._load(), storage
        self._ends, self._num_negatives = Ends(store, target) if task else None, num_negatives
        if self._ends:
            with guard.internals.busy("holding edges out"):
                split = split_edges(shard, self._ends, split_seed)
                self._held_out = {
                    name: HeldOutLinks(shard, self._ends, edges, num_negatives, split_seed)
                    for name, edges in split.held_out.items()
                }
                shard.keep_edges(split.is_training)
        self._view = GraphView(shard, store, storage)

    def loader(
        self, split: str, fan_out: Sequence[int], global_batch_size: int, *, seed: int = 0
    ) -> ResumableLoader:
        """Return a loader of sampled minibatches, to pass to `run.steps`.

        Collective: every rank creates the loader, and every rank takes every batch.

        Args:
            split: Which nodes or links to take: "train", "val", "test" or, for nodes, "all". Only
                "train" is shuffled.
            fan_out: How many neighbours to sample for each layer, starting with the input layer. -1
                takes all neighbours. It applies to each relation.
            global_batch_size: The number of seed nodes or links in a step, over all ranks.
            seed: The random seed for shuffling and sampling.

        Returns:
            A loader that yields a `Batch` for each step, or None if this rank has no share of that
            step. For links, types, nodes without features, and edges with weights or features, it
            yields a `GraphBatch` instead.

        Raises:
            InputError: `split`, `fan_out` or `global_batch_size` is not valid.
        """
        if split not in (*SPLITS, "all"):
            raise InputError(f"the split is {split!r}. Use train, val, test or all.")
        if not fan_out or min(fan_out) < -1 or 0 in fan_out or global_batch_size < 1:
            raise InputError(
                f"fan_out is {list(fan_out or ())}, and global_batch_size is {global_batch_size}.\n"
                "Give a positive number or -1 for each layer, and a batch size of at least 1."
            )
        view, shard, types = self._view, self._view.shard, self._view.types
        if self._ends:
            options = view, self._ends, list(fan_out), seed, global_batch_size
            if split == "all":
                raise InputError('links have no split "all".\nUse train, val or test.')
            if split == "train":
                return TrainingLinkLoader(*options, self._num_negatives)
            return HeldOutLinkLoader(*options, self._held_out[split])
        mask = types.of_keys(shard.own_keys) == types.labelled
        mask = mask if split == "all" else shard.split == SPLITS.index(split) + 1
        seeds = SeedBatches(shard, mask, global_batch_size, seed, shuffle=split == "train")
        return NodeLoader(view, seeds, list(fan_out), seed)

    def infer(
        self,
        layers: Sequence[Callable[..., Any]],
        inputs: Callable[[Any, Any], Any] | None = None,
        edges: str | None = None,
    ) -> Outputs:
        """Compute a model's outputs for all nodes, layer by layer and over all neighbours.

        Collective. It computes no gradients. Put the model in evaluation mode first.

        Args:
            layers: Each is called as `layer(h, hop)`, with the rows of some input nodes and a
                `GraphHop`. It returns the rows of the hop's output nodes, after any activation.
            inputs: If given, the first layer takes `inputs(x, input_rows)` in place of `x`. All
                ranks call it equally often, so it may fetch the rows of a sharded table.
            edges: For links, which edges pass messages. Give "all" to recommend, as `predict` does.
                It loads the graph once more. Give "training" to evaluate on the held-out links.

        Returns:
            The last layer's outputs.

        Raises:
            InputError: A layer returns rows of the wrong shape, or links have no `edges`.
        """
        if edges not in (("all", "training") if self._ends else ("all", None)):
            raise InputError(
                f'edges is {edges!r}.\nGive edges="all" to use every edge. With task="link", give '
                'edges="training" to leave out the held-out ones.'
            )
        view = self._view
        if self._ends and edges == "all":
            view = GraphView(self._load(), view.store, self._storage)
        return inference.infer(view, layers, inputs)
