"""Loops on a fake GPU, and a long run."""

import contextlib
import io
import tracemalloc
from unittest import mock

import torch
from loops.harness import (
    Descent,
    Event,
    Machine,
    Net,
    X,
    batches,
    compute,
    learn,
    loop,
    spend,
    training,
    wait_for_gpu,
)
from torch import nn
from torch.utils.data import DataLoader


@loop(gpu=True)
def gpu_waited_for():
    model, optimizer = training()
    for x in batches():
        learn(model, optimizer, x)
        wait_for_gpu()


@loop(gpu=True)
def gpu_far_behind():
    model, optimizer = training()
    for index in range(200):
        learn(model, optimizer, X)
        if index % 10 == 9:
            wait_for_gpu()
    return {"events": Machine.events, "synchronisations": Machine.synchronisations}


def on_an_old_gpu(dtype):
    from stepbench.axes import precision

    model, optimizer = training()
    with mock.patch.object(precision, "_before_ampere", return_value=True):
        for x in batches():
            learn(torch.autocast("cpu", dtype)(model), optimizer, x)


loop(lambda: on_an_old_gpu(torch.bfloat16), name="old_gpu_in_bf16", gpu=True)
loop(lambda: on_an_old_gpu(torch.float16), name="old_gpu_in_fp16", gpu=True)


@loop(gpu=True)
def gpu_capture():
    model, optimizer = training()
    for index, x in enumerate(batches()):
        Machine.capturing = index == 7
        learn(model, optimizer, x)
    Machine.capturing = False


@loop(gpu=True)
def gpu_error():
    model, optimizer = training()
    with contextlib.ExitStack() as stack:
        for index, x in enumerate(batches()):
            if index == 6:
                stack.enter_context(mock.patch.object(Event, "query", side_effect=RuntimeError("CUDA error")))
            learn(model, optimizer, x)
    return "ran to its end"


class Remote(torch.Tensor):
    """Takes 4 ms of the GPU's time to get there, and makes the host wait for its value."""

    def to(self, device, non_blocking):
        compute(4)
        if not non_blocking:
            wait_for_gpu()
        return X

    def item(self):
        wait_for_gpu()


def through_the_mode(method, *arguments):
    """Call a method of `Remote` as torch calls its own."""
    if torch.overrides.has_torch_function((X,)):
        return torch.overrides.handle_torch_function(method, (X,), X, *arguments)
    return method(X, *arguments)


class SlowToSave:
    def __reduce__(self):
        spend(30)
        return int, ()


@loop(gpu=True)
def gpu_copies_and_reads():
    model, optimizer = training()
    for index, _ in enumerate(batches(43)):
        learn(model, optimizer, through_the_mode(Remote.to, "cuda", True))
        through_the_mode(Remote.item)
        spend(7)
        if index % 10 == 5:
            torch.save(SlowToSave(), io.BytesIO())


@loop(gpu=True)
def gpu_blocking_copy():
    model, optimizer = training()
    for _ in range(8):
        learn(model, optimizer, through_the_mode(Remote.to, "cuda", False))


@loop(gpu=True)
def gpu_hides_saving():
    """Of the 30 ms, the GPU is still busy for 24."""
    model, optimizer = training()
    for _ in range(8):
        learn(model, optimizer, X)
        spend(10)
        torch.save(SlowToSave(), io.BytesIO())


@loop(gpu=True)
def gpu_many_small_functions():
    model, optimizer = training()
    for _ in range(100):
        learn(model, optimizer, X)
        for _ in range(200):
            X.numel()
        wait_for_gpu()


@loop(gpu=True, steps=2)
def gpu_stopped_within_the_mode():
    """The update by hand is noticed in backward(), which the mode has called."""
    model = Net()
    while True:
        model(X).sum().backward()
        with torch.no_grad():
            model.layer.weight += 1
        spend(1000)  # so that the mode can afford every step


@loop(keep=False)
def many_steps():
    model = nn.Linear(1, 1)
    optimizer = type("Idle", (Descent,), {"step": lambda self: None})(model)
    sizes = []
    tracemalloc.start()
    for count in (50, 400):
        for x in DataLoader([X[0, :1]] * count, batch_size=None):
            model(x).backward()
            optimizer.step()
        own = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/stepbench/script/*")])
        sizes.append(sum(trace.size for trace in own.traces))
    tracemalloc.stop()
    return sizes
