"""Models as users write them, some with faults planted. Workers import this file by its path."""

import dataclasses
import functools
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


def mean_square(model, inputs):
    return model(inputs).float().square().mean()


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(width, 3 * width), nn.Linear(width, width), dropout

    def forward(self, x):
        heads = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        # A rate in the code, which no attribute reveals.
        return x + self.out(functional.dropout(mixed, 0.3, self.training) if self.dropout else mixed)


def attention(batch=2, seq=16, width=32, dropout=False, gradient_fault=0.0, loss_fault=0.0):
    model = nn.Sequential(Block(width, dropout), Block(width, dropout))
    if gradient_fault:
        model[0].out.weight.register_hook(lambda gradient: gradient * (1 + gradient_fault))
    return model, torch.randn(batch, seq, width), lambda model, x: mean_square(model, x) + loss_fault


def linear(batch=8, width=64):
    return nn.Linear(width, width, bias=False), torch.randn(batch, width), mean_square


def with_optimizer(weight_decay=0.01, fused=False):
    def make(parameters):
        return torch.optim.AdamW(parameters, lr=1e-4, weight_decay=weight_decay, fused=fused)

    return *linear(), make


def noisy(draws=1):
    def loss_fn(model, x):
        return mean_square(model, x + [torch.randn_like(x) for _ in range(draws)][-1])

    return *linear()[:2], loss_fn


_cached_linear = functools.cache(linear)


def cached(twin=0):
    return _cached_linear()


@dataclasses.dataclass
class Inputs:
    features: dict
    scale: float


def nested(batch, device):
    inputs = Inputs({"x": [torch.randn(batch, 4, device=device)]}, 2.0)
    return (
        nn.Linear(4, 4),
        inputs,
        lambda model, given: mean_square(model, given.features["x"][0] * given.scale),
    )


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_s, backward_s):
        ctx.backward_s = backward_s
        time.sleep(forward_s)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.backward_s)
        return gradient, None, None


def sleepy(forward_ms=0, backward_ms=0):
    return *linear()[:2], lambda model, x: Sleep.apply(
        mean_square(model, x), forward_ms / 1000, backward_ms / 1000
    )


def overflowing(size=1e3):
    return *linear()[:2], lambda model, x: model(x).float().sum() * size


def troubled(trouble="none", note=""):
    """`note` is a file through which a test and its workers tell each other things."""
    if trouble == "raise":
        raise KeyError("planted")
    if trouble == "memory":
        torch.empty(2**60, dtype=torch.uint8)
    if trouble in ("SIGKILL", "SIGSEGV"):
        os.kill(os.getpid(), getattr(signal, trouble))
    if trouble == "exit":
        os._exit(0)
    if trouble == "sys.exit":
        sys.exit(3)
    if trouble == "server":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
    if trouble == "noise":
        os.write(1, b'\xff\xfe{"exit": 1}\n\x1b[2J' * 20_000)
        print("to stderr", sys.stdin.read(), file=sys.stderr)
    if trouble == "secret":
        print("token hf_" + "a" * 34)
        raise ValueError("token hf_" + "a" * 34)
    if trouble == "second-process":
        first = Path(note).read_text() if Path(note).exists() else str(os.getpid())
        Path(note).write_text(first)
        assert first == str(os.getpid())
    if trouble == "hang" and not Path(f"{note}.release").exists():
        stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path(f"{note}.tmp").write_text(f"{os.getpid()} {stray.pid} {os.getppid()}")
        Path(f"{note}.tmp").rename(note)
        time.sleep(600)
    return linear()


def counting():
    torch._dynamo.config.recompile_limit = 1  # the usual one takes a minute to reach
    labels, compiled = iter("abc"), torch.compile(lambda x, label: x * len(label), backend="eager")
    return *linear()[:2], lambda model, x: compiled(mean_square(model, x), next(labels))


def gpu_work(size=4096, grow_gb=0):
    model = nn.Sequential(*(nn.Linear(size, size, bias=False) for _ in range(4)))
    model.ballast = torch.empty(int(grow_gb * 1e9), dtype=torch.uint8, device="cuda")
    return model, torch.randn(4 * size, size), mean_square


def vector_loss():
    return *linear()[:2], lambda model, x: model(x)


def just_a_model():
    return nn.Linear(2, 2)


def needs_argument(depth):
    return linear()


class Breaking(nn.Linear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def breaking():
    return Breaking(4, 4), torch.randn(2, 4), mean_square


class Opaque(nn.Linear):
    def forward(self, x):
        return torch.compiler.disable(super().forward)(x)


def opaque():
    return Opaque(4, 4), torch.randn(2, 4), mean_square


def bypassing():
    return *linear()[:2], lambda model, x: (x @ model.weight).sum()


def relu_net(gradient_fault=0.0, channels_last=False):
    def stage(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())

    model, images = nn.Sequential(stage(3), *(stage(16) for _ in range(15))), torch.randn(16, 3, 32, 32)
    model[1][0].weight.register_hook(lambda gradient: gradient * (1 + gradient_fault))
    if channels_last:
        model.to(memory_format=torch.channels_last)
    return model, images, lambda model, x: functional.cross_entropy(model(x).mean((2, 3)), torch.arange(16))


class HeadedLoss(nn.Linear):
    def forward(self, model, x):
        return super().forward(model(x)).float().square().mean()


def faulty(fault="none"):
    (model, inputs, _), loss_fn = linear(), HeadedLoss(64, 2)
    if fault == "head":
        loss_fn.weight.register_hook(lambda gradient: gradient * 2)
    if fault == "with-a-draw":
        model.weight.register_hook(lambda gradient: gradient * (2 + 0 * torch.rand(1).item()))
    if fault == "frozen":
        loss_fn.bias.requires_grad_(False)
    return model, inputs, loss_fn


def periodic(every=1):
    calls = itertools.count()

    def loss_fn(model, x):
        time.sleep(0.04 if every == 1 else 0.4 * (next(calls) % every == 0))
        return mean_square(model, x)

    return *linear()[:2], loss_fn


def keeping():
    kept = []

    def loss_fn(model, x):
        kept.clear()
        kept.append(torch.ones(10**7, dtype=torch.uint8))
        return mean_square(model, x)

    return linear()[0], torch.randn(10**5, 64)[:8], loss_fn


class SplitProduct(torch.autograd.Function):
    """A head whose backward pass adds `parts` partial sums in 16 bits where cuBLAS would be allowed to."""

    @staticmethod
    def forward(ctx, x, weight, parts):
        ctx.weight, ctx.parts = weight, parts
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        parts = ctx.parts if torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction else 1
        pairs = zip(gradient.chunk(parts, 1), ctx.weight.chunk(parts), strict=True)
        return sum(left @ right for left, right in pairs), None, None


def split_head(parts=1):
    model, head = nn.LayerNorm(64), (0.02 * torch.randn(1024, 64)).bfloat16()
    labels = torch.randint(len(head), (64,))

    def loss_fn(model, x):
        return functional.cross_entropy(SplitProduct.apply(model(x), head, parts).float(), labels)

    return model, torch.randn(len(labels), 64) + torch.randn(64), loss_fn


def all_pairs():
    """Its loss takes 4 TB."""
    return torch.nn.Linear(2, 1), torch.randn(10**6, 2), lambda model, x: (model(x) * x[:, 0]).square().mean()
