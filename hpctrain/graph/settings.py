"""Settings for partitioning a graph and for training on it. They follow DistDGL's flags."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hpctrain.cluster import launcher
from hpctrain.errors import InputError
from hpctrain.settings import (
    COUNT,
    COUNT_OR_ZERO,
    FRACTION,
    INTEGER,
    NON_NEGATIVE,
    PROBABILITY,
    choice,
    group,
    positional,
    setting,
)
from hpctrain.tables.settings import ReadingSettings
from hpctrain.text import say
from hpctrain.workloads.class_weights import class_weight_setting
from hpctrain.workloads.settings import NeuralPredictSettings, NeuralSettings, option

TASKS = ("classes", "multilabel", "regression", "link")
ROLES = ("edges", "features", "labels", "ids", "train", "val", "test")
_TASK = "what to learn (default: inferred from the labels)"
_TARGET = "in a typed graph, the relation SRC:REL:DST or the node type to predict"


def _parse_fan_out(text: str) -> tuple[int, ...]:
    try:
        numbers = tuple(int(part) for part in text.split(","))
    except ValueError:
        numbers = (0,)
    if any(number < 1 and number != -1 for number in numbers):
        raise ValueError(
            f"needs a positive number or -1 for each layer, like 15,10,5, not {text!r}"
        )
    return numbers


def _parse_key(text: str) -> tuple[str, str]:
    role, _, name = text.partition("=")
    return choice(*ROLES)(role), name


def _text_setting(text: str, metavar: str) -> Any:
    return setting(None, str, text, metavar=metavar)


def _files(text: str) -> Any:
    return setting((), str, text, many=True, metavar="FILE")


@dataclass
class SourceSettings(ReadingSettings):
    """Where a graph's edges, features and labels are, and how to read them."""

    edges: tuple[str, ...] = _files("a table of edges, or SRC:REL:DST=FILE for one relation")
    triples: tuple[str, ...] = _files("edges as head, relation and tail, or in N-Triples")
    nodes: tuple[str, ...] = _files(
        "a table of node ids, with optional features, labels, splits; or TYPE=FILE"
    )
    features: tuple[str, ...] = _files("a table with features for each node, or TYPE=FILE")
    labels: tuple[str, ...] = _files("a table with a label for each node, or TYPE=FILE")
    train: tuple[str, ...] = _files("the training nodes, with or without labels; or edges")
    valid: tuple[str, ...] = _files("the validation nodes or edges")
    test: tuple[str, ...] = _files("the test nodes or edges")
    target: str | None = _text_setting(_TARGET, "NAME")
    edge_weight: str | None = _text_setting("the column that weights the messages", "COLUMN")
    edge_features: tuple[str, ...] = setting(
        (), str, "a column of the edges to add to their messages", many=True, metavar="COLUMN"
    )
    edge_time: str | None = _text_setting("the column by which links are split in time", "COLUMN")
    ignore: tuple[str, ...] = setting(
        (), str, "a column to leave out of the nodes' features", many=True, metavar="COLUMN"
    )
    categorical: tuple[str, ...] = setting(
        (), str, "a column of the nodes whose values are categories", many=True, metavar="COLUMN"
    )
    id: str | None = _text_setting("the column of node ids", "COLUMN")
    label: tuple[str, ...] = setting((), str, "a column of labels", many=True, metavar="COLUMN")
    src: str | None = _text_setting(
        "the column of the edges' sources (default: the first)", "COLUMN"
    )
    dst: str | None = _text_setting(
        "the column of the edges' destinations (default: the second)", "COLUMN"
    )
    key: tuple[tuple[str, str], ...] = setting(
        (),
        _parse_key,
        f"the array that has a role: {', '.join(ROLES)}",
        many=True,
        metavar="ROLE=NAME",
    )
    task: str | None = setting(None, TASKS, _TASK)
    split: str | None = _text_setting("which of several splits to use (default: the first)", "NAME")
    split_seed: int = setting(0, INTEGER, "the random seed for splitting a graph that has no split")
    drop_dangling: bool = setting(False, None, "leave out edges that name an unknown node")
    row_order: str | None = setting(
        None, ("nodes", "id"), "whether rows with no id follow the node table, or the ids 0, 1, ..."
    )
    feature_lists: str | None = setting(
        None, ("dense", "indices"), "whether a JSON list has the values, or the indices of the 1s"
    )

    def __post_init__(self) -> None:
        for role in ("nodes", "features", "labels"):  # Code may give a single file.
            if isinstance(given := getattr(self, role), str):
                setattr(self, role, (given,))

    @property
    def has_edges(self) -> bool:
        return bool(self.edges or self.triples)

    def link_splits(self) -> list[tuple[int, str]]:
        """Return each file of --train, --valid and --test after its split, if they list edges."""
        given = (self.train, self.valid, self.test) if self.task == "link" else ()
        return [(split, text) for split, texts in enumerate(given, 1) for text in texts]


