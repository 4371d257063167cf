"""`unpad` trains as the padded batch does in eager mode, with few graphs and one compilation."""

import contextlib
import copy
import gc
import random

import peft
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from simulated_flash import flash_on_cpu
from torch.nn import functional
from training import NO_DROPOUT, SIZES, VOCABULARY, Pair, build, detail, ragged, text, why_not

import stepbench
from stepbench.fast.ops import varlen_attention
from stepbench.fast.recording.call_tree import Recording
from stepbench.fast.unpadding.dependence import DependenceMode
from stepbench.fast.unpadding.packed_blocks import PackedTrials

pytestmark = pytest.mark.usefixtures("quick_compiler")
QUICK = ["compile", "head", "update"]  # Triton's interpreter is slow
LENGTHS = [[5, 11, 3], [12, 2, 7], [6, 4, 9]]
COMMON = {**SIZES, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def _flash():
    with flash_on_cpu():
        yield


def model_of(kind, auto=transformers.AutoModelForCausalLM, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON | {"initializer_range": 0.3} | fields)
    return auto.from_config(config).train()


def stream(lengths=LENGTHS, **options):
    return [ragged(seed, row, **options) for seed, row in enumerate(lengths)]


def train(model, batches, without=QUICK, **options):
    """Train beside eager mode, and return the step with what `unpad` did for each batch."""
    pair, done = Pair(model, without=without, **options), []
    for batch in batches:
        pair(batch)
        done.append(detail(pair.ours, "unpad") or "left out: " + why_not(pair.ours, "unpad"))
    pair.assert_same_weights()
    return pair.ours, done


def everywhere(words, done):
    return all(words in one for one in done)


def packed(seed, lengths):
    examples = [ragged(seed + at, [length]) for at, length in enumerate(lengths)]
    features = [{"input_ids": example["input_ids"][0].tolist()} for example in examples]
    return transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(features)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_cpu_computes_only_the_real_tokens(name, left):
    _, done = train(build(name, "cpu", initializer_range=0.3), stream(left=left, prompt=1))
    assert done == [
        f"{sum(row)} positions for {sum(row)} tokens, of {3 * max(row)} in the batch; FlashAttention"
        for row in LENGTHS
    ]


def test_the_blocks_matmuls_have_a_row_for_each_real_token():
    model = build("llama", "cpu")
    step = stepbench.compile_step(model, torch.optim.SGD(model.parameters(), 0.1), without=QUICK)
    step(ragged(0, [5, 11, 3]))
    with torch.profiler.profile(record_shapes=True) as profile:
        step(ragged(1, [2, 11, 4]))
    into_mlp = [
        e.input_shapes[0] for e in profile.events() if e.name == "aten::linear" and [48, 32] in e.input_shapes
    ]
    assert into_mlp == [[1, 17, 32]] * 4


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 12, "num_key_value_heads": 1}),
        (
            "gemma3_text",
            {
                "sliding_window": 3,
                "layer_types": ["sliding_attention", "full_attention"],
                "head_dim": 16,
                "num_key_value_heads": 2,
            },
        ),
        ("modernbert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
        ("roberta", NO_DROPOUT),
        (
            "gemma4_text",
            {
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "sliding_window": 3,
                "head_dim": 16,
                "global_head_dim": 16,
                "num_key_value_heads": 1,
                "vocab_size_per_layer_input": VOCABULARY,
                "hidden_size_per_layer_input": 8,
                "initializer_range": 0.05,
            },
        ),
        (
            "qwen3_moe",
            {
                "num_experts": 4,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 16,
                "num_key_value_heads": 1,
            },
        ),
    ],
)
def test_windows_head_dims_grouped_queries_and_experts(kind, fields):
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    _, done = train(model_of(kind, auto, **fields), stream())
    assert everywhere("FlashAttention", done), done


@pytest.mark.parametrize("cause", ["no kernel", "wrong kernel", "turned off"])
def test_attention_runs_on_padded_rows_without_flash(cause, monkeypatch):
    real = varlen_attention.varlen_flash_attention

    def broken(*args):
        if cause == "no kernel":
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        return real(*args[:-1], (None, None))

    only_math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    if cause != "turned off":
        monkeypatch.setattr(varlen_attention, "varlen_flash_attention", broken)
    with only_math if cause == "turned off" else contextlib.nullcontext():
        _, done = train(model_of("mistral", sliding_window=4, num_key_value_heads=1), stream())
    assert everywhere("attention on padded rows", done), done


