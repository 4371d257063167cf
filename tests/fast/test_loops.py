"""Training loops made of random events give what a plain loop gives."""

import collections
import copy
import types

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from training import crashed, used

import stepbench

pytestmark = pytest.mark.usefixtures("quick_compiler")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        self.a, self.b, self.gain = nn.Linear(8, 3), nn.Linear(8, 3), 1.0

    def forward(self, x):
        hidden = self.body(x) * self.gain
        return {"a": self.a(hidden), "b": self.b(hidden)}


class PlainLoop:
    """Sums each micro-batch's gradient apart, so that it shares no arithmetic with the step."""

    def __init__(self, model, optimizer, loss_fn, accumulate, max_grad_norm):
        self.model, self.optimizer, self.loss_fn = model, optimizer, loss_fn
        self.accumulate, self.max_grad_norm, self.sums, self.counts = accumulate, max_grad_norm, {}, []

    def __call__(self, x):
        loss, self.extras = self.loss_fn(self.model, x)
        self.counts.append(self.extras.get("num_items", 1))
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss * self.counts[-1], weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                self.sums[weight] = self.sums.get(weight, 0) + gradient
        self.updated = False
        if len(self.counts) == self.accumulate:
            self.flush()
        return loss.detach()

    def flush(self):
        self.updated = bool(self.counts)
        if self.updated:
            for weight, total in self.sums.items():
                weight.grad = total / sum(self.counts) + (0 if weight.grad is None else weight.grad)
            if self.max_grad_norm:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.sums, self.counts = {}, []


class Script:
    """A training script. Its public methods are the events."""

    def __init__(self, make_step, device, optimizer, counts, **options):
        torch.manual_seed(0)
        self.model, self._device, self._counts = Net().to(device), device, counts
        self.teacher = copy.deepcopy(self.model.a).requires_grad_(False)
        self.optimizer = optimizer(self.model.parameters(), lr=0.02, weight_decay=0.1)
        self.args = types.SimpleNamespace(reg_weight=0.0, head="a", rows=5, on=set())
        self.step = make_step(self.model, self.optimizer, loss_fn=self._loss, **options)
        self.seen, self._calls, self._kept = [], 0, []

    def _loss(self, model, x):
        self._calls += 1
        args, kind = self.args, "reg"
        if "mixup" in args.on:
            x = x * torch.rand((), device="cpu").item()
        y = model(x)[args.head]
        loss = (y - 1).square().mean() + getattr(args, f"{kind}_weight") * y.abs().mean()
        if "teacher" in args.on:
            with torch.no_grad():
                self.teacher.weight.lerp_(model.a.weight, 0.3)
            loss = loss + (model.a.weight - self.teacher.weight + 0.1).square().mean()
        if "log" in args.on and self._calls % 2:
            self.seen.append(loss.item())
        extras = {"held": types.SimpleNamespace(largest=y.detach().max())}
        if self._counts:
            extras["num_items"] = len(x) if self._counts == "number" else (x > 0).sum() + 1
        return loss, extras

    def _batch(self):
        return torch.randn(self.args.rows, 4, generator=torch.Generator().manual_seed(self._calls)).to(
            self._device
        )

    def train(self):
        self.seen += [self.step(self._batch()), self.step.extras["held"].largest, self.step.updated]
        assert all(torch.equal(*pair) for pair in self._kept)

    def keep_a_gradient(self):
        gradient = self.model.body[1].weight.grad  # no other backward pass writes into this one
        self._kept += [] if gradient is None else [(gradient, gradient.clone())]

    def skip_a_batch(self):
        self.train()
        self.optimizer.zero_grad()
        getattr(self.step, "sums", {}).clear()

    def end_the_epoch(self):
        self.step.flush()
        self.seen.append(self.step.updated)

    def run_another_backward_pass(self):
        self.model.a.bias.square().sum().backward()

    def evaluate(self):
        with torch.no_grad():
            self.seen.append(self.model.eval()(self._batch())["b"])
        self.model.train()

    def anneal(self):
        self.args.reg_weight += 0.5

    def change_an_attribute(self):
        self.model.gain *= 0.8

    def switch_heads(self):
        self.args.head = {"a": "b", "b": "a"}[self.args.head]

    def change_the_shape(self):
        self.args.rows = 4 + self.args.rows % 3

    def toggle_mixup(self):
        self.args.on ^= {"mixup"}

    def toggle_the_teacher(self):
        self.args.on ^= {"teacher"}

    def toggle_logging(self):
        self.args.on ^= {"log"}

    def toggle_freezing(self):
        self.model.body[0].weight.requires_grad_(not self.model.body[0].weight.requires_grad)

    def decay_the_rate(self):
        self.optimizer.param_groups[0]["lr"] *= 0.5

    def toggle_a_hook_of_the_optimizer(self):
        self.args.on ^= {"hook"}
        if "hook" in self.args.on:
            self._hook = self.optimizer.register_step_post_hook(lambda *_: self.seen.append(True))
        else:
            self._hook.remove()

    def reload(self):
        for owner in (self.model, self.optimizer):
            owner.load_state_dict(copy.deepcopy(owner.state_dict()))


EVENTS = sorted(name for name in vars(Script) if not name.startswith("_"))
OPTIMIZERS = {
    "adamw": lambda weights, **options: torch.optim.AdamW(weights, eps=1e-2, **options),
    "sgd": lambda weights, **options: torch.optim.SGD(weights, momentum=0.9, **options),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("without", "optimizers", "accumulates", "examples"),
    [
        (["compile"], sorted(OPTIMIZERS), [1, 1, 2, 3], 25),
        ([], sorted(OPTIMIZERS), [1, 1, 2, 3], 5),
        (["compile"], ["adamw"], [2, 3], 15),
    ],
    ids=["uncompiled", "compiled", "accumulated"],
)
def test_any_loop_trains_as_eager_does(gpu, without, optimizers, accumulates, examples):
    replays, updates = [], collections.Counter()

    @settings(
        max_examples=examples * (4 if gpu.type == "cuda" else 1), suppress_health_check=list(HealthCheck)
    )
    @given(
        events=st.lists(st.lists(st.sampled_from(EVENTS), max_size=2), min_size=5, max_size=9),
        optimizer=st.sampled_from(optimizers),
        accumulate=st.sampled_from(accumulates),
        max_grad_norm=st.sampled_from([None, 0.3]),
        counts=st.sampled_from([None, "number", "tensor"]),
    )
    def check(events, optimizer, **options):
        def run(make_step, **own):
            script = Script(make_step, gpu, OPTIMIZERS[optimizer], **options, **own)
            for between in events:
                for name in (*between, "train"):
                    getattr(script, name)()
                if own:
                    replays.append("graph" in used(script.step))
                    updates["update" in used(script.step)] += script.step.updated
                    assert not crashed(script.step), script.step.explain()
            script.end_the_epoch()
            states = [owner.state_dict() for owner in (script.model, script.teacher)]
            return script.seen, states, script.optimizer.state_dict()["state"], torch.rand(2)

        torch.testing.assert_close(
            run(stepbench.compile_step, without=without), run(PlainLoop), rtol=1e-3, atol=1e-5
        )

    check()
    assert sum(replays) > len(replays) / 2
    assert optimizers != ["adamw"] or min(updates[True], updates[False]) >= 5  # both ways ran
