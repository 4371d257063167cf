import dataclasses
import itertools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from stepbench.meters.flops import FlopCounter
from stepbench.meters.profiled_flops import counted_operators, mark_needed_gradients
from stepbench.meters.profiler import operator_profiler


def eager(query, key, value):
    return (query @ key.mT).softmax(-1) @ value


def checkpointed(*inputs):
    return checkpoint(scaled_dot_product_attention, *inputs, use_reentrant=False)


def dispatched(loss):
    with FlopCounter() as counter:
        value = loss()
        counter.in_backward = True
        value.backward()
    return counter.flops


def profiled(loss):
    with operator_profiler() as profile:
        value = loss()
        mark_needed_gradients([value])
        value.backward()
    return sum(operator.flops for operator in counted_operators(profile.kineto_results.events()))


pytestmark = pytest.mark.parametrize("count", [dispatched, profiled])


@pytest.mark.parametrize("trained", list(filter(any, itertools.product((False, True), repeat=3))))
def test_fused_attention_counts_the_gradients_that_eager_attention_computes(count, trained):
    inputs = [torch.randn(2, 2, 8, 16, requires_grad=wanted) for wanted in trained]
    expected = count(lambda: eager(*inputs).sum())
    assert count(lambda: scaled_dot_product_attention(*inputs).sum()) == expected
    assert count(lambda: checkpointed(*inputs).sum()) == expected


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise_with_gw_hp"])
@pytest.mark.parametrize("trained", [(True, False), (False, True), (True, True)])
def test_an_fp8_layer_counts_only_the_gradients_that_are_needed(count, trained, recipe):
    float8 = pytest.importorskip("torchao.float8")
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    layer = float8.convert_to_float8_training(torch.nn.Linear(32, 48, bias=False), config=config)
    tokens = torch.randn(16, 32, requires_grad=trained[0])
    layer.requires_grad_(trained[1])
    assert count(lambda: layer(tokens).sum()) == (1 + sum(trained)) * 2 * 16 * 32 * 48


@pytest.mark.parametrize("trained", [False, True])
def test_frozen_experts_have_no_gradient_to_count(count, trained):
    pytest.importorskip("transformers.integrations.moe")
    tokens, experts = torch.randn(8, 4, requires_grad=True), torch.randn(2, 4, 6, requires_grad=trained)
    grouped_mm, offsets = torch.ops.transformers.grouped_mm_fallback, torch.tensor([4, 8])
    flops = count(lambda: grouped_mm(tokens, experts, offsets).sum())
    assert flops == (3 if trained else 2) * 2 * 8 * 4 * 6
