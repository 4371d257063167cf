"""Layers are merged, and weights updated early, only where that changes nothing."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from training import Pair, adamw, build, detail, text, why_not

import stepbench
from stepbench.compat import inductor
from stepbench.fast.compiler import copies, match_linear

pytestmark = pytest.mark.usefixtures("quick_compiler")


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.q, self.k, self.body = nn.Linear(8, 8), nn.Linear(8, 8), body

    def forward(self, x):
        return x + self.body(self, x)


def plain(block, x):
    return block.q(x) * block.k(x)


def strided(block, x):
    k = block.k(x)
    return block.q(x) * k.as_strided(k.shape, k.stride())


def detached(block, x):
    return block.q(x) * block.k(x).detach()


def lends_its_shape(block, x):
    k = block.k(x)
    return block.q(x).expand_as(k).to(k) * k.detach()


def clamped_between(block, x):
    q = block.q(x)
    with torch.no_grad():
        block.k.weight.clamp_(-0.1, 0.1)
    return q * block.k(x)


def each_casts(block, x):
    narrow = x.bfloat16()
    return block.q(narrow.to(torch.float32)) * block.k(narrow.float())


def written_between_casts(block, x):
    narrow = x.bfloat16()
    q = block.q(narrow.float())
    narrow.mul_(2)
    return q * block.k(narrow.float())


def rounded_apart(block, x):
    return block.q(x.to(torch.bfloat16).float()) * block.k(x.float())


@pytest.fixture
def merges(monkeypatch):
    """Whether each compiled graph has a merged product."""
    found, compile_graph = [], inductor.compile_graph

    def noting(module, examples):
        found.append(any(node.target is copies.split for node in module.graph.nodes))
        return compile_graph(module, examples)

    monkeypatch.setattr(inductor, "compile_graph", noting)
    return found


def mean_square(model, x):
    return model(x).square().mean()


def trained(gpu, body, loss_fn, blocks=2, autocast=torch.float16, container=nn.Sequential):
    torch.manual_seed(0)
    model = container(*(Block(body) for _ in range(blocks))).to(gpu)
    options = {"loss_fn": loss_fn, "autocast": autocast, "tolerance": 0.02}
    pair = Pair(model, lambda one: adamw(one, lr=0.2, eps=0.1, weight_decay=0.1), **options)
    return pair.train(torch.randn(16, 8).to(gpu) for _ in range(2))


@pytest.mark.parametrize("body", [plain, strided, detached, lends_its_shape, clamped_between])
def test_layers_with_one_input(gpu, merges, body):
    pair = trained(gpu, body, mean_square)
    assert merges[0] == (body is plain)
    assert {"compile", "merge", "fuse"} <= pair.used, pair.ours.explain()


@pytest.mark.parametrize("body", [each_casts, written_between_casts, rounded_apart])
def test_small_layers_that_cast_one_input(gpu, merges, body):
    pair = trained(gpu, body, mean_square, autocast=None)
    assert merges[0] == (body is each_casts)
    assert "compile" in pair.used, pair.ours.explain()


def test_large_weights_are_not_copied_to_be_merged(gpu, merges, monkeypatch):
    monkeypatch.setattr(match_linear, "_MAX_COPIED_ELEMENTS", 63)
    assert "compile" in trained(gpu, plain, mean_square, autocast=None).used
    assert not any(merges)


def test_a_weight_that_a_recomputation_reads_is_not_updated_before(gpu):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            x = checkpoint(lambda y: (self[0](y) @ self[-1].q.weight.detach()).tanh(), x, use_reentrant=False)
            for block in list(self)[1:]:
                x = block(x)
            return x

    assert "fuse" in trained(gpu, plain, mean_square, blocks=5, container=Recomputing).used


def test_a_widening_layer_before_the_blocks_is_no_head(gpu):
    def loss_fn(model, x):
        x = model[0](x)
        for block in model[1]:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Sequential(Block(plain), Block(plain))).to(gpu)
    step = Pair(model, loss_fn=loss_fn).train(torch.randn(16, 3).to(gpu) for _ in range(2)).ours
    assert "1 compiled graph" in detail(step, "compile") and "runs before them" in why_not(step, "head")


@pytest.mark.slow
def test_a_later_choice_of_attention_kernel_is_followed(monkeypatch):
    codes = []
    noting = aot_autograd(fw_compiler=lambda graph, _: codes.append(graph.code) or make_boxed_func(graph))
    monkeypatch.setattr(inductor, "compile_graph", noting)
    model = build("llama", "cpu")
    step = stepbench.compile_step(model, adamw(model))
    step(text(0, "cpu"))
    with sdpa_kernel(SDPBackend.MATH):
        step(text(0, "cpu"))
    assert ["flash_attention" in code for code in codes] == [True, True, False, False]
