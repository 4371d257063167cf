"""A graph follows the Python values that the step reads, and warming up leaves them as they were."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from training import Pair, PlainStep, adamw, build, mlp, points, squares, text, used

import stepbench
from stepbench.fast import logits
from stepbench.fast.state import State

pytestmark = pytest.mark.usefixtures("quick_compiler")
QUICK = ["compile"]
BETA = 0


class Anneal:
    factor = 1

    def __init__(self):
        self.epoch, self.unread = 0, 0

    @property
    def weight(self):
        return self.factor * (1 + self.epoch)


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Reversal(torch.autograd.Function):
    @staticmethod
    def backward(ctx, gradient):
        return -BETA * gradient


class Penalised(nn.Module):
    def penalty(self):
        return BETA


def weight_of(schedule):
    return schedule.weight


def readers_and_changes():
    anneal, slotted, flags, array = Anneal(), Slotted(), set(), np.ones(2)
    progress, model = transformers.TrainerState(), Penalised()
    scheduler = torch.optim.lr_scheduler.StepLR(adamw(mlp("cpu")), 1)
    beta = types.SimpleNamespace(change=lambda: globals().update(BETA=BETA + 1))
    return {
        "anneal.epoch": (lambda: weight_of(anneal), lambda: setattr(anneal, "epoch", 1)),
        "anneal.factor": (lambda: anneal.weight, lambda: setattr(anneal, "factor", 2)),
        "Anneal.factor": (lambda: anneal.weight, lambda: setattr(Anneal, "factor", 3)),
        "slotted.rate": (lambda: slotted.rate, lambda: setattr(slotted, "rate", 2.0)),
        "flags": (lambda: "aux" in flags, lambda: flags.add("aux")),
        "array": (lambda: array[0], lambda: array.fill(2)),
        "progress.global_step": (lambda: progress.global_step, lambda: setattr(progress, "global_step", 1)),
        "scheduler.last_epoch": (lambda: scheduler.get_last_lr(), scheduler.step),
        "BETA in a method": (lambda: model.penalty(), beta.change),
        "BETA in a backward": (torch.no_grad()(lambda x: Reversal.apply(x)), beta.change),
        "model": (lambda: model(), lambda: model.register_full_backward_pre_hook(print)),
    }


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", readers_and_changes())
def test_a_changed_value_is_named_and_can_be_put_back(name):
    read, change = readers_and_changes()[name]
    state = State(torch.device("cpu"), loss_fn=read)
    assert state.change() is None
    change()
    assert state.change().startswith(name.split()[0])
    state.restore()
    assert state.change() is None


def test_an_attribute_that_no_code_names_may_change():
    anneal = Anneal()
    state = State(torch.device("cpu"), loss_fn=lambda: anneal.weight)
    anneal.unread += 1
    assert state.change() is None


def drawing():
    numpy, python, own = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
    return lambda m, x: squares(m, x) * (numpy.random() + python.random() + torch.randn((), generator=own))


def consuming():
    factors = iter(range(1, 100))
    return lambda model, x: squares(model, x) * next(factors)


def remembering():
    bank = collections.deque([0], maxlen=2)

    def loss(model, x):
        bank.append(model(x).detach() + 1)
        return (model(x) - sum(bank)).square().mean()

    return loss


@pytest.mark.parametrize("make_loss", [drawing, consuming, remembering])
def test_a_loss_with_state_of_its_own_advances_it_once_a_call(gpu, make_loss):
    models = [mlp(gpu), mlp(gpu)]
    ours = stepbench.compile_step(models[0], adamw(models[0]), loss_fn=make_loss(), without=QUICK)
    plain = PlainStep(models[1], adamw(models[1]), make_loss())
    for seed in range(7):
        torch.testing.assert_close(ours(points(seed, gpu)), plain(points(seed, gpu)))
    assert "graph" not in used(ours)


def test_a_weight_whose_data_is_replaced_is_replaced_once_a_call(gpu):
    def with_momentum(model, x):
        model[0].bias.data = model[0].bias.data * 0.5
        return squares(model, x)

    Pair(mlp(gpu), without=QUICK, loss_fn=with_momentum).train([points(0, gpu)] * 3)


def test_a_module_that_only_the_loss_holds_gets_its_gradients_and_sees_each_batch_once(gpu):
    def train(make_step, **options):
        model, projector = mlp(gpu), nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)).to(gpu)
        step = make_step(model, adamw(model), loss_fn=lambda m, x: squares(projector, m(x)), **options)
        second = torch.optim.SGD(projector.parameters(), 0.1)
        for seed in range(3):
            step(points(seed, gpu))
            second.step()
            second.zero_grad()
        return step, projector.state_dict()

    step, ours = train(stepbench.compile_step, without=QUICK)
    torch.testing.assert_close(ours, train(PlainStep)[1], rtol=1e-3, atol=1e-4)
    assert "graph" in used(step)


def test_a_hook_within_one_block_runs_and_a_new_head_is_found(gpu):
    pair = Pair(build("llama", gpu, initializer_range=0.3))
    pair(text(0, gpu))
    for model in pair.models:
        model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 3 * output)
        old, model.lm_head = model.lm_head, nn.Linear(32, model.lm_head.out_features, bias=False)
        model.lm_head.weight = old.weight
    assert {"graph", "compile", "head"} <= pair.train([text(1, gpu)]).used


@pytest.mark.parametrize("keeps", [False, True])
def test_logits_are_computed_before_the_update_if_they_are_kept_and_else_never(gpu, keeps, monkeypatch):
    kept, computed, compute = [], [], logits._Family.compute

    def loss(model, batch):
        output = model(**batch)
        kept.extend([output.logits] * keeps)
        return output.loss

    monkeypatch.setattr(logits._Family, "compute", lambda family: computed.append(compute(family)))
    pair = Pair(build("llama", gpu), without=QUICK, loss_fn=loss).train([text(0, gpu)])
    assert "head" in pair.used and bool(computed) == keeps
    if keeps:
        ours, plain = kept
        torch.testing.assert_close(ours + 0, plain)
