"""Models for several ranks, some with a fault on one of them."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width + 1), nn.Linear(width + 1, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def _loss(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def plain(batch=8, width=16):
    model = nn.Sequential(*(Block(width) for _ in range(3)), nn.Linear(width, 1))
    return model, {"x": torch.randn(batch, width), "y": torch.randn(batch, 1)}, _loss


def slow_link():
    """Each collective of a DTensor takes 50 ms. FSDP2's own do not wait in this way."""
    wait = torch.ops._c10d_functional.wait_tensor
    for operator in (wait, wait.default):
        operator._op = lambda tensor, call=operator._op: time.sleep(0.05) or call(tensor)
    return plain()


class _Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, model, batch):
        for block in model.blocks:
            batch = block(batch)
        return (model.norm(batch) * self.temperature).exp().mean()


def awkward():
    """No forward of its own, a scalar in the loss, batch statistics, a shared weight and an unused one."""
    model = nn.Module()
    model.blocks = nn.ModuleList(Block(16) for _ in range(3))
    model.blocks[2].up = model.blocks[1].up
    model.norm, model.unused = nn.BatchNorm1d(16), nn.Linear(2, 2)
    return model, torch.randn(8, 16), _Tempered()


def summing():
    """Ranks add their gradients up, as if the mean had been forgotten."""
    model, batch, _ = plain()

    def loss_fn(model, batch):
        loss = _loss(model, batch)
        in_a_rank = any(hasattr(weight, "device_mesh") for weight in model.parameters()) or (
            nn.parallel.DistributedDataParallel._get_active_ddp_module()
        )
        return 2 * loss - loss.detach() if in_a_rank else loss

    return model, batch, loss_fn


def seeded():
    torch.manual_seed(1)
    return plain()


class _Routed(nn.Linear):
    def forward(self, x):
        return x * super().forward(x).topk(1).values


def talking():
    """It waits for all ranks while it is built, shares its loss, and has a router."""
    dist.barrier()
    model, batch, _ = plain()

    def loss_fn(model, batch):
        loss = _loss(model, batch)
        dist.all_reduce(loss.detach().clone())
        return loss

    return model.insert(0, _Routed(16, 4)), batch, loss_fn


def embedding():
    """A pass changes its weights, and its gradient is sparse."""
    table = nn.Embedding(50_000, 16, max_norm=1, sparse=True)
    return table, torch.randint(50_000, (8,)), lambda model, ids: model(ids).sum()


def too_large(device):
    if device.type == "cuda":
        raise torch.OutOfMemoryError
    return plain()


def faulty(fault="none", folder=None):
    """It strikes rank 1 in its third pass. Each rank leaves a file with the addresses that it listens on."""
    model, batch, _ = plain()
    calls = []

    def loss_fn(model, batch):
        calls.append(None)
        if folder and len(calls) == 1:
            for process in (psutil.Process(), psutil.Process().parent()):
                found = {one.laddr.ip for one in process.net_connections() if one.status == "LISTEN"}
                Path(folder, str(process.pid)).write_text(" ".join(found))
        if dist.get_rank() == 1 and len(calls) >= 3:
            _strike(fault)
        return _loss(model, batch)

    return model, batch, loss_fn


def _strike(fault):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "exit":
        os._exit(0)
    elif fault == "oom":
        torch.empty(2**50)
    elif fault == "raise":
        raise ValueError("planted")
    elif fault == "hang":
        time.sleep(3600)
    elif fault == "slow":
        time.sleep(0.1)
