"""One class for each peer library, all with the same methods.

`unpack` turns a batch into (input nodes, seeds, sampled graph, edges per layer). `fetch` returns
features and labels. `apply` runs one layer on the sampled graph.
"""

import os

import numpy as np
import torch
import torch.distributed as dist

from graph_peers import RANKS


class InMemory:
    """The whole graph, loaded once and shared with the ranks by forking."""

    def __init__(self, args):
        self.args = args
        data = np.load(args.graph)
        self.x, self.y = torch.from_numpy(data["x"]), torch.from_numpy(data["y"])
        self.ids = {s: torch.from_numpy(data[f"{s}_idx"]) for s in ("train", "val")}
        names = ("indptr.npy", "indices.npy")
        self.build(*(torch.from_numpy(np.load(args.cache / name)) for name in names))

    def seeds(self, split):
        return self.ids[split][dist.get_rank() :: RANKS].clone()

    def fetch(self, inputs, seeds):
        return self.x.index_select(0, inputs.to(self.x.device)), self.y[seeds]


class DglLayers:
    def conv(self, inputs, outputs):
        from dgl.nn import GATConv, GraphConv, SAGEConv

        if self.args.model == "gcn":
            return GraphConv(inputs, outputs, allow_zero_in_degree=True)
        if self.args.model == "gat":
            heads = 4 if outputs == self.args.hidden else 1
            return GATConv(inputs, outputs // heads, heads, allow_zero_in_degree=True)
        return SAGEConv(inputs, outputs, "mean")

    def apply(self, conv, layer, h, blocks):
        return conv(blocks[layer], h).flatten(1)

    def unpack(self, batch):
        inputs, seeds, blocks = batch
        return inputs, seeds, blocks, [block.num_edges() for block in blocks]


class Dgl(DglLayers, InMemory):
    def build(self, indptr, indices):
        import dgl

        self.g = dgl.graph(("csc", (indptr, indices, indices[:0]))).formats("csc")

    def loader(self, seeds, **options):
        from dgl.dataloading import DataLoader, NeighborSampler

        sampler, workers = NeighborSampler(self.args.fanout[::-1]), self.args.samplers
        return DataLoader(
            self.g, seeds, sampler, num_workers=workers, persistent_workers=workers > 0, **options
        )


class GraphBolt(DglLayers, InMemory):
    def build(self, indptr, indices):
        import dgl.graphbolt as gb

        self.g = gb.fused_csc_sampling_graph(indptr.int(), indices.int())

    def loader(self, seeds, **options):
        import dgl.graphbolt as gb

        # The field is `seed_nodes` in DGL 2.1 and `seeds` in 2.3.
        self.field = "seed_nodes" if hasattr(gb.MiniBatch, "seed_nodes") else "seeds"
        pipe = gb.ItemSampler(gb.ItemSet(seeds.int(), names=self.field), **options)
        pipe = pipe.sample_neighbor(self.g, self.args.fanout[::-1])
        return gb.DataLoader(pipe, num_workers=self.args.samplers)

    def unpack(self, batch):
        return super().unpack((batch.input_nodes, getattr(batch, self.field), batch.blocks))


class DistDgl(DglLayers):
    def __init__(self, args):
        import dgl

        self.args = args
        # A server never returns from this call.
        dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"], use_graphbolt=args.graphbolt)
        self.g = dgl.distributed.DistGraph("graph", part_config=os.environ["DGL_CONF_PATH"])
        assert self.g.get_partition_book().partid == self.g.rank() == int(os.environ["RANK"])

    def seeds(self, split):
        from dgl.distributed import node_split

        return node_split(self.g.ndata[split], self.g.get_partition_book(), force_even=True)

    def loader(self, seeds, **options):
        from dgl.dataloading import DistNodeDataLoader, NeighborSampler

        return DistNodeDataLoader(self.g, seeds, NeighborSampler(self.args.fanout[::-1]), **options)

    def fetch(self, inputs, seeds):
        return self.g.ndata["x"][inputs], self.g.ndata["y"][seeds]


class Pyg(InMemory):
    def build(self, indptr, indices):
        from torch_geometric.data import Data
        from torch_geometric.sampler import NeighborSampler

        edges = torch.stack([indices, torch.repeat_interleave(indptr.diff())])
        self.g = Data(edge_index=edges, num_nodes=len(self.y))
        self.sampler = NeighborSampler(self.g, self.args.fanout, is_sorted=True)

    def loader(self, seeds, **options):
        from torch_geometric.loader import NeighborLoader

        workers = self.args.samplers
        return NeighborLoader(
            self.g,
            self.args.fanout,
            input_nodes=seeds,
            neighbor_sampler=self.sampler,
            num_workers=workers,
            persistent_workers=workers > 0,
            **options,
        )

    def unpack(self, batch):
        edges = np.cumsum(batch.num_sampled_edges)[::-1].tolist()
        batch.edge_index = batch.edge_index.to(self.args.device)
        return batch.n_id, batch.n_id[: batch.batch_size], batch, edges

    def conv(self, inputs, outputs):
        from torch_geometric.nn import SAGEConv

        return SAGEConv(inputs, outputs, "mean")

    def apply(self, conv, layer, h, batch):
        from torch_geometric.utils import trim_to_layer

        nodes, edges = batch.num_sampled_nodes, batch.num_sampled_edges
        if self.args.pyg_layers == "trim":
            index = batch.edge_index[:, : sum(edges[: len(edges) - max(layer - 1, 0)])]
            h, index, _ = trim_to_layer(layer, nodes, edges, h, index)
            return conv(h, index)
        hops = len(edges) - layer
        rows, (src, dst) = sum(nodes[:hops]), batch.edge_index[:, : sum(edges[:hops])]
        indptr = torch.searchsorted(dst, torch.arange(rows + 1).to(dst))  # they come sorted by dst
        adjacency = torch.sparse_csr_tensor(indptr, src, h.new_ones(len(src)), (rows, len(h)))
        return conv((h, h[:rows]), adjacency)