def test_a_label_that_is_predicted_from_left_padding_keeps_that_position():
    _, done = train(
        build("llama", "cpu", initializer_range=0.3),
        [ragged(0, [5, 11, 3], left=True, prompt=p) for p in (1, 0, 1)],
    )
    assert [one.split()[0] for one in done] == ["19", "21", "19"]


def test_labels_on_padding_and_holes_in_the_mask():
    labelled, holed = ragged(1, [5, 11, 3]), ragged(2, [5, 11, 3])
    labelled["labels"] = labelled["input_ids"].clone()
    holed["attention_mask"][1, 2:5], holed["labels"][1, 2:6] = 0, -100
    _, done = train(
        model_of("mistral", sliding_window=4, num_key_value_heads=1), [*stream()[:1], labelled, holed]
    )
    assert "padding is computed too" in done[1] and done[2].startswith("16 positions")


@pytest.mark.parametrize("use_cache", [False, True])  # transformers tells sequences apart only without it
def test_packed_batches(gpu, use_cache):
    batches = [packed(seed, row) for seed, row in enumerate([*LENGTHS, [9, 3, 4, 6], [7, 6, 5, 4]])]
    step, done = train(build("llama", gpu, initializer_range=0.3, use_cache=use_cache), batches)
    assert everywhere("positions for", done) and step.techniques["graph"]["used"]
    assert everywhere("FlashAttention", done) == (not use_cache and gpu.type == "cpu")  # not in fp32
    assert int(detail(step, "graph").split()[0]) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_classifiers_pool_where_they_do_in_eager(kind, left):
    model = model_of(
        kind, transformers.AutoModelForSequenceClassification, num_key_value_heads=1, **NO_DROPOUT
    )
    batches = [batch | {"labels": torch.tensor([0, 1, 1])} for batch in stream(left=left)]
    step, (_, *done) = train(model, batches, without=[])  # the first call sets `config.problem_type`
    assert everywhere("positions for", done) and detail(step, "compile") == "2 blocks, 1 compiled graph"
    assert everywhere("padding is computed too", done) == (kind == "bert" and left)


def shifted_loss(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return functional.cross_entropy(
        logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], label_smoothing=0.1
    )


