"""A trained graph model's outputs, by the user's own ids."""

from __future__ import annotations

import dataclasses
import itertools
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpctrain.checkpoint.restore import choose
from hpctrain.errors import InputError
from hpctrain.graph.edge_flags import as_in_training
from hpctrain.graph.graph_types import relation_named
from hpctrain.graph.links.ends import Ends, warn_of_mixed_kinds
from hpctrain.graph.links.predict import recommendations, scored_pairs
from hpctrain.graph.sampling.loading import load_shard
from hpctrain.graph.sampling.shard import Shard
from hpctrain.graph.settings import (
    GraphPredictSettings,
    GraphSettings,
    SourceSettings,
    StoreRequest,
)
from hpctrain.graph.sources.end_columns import end_columns, require_own_type
from hpctrain.graph.sources.node_tables.columns import Columns
from hpctrain.graph.sources.turns import failing_together
from hpctrain.graph.sources.typed.tables import settings_for_ends
from hpctrain.graph.sources.typed.triples import RELATIONS, open_triples, triple_columns
from hpctrain.graph.store import Store, is_store
from hpctrain.graph.store_lookup import store_for
from hpctrain.graph.trained import Trained
from hpctrain.graph.user_ids import NodeList, UserIds, node_rows, nodes_in_order
from hpctrain.guard import Guard
from hpctrain.tables.cells import Batch, as_numpy
from hpctrain.tables.formats.opening import open_table
from hpctrain.tables.predictions import Rows
from hpctrain.tables.table import Table
from hpctrain.text import show
from hpctrain.training.devices import local_device, set_threads
from hpctrain.workloads.neural import weights_dtype
from hpctrain.workloads.predicting import trained_settings


def predict(guard: Guard, config: dict[str, Any], flags: GraphPredictSettings) -> Iterator[Rows]:
    """Yield the predictions on rank 0, and nothing on the other ranks. Collective."""
    if len(flags.data) > 1:
        raise InputError("a graph model predicts on one graph.\nGive one store or source.")
    storage = dataclasses.asdict(flags.storage)
    storage["half_features"] |= config["half_features"]
    is_other = bool(flags.data or flags.source.has_edges)
    path = next(iter(flags.data), None) if is_other else flags.run / config["store"]
    schema = {"times": [], **(config.get("schema") or {})}
    if not guard.broadcast(guard.rank == 0 and path and is_store(path)):
        # The model expects edges like those it was trained on.
        flags.partitioning.undirected |= config.get("undirected", False)
        flags.source = as_in_training(flags.source, schema, bool(config.get("embedding_dim")))
    _check_flags(config, flags)
    table = _open_list(flags, config) if guard.rank == 0 else None
    set_threads(guard)
    device, checkpoint = local_device(guard, flags.device), choose(guard, flags.run, flags.step)
    temporary = flags.out.with_name(f".{flags.out.name}.store")
    try:
        # Prediction needs no labels, and the task "link" accepts a graph with any or none.
        source = dataclasses.replace(flags.source, task="link")
        source = source if is_other else dataclasses.replace(source, id=None)  # It is for --only.
        request = StoreRequest(path, source, flags.partitioning)
        path = store_for(guard, request, temporary, is_in_use=False, schema=schema)
        store = Store.open(guard, path, flags.storage.stage_dir)
        if config.get("embedding_dim") and store.manifest["fingerprint"] != config["graph"]:
            raise InputError(
                f"{flags.run} has learnt a row for each node of its own graph, so it cannot "
                f"predict on {store.manifest['source']}.\nUse the graph that it was trained on, "
                "with the same nodes, edges and flags. For a changed graph, train again."
            )
        if not is_other and store.manifest["fingerprint"] != config["graph"]:
            raise InputError(
                f"the store {path} holds another graph than the one that {flags.run} was trained "
                f"on.\nTo predict on it all the same, name it: hpctrain predict {flags.run} {path}"
            )
        settings = trained_settings(GraphSettings, config, **storage)
        shard = load_shard(guard, store, weights_dtype(settings), settings, device)
        trained = Trained(shard, store, settings, checkpoint, schema)
        yield from _predictions(shard, store, trained, flags, table, config)
    finally:
        if guard.rank == 0:
            shutil.rmtree(temporary, ignore_errors=True)


