"""Your own PyG layers that learn the links of a typed graph.

    mpirun -n 2 python examples/own_link_model.py STORE runs/own-link-model

The store must have one relation and its reverse. Each node type gets a table of embeddings.
"""

import sys

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch_geometric.nn import HeteroConv, SAGEConv

import hpctrain
from hpctrain.graph import Graph, Store
from hpctrain.training import average_gradients

WIDTH = 32


class Layer(torch.nn.Module):
    def __init__(self, edge_types, is_last):
        super().__init__()
        self.conv = HeteroConv({edge_type: SAGEConv(WIDTH, WIDTH) for edge_type in edge_types})
        self.is_last = is_last

    def forward(self, h, hop):
        out = self.conv(h, hop.edge_index)
        out = {name: rows[: hop.size[name][1]] for name, rows in out.items()}
        return out if self.is_last else {name: rows.relu() for name, rows in out.items()}


class Model(torch.nn.Module):
    def __init__(self, store):
        super().__init__()
        sizes = {name: entry.nodes for name, entry in store.node_types.items()}
        self.tables = torch.nn.ModuleDict(
            {name: torch.nn.Embedding(count, WIDTH) for name, count in sizes.items()}
        )
        self.layers = torch.nn.ModuleList(Layer(store.edge_types, last) for last in (False, True))

    def inputs(self, x, rows):
        return {name: self.tables[name](rows[name]) for name in rows}

    def forward(self, batch):
        h = self.inputs(batch.x, batch.input_rows)
        for layer, hop in zip(self.layers, batch.hops, strict=True):
            h = layer(h, hop)
        ((target, (src, dst)),) = batch.edge_label_index.items()
        return (h[target[0]][src] * h[target[2]][dst]).sum(1), batch.edge_label[target]


def main(path, folder):
    torch.manual_seed(0)
    store = Store(path)
    model = Model(store)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    with hpctrain.run(folder, state={"model": model, "optimizer": optimizer}) as run:
        graph = Graph(run, store, task="link")
        training = graph.loader("train", fan_out=[10, 10], global_batch_size=256)
        validation = graph.loader("val", fan_out=[-1, -1], global_batch_size=1024)
        for epoch in run.epochs(3):
            for batch in run.steps(training):
                optimizer.zero_grad()
                labels = []
                if batch is not None:
                    scores, labels = model(batch)
                    loss = binary_cross_entropy_with_logits(scores, labels)
                    loss.backward()
                    run.report({"train_loss": loss}, weight=len(labels))
                average_gradients(run, model, weight=len(labels))
                optimizer.step()

            with run.evaluate() as results, torch.no_grad():
                for batch in filter(None, run.steps(validation)):
                    scores, labels = model(batch)
                    correct = (scores > 0) == labels
                    run.report({"val_accuracy": correct.float().mean()}, weight=len(labels))
            if run.rank == 0:
                print(f"epoch {epoch}  val_accuracy {results['val_accuracy']:.3f}")

        outputs = graph.infer(model.layers, model.inputs, edges="all")
        for name in store.node_types:
            outputs.write(run.folder / f"{name}.csv", node_type=name, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
