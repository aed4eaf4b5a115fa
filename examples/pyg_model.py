"""The PyG model that equals one that `hpctrain export` wrote. It does not import hpctrain.

    model = load("exported")
    x = model.encode({"price": prices, "colour": colours})  # A node table's columns, by name.
    outputs = model(x, edge_index)

For a typed graph, `x` and the outputs are dicts by node type, and `edge_index` is a dict by edge
type. Nodes are numbered by the column `row` of nodes.parquet. A type without features needs no x.
Features that were given as an array need no `encode`.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.utils import add_self_loops


class Model(nn.Module):
    def __init__(self, about, state):
        super().__init__()
        self.kind, self.has_weights = about["model"], about["has_edge_weights"]
        self.schema = about["schema"]
        self.labels = about["labels"] if about["task"] == "regression" else None
        self.names = [entry["name"] for entry in about["node_types"]]
        self.edge_types = [tuple(entry) for entry in about["edge_types"]]
        self.is_typed = self.names != [""]
        self.embeddings, self.projections = nn.ModuleDict(), nn.ModuleDict()
        inputs = [entry["features"] or about["embedding_dim"] for entry in about["node_types"]]
        first = inputs[0] if len(set(inputs)) == 1 else about["num_hidden"]
        for number, (entry, width) in enumerate(zip(about["node_types"], inputs, strict=True)):
            if not entry["features"]:
                self.embeddings[str(number)] = nn.Embedding(entry["nodes"], width)
            if width != first:
                self.projections[str(number)] = nn.Linear(width, first)

        last = about["num_hidden"] if about["task"] == "link" else len(about["labels"]["names"])
        widths = [first, *[about["num_hidden"]] * (about["num_layers"] - 1), last]
        self.convs, self.roots = nn.ModuleList(), nn.ModuleList()
        for index, (inner, outer) in enumerate(itertools.pairwise(widths), 1):
            heads = about["num_heads"] if index < about["num_layers"] else 1
            self._add_layer(inner, outer, heads, about["num_bases"] or None)
        own = {name[8:]: value for name, value in state.items() if name.startswith("decoder.")}
        self.decoder = nn.ParameterDict(own)

    def _add_layer(self, inner, outer, heads, bases):
        relations = len(self.edge_types)
        if self.kind == "rgcn":
            conv = pyg.RGCNConv(inner, outer, relations, num_bases=bases)
        elif self.kind == "rgat":
            conv = pyg.RGATConv(inner, outer // heads, relations, num_bases=bases, heads=heads)
            self.roots.append(nn.Linear(inner, outer, bias=False))
        elif self.kind == "gcn":
            conv = pyg.GCNConv(inner, outer, add_self_loops=False)
        elif self.kind == "gat":
            conv = pyg.GATConv(inner, outer // heads, heads, add_self_loops=False)
        elif self.is_typed or self.has_weights:
            conv = nn.ModuleList(
                pyg.GraphConv(inner, outer, "mean", bias=False)
                if self.has_weights
                else pyg.SAGEConv(inner, outer, root_weight=False, bias=False)
                for _ in range(relations)
            )
            self.roots.append(nn.ModuleList(nn.Linear(inner, outer) for _ in self.names))
        else:
            conv = pyg.SAGEConv(inner, outer)
        self.convs.append(conv)

    def encode(self, columns, node_type=""):
        """Fill gaps (NaN), scale large numbers and encode categories, as the import did."""
        schema = self.schema["types"][node_type] if node_type else self.schema
        encoding, count = schema.get("encoding", {}), len(next(iter(columns.values())))
        numbers = (np.reshape(columns[name], (count, -1)) for name, _ in schema.get("features", ()))
        x, added = np.hstack([np.empty((count, 0)), *numbers]), []
        for first, width, fill in encoding.get("gaps", ()):
            block = x[:, first : first + width]
            added.append(np.isnan(block).any(1, keepdims=True))
            block[np.isnan(block)] = fill
        for position, mean, deviation in encoding.get("scaled", ()):
            x[:, position] = (x[:, position] - mean) / deviation
        for name, categories in encoding.get("categories", ()):
            added.append(np.array(columns[name], str)[:, None] == np.array(categories, str))
        return torch.from_numpy(np.hstack([x, *added])).float().to(next(self.parameters()))

    def forward(self, x, edge_index, edge_weight=None):
        if not self.is_typed:
            (own,) = self.edge_types
            x, edge_index, edge_weight = {"": x}, {own: edge_index}, {own: edge_weight}
        rows = []
        for number, name in zip(map(str, itertools.count()), self.names, strict=False):
            own = self.embeddings[number].weight if number in self.embeddings else x[name]
            rows.append(self.projections[number](own) if number in self.projections else own)
        sizes = [len(own) for own in rows]
        starts = dict(zip(self.names, itertools.accumulate([0, *sizes]), strict=False))
        edges = [
            edge_index[one] + torch.tensor([[starts[one[0]]], [starts[one[2]]]]).to(edge_index[one])
            for one in self.edge_types
        ]
        weights = [edge_weight[one] if self.has_weights else None for one in self.edge_types]
        h = torch.cat(rows)
        for index in range(len(self.convs)):
            h = self._apply_layer(index, h.relu() if index else h, sizes, edges, weights)
        if self.labels:  # The layers were trained on standardised labels.
            h = h * h.new_tensor(self.labels["spread"]) + h.new_tensor(self.labels["centre"])
        return dict(zip(self.names, h.split(sizes), strict=True)) if self.is_typed else h

    def _apply_layer(self, index, h, sizes, edges, weights):
        conv = self.convs[index]
        if isinstance(conv, nn.ModuleList):
            own = zip(self.roots[index], h.split(sizes), strict=True)
            out = torch.cat([root(rows) for root, rows in own])
            for one, edge_index, weight in zip(conv, edges, weights, strict=True):
                out = out + one(h, edge_index, weight)
            return out
        if self.kind == "sage":
            return conv(h, edges[0])
        if self.kind in ("gcn", "gat"):
            return conv(h, *add_self_loops(edges[0], weights[0], 1.0, len(h)))
        counts = torch.tensor([edge_index.shape[1] for edge_index in edges], device=h.device)
        out = conv(h, torch.cat(edges, 1), torch.repeat_interleave(counts))
        return out + self.roots[index](h) if self.kind == "rgat" else out

    def score(self, src, dst, relation=0):
        """Score links, given their ends' outputs and the relation's place in the "targets"."""
        own, products = self.decoder, src * dst
        if "relations" in own:
            products = products * own["relations"][relation]
        if "output" in own:
            return (products @ own["weight"].T + own["bias"]).relu() @ own["output"]
        return (products * own["weight"] if "weight" in own else products).sum(-1)


def load(folder):
    state = torch.load(Path(folder, "state_dict.pt"), weights_only=True)
    model = Model(json.loads(Path(folder, "model.json").read_text()), state)
    model.to(next(iter(state.values())).dtype).load_state_dict(state)
    return model.eval()


if __name__ == "__main__":
    print(load(sys.argv[1]))
