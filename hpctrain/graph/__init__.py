"""Graph neural networks on a graph that is partitioned over the ranks."""

from typing import TYPE_CHECKING

from hpctrain.lazy import lazy_exports

if TYPE_CHECKING:
    from hpctrain.graph.own.batches import GraphBatch, GraphHop
    from hpctrain.graph.own.graph import Graph
    from hpctrain.graph.own.inference import Outputs
    from hpctrain.graph.partition.importing import write_store
    from hpctrain.graph.store import Store

__all__ = ["Graph", "GraphBatch", "GraphHop", "Outputs", "Store", "write_store"]

__getattr__ = lazy_exports(
    __name__,
    {
        "graph.partition.importing": ("write_store",),
        "graph.own.batches": ("GraphBatch", "GraphHop"),
        "graph.own.graph": ("Graph",),
        "graph.own.inference": ("Outputs",),
        "graph.store": ("Store",),
    },
)
