"""The user's Python runs in every call, so a traced step follows it or raises."""

import argparse
import copy
import dataclasses
import itertools
import os
import queue
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from traced import TracedPair
from training import adamw, build, mlp, points, squares, text

import stepbench
from stepbench.graph import runner
from stepbench.graph.trace import dry_run

BATCH = points(0, "cpu")


@pytest.fixture
def traces(monkeypatch):
    """A list with an item for each trace."""
    found, trace = [], runner.trace
    monkeypatch.setattr(runner, "trace", lambda *args, **kwargs: found.append(1) or trace(*args, **kwargs))
    return found


def assert_refused(pair, batch, cause, error=stepbench.UsageError):
    before = copy.deepcopy(pair.models[0].state_dict())
    with pytest.raises(error, match=cause):
        pair.ours(batch)
    torch.testing.assert_close(pair.models[0].state_dict(), before, rtol=0, atol=0)


def by_getattr(monkeypatch, tmp_path):
    options, name = argparse.Namespace(), "reg"
    return lambda: getattr(options, f"{name}_weight"), lambda value: setattr(options, "reg_weight", value)


def by_asdict(monkeypatch, tmp_path):
    options = dataclasses.make_dataclass("Options", ["reg"])(0)
    return lambda: sum(dataclasses.asdict(options).values()), lambda value: setattr(options, "reg", value)