@dataclass
class PartitionSettings:
    """How to partition a graph."""

    num_parts: int | None = setting(
        None, COUNT, "the number of parts (default: one for each rank)", may_change_on_resume=True
    )
    part_method: str = setting(
        "metis", ("metis", "random"), "how to assign nodes to parts", may_change_on_resume=True
    )
    undirected: bool = setting(
        False, None, "add each edge's reverse, and drop duplicates", may_change_on_resume=True
    )
    balance_train: bool = setting(
        False, None, "also balance the training nodes", may_change_on_resume=True
    )
    balance_edges: bool = setting(False, None, "also balance the edges", may_change_on_resume=True)


@dataclass
class StorageSettings:
    """Where a host keeps the features of its share of a store."""

    feature_cache: float = setting(
        0.1,
        FRACTION,
        "the fraction of the other machines' feature rows that each machine caches",
        may_change_on_resume=True,
    )
    half_features: bool = setting(False, None, "keep the features in memory as float16")
    features_on_disk: bool = setting(
        False,
        None,
        "read feature rows from the store only when they are needed",
        may_change_on_resume=True,
    )
    stage_dir: str | None = setting(
        None,
        str,
        "a folder on each node's local disk, to which its parts are copied first",
        may_change_on_resume=True,
        metavar="FOLDER",
    )


@dataclass
class GraphSettings(StorageSettings, NeuralSettings):
    """The settings of the built-in graph models and their training."""

    task: str | None = setting(None, TASKS, _TASK)
    model: str = setting("sage", ("sage", "gcn", "gat", "rgcn", "rgat"), "the kind of layer")
    num_heads: int = setting(4, COUNT, "the number of attention heads in the hidden layers")
    num_hidden: int = setting(64, COUNT, "the width of the hidden layers")
    num_layers: int | None = setting(
        None, COUNT, "the number of layers (default: the length of --fan-out)"
    )
    fan_out: tuple[int, ...] | None = setting(
        None,
        _parse_fan_out,
        "neighbours to sample, input layer first; -1 takes all (default: 10,25)",
    )
    dropout: float | None = setting(
        None, PROBABILITY, "the probability of dropping a hidden unit (0.5; 0 for links)"
    )
    weight_decay: float | None = setting(
        None, NON_NEGATIVE, "the L2 penalty in Adam (0.0005; 0 for links)"
    )
    class_weight: str | None = class_weight_setting()
    # Version 0.1.0 lacks this. The workload adds it to a run's identity unless it is the default.
    sampler: str = setting(
        "neighbor",
        ("neighbor", "labor"),
        "how neighbours are drawn; with labor, nodes that share neighbours choose the same ones",
        may_change_on_resume=True,
    )
    # Version 0.1.0 lacks these five. The workload adds them to a run's identity if they apply.
    embedding_dim: int | None = option(
        None, COUNT, "the width of the learnt rows of nodes without features (64)"
    )
    num_bases: int | None = option(
        None, COUNT_OR_ZERO, "the matrices that all relations share in rgcn and rgat; 0 shares none"
    )
    target: str | None = option(None, str, _TARGET, "NAME")
    decoder: str | None = option(
        None, ("dot", "distmult", "mlp"), "how two nodes' outputs give a link's score"
    )
    num_negatives: int | None = option(
        None, COUNT, "the random nodes that each training edge is compared with (64)"
    )
    batch_size_eval: int = setting(
        100_000,
        COUNT,
        "the maximum number of nodes that a rank evaluates at once",
        may_change_on_resume=True,
    )
    num_samplers: int | None = setting(
        None,
        COUNT_OR_ZERO,
        "how many steps to sample in advance (default: 0 on a CPU, 1 on a GPU)",
        may_change_on_resume=True,
    )
    kernels: str = setting(
        "auto",
        ("auto", "numba", "torch", "triton"),
        "which kernels to use; auto means numba on a CPU and triton on a GPU",
        may_change_on_resume=True,
    )

    def __post_init__(self) -> None:
        self.fan_out = self.fan_out or (10,) * ((self.num_layers or 2) - 1) + (25,)
        self.num_layers = self.num_layers or len(self.fan_out)
        if self.num_layers != len(self.fan_out):
            raise InputError(
                f"--num-layers is {self.num_layers}, but --fan-out has {len(self.fan_out)} numbers."
                "\nGive one number a layer."
            )
        has_heads = self.model in ("gat", "rgat") and self.num_layers > 1
        if has_heads and self.num_hidden % self.num_heads:
            raise InputError(
                f"--num-hidden {self.num_hidden} cannot be shared by {self.num_heads} heads.\n"
                "Make it a multiple of --num-heads."
            )