def masked_log_probs(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    by_row = (chosen * batch["attention_mask"][:, 1:]).sum(1)
    return -by_row.mean(), {"by_row": by_row}


def hidden_of(model, batch):
    return model.model(batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state


def masked_mean(model, batch):
    mask = batch["attention_mask"][..., None]
    pooled = (hidden_of(model, batch) * mask).sum(1) / mask.sum(1)
    return functional.cross_entropy(pooled @ pooled.T / 30, torch.arange(3, device=mask.device))


def with_sizes_written_out(model, batch):
    hidden = hidden_of(model, batch)
    rows, length, width = hidden.shape
    mask = batch["attention_mask"].unsqueeze(-1).expand(hidden.size()).float()
    pooled = (hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
    logits = model.lm_head(hidden[:, :-1].reshape(rows * (length - 1), width))
    return (
        functional.cross_entropy(logits, batch["labels"][:, 1:].reshape(len(logits))) + pooled.square().mean()
    )


@pytest.mark.parametrize("loss_fn", [shifted_loss, masked_log_probs, masked_mean, with_sizes_written_out])
def test_the_users_own_loss_with_a_mask(gpu, loss_fn):
    seen = []

    def noting(model, batch):
        seen.append(batch["input_ids"].shape[1])
        return loss_fn(model, batch)

    step, done = train(build("llama", gpu, initializer_range=0.3), stream(), loss_fn=noting)
    assert everywhere("positions for", done) and detail(step, "graph").startswith("1 kept")
    assert seen == [11, 11, 12, 12, 9, 9]


def with_logits(model, batch):
    output = model(**batch)
    return output.loss, output.logits


def with_model_loss(term):
    return lambda model, batch: model(**batch).loss + 1e-3 * term(model, batch)


@pytest.mark.parametrize(
    "loss_fn",
    [
        with_logits,
        lambda model, batch: hidden_of(model, batch).mean(1).square().mean(),
        lambda model, batch: hidden_of(model, batch)[:, -1].sin().mean(),
        lambda model, batch: hidden_of(model, batch).amax(1).sin().mean(),
        lambda model, batch: (hidden_of(model, batch).sin() * batch["attention_mask"][..., None]).mean(),
        lambda model, batch: model(**batch).loss / batch["attention_mask"][:, :-1].sum(),
        lambda model, batch: model(**batch).loss * (batch["input_ids"] == 0).sum().add(1).log().add(1),
        lambda model, batch: model(**batch, output_hidden_states=True).hidden_states[1].sin().mean(),
        with_model_loss(lambda model, batch: model.model.embed_tokens(batch["input_ids"]).cos().sum()),
    ],
)
def test_a_loss_that_depends_on_padding_gets_the_padding(loss_fn):
    batches = [ragged(0, [5, 9, 3], width=11), *stream()]
    _, done = train(build("llama", "cpu", initializer_range=0.3), batches, loss_fn=loss_fn)
    assert everywhere("left out", done[2:]), done


def log_probs(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]


def without_both_ends(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return functional.cross_entropy(logits[:, 1:-1].flatten(0, 1), batch["labels"][:, 1:-1].flatten())


def mask_of(batch):
    return batch["attention_mask"][:, 1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda model, batch: (log_probs(model, batch) * mask_of(batch) * batch["weight"]).mean(),
        lambda model, batch: ((log_probs(model, batch) * mask_of(batch)).exp() * batch["weight"]).sum(),
        lambda model, batch: (
            (log_probs(model, batch) * mask_of(batch)).softmax(1)[:, 0].sum() * batch["weight"]
        ),
        lambda model, batch: (log_probs(model, batch) * batch["attention_mask"][:, :-1]).sum(),
        lambda model, batch: (log_probs(model, batch) * mask_of(batch).flip(1) * mask_of(batch)).sum(),
        lambda model, batch: (log_probs(model, batch) * mask_of(batch))[:, :132].mean(),
        without_both_ends,
    ],
)
def test_dependence_on_the_length_that_the_first_batch_would_not_show(gpu, loss_fn):
    """With a weight of zero, or one token in hundreds, a comparison of values passes."""
    batches = stream([[135, 60], [131, 90], [133, 70]])
    batches = [batch | {"weight": torch.tensor(float(at))} for at, batch in enumerate(batches)]
    model = build("llama", gpu, initializer_range=0.3)
    _, done = train(
        model, batches, loss_fn=loss_fn, make_optimizer=lambda one: torch.optim.SGD(one.parameters(), 1e-4)
    )
    assert everywhere("left out", done[1:]), done


def rows_reversed(model, batch):
    return hidden_of(model, {key: tensor.flip(0) for key, tensor in batch.items()})[:, 4].sin().mean()


def own_block_mask(model, batch):
    ids = batch["attention_mask"] * (1 + batch["attention_mask"].cumsum(1) // 9)
    mask = ((ids[:, :, None] == ids[:, None]) & (ids > 0)[:, None]).tril()[:, None]
    return model(batch["input_ids"], attention_mask=mask, labels=batch["labels"]).loss


def normalized_teacher(model, batch):
    teacher = batch["teacher"] / batch["teacher"].norm(dim=-1, keepdim=True)
    error = (hidden_of(model, batch) - teacher).square().sum(-1)
    return error.masked_fill(batch["attention_mask"] == 0, 0).sum() / 100


def shifted_by_a_write(model, batch):
    targets = torch.full_like(batch["input_ids"], 2)
    targets[:, :-1] = batch["input_ids"][:, 1:]
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    losses = functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (losses * batch["attention_mask"] * batch["span"]).sum() / 10


def masked_values(model, batch):
    return hidden_of(model, batch)[..., 0] * batch["attention_mask"]


def last_of_a_span(model, batch):
    last = batch["span"].sum(1) - 1
    return masked_values(model, batch)[torch.arange(3, device=last.device), last].sin().sum()


def pooled_over_a_span(model, batch):
    values = masked_values(model, batch)
    return (values.masked_fill(batch["span"] == 0, -1e9).softmax(1) * values).sum()


def weighted_by_a_maximum(model, batch):
    return (
        masked_values(model, batch).sum(1) * ((batch["span"] - 1) * batch["attention_mask"]).amax(1)
    ).sum() / 10


@pytest.mark.parametrize(
    "loss_fn",
    [
        rows_reversed,
        own_block_mask,
        normalized_teacher,
        shifted_by_a_write,
        last_of_a_span,
        pooled_over_a_span,
        weighted_by_a_maximum,
    ],
)
def test_what_only_other_rows_or_a_later_batch_would_show(gpu, loss_fn):
    batches = stream([[5, 11, 3], [13, 2, 7], [6, 4, 13]])
    for batch, empty_row in zip(batches, [None, 0, 2], strict=True):
        batch["span"] = batch["attention_mask"].clone()
        batch["teacher"] = torch.ones(*batch["span"].shape, 32)
        if empty_row is not None:
            batch["span"][empty_row] = 0
    model = build("llama", gpu, initializer_range=0.3)
    train(model, batches, loss_fn=loss_fn, make_optimizer=lambda one: torch.optim.SGD(one.parameters(), 1e-3))


@pytest.mark.parametrize("masked", [False, True])
def test_a_write_that_outlives_the_step_gets_the_padding_that_it_depends_on(gpu, masked):
    totals = {}

    def metering(model, batch):
        output = model(**batch)
        confidence = output.logits.detach().softmax(-1).amax(-1)
        totals[model].add_((confidence * batch["attention_mask"] if masked else confidence).sum())
        return output.loss

    pair = Pair(build("llama", gpu, initializer_range=0.3), without=QUICK, loss_fn=metering)
    totals |= {model: torch.zeros((), device=gpu) for model in pair.models}
    pair.train(stream(width=16))
    torch.testing.assert_close(*totals.values())
    assert ("unpad" in pair.used) == masked


@pytest.mark.parametrize(("key", "ignored"), [("labels", 0), ("tags", -100), ("tags", -1)])
def test_labels_are_extended_with_what_the_collator_pads_them_with(gpu, key, ignored):
    def tagging(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        right = ((logits.argmax(-1) == batch[key]) & (batch[key] != ignored)).sum()
        return functional.cross_entropy(
            logits.flatten(0, 1), batch[key].flatten(), ignore_index=ignored
        ), right

    batches = [batch | {key: batch["labels"].masked_fill(batch["labels"] < 0, ignored)} for batch in stream()]
    _, done = train(build("bert", gpu, initializer_range=0.3), batches, loss_fn=tagging)
    assert everywhere("positions for", done), done


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: table.gather(1, ids[:, None]),
        lambda table, ids: table[:, ids * 2],
        lambda table, ids: functional.embedding(ids, table),
        lambda table, ids: functional.nll_loss(table, ids, ignore_index=0),
    ],
)
def test_a_trial_stops_before_an_index_that_would_end_a_gpus_process(look_up):
    with pytest.raises(stepbench.UnsupportedError, match="out of range"), DependenceMode(lambda _: False):
        look_up(torch.ones(2, 3), torch.tensor([1, -100]))


def test_a_fixed_length_needs_no_loss_that_works_at_another():
    def by_sizes(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        weights = torch.linspace(1, 2, 13)[:, None]
        return functional.cross_entropy((logits * weights).flatten(0, 1), batch["labels"].flatten())

    _, done = train(build("bert", "cpu", initializer_range=0.3), stream(width=13), loss_fn=by_sizes)
    assert everywhere("positions for", done), done


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1},
            "no boolean mask",
        ),
        (
            "mixtral",
            {"output_router_logits": True, "num_local_experts": 2, "num_key_value_heads": 1},
            "inside a block",
        ),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0},
                "max_position_embeddings": 64,
            },
            "values",
        ),
    ],
)
def test_models_that_read_padding_or_its_amount(kind, fields, reason):
    _, done = train(model_of(kind, **fields), stream(left=True, prompt=1))
    assert everywhere("left out", done) and reason in done[-1], done


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gemma2", {"head_dim": 16, "num_key_value_heads": 1, "sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], **NO_DROPOUT}),
    ],
)
def test_blocks_that_cannot_be_packed_share_a_bucket(gpu, kind, fields, left):
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    model = model_of(kind, auto, attn_implementation="eager", **fields).to(gpu)
    step, done = train(model, stream(left=left, prompt=1))
    assert everywhere("48 positions", done) and everywhere("padding is computed too", done), done
    assert detail(step, "graph").startswith("1 kept")


