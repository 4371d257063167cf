"""The graph rewrites through real Inductor, which the other tests replace by `aot_eager`."""

import contextlib
import uuid

import pytest
import torch
from simulated_flash import flash_on_cpu
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional
from training import Pair, adamw, build, detail, ragged

from stepbench.compat import inductor
from stepbench.fast.compiler import backend, copies, norm_grads, unused_outputs
from stepbench.fast.compiler.backend import Rewrites
from stepbench.fast.compiler.regions import Regions
from stepbench.fast.ops import attention
from stepbench.fast.ops.gradients import Gradients
from stepbench.runtime.cuda import SideStream

pytestmark = pytest.mark.slow


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q, self.k, self.v, self.side = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        h = self.norm(x)
        q, k, v = (layer(h)[:, None] for layer in (self.q, self.k, self.v))
        y = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return y, self.side(h), (y - y.detach()).sqrt()  # the last has an infinite slope


def chosen(model, batch):
    outputs = model(batch["x"])
    return sum((outputs[index].float() - 1).square().mean() for index in batch["used"])


@pytest.fixture
def calls(monkeypatch):
    """The functions that each graph calls as it goes to Inductor."""
    found, compile_graph = [], inductor.compile_graph

    def noting(module, examples):
        found.append({node.target for node in module.graph.nodes})
        return compile_graph(module, examples)

    monkeypatch.setattr(inductor, "compile_graph", noting)
    return found


def test_all_rewrites_give_eager_s_gradients(gpu, calls):
    """Without the step, whose `direct` needs a capture: a simulated one would miss Inductor's kernels."""
    torch.manual_seed(0)
    model = Attention().to(gpu)
    names, weights = zip(*model.named_parameters(), strict=True)
    regions = Regions(model, [model], Rewrites(merge=True, attend=True, direct=True), inductor.LikeEager())

    def loss_of(batch):
        with torch.autocast(gpu.type, torch.float16):
            return chosen(model, batch)

    for used in [(0,), (1,), (0, 1)]:
        batch, gradients = {"x": torch.randn(2, 8, 16).to(gpu), "used": used}, Gradients(SideStream())
        with regions.compiled(gradients, contextlib.nullcontext, shapes_vary=False):
            loss = loss_of(batch)
            gradients.in_backward = True
            loss.backward()
        ours, expected = gradients.collect(weights), loss_of(batch)
        torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
        plain = torch.autograd.grad(expected, weights, allow_unused=True)
        assert [weight in ours for weight in weights] == [gradient is not None for gradient in plain]
        # The key's bias has a gradient of zero, so its rounding error is compared with the others' size.
        typical = torch.stack([gradient.norm() for gradient in plain if gradient is not None]).median()
        for name, weight, gradient in zip(names, weights, plain, strict=True):
            if gradient is not None:
                assert (ours[weight] - gradient).norm() <= 5e-3 * max(gradient.norm(), typical), name
        assert gradients.wgrads and not regions.failures and regions.backend.graphs
        assert any(one.merged and one.attended for one in regions.backend.ran)
    rewrites = {copies.cast_together, copies.split, backend._linear, norm_grads._spread, attention.attend}
    assert len(calls) == 1 and {*rewrites, unused_outputs._edges} <= calls[0]


def test_a_step_on_the_cpu_trains_as_eager_does(calls):
    torch.manual_seed(0)
    pair = Pair(Attention(), lambda one: adamw(one, weight_decay=0.5), loss_fn=chosen)
    for used in [(0,), (1,), (0, 1), (0,)]:
        pair.train([{"x": torch.randn(2, 8, 16), "used": used}])
    assert pair.used == {"compile", "merge"}
    assert len(calls) == 1 and {copies.split, unused_outputs._edges} <= calls[0]


@pytest.mark.parametrize("flash", [False, True])
def test_packed_blocks_are_compiled_once_for_all_lengths(calls, flash):
    pair = Pair(build("llama", "cpu", initializer_range=0.3))
    with flash_on_cpu() if flash else contextlib.nullcontext():
        pair.train(
            ragged(seed, row) for seed, row in enumerate([[5, 8, 3], [32, 2, 7], [4, 6, 6], [16, 9, 7]])
        )
    assert {"unpad", "compile", "merge"} == pair.used and len(calls) == 1
    assert ("FlashAttention" in detail(pair.ours, "unpad")) == flash


class First(Attention):
    def forward(self, x):
        return super().forward(x)[:1]


def test_a_second_step_takes_its_rewritten_graph_from_the_disk_unless_our_source_differs(monkeypatch):
    def hits_while_training(make=First):
        before = counters["aot_autograd"]["autograd_cache_hit"]
        torch.manual_seed(0)
        pair = Pair(make(), loss_fn=chosen)
        assert pair.train([{"x": torch.randn(2, 8, 16), "used": (0,)}]).used == {"compile", "merge"}
        return counters["aot_autograd"]["autograd_cache_hit"] - before

    monkeypatch.setattr(backend, "_source_hash", lambda: source)
    source = uuid.uuid4().hex
    assert [hits_while_training(), hits_while_training()] == [0, 1]
    source = uuid.uuid4().hex
    assert hits_while_training() == 0
    # With several outputs, tracing also tells `UnusedOutputs` where its masks are.
    assert [hits_while_training(Attention), hits_while_training(Attention)] == [0, 0]
