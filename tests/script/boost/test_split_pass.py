"""A script that needs values before its `backward` gets the model's two passes as separate graphs."""

import functools

import pytest
import torch
from boosting import (
    LENGTHS,
    QUICK,
    Net,
    batches,
    boosted,
    classify,
    points,
    same,
    sgd,
    used,
    weights,
    why_not,
)
from torch import nn
from torch.nn import functional
from training import build

from stepbench.base.errors import UnsupportedError
from stepbench.fast.cudagraph.split_graph import SplitGraph

STEPS = 9
UNCOMPILED = [*QUICK, "compile"]


@pytest.fixture
def replays(monkeypatch):
    """The direction of each replay."""
    seen = []
    for name in ("forward", "backward"):
        real = getattr(SplitGraph, name)
        monkeypatch.setattr(SplitGraph, name, lambda *args, n=name, f=real: seen.append(n) or f(*args))
    return seen


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.drop = nn.Linear(8, 8), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self, device, returns=lambda features, logits: logits):
        super().__init__()
        self.layers, self.first = nn.Sequential(Layer(0.0), Layer(0.0)), nn.Linear(8, 3)
        self.unused, self.returns = nn.Linear(8, 3), returns
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.shift = torch.zeros(3, device=device, requires_grad=True)  # trained, but no parameter
        self.to(device)

    def forward(self, x):
        x = self.layers(x)
        return self.returns(x, self.first(x) * self.log_scale.exp() + self.shift)


def reading_loop(device, backward=lambda loss, **_: loss.backward()):
    """The loss of the step before is still alive at the model's call."""
    model, seen = Model(device), []
    optimizer = torch.optim.SGD([*model.parameters(), model.shift], 0.05, weight_decay=0.5)
    for step, (x, y) in enumerate(points(device, STEPS)):
        logits = model(x)
        seen.append(logits.sum().item())
        loss = functional.cross_entropy(logits.mul_(2), y)
        seen.append(backward(loss=loss, step=step, model=model, x=x, optimizer=optimizer))
        optimizer.step()
        optimizer.zero_grad()
    return [value for value in seen if value is not None], weights(model), model.shift.detach()


def test_exactly_the_leaves_that_eager_reaches_are_trained(gpu, replays):
    row = same(lambda: reading_loop(gpu))
    assert {"graph", "compile"} <= used(row) and row.check.verdict == "match"
    assert replays == ["forward", "backward"] * 5  # one is the trial against a plain pass


def test_a_teacher_without_gradients_may_be_the_last_call(gpu, replays):
    def train():
        model = Model(gpu)
        optimizer = sgd(model)
        for x, _ in points(gpu, STEPS):
            logits = model(x)
            with torch.no_grad():
                target = model(x + 1)
            (loss := functional.mse_loss(logits, target)).item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    assert "graph" in used(same(train, UNCOMPILED)) and replays


def test_a_model_with_two_differentiable_outputs_is_not_split(gpu, replays):
    """As one node, the features would get no gradient from the logits."""

    def train():
        model, seen = Model(gpu, lambda *both: both), []
        optimizer = sgd(model)
        for x, y in points(gpu, STEPS):
            features, logits = model(x)
            (loss := functional.cross_entropy(logits, y)).item()
            features.retain_grad()
            loss.backward()
            seen.append(features.grad)
            optimizer.step()
        return seen, weights(model)

    assert "one output with a gradient" in why_not(same(train, UNCOMPILED), "graph") and not replays


