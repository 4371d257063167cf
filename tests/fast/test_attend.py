"""Our attention kernels give what SDPA's formula gives, and stand back where they cannot."""

import itertools

import pytest
import torch
from simulated_flash import flash_on_cpu
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from training import Pair, adamw, build, detail, ragged, text, used, why_not

import stepbench
from stepbench.fast.compiler import match_attention
from stepbench.fast.ops import attention

pytestmark = pytest.mark.usefixtures("quick_compiler")


def operands(device, queries, keys, width=16, heads=2, key_heads=2, batch=2):
    """The query, key and value, and the output's gradient. They lie as a projection leaves them."""
    generator = torch.Generator().manual_seed(0)
    sizes = [(queries, heads), (keys, key_heads), (keys, key_heads), (queries, heads)]
    made = (torch.randn(batch, *size, width, generator=generator).half() for size in sizes)
    return [one.to(device).transpose(1, 2) for one in made]


def with_gradients(function, query, key, value, upstream):
    inputs = [one.detach().requires_grad_() for one in (query, key, value)]
    output = function(*inputs)
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def assert_close(ours, exact):
    for one, other in zip(ours, exact, strict=True):
        torch.testing.assert_close(one.double(), other, rtol=0, atol=2e-3 * other.abs().max().item() + 1e-5)


def padded(queries, keys):
    return (torch.arange(keys) < torch.tensor([[keys], [5]]))[:, None, None]


def padded_on_the_left(queries, keys):
    """Then the first queries see nothing."""
    return torch.ones(queries, keys, dtype=torch.bool).tril() & padded(queries, keys).flip(3)


def packed(queries, keys):
    return (torch.arange(queries)[:, None] // 70 == torch.arange(keys) // 70).tril()


def for_each_head(queries, keys):
    return torch.rand(1, 2, queries, keys, generator=torch.Generator().manual_seed(0)) < 0.5


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "make_mask", "sizes"),
    [
        (128, 128, True, None, {"width": 64, "batch": 1}),
        (70, 70, False, None, {"width": 32, "heads": 4, "batch": 1}),
        (5, 130, False, None, {}),
        (70, 130, True, None, {"batch": 1}),
        (130, 3, True, None, {"batch": 1}),
        (1, 1, False, None, {}),
        (20, 130, False, padded, {}),
        (128, 128, False, padded_on_the_left, {"key_heads": 1}),
        (150, 150, False, packed, {"batch": 1}),
        (70, 20, False, for_each_head, {}),
    ],
)
def test_outputs_and_gradients_are_the_formula_s(gpu, queries, keys, causal, make_mask, sizes):
    tensors = operands(gpu, queries, keys, **sizes)
    mask = make_mask and make_mask(queries, keys).to(gpu)

    def formula(*inputs):
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(
                *inputs, mask, is_causal=causal, scale=0.2, enable_gqa=True
            )

    ours = with_gradients(lambda *qkv: attention.attend(*qkv, mask, torch.half, causal, 0.2, 0.0), *tensors)
    assert_close(ours, with_gradients(formula, *(one.double() for one in tensors)))


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_keeps_its_share_independently_and_the_same_in_both_passes(gpu, causal):
    length, rate = 192, 0.3
    tensors = operands(gpu, length, length, batch=1)
    seed = torch.tensor([7], device=gpu)

    def run(*inputs, seed=seed):
        return torch.ops.stepbench.attend(*inputs, None, seed, [0, 1, 2, 3], causal, 0.25, rate, None, length)

    def keeps(seed):
        words = run(*tensors[:3], seed=seed)[2].transpose(2, 3)
        return (words[..., None] >> torch.arange(64, device=gpu) & 1).flatten(3).bool()

    visible = torch.ones(length, length, dtype=torch.bool, device=gpu).tril(0 if causal else length)
    kept = keeps(seed)

    def formula(query, key, value):
        weights = (query @ key.mT * 0.25).masked_fill(~visible, -torch.inf).softmax(-1)
        return (weights * kept / (1 - rate)) @ value

    ours = with_gradients(lambda *inputs: run(*inputs)[0], *tensors)
    assert_close(ours, with_gradients(formula, *(one.double() for one in tensors)))
    corner = (..., slice(128, None), slice(128))  # visible either way
    neighbours = [kept.roll(*move) for move in ((1, 1), (1, 2), (1, 3), (32, 3), (64, 3))]
    assert kept[..., visible].float().mean().item() == pytest.approx(1 - rate, abs=0.01)
    for other in (*neighbours, keeps(seed + 1)):
        assert (kept & other)[corner].float().mean().item() == pytest.approx((1 - rate) ** 2, abs=0.02)


