"""R-GCN in DistDGL, on a graph from make_mag_graph.py. Nodes without features get learnt rows."""

import itertools
import json
import os
import time
from pathlib import Path

import dgl
import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from graph_peers import RANKS


def prepare(args):
    data, edges = np.load(args.graph), {}
    for key in (key for key in data if key.endswith("/edge_index")):
        (src, name, dst), (first, second) = key.split("/")[0].split(":"), torch.tensor(data[key])
        edges |= {(src, name, dst): (first, second), (dst, f"rev_{name}", src): (second, first)}
    counts = {key.split("/")[0]: int(data[key]) for key in data if key.endswith("/num_nodes")}
    graph, labels = dgl.heterograph(edges, counts), torch.from_numpy(data["paper/y"])
    is_train = torch.from_numpy(np.isin(np.arange(len(labels)), data["paper/train_idx"]))
    graph.nodes["paper"].data.update(x=torch.from_numpy(data["paper/x"]), y=labels, train=is_train)
    args.cache.mkdir(parents=True, exist_ok=True)
    dgl.distributed.partition_graph(
        graph, "graph", RANKS, str(args.cache), balance_ntypes={"paper": is_train}
    )
    info = {"features": graph.nodes["paper"].data["x"].shape[1], "classes": int(labels.max()) + 1}
    (args.cache / "info.json").write_text(json.dumps(info))


class Layer(torch.nn.Module):
    """It averages before it multiplies. DGL's GraphConv would multiply all input rows first."""

    def __init__(self, inputs, outputs, relations):
        super().__init__()
        self.root = torch.nn.Linear(inputs, outputs)
        self.relations, shape = relations, (len(relations), inputs, outputs)
        self.weights = torch.nn.Parameter(torch.randn(shape) / inputs**0.5)

    def forward(self, block, h):
        out = {name: self.root(h[name][: block.num_dst_nodes(name)]) for name in block.dsttypes}
        for relation, weight in zip(self.relations, self.weights, strict=True):
            if relation in block.canonical_etypes and block.num_edges(relation):
                means = dgl.ops.copy_u_mean(block[relation], h[relation[0]])
                out[relation[2]] = out[relation[2]] + means @ weight
        return out


class Model(torch.nn.Module):
    def __init__(self, features, width, layers):
        super().__init__()
        self.projection, self.layers = torch.nn.Linear(features, width), torch.nn.ModuleList(layers)

    def forward(self, blocks, h):
        h["paper"] = self.projection(h["paper"])
        for index, (layer, block) in enumerate(zip(self.layers, blocks, strict=True)):
            if index:
                h = {name: functional.dropout(rows.relu(), 0.5) for name, rows in h.items()}
            h = layer(block, h)
        return h["paper"]


def first_rows(shape, dtype):
    return torch.empty(shape, dtype=dtype).uniform_(-0.05, 0.05)


def work(args):
    torch.set_num_threads(1)
    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"])  # A server never returns from this.
    run, rank = Path(os.environ["PEER_RUN"]), int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{run}/gloo", rank=rank, world_size=RANKS)
    graph = dgl.distributed.DistGraph("graph", part_config=os.environ["DGL_CONF_PATH"])
    info, papers = json.loads((args.cache / "info.json").read_text()), graph.nodes["paper"].data
    tables = {
        name: dgl.distributed.DistEmbedding(
            graph.num_nodes(name),
            args.hidden,
            f"rows_{name}",
            first_rows,
            graph.get_node_partition_policy(name),
        )
        for name in graph.ntypes
        if name != "paper"
    }
    widths = [*[args.hidden] * len(args.fanout), info["classes"]]
    layers = (Layer(*pair, graph.canonical_etypes) for pair in itertools.pairwise(widths))
    model = torch.nn.parallel.DistributedDataParallel(Model(info["features"], args.hidden, layers))
    optimizers = [
        torch.optim.Adam(model.parameters(), lr=0.01),
        dgl.distributed.optim.SparseAdam(list(tables.values()), lr=0.01),
    ]
    seeds = dgl.distributed.node_split(papers["train"], graph.get_partition_book(), "paper")
    sampler = dgl.dataloading.NeighborSampler(args.fanout[::-1])
    batches = iter(
        dgl.dataloading.DistNodeDataLoader(
            graph, {"paper": seeds}, sampler, batch_size=args.batch, shuffle=True
        )
    )
    rows = []
    for _ in range(args.steps):
        start = time.perf_counter()
        inputs, outputs, blocks = next(batches)
        h = {name: table(inputs[name]) for name, table in tables.items()}
        scores = model(blocks, h | {"paper": papers["x"][inputs["paper"]]})
        loss = functional.cross_entropy(scores, papers["y"][outputs["paper"]])
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        rows.append(
            [time.perf_counter() - start, loss.item(), *(one.num_edges() for one in blocks)]
        )
    table = torch.tensor(rows[args.warmup :], dtype=torch.float64)
    dist.all_reduce(table)
    step, loss, *edges = (table / RANKS).median(0).values.tolist()
    if rank == 0:
        result = {"step_s": step, "loss": loss, "edges_per_layer": list(map(round, edges))}
        (run / "result.json").write_text(json.dumps(result))
    dist.barrier()