@pytest.mark.slow
@pytest.mark.parametrize("masked", [True, False])
def test_a_routers_loss_gets_a_bucket_if_it_ignores_the_padding(gpu, masked):
    fields = {"num_local_experts": 4, "num_key_value_heads": 1, "router_aux_loss_coef": 1.0}
    model = model_of("mixtral", output_router_logits=True, **fields).to(gpu)
    batches = [
        batch if masked else {key: batch[key] for key in ("input_ids", "labels")}
        for batch in stream(LENGTHS * 2)
    ]
    step, (_, *done) = train(model, batches)  # the first call installs transformers' hooks
    if step.techniques["graph"]["used"]:  # on a real GPU, fp32 experts wait for it
        assert everywhere("48 positions" if masked else "left out", done[1:]), done
    assert step.techniques["graph"]["used"] or gpu.type == "cuda"


@pytest.mark.parametrize("zero", [False, True])
def test_a_convolution_that_reads_padding_gets_no_more_of_it(gpu, zero):
    model = model_of("convbert", transformers.AutoModelForMaskedLM, embedding_size=32, **NO_DROPOUT).to(gpu)
    for name, param in model.named_parameters():  # as a gate that starts closed, and that training opens
        if zero and "conv" in name.removeprefix("convbert"):
            torch.nn.init.zeros_(param)
    _, done = train(model, stream())
    assert everywhere("left out", done), done