@pytest.mark.parametrize(
    ("lengths", "causal", "rate", "sizes"),
    [
        ([70, 0, 1, 129, 64, 0], True, 0.0, {"heads": 4}),
        ([5, 130, 64], False, 0.0, {"width": 32}),
        ([3, 67], True, 0.0, {"width": 128, "key_heads": 1}),
        ([40, 100, 9], True, 0.3, {"width": 64}),
        ([100, 0, 31], False, 0.3, {}),
    ],
)
def test_packed_sequences_attend_only_within_themselves(gpu, lengths, causal, rate, sizes):
    tokens, offsets = sum(lengths), [0, *itertools.accumulate(lengths)]
    tensors, tiles = operands(gpu, tokens, tokens, batch=1, **sizes), attention.tile_table(offsets).to(gpu)
    seed = torch.tensor([7], device=gpu) if rate else None

    def run(*inputs):
        return torch.ops.stepbench.attend(*inputs, None, seed, [0, 2, 1, 3], causal, 0.2, rate, tiles, 192)

    words = run(*tensors[:3])[2].transpose(2, 3)
    kept = (words[..., None] >> torch.arange(64, device=gpu) & 1).flatten(3)

    def formula(query, key, value):
        key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
        parts = []
        for start, end in itertools.pairwise(offsets):
            scores = query[:, :, start:end] @ key[:, :, start:end].mT * 0.2
            hidden = torch.ones_like(scores, dtype=torch.bool).triu(1 if causal else tokens)
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            weights = weights * kept[:, :, start:end, : end - start] / (1 - rate) if rate else weights
            parts.append(weights @ value[:, :, start:end])
        return torch.cat(parts, 2)

    ours = with_gradients(lambda *inputs: run(*inputs)[0], *tensors)
    assert_close(ours, with_gradients(formula, *(one.double() for one in tensors)))
    assert not rate or kept.float().mean().item() == pytest.approx(1 - rate, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [("llama", {}, None), ("bert", {}, None), ("llama", {"head_dim": 24}, "head dims of 16, 32, 64 or 128")],
)
def test_unpadded_batches_follow_plain_ones(gpu, name, fields, reason):
    pair = Pair(build(name, gpu, **fields), autocast=torch.float16, tolerance=0.05)
    with flash_on_cpu():
        pair.train(ragged(seed, row) for seed, row in enumerate([[5, 70, 3], [12, 2, 66], [6, 4, 9]]))
    assert {"unpad", "graph"} <= pair.used and detail(pair.ours, "compile").endswith("1 compiled graph")
    assert reason in why_not(pair.ours, "attend") if reason else "attend" in pair.used


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_padded_and_packed_batches_follow_plain_ones(gpu, name):
    pair = Pair(build(name, gpu), without=["unpad"], autocast=torch.float16, tolerance=0.05)
    for seed, options in enumerate([{}, {"padded": 3}, {"packed": 3}, {"padded": 2, "length": 11}]):
        pair(text(seed, gpu, **options) | {"use_cache": False})
        assert "attend" in pair.used, pair.ours.explain()
    pair.assert_same_weights()


@pytest.mark.slow
def test_each_step_drops_other_scores_and_a_seed_repeats_them(gpu):
    def losses():
        model = build("gpt2", gpu, attn_pdrop=0.5, initializer_range=0.5)
        step = stepbench.compile_step(model, adamw(model, lr=0.0), autocast=torch.float16)
        found = [step(text(0, gpu)).item() for _ in range(3)]
        assert {"attend", "graph"} <= used(step), step.explain()
        return found

    first = losses()
    assert len(set(first)) == 3 and first == losses()


class Attention(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.project, self.call = nn.Linear(8, 3 * 48), call

    def forward(self, x):
        return self.call(*self.project(x)[:, None].chunk(3, -1)).square().mean()


def call_model(model, x):
    return model(x)


def biased(*qkv):
    bias = torch.arange(4.0, device=qkv[0].device).expand(4, 4)
    return functional.scaled_dot_product_attention(*(one[..., :16] for one in qkv), bias)


def held_to_math(*qkv):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*(one[..., :16] for one in qkv))


def long_and_dense(*qkv):
    return functional.scaled_dot_product_attention(*(one[..., :16].repeat(1, 1, 65, 1) for one in qkv))


def without_heads(*qkv):
    return functional.scaled_dot_product_attention(*(one[:, 0, :, :16] for one in qkv))


@pytest.mark.parametrize(
    ("call", "autocast", "reason"),
    [
        (functional.scaled_dot_product_attention, torch.float16, "head dims of 16, 32 or 64"),
        (functional.scaled_dot_product_attention, None, "not in bf16 or fp16"),
        (biased, torch.float16, "has a bias"),
        (held_to_math, torch.float16, "backends is turned off"),
        (long_and_dense, torch.float16, "cuDNN is faster"),
        (without_heads, torch.float16, "unusual shapes"),
    ],
)
def test_other_attention_stays_with_sdpa(gpu, call, autocast, reason):
    torch.manual_seed(0)
    pair = Pair(Attention(call).to(gpu), loss_fn=call_model, autocast=autocast, tolerance=0.05)
    pair.train(torch.randn(2, 4, 8).to(gpu) for _ in range(2))
    assert "compile" in pair.used and "attend" not in pair.used
    assert reason in why_not(pair.ours, "attend")


def two_heads(*qkv):
    return (one[:, 0, :, :32].unflatten(2, (2, 16)).transpose(1, 2).contiguous() for one in qkv)


def written_through_a_view(*qkv):
    output = functional.scaled_dot_product_attention(*two_heads(*qkv)) * 2
    output.flatten(0, 1)[::2] = 0
    return output


def written_to_a_copy(*qkv):
    output = functional.scaled_dot_product_attention(*two_heads(*qkv)) * 2
    return output.transpose(1, 2).contiguous().relu_().transpose(1, 2) + output


@pytest.mark.parametrize("call", [written_through_a_view, written_to_a_copy])
def test_views_of_the_output_stay_views_and_copies_copies(gpu, call):
    torch.manual_seed(0)
    pair = Pair(Attention(call).to(gpu), loss_fn=call_model, autocast=torch.float16, tolerance=0.05)
    assert "attend" in pair.train(torch.randn(2, 4, 8).to(gpu) for _ in range(2)).used


@pytest.mark.slow
def test_techniques_speak_of_the_latest_call(gpu, monkeypatch):
    monkeypatch.setattr(match_attention, "_MAX_DENSE_SEQ_LEN", 5)
    model = Attention(written_to_a_copy).to(gpu)
    step = stepbench.compile_step(model, adamw(model), loss_fn=call_model, autocast=torch.float16)
    for length in (4, 6, 4):
        step(torch.randn(2, length, 8).to(gpu))
        assert ("attend" in used(step)) == (length == 4), step.explain()
