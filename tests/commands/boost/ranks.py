"""Each rank trains several wrapped models as written and then boosted, and compares the two."""

import os
import sys

import torch
import torch.distributed as dist
from boosting import LENGTHS, QUICK, seeded, used, why_not
from torch._dynamo.backends.debugging import aot_eager
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import build, ragged

import stepbench
from stepbench.compat import inductor
from stepbench.script.boost import pace

DEVICE, RANK = torch.device(sys.argv[1]), int(os.environ["RANK"])
events = []


def train(model, no_sync):
    """Five updates of two micro-batches. The ranks' shapes differ, so they check at different times."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.05), []
    for step in range(10):
        lengths = LENGTHS[(step + 3 * RANK) % len(LENGTHS)] if RANK or step > 7 else [6, 6]
        batch = {key: value.to(DEVICE) for key, value in ragged(step + RANK, lengths).items()}
        events.clear()
        with no_sync(step % 2 == 0):
            (loss := model(**batch, use_cache=False).loss).backward()
        seen.append(loss.item())
        if step % 2:
            seen.append(whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
            optimizer.step()
            optimizer.zero_grad()
    return seen, [whole(param) for param in model.parameters()]


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def noting_allreduce(state, bucket):
    events.append("a bucket")
    return allreduce_hook(state, bucket)


def with_ddp(find_unused):
    def run():
        model = build("llama", DEVICE)
        if find_unused:
            model.unused = torch.nn.Linear(2, 2).to(DEVICE)
        model.model.embed_tokens.weight.register_hook(lambda _: events.append("the last gradient"))
        wrapped = DistributedDataParallel(model, find_unused_parameters=find_unused, bucket_cap_mb=0.01)
        wrapped.register_comm_hook(None, noting_allreduce)
        return train(wrapped, lambda skips: wrapped.no_sync() if skips else torch.enable_grad())

    return run


def with_fsdp():
    model = build("llama", DEVICE)
    model.gradient_checkpointing_enable()
    mesh = dist.init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return train(model, lambda skips: model.set_requires_gradient_sync(not skips) or torch.enable_grad())


class SumsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(total := gradient.sum())
        return gradient + total


class Talking(torch.nn.Linear):
    def forward(self, x):
        return SumsItsGradient.apply(super().forward(x))


def with_a_collective_in_backward():
    model = torch.nn.Sequential(Talking(4, 4), Talking(4, 4)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        model(torch.ones(2 + RANK * step, 4, device=DEVICE)).mean().backward()
        optimizer.step()
    return list(model.parameters())


def compared(run):
    expected = seeded(run)
    with stepbench.boost(without=QUICK) as boost:
        torch.testing.assert_close(seeded(run), expected, rtol=2e-4, atol=2e-5)
    return boost.results().rows[0]


if DEVICE.type == "cpu":
    inductor.compile_graph = aot_eager
pace._OBSERVED_ON_GPU = pace.MIN_OBSERVED_STEPS
dist.init_process_group("gloo" if DEVICE.type == "cpu" else "nccl")
for find_unused in (False, True):
    row = compared(with_ddp(find_unused))
    assert used(row) == {"unpad", "compile", "merge"} and row.boost.checked == "step", row.observed
    assert events.index("a bucket") < events.index("the last gradient"), events  # so it overlaps
row = compared(with_fsdp)
assert used(row) == {"compile", "merge"} and "other ranks" in why_not(row, "unpad"), row.observed
row = compared(with_a_collective_in_backward)
assert "talks to other ranks" in why_not(row, "compile"), row.observed
dist.destroy_process_group()
print(f"rank {RANK} agrees")