def test_padding_that_attends_to_everything_and_predicts_a_label_gets_no_more_padding(gpu):
    model = model_of("llama", attn_implementation="eager").to(gpu)
    _, done = train(model, [ragged(0, [5, 11, 3], left=True, prompt=prompt) for prompt in (1, 0)])
    assert "48 positions" in done[0] and "would depend on added padding" in done[1]


def test_an_encoder_that_gets_no_mask_attends_to_the_padding():
    batches = [{key: batch[key] for key in ("input_ids", "labels")} for batch in stream()]
    _, done = train(build("bert", "cpu", initializer_range=0.3), batches)
    assert "attends to padding" in done[-1]


@pytest.mark.slow
def test_a_hook_sees_the_padded_batch():
    model, shapes = build("llama", "cpu"), []
    step = stepbench.compile_step(model, torch.optim.SGD(model.parameters(), 0.1), without=QUICK)
    step(stream()[0])
    assert step.techniques["unpad"]["used"]
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: shapes.append(out.shape[:2]))
    step(stream()[1])
    assert shapes == [(3, 12)] and not step.techniques["unpad"]["used"]


def test_the_analysis_keeps_no_autograd_graph_alive():
    """Its AccumulateGrad nodes would tie the backward pass to a stream that cannot be captured."""
    model = build("llama", "cpu")
    step = stepbench.compile_step(model, torch.optim.SGD(model.parameters(), 0.1), without=QUICK)
    step(stream()[0])
    gc.collect()
    for param in model.parameters():
        torch.autograd.graph.get_gradient_edge(param).node.metadata["seen"] = True
        assert not torch.autograd.graph.get_gradient_edge(param).node.metadata
    assert step.techniques["unpad"]["used"]


def test_a_trial_that_runs_out_of_memory_is_tried_again_for_the_next_batch(gpu, monkeypatch):
    analyze = PackedTrials.analyze

    def once(*_):
        monkeypatch.setattr(PackedTrials, "analyze", analyze)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PackedTrials, "analyze", once)
    _, done = train(build("llama", gpu), stream())
    assert "out of memory" in done[0] and everywhere("positions for", done[1:])


def test_a_profiler_range_keeps_no_output_alive():
    def profiled(model, batch):
        output = model(**batch)
        with torch.profiler.record_function("loss"):
            return output.loss

    _, done = train(build("llama", "cpu"), stream()[:1] * 3, loss_fn=profiled)
    assert everywhere("positions for", done), done


def test_a_batch_that_is_all_padding(gpu):
    empty = {key: torch.zeros_like(tensor) for key, tensor in stream()[0].items()}
    _, done = train(build("llama", gpu), [empty, *stream()], loss_fn=masked_log_probs)
    assert everywhere("positions for", done)


def test_dense_batches_of_one_length_are_left_as_they_are(gpu):
    _, done = train(build("llama", gpu), [text(seed, gpu, padded=0) for seed in range(2)])
    assert everywhere("has no padding", done)


@pytest.mark.slow
def test_a_stream_of_lengths_takes_few_graphs_and_probes_and_one_compilation(gpu, monkeypatch):
    probes, add = [], Recording.add
    monkeypatch.setattr(Recording, "add", lambda *args: probes.append(add(*args)))
    rng = random.Random(0)
    lengths = [[min(int(rng.lognormvariate(3, 0.7)) + 2, 90) for _ in range(3)] for _ in range(40)]
    model = model_of("mistral", sliding_window=20, num_key_value_heads=1, initializer_range=0.1).to(gpu)
    step, done = train(model, stream(lengths), without=["head", "update", "direct"], max_grad_norm=1.0)
    assert len({max(row) for row in lengths}) > 20 and everywhere("positions for", done)
    assert step.techniques["graph"]["used"], step.explain()
    assert int(detail(step, "graph").split()[0]) <= 6 and len(probes) <= 8
    assert detail(step, "compile") == "2 blocks, 1 compiled graph"


