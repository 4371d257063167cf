"""Mixtures of experts keep their CUDA graph, and their blocks are compiled in one piece."""

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from training import SIZES, VOCABULARY, Pair, build, detail, mlp, points, text, why_not

pytestmark = pytest.mark.usefixtures("quick_compiler")


def mixture(device, experts="batched_mm", dtype=torch.float32):
    """On a GPU, `grouped_mm` waits for the GPU in any dtype but bf16."""
    config = transformers.Qwen3MoeConfig(
        **{**SIZES, "num_hidden_layers": 3},
        vocab_size=VOCABULARY,
        num_key_value_heads=1,
        head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        output_router_logits=True,
        router_aux_loss_coef=1.0,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation=experts)
    return model.to(device).train()


@pytest.mark.slow
@pytest.mark.parametrize("padded", [None, 2])
def test_the_routers_loss_keeps_the_graph_and_one_compiled_graph(gpu, padded):
    pair = Pair(mixture(gpu), max_grad_norm=1.0).train(text(seed, gpu, padded=padded) for seed in range(3))
    assert {"graph", "head", "update"} <= pair.used, pair.ours.explain()
    assert detail(pair.ours, "compile") == "3 blocks, 1 compiled graph"


@pytest.mark.slow
def test_grouped_matmuls_in_bf16_keep_the_graph(gpu):
    if gpu.type == "cuda" and torch.cuda.get_device_capability(gpu)[0] not in (9, 10):
        pytest.skip("grouped_mm waits for this GPU")
    pair = Pair(mixture(gpu, "grouped_mm", torch.bfloat16), without=["attend"], tolerance=0.05)
    for seed in range(3):
        pair(text(seed, gpu))
    assert "graph" in pair.used and detail(pair.ours, "compile") == "3 blocks, 1 compiled graph"


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_collect_the_routers_logits_once(gpu, reentrant):
    model = mixture(gpu)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert "compile" in Pair(model).train(text(seed, gpu) for seed in range(3)).used


@pytest.mark.slow
def test_a_checkpoint_around_the_model_collects_them_again(gpu):
    def loss_fn(model, batch):
        def loss(embedded):
            return model(inputs_embeds=embedded, labels=batch["labels"]).loss

        return checkpoint(loss, model.get_input_embeddings()(batch["input_ids"]), use_reentrant=True)

    assert "compile" in Pair(mixture(gpu), loss_fn=loss_fn).train(text(seed, gpu) for seed in range(2)).used


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "checkpointed"), [(True, False), (True, True), ([1], False)])
def test_hidden_states_are_collected_as_in_eager_mode(gpu, layers, checkpointed):
    def loss_fn(model, batch):
        found = model(**batch, output_hidden_states=layers, use_cache=False)
        states = [state for state in found.hidden_states if state is not None]
        return found.loss + sum(at * state.square().mean() for at, state in enumerate(states, 1)), states

    model = build("llama", gpu)
    if checkpointed:
        model.gradient_checkpointing_enable()
    pair = Pair(model, loss_fn=loss_fn).train(text(seed, gpu) for seed in range(3))
    torch.testing.assert_close(pair.ours.extras, pair.plain.extras, rtol=1e-3, atol=1e-5)
    assert {"graph", "compile"} <= pair.used, pair.ours.explain()


def shifted_in_place(scores):
    indices = scores.argmax(-1)
    indices[:1] += 2
    return indices


STATIC = {
    "topk": lambda scores: scores.topk(2).indices.reshape(-1),
    "a copy of some": lambda scores: scores.topk(3, dim=1).indices[:, :2].reshape(-1),
    "joined": lambda scores: torch.cat([scores.argmax(1), scores[:, :2].max(-1).indices]),
    "sorted": lambda scores: scores.argsort(descending=True)[:, 0],
}
DYNAMIC = {
    "a longer dimension": lambda scores: scores.topk(2, dim=0).indices.reshape(-1),
    "all elements": lambda scores: scores.argmax().reshape(1),
    "shifted": lambda scores: scores.argmax(-1) + 1,
    "shifted in place": shifted_in_place,
    "joined with others": lambda scores: torch.cat([scores.argmax(1), scores.argmax(0)]),
}


@pytest.mark.parametrize("name", [*STATIC, *DYNAMIC])
def test_bincount_keeps_the_graph_only_if_its_shape_is_static(gpu, name):
    def loss_fn(model, x):
        scores = model(x)
        counts = torch.bincount({**STATIC, **DYNAMIC}[name](scores), minlength=3)
        return (counts[:3] * scores.softmax(-1)).mean() + scores.square().mean(), counts

    pair = Pair(mlp(gpu), without=["compile"], loss_fn=loss_fn)
    for seed in range(3):
        pair(points(seed, gpu))
        torch.testing.assert_close(pair.ours.extras, pair.plain.extras)
    pair.assert_same_weights()
    assert "graph" in pair.used if name in STATIC else "depends on values" in why_not(pair.ours, "graph")