def _check_flags(config: Mapping[str, Any], flags: GraphPredictSettings) -> None:
    is_link = config["task"] == "link"
    if not is_link and (flags.pairs or flags.top_k):
        raise InputError(
            f"{'--pairs' if flags.pairs else '--top-k'} needs a model of links, and {flags.run} "
            "predicts labels.\nTrain one with --task link."
        )
    if flags.source.target and not (
        flags.pairs or flags.top_k or flags.data or flags.source.has_edges
    ):
        raise InputError("--target applies to --pairs and --top-k.\nTo choose nodes, use --type.")
    if is_link and flags.what not in (None, "embeddings"):
        raise InputError(f"a model of links has no {flags.what}.\nLeave out --what.")
    if not is_link and flags.what == "embeddings" and config["num_layers"] == 1:
        raise InputError("a model of one layer has no embeddings.\nLeave out --what.")


def _open_list(flags: GraphPredictSettings, config: Mapping[str, Any]) -> Table | None:
    """Open the file of --pairs or of --only."""
    if (path := flags.pairs or flags.only) is None:
        return None
    # A file may name its columns as the training edges did.
    source, schema = flags.source, config.get("schema") or {}
    names = [
        *schema.get("edges", []),
        *itertools.chain(*schema.get("ends", {}).values()),
        *schema.get("types", ()),
    ]
    if flags.pairs and schema.get("triples"):
        table = open_triples(path, source)
    else:
        table = open_table(path, source, [source.src, source.dst, *names])
    if not len(table.sample):
        what = "pairs.\nGive two ids" if flags.pairs else "nodes.\nGive an id"
        raise InputError(f"{table.name} lists no {what} on each line.")
    return table


def _kinds(ends: Ends, flags: GraphPredictSettings) -> list[int]:
    """Return the kinds of query that --pairs or --top-k asks."""
    kinds, predicted = ends.kinds, list(map(ends.relation, ends.kinds))
    if target := flags.source.target:
        if not any(target in (str(relation), relation.name) for relation in predicted):
            ends.types.find_relation(target, "--target")
            raise InputError(
                f"{flags.run} was not trained to predict {target}.\n"
                f"Name a relation that it predicts, such as {predicted[0]}."
            )
        return [kinds[predicted.index(relation_named(predicted, target, "--target"))]]
    if flags.top_k and len(ends.targets) > 1:
        raise InputError(
            f"{flags.run} predicts {len(ends.targets):,} relations, and --top-k needs one.\n"
            f"Name it, such as --target {predicted[0]}."
        )
    return kinds[:1] if flags.top_k else kinds


def _pair_list(
    table: Table, source: SourceSettings, ends: Ends, kinds: list[int], schema: Mapping[str, Any]
) -> NodeList:
    """Find the columns of a file of pairs or of triples."""
    own = list(map(ends.relation, kinds))
    has_relations = ends.are_triples and table.width >= 3 and not table.names
    has_relations |= ends.types.is_typed and table.guess(RELATIONS[:3]) is not None
    if not has_relations and (len(kinds) == 1 or len(ends.targets) == 1):
        names = schema.get("edges") or schema.get("ends", {}).get(str(own[0]), [])
        columns = end_columns(table, settings_for_ends(table, own[0], source), names)
        return NodeList(table, columns, lambda batch: np.full(len(batch), kinds[0]))
    if table.width < 3:
        raise InputError(
            f"{table.name} does not say which relation its pairs are of.\nGive a head, a relation "
            f"and a tail on each row, or name one, such as --target {own[0]}."
        )
    head, column, tail = triple_columns(table, source)
    short = Counter(relation.name for relation in own)
    names = [*map(str, own), *(one.name if short[one.name] == 1 else None for one in own)]

    def kinds_of(batch: Batch) -> np.ndarray:
        places = pc.index_in(batch.verbatim(column), pa.array(names, pa.string()), skip_nulls=True)
        if places.null_count:
            row, what = pc.index(places.is_null(), True).as_py(), "is not a predicted relation"
            batch.refuse(row, column, what, f"Name one of them, such as {own[0]}.")
        return np.array(kinds * 2)[as_numpy(places)]

    return NodeList(table, [head, tail], kinds_of)


