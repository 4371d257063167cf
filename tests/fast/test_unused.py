"""An output of a compiled graph that the loss ignores has no effect on training, as in eager."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from training import Pair, adamw

from stepbench.compat import inductor
from stepbench.fast.compiler import copies, unused_outputs

pytestmark = pytest.mark.usefixtures("quick_compiler")


class Heads(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.trunk, self.norm, self.body = nn.Linear(8, 8), nn.LayerNorm(8), body
        self.a, self.b, self.c = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.body(self, self.trunk(x).tanh())


def two_heads(net, h):
    return net.a(h) * net.c(h), net.norm(net.b(h))


def infinite_slope(net, h):
    y = net.a(h)
    return y, net.b(h) + (y - y.detach()).sqrt()


def written_in_place(net, h):
    first, second = net.a(h).clone(), net.c(h).clone()
    first[:, :4].add_(net.b(h)[:, 4:])
    second[0] = first[1]
    return first, second


def shared_in_place(net, h):
    a, c = net.a(h), net.c(h)
    return a * c, net.b(h.sin()).add_(c)


def views(net, h):
    y = net.a(h)
    return y[:, :4], net.b(h).T, y[:, 4:]


def broken_graph(net, h):
    a, b = net.a(h), net.b(h)
    torch._dynamo.graph_break()
    b = net.norm(b)
    torch._dynamo.graph_break()
    return a.sin(), net.c(b)


def writes_an_input(net, h):
    b = net.b(h).clone()
    torch._dynamo.graph_break()
    b.add_(net.c(h))
    return net.a(h), b


def checkpointed(net, h):
    return checkpoint(lambda a, b: (a.sin(), net.c(b)), net.a(h), net.b(h), use_reentrant=False)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def custom_functions(net, h):
    return Doubled.apply(net.a(h)), Doubled.apply(net.b(h))


def chosen(model, batch):
    outputs = model(batch["x"])
    return sum((outputs[index] - 1).square().mean() for index in batch["used"])


def train(model, device, choices, loss_fn=chosen, rows=(16,), **options):
    """After every step, so that a parameter without a gradient must not have moved at all."""
    pair = Pair(model.to(device), lambda one: adamw(one, weight_decay=0.5), loss_fn=loss_fn, **options)
    for call, used in enumerate(choices):
        pair.train([{"x": torch.randn(rows[call % len(rows)], 8).to(device), "used": used}])
    assert "compile" in pair.used, pair.ours.explain()
    return pair


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The functions that each compiled graph calls."""
    found, compile_graph = [], inductor.compile_graph

    def noting(module, examples):
        found.append([node.target for node in module.graph.nodes])
        return compile_graph(module, examples)

    monkeypatch.setattr(inductor, "compile_graph", noting)
    return found


BODIES = [
    two_heads,
    written_in_place,
    shared_in_place,
    views,
    broken_graph,
    writes_an_input,
    checkpointed,
    custom_functions,
]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("body", BODIES)
def test_the_used_output_changes_from_call_to_call(gpu, body, first):
    def read(model, batch):
        """A model with a graph break is compiled only where the step has no CUDA graph."""
        loss = chosen(model, batch)
        loss.item()
        return loss

    breaks = body in (broken_graph, writes_an_input)
    choices = [*[(first,)] * (1 + breaks), (1 - first,), (0, 1), (first,)]
    pair = train(Heads(body), gpu, choices, read if breaks else chosen)
    assert "direct" in pair.used and ("graph" in pair.used) != breaks


@pytest.mark.parametrize("body", BODIES)
def test_with_autograd_s_own_gradients(body):
    train(Heads(body), "cpu", [(0,), (1,), (-1,), (0, 1)])


def test_one_compiled_graph_serves_every_choice_and_merges_layers_with_the_same_outputs(gpu, calls):
    train(Heads(two_heads), gpu, [(0,), (1,), (0, 1)])
    assert len(calls) == 1 and calls[0].count(copies.split) == 1


def test_a_graph_with_one_differentiable_output_is_left_alone(calls):
    train(Heads(lambda net, h: (net.a(h), net.b(h).detach(), h.argmax())), "cpu", [(0,)])
    assert unused_outputs._edges not in calls[0]


@pytest.mark.parametrize("without", [[], ["direct", "merge"]])
def test_an_infinite_slope_in_the_ignored_branch_stays_there(gpu, without):
    train(Heads(infinite_slope), gpu, [(0,)] * 2, without=without)


@pytest.mark.slow
def test_dynamic_shapes(gpu):
    train(Heads(two_heads), gpu, [(0,), (0,), (0,), (1,), (1,)], rows=(16, 6, 9))


def test_outputs_may_be_written_to(gpu):
    def loss_fn(model, batch):
        left, _, right = model(batch["x"])
        left._base.mul_(2)
        return right.add_(1).square().mean()

    train(Heads(views), gpu, [()] * 2, loss_fn)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, side=None):
        return self.main(x).tanh() if side is None else (self.main(x).tanh(), self.side(side) * x)


class Towers(nn.Module):
    """The second output alone needs an embedding, a convolution, and the first block."""

    def __init__(self, call):
        super().__init__()
        self.table, self.conv, self.call = nn.Embedding(2, 8), nn.Conv1d(8, 8, 1), call
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        side = self.conv(self.table((x[:, 0] > 0).long()).T).T.contiguous()
        side = self.call(self.blocks[0], Doubled.apply(side))
        return self.blocks[2](*self.call(self.blocks[1], x.sin().requires_grad_(), side))


@pytest.mark.parametrize("reentrant", [None, False])
def test_none_goes_on_to_earlier_blocks_and_layers(gpu, reentrant):
    def call(block, *args):
        return block(*args) if reentrant is None else checkpoint(block, *args, use_reentrant=reentrant)

    train(Towers(call), gpu, [(0,), (0,), (1,), (0,)])


def test_a_reentrant_checkpoint_that_feeds_only_an_ignored_output_does_not_run():
    def call(block, *args):
        return checkpoint(block, *args, use_reentrant=True) if len(args) == 1 else block(*args)

    train(Towers(call), "cpu", [(0,), (1,), (0,)])


def test_a_parameter_without_a_gradient_does_not_have_its_hooks_called():
    def hook(gradient):
        seen.append(gradient.shape)
        return -gradient

    seen = []
    pair = Pair(Heads(two_heads), loss_fn=chosen)
    for model in pair.models:
        model.b.weight.register_hook(hook)
    pair.train({"x": torch.randn(4, 8), "used": used} for used in [(0,), (1,), (0,)])
    assert len(seen) == 2 and list(pair.models[0].b.weight._backward_hooks.values()) == [hook]


def test_an_entropy_that_is_only_a_metric_under_autocast(gpu):
    def attends(net, h):
        weights = functional.softmax(net.a(h) @ net.b(h).T * 1e4, -1)
        return net.c(h) + h, -(weights * weights.log()).sum()

    train(Heads(attends), gpu, [(0,)] * 2, autocast=torch.float16, tolerance=0.02)