@dataclass
class DistDglFlags:
    """DistDGL's flags that hpctrain does not need. They are accepted, with a warning."""

    graph_name: str | None = setting(None, str, argparse.SUPPRESS)
    ip_config: str | None = setting(None, str, argparse.SUPPRESS)
    num_gpus: str | None = setting(None, str, argparse.SUPPRESS)
    num_omp_threads: str | None = setting(None, str, argparse.SUPPRESS)

    def __post_init__(self) -> None:
        reasons = {
            "graph_name": "a store holds one graph",
            "ip_config": "MPI finds the nodes",
            "num_gpus": "each rank takes a GPU if it has one",
            "num_omp_threads": "threads follow the rank's cores, or OMP_NUM_THREADS",
        }
        for name, reason in reasons.items():
            if getattr(self, name) is not None and launcher.rank() == 0:
                say(f"warning: --{name} is ignored: {reason}.")


class StoreRequest(NamedTuple):
    """A store, or a source to partition. With no path and no files, it is the built-in example."""

    path: Path | None
    source: SourceSettings
    partitioning: PartitionSettings


@dataclass
class ExampleSettings(GraphSettings):
    """The flags of `hpctrain` with no command, which trains on the built-in graph."""

    partitioning: PartitionSettings = group(PartitionSettings)
    source: SourceSettings = group(SourceSettings)
    distdgl: DistDglFlags = group(DistDglFlags)

    def request(self) -> StoreRequest:
        return StoreRequest(None, self.source, self.partitioning)


@dataclass
class GraphTrainSettings(ExampleSettings):
    """The flags of `train graph`."""

    graph: Path | None = positional(
        "?", Path, "a store, or a graph to partition into RUN; or give --edges", "STORE|SOURCE"
    )
    part_config: Path | None = option(None, Path, "DistDGL's name for the STORE argument", "STORE")

    def __post_init__(self) -> None:
        super().__post_init__()
        # In DistDGL, this is a JSON file inside the folder of parts.
        if config := self.part_config:
            self.graph = self.graph or (config.parent if config.suffix == ".json" else config)
            self.out = self.out or Path("runs", self.graph.resolve().name)
        if self.graph is None and not self.source.has_edges:
            raise InputError(
                "a STORE, a SOURCE or --edges is needed, to say what to train on.\n"
                "See: hpctrain train graph --help"
            )

    def request(self) -> StoreRequest:
        return StoreRequest(self.graph, self.source, self.partitioning)


@dataclass
class GraphPredictSettings(NeuralPredictSettings):
    """The flags of `predict` for a graph run."""

    only: Path | None = setting(None, Path, "a file of the node ids to predict", metavar="FILE")
    pairs: Path | None = setting(
        None, Path, "for a link model, a file of sources and destinations to score", metavar="FILE"
    )
    top_k: int | None = setting(
        None, COUNT, "for a link model, write each source's best K new destinations", metavar="K"
    )
    type: str | None = setting(
        None, str, "in a typed graph, the type of the nodes to write", metavar="TYPE"
    )
    storage: StorageSettings = group(StorageSettings)
    source: SourceSettings = group(SourceSettings)
    partitioning: PartitionSettings = group(PartitionSettings)

    def __post_init__(self) -> None:
        others = {"--top-k": self.top_k, "--only": self.only, "--what": self.what}
        if self.type and (self.pairs or self.top_k):
            raise InputError(
                "--type does not apply to links, whose relation gives the types.\n"
                "Leave it out, or name a relation with --target."
            )
        if self.pairs and (clash := next((flag for flag in others if others[flag]), None)):
            raise InputError(f"--pairs cannot be combined with {clash}.\nLeave one of them out.")
        if self.top_k and self.what:
            raise InputError("--top-k cannot be combined with --what.\nLeave one of them out.")