def by_import(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    return lambda: __import__("settings").REG, lambda value: setattr(sys.modules["settings"], "REG", value)


def by_environment(monkeypatch, tmp_path):
    return lambda: float(os.environ["REG"]), lambda value: monkeypatch.setenv("REG", str(value))


def by_clock(monkeypatch, tmp_path):
    deadline = [0]
    return (
        lambda: 5.0 if time.monotonic() > deadline[0] else 1.0,
        lambda value: deadline.__setitem__(0, time.monotonic() + (1e6 if value == 1 else -1)),
    )


def by_file(monkeypatch, tmp_path):
    path = tmp_path / "reg"
    return lambda: float(path.read_text()), lambda value: path.write_text(str(value))


def by_long_array(monkeypatch, tmp_path):
    table = np.zeros(200_000)
    return lambda: table[7], lambda value: table.__setitem__(7, value)


def by_item(monkeypatch, tmp_path):
    held = torch.zeros(())
    return lambda: held.item(), lambda value: held.data.fill_(value)


def by_class_attribute(monkeypatch, tmp_path):
    cls = type("Options", (), {})
    return lambda: cls().reg, lambda value: setattr(cls, "reg", value)


@pytest.mark.parametrize(
    "source",
    [
        by_getattr,
        by_asdict,
        by_import,
        by_environment,
        by_clock,
        by_file,
        by_long_array,
        by_item,
        by_class_attribute,
    ],
)
def test_a_number_that_changes_is_refused_wherever_it_comes_from(source, monkeypatch, tmp_path):
    read, write = source(monkeypatch, tmp_path)
    write(1.0)
    pair = TracedPair(mlp("cpu"), BATCH, loss_fn=lambda model, x: squares(model, x) * read())
    pair(BATCH)
    write(5.0)
    assert_refused(pair, BATCH, r"test_python.py:\d+")
    write(1.0)
    pair.train([BATCH])


@pytest.mark.parametrize("make", [torch.tensor, torch.from_numpy, lambda array: torch.Tensor(array.tolist())])
def test_a_tensor_made_of_values_that_change_is_followed(device, make):
    scale = np.ones(3, np.float32)
    pair = TracedPair(
        mlp(device), BATCH, loss_fn=lambda m, x: (m(x) * make(scale).to(device)).square().mean()
    )
    pair(BATCH)
    scale[1] = 4
    pair.train([BATCH] * 3)


def test_a_cpu_tensor_that_is_written_through_data_is_followed(device):
    scale = torch.ones(())
    pair = TracedPair(mlp(device), BATCH, loss_fn=lambda model, x: squares(model, x) * scale)
    for value in range(1, 5):
        scale.data.fill_(value)
        pair(BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [None, lambda model, batch: model(**batch).loss])
def test_a_librarys_model_that_changes(loss_fn, monkeypatch, traces):
    batch = text(0, "cpu")
    pair = TracedPair(build("gpt2", "cpu", n_layer=1), batch, loss_fn=loss_fn)
    block = pair.models[0].transformer.h[0]
    pair(batch)
    for owner, name, value in (
        (type(block.mlp), "forward", lambda self, x: x),
        (block.mlp, "forward", torch.tanh),
        (block.ln_1, "eps", 0.1),
        (nn.functional, "layer_norm", lambda x, *_: x),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert_refused(pair, batch, "no longer the one")
        vars(block.mlp).pop("forward", None)
        pair(batch)
    traces.clear()
    block.note = "harmless"
    pair.train([batch] * 2)
    assert len(traces) == (loss_fn is None)


def test_a_librarys_model_is_skipped_as_one_call(monkeypatch):
    batch, calls, call = text(0, "cpu"), [], dry_run.DryRun.call
    pair = TracedPair(build("llama", "cpu"), batch, loss_fn=lambda model, batch: model(**batch).logits.std())
    monkeypatch.setattr(dry_run.DryRun, "call", lambda *args: calls.append(1) or call(*args))
    pair.train([batch])
    assert 0 < len(calls) < 10


def test_a_replaced_tensor_is_followed_with_one_run_of_the_python(device, traces, capsys):
    held = {"scale": torch.ones(3, device=device), "shift": torch.ones(3, device=device)}

    def loss_fn(model, x):
        print("ran")
        return (model(x) * held["scale"] + held["shift"]).square().mean()

    pair = TracedPair(mlp(device), BATCH, loss_fn=loss_fn)
    capsys.readouterr()
    first = held["scale"]
    for scale in (first * 2, first * 3, first, first * 4):
        held["scale"] = scale
        pair(BATCH)
    assert (len(traces), capsys.readouterr().out.count("ran")) == (1, 2 * 4)
    held["scale"] = held["shift"]
    assert_refused(pair, BATCH, "no longer the one")


def test_returned_python_values_are_this_calls():
    notes = {"epoch": 0}
    pair = TracedPair(mlp("cpu"), BATCH, loss_fn=lambda m, x: (squares(m, x), dict(notes)))
    for notes["epoch"] in range(3):
        pair(BATCH)
        assert pair.ours.extras == notes


def without_gradients(model, x):
    with torch.no_grad():
        hidden = model[0](x)
    return model[1:](hidden).square().mean()


class Negated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    "late",
    [
        lambda m, x: squares(m, x) * torch.rand([]),
        lambda m, x: squares(m, x) * (1 + random.random()),
        lambda m, x: squares(m, x if torch.rand([]) < 2 else -x),
        lambda m, x: (torch.manual_seed(1), squares(m, x))[1],
        lambda m, x: Negated.apply(squares(m, x)),
        lambda m, x: (loss := squares(m, x), loss.register_hook(torch.neg))[0],
        torch.autocast("cpu")(squares),
        without_gradients,
    ],
)
def test_a_branch_that_opens_late(late):
    now = [squares]
    pair = TracedPair(mlp("cpu"), BATCH, loss_fn=lambda model, x: now[0](model, x))
    pair(BATCH)
    now[0], states = late, (torch.get_rng_state(), torch.is_grad_enabled())
    assert_refused(pair, BATCH, None, stepbench.StepbenchError)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert torch.is_grad_enabled()
    now[0] = squares
    pair.train([BATCH])


def test_a_value_that_the_python_uses_up_is_not_lost():
    pending = []
    pair = TracedPair(
        mlp("cpu"), BATCH, loss_fn=lambda m, x: squares(m, x) * (pending.pop() if pending else 1)
    )
    pending.append(3)
    assert_refused(pair, BATCH, "test_python.py")


@pytest.mark.parametrize("make", [iter, itertools.cycle, lambda items: (one for one in items)])
def test_an_iterator_is_refused_and_left_as_it_was(make):
    items = [torch.ones(()), torch.zeros(())]
    source, model = make(items), mlp("cpu")
    by_key = {0: source}
    for read in (lambda: next(by_key[0]), lambda: sum(itertools.islice(source, 1))):
        with pytest.raises(stepbench.UnsupportedError, match=r"test_python.py.*reads from an iterator"):
            stepbench.trace_step(model, adamw(model), BATCH, loss_fn=lambda m, x, f=read: squares(m, x) * f())
    assert next(source) is items[0]
    TracedPair(model, BATCH, loss_fn=lambda m, x: squares(m, x.to(next(m.parameters())))).train([BATCH])


@pytest.mark.parametrize(
    "items", [torch.arange(9.0).unbind(), [torch.ones(()) for _ in range(9)], range(9), None]
)
def test_a_step_that_differs_each_time_is_refused(items):
    read, model = iter(items).__next__ if items else time.perf_counter, mlp("cpu")
    with pytest.raises(stepbench.UnsupportedError, match="the clock or an iterator"):
        stepbench.trace_step(model, adamw(model), BATCH, loss_fn=lambda m, x: squares(m, x) * read())


@pytest.mark.parametrize("kind", ["function", "tensor hook", "parameter hook", "reentrant", "non-reentrant"])
def test_code_in_the_backward_pass_is_checked_without_a_trace(device, kind, traces):
    gain, model = [2.0], mlp(device)

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, output := x.exp())
            return output

        @staticmethod
        def backward(ctx, gradient):
            x, output = ctx.saved_tensors
            return gradient * output * x.sign() * gain[0] if ctx.needs_input_grad[0] else None

    apply = Scaled.apply

    def loss_fn(model, x):
        output = model(x)
        if kind == "function":
            output = apply(output)
        elif kind == "tensor hook":
            output.register_hook(lambda gradient: gradient * gain[0])
        elif kind.endswith("reentrant"):
            output = checkpoint(lambda y: y.sin() * gain[0], output, use_reentrant=kind == "reentrant")
        return output.square().mean()

    def hooked(model):
        if kind == "parameter hook":
            model[0].weight.register_hook(lambda gradient: gradient * gain[0])
        return adamw(model)

    pair = TracedPair(model, BATCH, hooked, loss_fn=loss_fn).train([BATCH] * 3)
    assert len(traces) == 1
    gain[0] = 3.0
    assert_refused(pair, BATCH, "gain has changed")


