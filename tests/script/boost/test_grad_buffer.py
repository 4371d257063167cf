"""A script cannot tell that its gradients share a reused buffer, or that its clipping runs on that."""

import pytest
import torch
from boosting import QUICK, Net, points, same, sgd, used, weights
from torch import nn
from torch.nn import functional

from stepbench.fast.boost.grad_buffer import GradBuffer

pytestmark = pytest.mark.slow


def clip(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def train(device, act, micro_batches=1):
    model, seen = Net(device), []
    optimizer = sgd(model)
    for step, (x, y) in enumerate(points(device, 9 * micro_batches), 1):
        functional.cross_entropy(model(x), y).backward()
        if step % micro_batches == 0:
            seen.append(act(model, step // micro_batches))
            optimizer.step()
            optimizer.zero_grad()
    return seen, weights(model)


@pytest.fixture
def clipped(monkeypatch):
    """For each clipping that reached the buffer, its address if it did the clipping."""
    found, real = [], GradBuffer.clip

    def noting(self, params, max_norm):
        norm = real(self, params, max_norm)
        found.append(norm is not None and params[0].grad.untyped_storage().data_ptr())
        return norm

    monkeypatch.setattr(GradBuffer, "clip", noting)
    return found


def replayed(train):
    assert "graph" in used(same(train, [*QUICK, "compile"]))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_one_buffer_serves_every_update(gpu, clipped, micro_batches):
    replayed(lambda: train(gpu, lambda model, _: clip(model), micro_batches))
    assert len(clipped) == 6 and len(set(clipped)) == 1 and clipped[0]


def in_cpp(grad):
    holder = nn.Parameter(torch.zeros_like(grad))
    holder.grad = grad
    return holder


@pytest.mark.parametrize("keep", [lambda grad: grad, lambda grad: grad[1:], torch.Tensor.detach, in_cpp])
def test_a_gradient_that_the_script_keeps_is_not_overwritten_and_keeps_one_buffer_at_most(gpu, clipped, keep):
    def keeping():
        seen, final = train(gpu, lambda model, _: (clip(model), keep(model.head.bias.grad))[1])
        return [kept.grad if keep is in_cpp else kept for kept in seen], final

    replayed(keeping)
    assert list(map(bool, clipped)) == [True] + [False] * 5


def with_new_data(model, step):
    if step == 6:
        model.head.weight.grad.data = model.head.weight.grad * 100
    return clip(model)


def with_a_new_gradient(model, step):
    model.head.weight.grad = model.head.weight.grad * 100 if step % 2 else None
    return clip(model)


def after_a_nan(model, step):
    if step == 5:
        model.head.bias.grad.fill_(torch.nan)
    norm = clip(model).nan_to_num(-1)
    for param in model.parameters():
        param.grad.detach_().nan_to_num_()
    return norm


def twice_and_without_another(model, step):
    first, _, *others = model.parameters()
    return nn.utils.clip_grad_norm_([first, first, *others], 0.5)


@pytest.mark.parametrize(
    "act",
    [
        with_new_data,
        with_a_new_gradient,
        after_a_nan,
        twice_and_without_another,
        lambda model, _: nn.utils.clip_grad_norm_(model.head.parameters(), max_norm=0.1),
        lambda model, _: nn.utils.clip_grad_norm_(model.head.weight, 0.1),
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.1, "inf"),
        lambda model, _: nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=1, norm_type=1),
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), float("inf")),
    ],
)
def test_other_ways_to_clip_give_what_torch_gives(gpu, act):
    replayed(lambda: train(gpu, act))