def _node_list(table: Table, names: list[str]) -> NodeList:
    """Find the column of ids in the file of --only. It may have one of the `names`."""
    column = table.guess(names)
    return NodeList(
        table, [(Columns(table, "nodes", SourceSettings()).id or 0) if column is None else column]
    )


def _node_keys(store: Store, flags: GraphPredictSettings, config: Mapping[str, Any]) -> range:
    """Return the keys of the nodes whose labels or embeddings are written."""
    types, labelled = store.types, config.get("labelled_type")
    if flags.type and labelled and flags.type != labelled and flags.what != "embeddings":
        types.find_type(flags.type, "--type")
        raise InputError(
            f"{flags.run} predicts the labels of {labelled}, and not of {flags.type}.\n"
            "Leave out --type, or pass --what embeddings."
        )
    if name := flags.type or labelled:
        return types.keys(types.find_type(name, "--type"))
    if flags.only and len(types.names) > 1:
        raise InputError(
            f"the ids in {flags.only} could be of the types {', '.join(types.names)}.\n"
            "Name one with --type."
        )
    return range(store.nodes)


def _predictions(
    shard: Shard,
    store: Store,
    trained: Trained,
    flags: GraphPredictSettings,
    table: Table | None,
    config: Mapping[str, Any],
) -> Iterator[Rows]:
    ids, ends, is_link = UserIds(store, shard), trained.ends, trained.objective.task == "link"
    schema, types, listed = config.get("schema") or {}, store.types, None
    kinds = _kinds(ends, flags) if flags.pairs or flags.top_k else []
    keys = ends.candidates(ends.opposite(kinds[0])) if kinds else _node_keys(store, flags, config)
    ranges = np.array([[[keys.start, keys.stop]]])
    if flags.pairs:  # Without types, any two nodes may be scored.
        ranges = np.stack([np.roll(ends.ranges, ends.count, axis=0), ends.ranges], axis=1)
        ranges = ranges if types.is_typed else np.array([[[0, shard.nodes]] * 2])
    with failing_together(shard.guard):
        if table and flags.pairs:
            listed = _pair_list(table, flags.source, ends, kinds, schema)
        elif table:
            name = types.names[types.of_keys(np.array(keys.start))]
            names = schema.get("edges") or schema.get("ends", {}).get(
                str(ends.relation((kinds or [0])[0])), []
            )
            listed = _node_list(
                table,
                [flags.source.id or ""] * bool(flags.source.id)
                + names[:1] * bool(flags.top_k)
                + [name, f"{name}_id"] * bool(name),
            )

        if listed and table:
            headers = [table.titles[column] for column in listed.columns]
            show(f"{table.describe()}; ids: {' and '.join(headers)}")
            if table.names and flags.only and not flags.source.id:
                header = table.names[listed.columns[0]]
                require_own_type(table.name, header, name, types.names, schema.get("ends", {}))

    def chunks() -> Iterator[np.ndarray]:
        if flags.pairs or flags.only:
            return (nodes if flags.pairs else nodes[:, 0] for nodes in ids.read(listed, ranges))
        return nodes_in_order(shard, keys)

    # A list is read twice, so that it need not be held. A wrong id is found before any work.
    is_needed = (shard.own_keys >= keys.start) & (shard.own_keys < keys.stop)
    if flags.pairs or flags.only or flags.top_k:
        is_needed[:] = bool(flags.top_k)
    for nodes in chunks() if flags.pairs or flags.only else ():
        rows = (nodes[:, :2] if flags.pairs else nodes) - shard.first
        is_needed[rows[(rows >= 0) & (rows < shard.count)]] = True
    what = flags.what or ("embeddings" if is_link else "labels")
    outputs = trained.outputs(
        np.flatnonzero(is_needed) + shard.first,
        Path(flags.storage.stage_dir or flags.out.parent),
        is_hidden=what == "embeddings" and not is_link,
    )
    scoring = trained.decoder, outputs, ids, chunks()
    if flags.pairs:
        yield from scored_pairs(shard, ends, *scoring, kinds)
    elif flags.top_k:
        if shard.guard.rank == 0:
            warn_of_mixed_kinds(store)
        yield from recommendations(shard, ends, kinds[0], *scoring, flags.top_k)
    else:
        objective = None if what == "embeddings" else trained.objective
        yield from node_rows(shard, types, outputs, ids, chunks(), keys, objective, what)
