"""Trains a tensor-parallel MLP, and checks each step against PyTorch's own layers in one process.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

Each rank holds some of the first layer's outputs and the same inputs of the second, so a step needs one all-reduce.
It uses a GPU for each rank if there are enough, and the CPU otherwise.
"""

import copy
import os

import torch
from torch import distributed, nn
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tegula.frameworks.torch import convert

ranks = int(os.environ["WORLD_SIZE"])
device, batch, width = ("cuda", 4096, 1024) if torch.cuda.device_count() >= ranks else ("cpu", 32, 16)
mesh = init_device_mesh(device, (ranks,))

torch.manual_seed(0)  # every rank makes the same weights and data
whole = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)).to(device)
x = torch.randn(batch, width).to(device)
sharded = parallelize_module(convert(copy.deepcopy(whole)), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1.0), []
    for _ in range(10):
        loss = nn.functional.mse_loss(model(x), x.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


losses = train(sharded)
torch.testing.assert_close(losses, train(whole), rtol=1e-4, atol=0)
if distributed.get_rank() == 0:
    print(f"On {ranks} ranks the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}, which matches one process.")
distributed.destroy_process_group()