@st.composite
def odd_batches(draw):
    """Padding on either side, and whatever else a collator may do now and then."""
    lengths = draw(st.lists(st.integers(2, 15), min_size=2, max_size=3))
    width = max(lengths) + draw(st.sampled_from([0, 0, 1]))
    batch = ragged(draw(st.integers(0, 99)), lengths, draw(st.booleans()), draw(st.integers(0, 1)), width)
    row, at = draw(st.integers(0, len(lengths) - 1)), draw(st.integers(0, width - 1))
    match draw(st.sampled_from(["plain", "plain", "label", "hole", "empty row", "pad id in the text"])):
        case "label":
            batch["labels"][row, at] = 7
        case "hole":
            batch["attention_mask"][row, at] = 0
        case "empty row":
            batch["attention_mask"][row], batch["labels"][row] = 0, -100
        case "pad id in the text":
            batch["input_ids"][row, at] = 0
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "roberta"])
def test_any_batch_trains_as_in_eager(gpu, kind):
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    model = model_of(kind, auto, sliding_window=5, num_key_value_heads=1, **NO_DROPOUT).to(gpu)
    pair = Pair(model, lambda one: torch.optim.SGD(one.parameters(), 1e-3), without=QUICK)

    @settings(max_examples=45, suppress_health_check=list(HealthCheck), phases=["generate"])
    @given(odd_batches())
    def check(batch):
        pair.train([batch])
        assert "unpad" in pair.used or batch["attention_mask"].all()

    check()


def test_the_loss_function_sees_the_shapes_of_its_own_batch():
    shapes = {}

    def noting(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
        found = (logits.shape, logits.reshape(-1, VOCABULARY).shape, batch["input_ids"][:, :18].shape)
        assert shapes.setdefault(batch["input_ids"].shape, found) == found  # the plain loop comes second
        return functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())

    train(build("llama", "cpu"), stream([[n, 3] for n in (20, 19, 17, 6, 12)]), loss_fn=noting)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_and_accumulation(gpu, reentrant):
    model = build("llama", gpu, initializer_range=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    options = {"accumulate": 2, "loss_fn": lambda model, batch: model(**batch).loss}
    step, done = train(model, stream(LENGTHS * 2), without=[], **options)
    assert everywhere("positions for", done) and step.techniques["compile"]["used"]


@pytest.mark.slow
def test_bf16_is_as_close_to_fp32_as_eager_is(gpu):
    gradients = {}
    start = model_of("mistral", sliding_window=9, num_key_value_heads=1, initializer_range=0.1).to(gpu)
    for way in ("fp32", "eager", "ours"):
        model, batch = copy.deepcopy(start), ragged(0, [15, 41, 8, 30])
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        if way == "ours":
            step = stepbench.compile_step(model, optimizer, autocast=torch.bfloat16, without=["head"])
            step(batch)
            assert "FlashAttention" in detail(step, "unpad") and step.techniques["graph"]["used"]
        else:
            with torch.autocast(gpu.type, torch.bfloat16, way == "eager"):
                model(**{key: value.to(gpu) for key, value in batch.items()}).loss.backward()
            optimizer.step()
        gradients[way] = torch.cat([p.detach().flatten() for p in model.parameters()])
    assert (gradients["ours"] - gradients["fp32"]).norm() <= 2 * (
        gradients["eager"] - gradients["fp32"]
    ).norm()


def test_dropout_is_drawn_anew_in_each_replay_and_the_analysis_draws_none(gpu):
    model = build("bert", gpu, attention_probs_dropout_prob=0.5, initializer_range=0.3)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.0), stream()[0]
    step = stepbench.compile_step(model, optimizer, without=QUICK, autocast=torch.bfloat16)
    torch.manual_seed(1)
    losses = [float(step(batch)) for _ in range(3)]
    torch.manual_seed(1)
    assert len(set(losses)) == 3 and float(step(batch)) == losses[0] and step.techniques["unpad"]["used"]
