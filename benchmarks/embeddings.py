"""Sharded embeddings beside DDP and TorchRec, on a synthetic workload shaped like Criteo.

26 fields share 10 million rows of 16, ids follow Zipf's law, and each of 2 ranks of one thread
takes 2,048 samples a step. All three feed the rows to the same 128-64 network, with Adagrad on the
rows. With --memory it checks instead that a 6 GB table trains and resumes on 4 ranks.
"""

import json
import os
import statistics
import sys
import time

from common import (
    WORK,
    alternate,
    check_ratio,
    fresh,
    isolated,
    largest_peak,
    last_json,
    peer_python,
    ranks_command,
    show,
    watched,
)

FIELDS, ROWS, DIM, BATCH, STEPS, WARM_UP = 26, 10_000_000, 16, 2048, 60, 10
FIELD_ROWS = ROWS // FIELDS
TORCHREC = ["torch==2.13.0", "fbgemm-gpu-cpu==1.8.0", "psutil", "torchmetrics", "tqdm", "iopath"]
TORCHREC += ["pyre-extensions", "tensordict"]


def time_steps(rank, step):
    import numpy as np
    import torch

    rng, times = np.random.default_rng(rank), []
    for _ in range(STEPS):
        ids = torch.from_numpy(rng.zipf(1.1, (BATCH, FIELDS)) * 2654435761 % FIELD_ROWS)
        labels = (ids[:, :1] % 2).float()
        start = time.perf_counter()
        step(ids, labels)
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"rate": 2 * BATCH / statistics.median(times[WARM_UP:])}), flush=True)


def make_head():
    from torch import nn

    layers = (
        nn.Linear(FIELDS * DIM, 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, 1),
    )
    return nn.Sequential(*layers)


def with_hpctrain():
    import torch

    import hpctrain
    from hpctrain.sparse import ShardedEmbedding, fetch_rows, update_rows
    from hpctrain.training import average_gradients

    table, head = ShardedEmbedding(DIM, rows=ROWS), make_head()
    optimizer, field_offsets = (
        torch.optim.Adagrad(head.parameters()),
        torch.arange(FIELDS) * FIELD_ROWS,
    )

    def step(ids, labels):
        guard.step()
        fetch_rows(guard, table, {table: (ids := ids + field_offsets)})
        optimizer.zero_grad()
        torch.nn.BCEWithLogitsLoss()(head(table(ids).flatten(1)), labels).backward()
        update_rows(guard, table, len(ids))
        average_gradients(guard, head, len(ids))
        optimizer.step()

    with hpctrain.Guard() as guard:
        time_steps(guard.rank, step)


def with_peer(name):
    import torch
    import torch.distributed as dist

    rank, field_offsets = int(os.environ["OMPI_COMM_WORLD_RANK"]), torch.arange(FIELDS) * FIELD_ROWS
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    if name == "ddp":
        layers = torch.nn.Embedding(ROWS, DIM, sparse=True), torch.nn.Flatten(), make_head()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        optimizer, prepare = (
            torch.optim.Adagrad(model.parameters()),
            lambda ids: ids + field_offsets,
        )
    else:
        model, optimizer, prepare = torchrec_model()

    def step(ids, labels):
        optimizer.zero_grad()
        torch.nn.BCEWithLogitsLoss()(model(prepare(ids)), labels).backward()
        optimizer.step()

    time_steps(rank, step)
    dist.barrier()


def torchrec_model():
    """Build one table for each field, placed by TorchRec's planner, with its fused Adagrad."""
    import torch
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward

    names = [f"f{index}" for index in range(FIELDS)]

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"num_embeddings": FIELD_ROWS, "embedding_dim": DIM}
            tables = [
                torchrec.EmbeddingBagConfig(name=name, feature_names=[name], **sizes)
                for name in names
            ]
            self.bags, self.head = (
                torchrec.EmbeddingBagCollection(tables, device=torch.device("meta")),
                make_head(),
            )

        def forward(self, features):
            return self.head(self.bags(features).values())

    def prepare(ids):
        return torchrec.KeyedJaggedTensor(names, ids.T.reshape(-1), lengths=lengths)

    model, lengths = Model(), torch.ones(FIELDS * BATCH, dtype=torch.int32)
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.bags.parameters(), {"lr": 0.05})
    optimizer = torch.optim.Adagrad(model.head.parameters())
    sharded = torchrec.distributed.DistributedModelParallel(model, device=torch.device("cpu"))
    return sharded, optimizer, prepare


def compare():
    def rate(name):
        command = ranks_command(2, __file__, name)
        if name == "torchrec":
            python = peer_python("torchrec", *TORCHREC)
            # TorchRec requires the CUDA build of fbgemm, so install it without its dependencies.
            watched([python, "-m", "pip", "install", "--no-deps", "torchrec==1.8.0"], len)
            command[command.index(sys.executable)] = python
        return {
            name: last_json(watched(isolated(command), len, 1, GLOO_SOCKET_IFNAME="lo")[1])["rate"]
        }

    figures = alternate(
        [lambda name=name: rate(name) for name in ("hpctrain", "ddp", "torchrec")], 5
    )
    show(figures, "samples a second")
    return [
        check_ratio(figures, "hpctrain", peer, at_least=least)
        for peer, least in (("ddp", 2), ("torchrec", 1.6))
    ]


def check_memory():
    # The table takes 6 GB, and Adagrad's sums take another 6 GB.
    rows, width, table = 11_718_750, 128, WORK / "clicks.csv"
    run, met = fresh("run"), []
    table.write_text(
        "a,b,label\n" + "".join(f"a{index},b{index % 97},{index % 2}\n" for index in range(20_000))
    )
    for steps in (20, 40):
        flags = [
            "--rows",
            rows,
            "--dim",
            width - 1,
            "--max-steps",
            steps,
            "--keep",
            1,
            "--out",
            run,
        ]
        command = ranks_command(4, "-m", "hpctrain", "train", "sparse", table, *flags)
        seconds, text, peak = watched(command, largest_peak, 0.2)
        met.append((share := peak / (2 * rows * width * 4)) <= 0.4)
        how = "resumed" if "resuming" in text else "started"
        print(
            f"{how}, {seconds:.0f} s: the largest rank peaked at {peak / 1e9:.2f} GB, {share:.1%}"
        )
    fresh("run")
    return met


if __name__ == "__main__":
    mode = "".join(sys.argv[1:])
    if mode in ("", "--memory"):
        sys.exit(not all(check_memory() if mode else compare()))
    with_hpctrain() if mode == "hpctrain" else with_peer(mode)
