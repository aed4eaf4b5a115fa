"""A torchrun script that trains with DDP, and writes rank 0's weights to the file that is named."""

import gc
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, by Adam, its default arguments would hold the group.
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(int(os.environ["RANK"]))
layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
rows = torch.linspace(-1, 1, 144).reshape(48, 3)
for batch in DataLoader(rows, 4, sampler=DistributedSampler(rows)):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch.prod(1, keepdim=True)).backward()
    optimizer.step()
if dist.get_rank() == 0:
    Path(sys.argv[1]).write_text(repr([weight.tolist() for weight in model.parameters()]))
names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE"
sys.stdout.write(" ".join(["place", *map(os.environ.get, names)]) + "\n")
# While the model holds the group, Gloo's threads outlive it. One that frees a tensor as Python
# exits aborts the process.
del model
gc.collect()
dist.destroy_process_group()
