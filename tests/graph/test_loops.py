"""In any loop built from these events, each call equals eager, or raises before it trains."""

import copy
import random
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from training import PlainStep, adamw, points

import stepbench


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.heads = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
        self.outside = nn.Parameter(torch.ones(3))  # the optimizer does not hold it

    def forward(self, x):
        self.hidden = self.body(x)
        return [head(self.hidden) * self.outside for head in self.heads]


class Loop:
    """A model, its optimizer, and the Python state that its loss reads."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.model, self.device = Net().to(device), device
        self.optimizer = adamw(nn.ModuleList([self.model.body, self.model.heads]), weight_decay=0.1)
        self.options = types.SimpleNamespace(reg_weight=0.5, head=0, mixup=False, jitter=False, note=0)
        self.array, self.scale, self.pending = np.ones(3, np.float32), torch.ones(3, device=device), []

    def loss(self, model, x):
        options = vars(self.options)
        if options["mixup"]:
            x = x.lerp(x.flip(0), torch.rand([]).to(x))
        if options["jitter"]:
            x = x * (1 + random.random())
        output = model(x)[options["head"]] * self.scale + torch.tensor(self.array).to(x)
        weight = self.pending.pop() if self.pending else options["reg" + "_weight"]
        return output.square().mean() + weight * model.hidden.abs().mean(), options["note"]

    def evaluate(self):
        mode = self.model.training
        with torch.no_grad():
            self.model.eval()(points(9, self.device))
        self.model.train(mode)

    def other_backward(self):
        self.model.heads[0].bias.sum().backward()

    def plain_step(self):
        self.model(points(8, self.device))[1].sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        return self.model.state_dict(), [weight.grad for weight in self.model.parameters()]


def toggle(owner, name, one, other):
    setattr(owner, name, other if getattr(owner, name) == one else one)


FOLLOWED = {
    "note": lambda loop: setattr(loop.options, "note", loop.options.note + 1),
    "array": lambda loop: loop.array.__iadd__(1),
    "write": lambda loop: loop.scale.data.mul_(0.9),
    "replace": lambda loop: setattr(loop, "scale", loop.scale + 0.1),
    "rate": lambda loop: loop.optimizer.param_groups[0].update(lr=0.003),
    "reload": lambda loop: loop.optimizer.load_state_dict(copy.deepcopy(loop.optimizer.state_dict())),
    "backward outside": lambda loop: loop.model.outside.square().sum().backward(),
    "zero_grad": lambda loop: loop.model.zero_grad(),
    "evaluate": Loop.evaluate,
    "plain step": Loop.plain_step,
}
MAY_RAISE = {
    "weight": lambda loop: toggle(loop.options, "reg_weight", 0.5, 2.0),
    "head": lambda loop: toggle(loop.options, "head", 0, 1),
    "mixup": lambda loop: toggle(loop.options, "mixup", False, True),
    "jitter": lambda loop: toggle(loop.options, "jitter", False, True),
    "once": lambda loop: loop.pending.append(3.0),
    "dropout": lambda loop: toggle(loop.model.body[2], "p", 0.2, 0.5),
    "mode": lambda loop: loop.model.train(not loop.model.training),
    "freeze": lambda loop: toggle(loop.model.body[0].weight, "requires_grad", True, False),
    "hook": lambda loop: loop.model.body.register_forward_hook(lambda module, args, output: output * 2),
    "gradient hook": lambda loop: loop.model.outside.register_hook(lambda gradient: gradient * 2),
    "patch": lambda loop: setattr(loop.model.body[2], "forward", torch.tanh),
    "other backward": Loop.other_backward,
    "zeros": lambda loop: loop.model.zero_grad(set_to_none=False),
}
EVENTS = FOLLOWED | MAY_RAISE


def seeded(seed, function, *args):
    random.seed(seed)
    torch.manual_seed(seed)
    return function(*args)


@pytest.mark.slow
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.sampled_from(list(EVENTS)), max_size=2), min_size=3, max_size=6))
def test_each_call_equals_eager_or_raises_before_it_trains(gpu, rounds):
    warnings.filterwarnings("ignore", "the step keeps changing")
    ours, theirs, may_raise = Loop(gpu), Loop(gpu), False
    graph = stepbench.trace_step(ours.model, ours.optimizer, points(0, gpu), loss_fn=ours.loss)
    plain = PlainStep(theirs.model, theirs.optimizer, theirs.loss)
    for seed, events in enumerate([[], *rounds]):
        for name in events:
            may_raise |= name in MAY_RAISE
            for loop in (ours, theirs):
                seeded(seed, EVENTS[name], loop)
        try:
            loss = seeded(seed, graph, points(seed, gpu))
        except stepbench.StepbenchError:
            assert may_raise
            theirs.pending[:] = ours.pending
        else:
            torch.testing.assert_close(loss, seeded(seed, plain, points(seed, gpu)))
            torch.testing.assert_close(ours.model.hidden, theirs.model.hidden)
            assert graph.extras == plain.extras
        torch.testing.assert_close(ours.tensors(), theirs.tensors())