def test_a_modules_backward_hook_costs_a_trace_in_each_call(device):
    gain, model = [2.0], mlp(device)
    model[2].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * gain[0],))
    with pytest.warns(UserWarning, match="each call will trace the step again"):
        pair = TracedPair(model, BATCH, loss_fn=squares).train([BATCH] * 5)
    gain[0] = 3.0
    assert_refused(pair, BATCH, "gain has changed")


def test_vmap_costs_a_trace_in_each_call():
    with pytest.warns(UserWarning, match="each call will trace the step again"):
        pair = TracedPair(mlp("cpu"), BATCH, loss_fn=lambda m, x: torch.vmap(torch.dot)(m(x), m(x)).mean())
    pair.train([BATCH] * 2)


def test_a_custom_operators_python_is_not_captured(gpu):
    gain = [2.0]

    @torch.library.custom_op(f"tests::scaled_{gpu.type}", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return x * gain[0]

    scaled.register_fake(lambda x: torch.empty_like(x))
    pair = TracedPair(mlp(gpu), BATCH, loss_fn=lambda model, x: squares(model, scaled(x)))
    for gain[0] in range(4):
        pair(BATCH)
    assert "custom operator runs scaled" in pair.ours.without_cuda_graph


def test_a_tensor_that_each_step_overwrites_has_its_value(device):
    def keep(module, args, output):
        module.latest = {"output": output}

    model = mlp(device)
    model[0].register_forward_hook(keep)
    pair = TracedPair(model, BATCH, loss_fn=lambda m, x: squares(m, x) + m[0].latest["output"].abs().mean())
    assert not hasattr(model[0], "latest")
    kept = []
    for seed in range(4):
        pair(points(seed, device))
        kept.append([one[0].latest["output"] for one in pair.models])
    for ours, plain in kept:
        torch.testing.assert_close(ours, plain)


def test_a_hook_that_collects_tensors_is_refused():
    model, found, hidden = mlp("cpu"), [], queue.SimpleQueue()
    for register in (
        lambda: model[0].register_forward_hook(lambda module, args, output: found.append(output)),
        lambda: model[0].weight.register_hook(lambda gradient: found.append(gradient)),
        lambda: model[0].register_forward_hook(lambda module, args, output: hidden.put(output)),
    ):
        with register(), pytest.raises(stepbench.UnsupportedError, match=r"keeps a.* tensor.*Return"):
            stepbench.trace_step(model, adamw(model), BATCH, loss_fn=squares)
        assert not found


@pytest.mark.parametrize("form", [lambda loss: loss, torch.Tensor.detach])
def test_a_loss_that_is_kept_now_and_then_is_refused(form):
    kept, due = [], []

    def loss_fn(model, x):
        loss = squares(model, x)
        if due:
            kept.append(form(loss))
        return loss

    pair = TracedPair(mlp("cpu"), BATCH, loss_fn=loss_fn)
    pair(BATCH)
    due.append(True)
    assert_refused(pair, BATCH, r"keeps a.* tensor.*Return", stepbench.UnsupportedError)


def test_distributions_check_their_arguments(device, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # Dynamo turns it off

    def loss_fn(model, x):
        return -torch.distributions.Normal(model(x), x[0, 0]).log_prob(x[:, :3]).mean()

    pair = TracedPair(mlp(device), BATCH.abs(), loss_fn=loss_fn).train([BATCH.abs()] * 3)
    assert_refused(pair, -BATCH.abs(), r"test_python.py.*outside its constraints", ValueError)


def test_layerdrop_at_rate_0_advances_the_cpus_generator(device):
    def loss_fn(model, x):
        return squares(model[0] if torch.rand([]) < 0.0 else model, x)

    model, batch = mlp(device), points(0, device)
    graph = stepbench.trace_step(model, adamw(model), batch, loss_fn=loss_fn)
    for _ in range(3):
        with torch.random.fork_rng([]):
            loss_fn(model, batch)
            expected = torch.get_rng_state()
        assert not torch.equal(torch.get_rng_state(), expected)
        graph(batch)
        assert torch.equal(torch.get_rng_state(), expected)