def test_a_script_that_clamps_a_parameter_before_backward_is_not_split(gpu, replays):
    def backward(loss, model, step, first=0, **_):
        with torch.no_grad():
            model.log_scale.clamp_(-0.01, 0.01) if step >= first else None
        loss.backward()

    same(lambda: reading_loop(gpu, backward), UNCOMPILED)
    assert not replays
    with pytest.raises(UnsupportedError, match="writes into a parameter"):
        boosted(lambda: reading_loop(gpu, functools.partial(backward, first=7)), UNCOMPILED)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_ragged_batches_share_graphs_and_the_values_on_their_padding_are_eagers(gpu, side, replays):
    def train():
        model, seen = build("llama", gpu).model, []
        optimizer = torch.optim.SGD(model.parameters(), 0.003)
        for batch in batches(gpu, LENGTHS + LENGTHS[:3]):
            ids, mask = (batch[key] for key in ("input_ids", "attention_mask"))
            ids, mask = (ids.flip(1), mask.flip(1)) if side == "left" else (ids, mask)
            hidden = model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
            seen.append(hidden.detach().cpu().numpy().copy())
            (hidden[..., 0].mean() + hidden[mask.bool()][:, 1].mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return seen, weights(model)

    row = same(train, UNCOMPILED)
    assert {"graph", "unpad"} <= used(row), row.observed
    assert replays.count("backward") >= 6


def test_a_late_backward_pass_gets_its_own_activations_back(gpu, replays):
    waiting = []

    def backward(loss, step, model, x, **_):
        if step < 7:
            return loss.backward()
        x.new_ones((), requires_grad=True).backward()  # ends the pass, without reaching the model
        other = model(x + 1)
        waiting.append(other.sum().item())
        other.square().mean().backward()
        return loss.backward()

    same(lambda: reading_loop(gpu, backward), UNCOMPILED)
    assert replays[-5:] == ["forward", "forward", "backward", "forward", "backward"]


def test_a_script_that_first_keeps_its_graph_or_takes_gradients_late(gpu, replays):
    def backward(loss, step, model, **_):
        found = torch.autograd.grad(loss, model.first.weight, retain_graph=True) if step == 7 else None
        loss.backward()
        if step == 6:
            with pytest.raises(RuntimeError, match="second time"):
                loss.backward()
        return found

    same(lambda: reading_loop(gpu, backward), UNCOMPILED)
    assert replays[-4:] == ["forward", "backward", "forward", "backward"]


def test_a_late_second_derivative_is_an_error(gpu):
    def backward(loss, step, model, **_):
        if step == 7:
            torch.autograd.grad(loss, model.first.weight, create_graph=True)
        loss.backward()

    with pytest.raises(UnsupportedError, match="second derivative"):
        boosted(lambda: reading_loop(gpu, backward), UNCOMPILED)


def test_a_model_that_updates_buffers_runs_by_blocks(gpu, replays):
    row = same(lambda: classify(gpu, between=lambda loss, **_: loss.item(), model=Net(gpu), steps=STEPS))
    assert "updates a buffer" in why_not(row, "graph") and "compile" in used(row) and not replays


def test_a_hook_on_a_gradients_accumulator_keeps_being_called(gpu):
    def train():
        model, calls = Model(gpu), []
        node = torch.autograd.graph.get_gradient_edge(model.first.weight).node
        node.register_hook(lambda *_: calls.append(1))
        optimizer = sgd(model)
        for x, _ in points(gpu, STEPS):
            model(x).mean().backward()
            optimizer.step()
        return len(calls), weights(model)

    assert "gradient hook" in why_not(same(train, UNCOMPILED), "graph")


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradients_belong_to_the_dropout_masks_of_the_forward_pass(gpu, checkpointed):
    """The output is linear in the last bias of each MLP, but for dropout. So the gradient shows the mask."""

    def train():
        model, errors = build("gpt2", gpu, resid_pdrop=0.5).transformer, []
        model.ln_f, bias = nn.Identity(), model.h[-1].mlp.c_proj.bias
        bias.data.fill_(1000)
        if checkpointed:
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for batch in batches(gpu, [[6, 6]] * STEPS):
            hidden = model(input_ids=batch["input_ids"], use_cache=False).last_hidden_state
            kept = (hidden > 500).sum((0, 1)).tolist()
            torch.rand(5, device=gpu)
            hidden.sum().backward()
            errors.append((bias.grad.cpu() - 2 * torch.tensor(kept)).abs().max().item())
            optimizer.step()
            optimizer.zero_grad()
        return errors

    (errors, *_), (row,) = boosted(train, QUICK if gpu.type == "cuda" else UNCOMPILED)
    assert max(errors) < 1e-3
    if checkpointed and gpu.type == "cpu":  # a simulated replay cannot rewind the generator
        assert "other gradients" in why_not(row, "graph")
    else:
        assert "graph" in used(row), row.observed
