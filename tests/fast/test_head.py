"""Whatever a loss does with the logits, it gets the right result."""

import copy

import pytest
import torch
from simulated_flash import flash_on_cpu
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from training import VOCABULARY, Pair, adamw, build, detail, ragged, text, used

import stepbench
from stepbench.fast.kernels.arguments import Options
from stepbench.fast.ops import cross_entropy as fused
from stepbench.fast.recording import capacity

CLASSES = VOCABULARY
CHUNK = 3


@pytest.fixture
def skipping(monkeypatch):
    """Skipping rows pays at any size. Gives the number of rows that each call of the operator computes."""
    for name, value in {"_FLOPS_FOR_GATHER": 1, "_FLOPS_FOR_SYNC": 1, "_ROW_MULTIPLE": 1}.items():
        monkeypatch.setattr(capacity, name, value)
    rows, real = [], fused._chunk_rows
    monkeypatch.setattr(fused, "_chunk_rows", lambda n, *a, **k: rows.append(n) or real(n, *a, **k))
    return rows


@pytest.fixture
def chunked(monkeypatch):
    monkeypatch.setattr(fused, "_chunk_rows", lambda *_, **__: CHUNK)


class Block(torch.nn.Linear):
    pass


class Tiny(torch.nn.Module):
    def __init__(self, classes=CLASSES):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(VOCABULARY, 8)
        self.blocks = torch.nn.Sequential(Block(8, 8), Block(8, 8))
        self.head = torch.nn.Linear(8, classes)

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)) * 5)


def flat(logits, labels, **options):
    return cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def written_to(logits, labels):
    view, copy = logits.view(-1, CLASSES), logits * 1.0
    logits[..., 0] = -5.0
    return cross_entropy(view, labels.view(-1)) + flat(copy, labels)


FUSED = {
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous(), y[:, 1:]),
    "module": lambda z, y: torch.nn.CrossEntropyLoss(label_smoothing=0.1)(
        z.flatten(0, 1).float(), y.flatten()
    ),
    "other ignored label": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0, reduction="sum"),
    "weighted rows": lambda z, y: (flat(z, y, reduction="none") * y.flatten().float().sin()).mean(),
    "scaled and capped": lambda z, y: flat(2 * torch.tanh(z / 3) * 1.5, y),
    "z-loss after": lambda z, y: flat(z, y) + z.logsumexp(-1).square().mean(),
    "twice": lambda z, y: flat(z, y) + flat(z / 2, y),
    "accuracy": lambda z, y: (flat(z, y), {"right": (z.argmax(-1) == y).sum(), "logits": z}),
}
PLAIN = {
    "class weights": lambda z, y: flat(z, y, weight=torch.linspace(1, 2, CLASSES, device=z.device)),
    "transposed": lambda z, y: cross_entropy(z.transpose(1, 2), y),
    "some classes": lambda z, y: flat(z[..., :50], y.clamp(max=49)),
    "soft targets": lambda z, y: cross_entropy(z.view(-1, CLASSES), z.new_full((y.numel(), CLASSES), 0.01)),
    "written to": written_to,
    "custom function": lambda z, y: flat(Doubled.apply(z), y),
    "no cross-entropy": lambda z, y: z.square().mean(),
}


def trained(gpu, loss, classes=CLASSES, **options):
    def loss_fn(model, batch):
        return loss(model(batch["input_ids"]), batch["labels"])

    pair = Pair(Tiny(classes).to(gpu), without=["compile"], loss_fn=loss_fn, **options)
    return pair.train(text(seed, gpu, length=4, padded=1) for seed in range(2))


@pytest.mark.parametrize("name", [*FUSED, *PLAIN])
def test_losses(gpu, name):
    pair = trained(gpu, {**FUSED, **PLAIN}[name])
    assert ("head" in pair.used) == (name in FUSED) and "graph" in pair.used, pair.ours.explain()
    torch.testing.assert_close(pair.ours.extras, pair.plain.extras, rtol=1e-4, atol=1e-4)


def test_a_vocabulary_of_several_blocks_under_autocast(gpu):
    pair = trained(
        gpu,
        lambda z, y: flat(z, y * 34 * (y > 0) + y * (y < 0)),
        4501,
        autocast=torch.float16,
        tolerance=0.02,
    )
    assert "head" in pair.used


def test_a_batch_with_nothing_to_learn_from_has_a_nan_loss_and_zero_gradients(gpu):
    pair = trained(gpu, flat)
    batch = {**text(0, gpu, length=4, padded=1), "labels": torch.full((2, 4), -100, device=gpu)}
    assert pair.ours(batch).isnan() and pair.plain(batch).isnan()
    pair.assert_same_weights()


def labelled(seed, device, count, length=8):
    """A batch of two lines, with labels at `count` random positions."""
    batch = text(seed, "cpu", length=length)
    order = torch.randperm(2 * length, generator=torch.Generator().manual_seed(seed))
    batch["labels"].view(-1)[order[count:]] = -100
    return {name: tensor.to(device) for name, tensor in batch.items()}


def pair_for(model, loss=flat, without=(), **options):
    def loss_fn(model, batch):
        return loss(model(batch["input_ids"]), batch["labels"])

    return Pair(model, without=["compile", *without], loss_fn=loss_fn, **options)


def graphs(pair):
    return int(detail(pair.ours, "graph").split()[0])


@pytest.mark.parametrize("name", FUSED)
def test_losses_on_labelled_rows_in_chunks(gpu, chunked, skipping, name):
    pair = pair_for(Tiny().to(gpu), FUSED[name]).train(labelled(seed, gpu, 7 - seed) for seed in range(2))
    assert {"head", "graph"} <= pair.used and CHUNK < min(skipping) <= max(skipping) <= 8


@pytest.mark.parametrize("name", ["module", "weighted rows"])
@pytest.mark.parametrize("frozen", ["head", "head.weight", "head.bias", ("embedding", "blocks")])
def test_chunks_with_frozen_parameters(gpu, chunked, skipping, name, frozen):
    model = Tiny().to(gpu)
    for label, param in model.named_parameters():
        param.requires_grad_(not label.startswith(frozen))
    pair = pair_for(model, FUSED[name]).train(labelled(seed, gpu, 7) for seed in range(2))
    assert {"head", "graph"} <= pair.used


@pytest.mark.parametrize("name", ["gpt2", "bert", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5, "accumulate": 2}], ids=["early", "clipped"])
def test_chunks_with_tied_weights(gpu, chunked, skipping, name, options):
    pair = Pair(build(name, gpu), without=["compile"], **options)
    first = labelled(0, gpu, 7)["labels"] == -100  # equal counts, since the plain loop does not weight
    batches = [text(seed, gpu) for seed in range(2)]
    pair.train({**batch, "labels": batch["labels"].masked_fill(first, -100)} for batch in batches)
    assert {"head", "graph"} <= pair.used and max(skipping) == 8


def test_chunks_with_no_label_have_a_nan_loss_and_zero_gradients(gpu, chunked, skipping):
    pair = pair_for(Tiny().to(gpu)).train([labelled(0, gpu, 7)])
    assert pair.ours(labelled(1, gpu, 0)).isnan() and pair.plain(labelled(1, gpu, 0)).isnan()
    pair.assert_same_weights()


@pytest.mark.parametrize(
    ("name", "gain", "scale"),
    [
        ("module", 1, 2.0**20),
        ("other ignored label", 1, 2.0**18),
        ("other ignored label", None, 2.0**18),  # frozen, so that only the logits' own gradient overflows
        ("other ignored label", 10, 2.0**12),  # only the weight's does
        ("weighted rows", 1, 2.0**21),
    ],
)
def test_a_scaler_skips_the_same_updates_with_chunks(gpu, chunked, skipping, name, gain, scale):
    model = Tiny().to(gpu)
    with torch.no_grad():
        for param in model.blocks[1].parameters():
            param *= gain or 0.1
        model.head.weight *= 0.1
    model.blocks.requires_grad_(False)
    model.head.requires_grad_(gain is not None)
    scaler = torch.amp.GradScaler(gpu.type, init_scale=scale)
    pair = pair_for(model, FUSED[name], autocast=torch.float16, scaler=scaler, tolerance=0.02)
    for seed in range(7):
        pair(labelled(seed, gpu, 7))
        assert scaler.get_scale() == pair.plain.scaler.get_scale()
    pair.assert_same_weights()
    assert scale / 2**7 < scaler.get_scale() < scale and "head" in pair.used


def run_operator(layer, hidden, targets, dtype=torch.float32, summed=True):
    options = Options(layer.out_features, dtype)
    return fused.linear_cross_entropy(hidden, layer, targets, options, None, lambda *_: len(targets), summed)


def test_small_fp16_gradients_do_not_underflow_in_chunks(gpu, chunked):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 2000).to(gpu), torch.randn(8, 8, device=gpu)
    targets, exact = torch.arange(8, device=gpu), copy.deepcopy(layer)
    with torch.no_grad():
        layer.bias[8:] = exact.bias[8:] = -16  # probabilities of 1e-8, which only a scaled loss keeps
    (run_operator(layer, hidden, targets, torch.float16) * 2**12).backward()
    (cross_entropy(exact(hidden), targets, reduction="sum") * 2**12).backward()
    torch.testing.assert_close(layer.bias.grad[8:], exact.bias.grad[8:], rtol=0.02, atol=0)


@pytest.mark.parametrize(
    ("trains", "summed", "matmuls"), [(True, True, 3), (False, True, 2), (False, False, 2), (True, False, 4)]
)
def test_only_an_unreduced_loss_on_a_trained_layer_recomputes_chunks(gpu, chunked, trains, summed, matmuls):
    layer = torch.nn.Linear(8, 128).to(gpu).requires_grad_(trains)
    hidden = torch.randn(8, 8, device=gpu, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        run_operator(layer, hidden, torch.arange(8, device=gpu), summed=summed).sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * 8 * 8 * 128


def test_the_dense_benchmarks_keep_their_logits_whole():
    def chunk(rows, classes, width, trained=True, saves_memory=False):
        weight = torch.empty(classes, width, device="meta")
        return fused._chunk_rows(rows, weight, torch.bfloat16, trained, saves_memory)

    assert chunk(8192, 50257, 768) == 8192 and chunk(2000, 32000, 4096) >= 2000
    assert chunk(8192, 128256, 2048) == 4096 and chunk(8192, 128256, 2048, trained=False) == 2048
    assert chunk(2048, 128256, 4096, False, saves_memory=True) == 512 == chunk(2048, 262144, 640, False, True)


@pytest.mark.parametrize("without", [[], ["graph"]])
def test_the_capacity_grows_for_more_labels_and_never_shrinks(gpu, skipping, without):
    pair = pair_for(Tiny().to(gpu), without=without)
    pair.train(labelled(seed, gpu, count) for seed, count in enumerate([3, 4, 1, 5, 8, 2, 13, 16, 3]))
    assert sorted(set(skipping)) == [4, 8, 16] and skipping == sorted(skipping)
    assert without or graphs(pair) == 3


def test_shapes_that_come_later_start_from_the_capacity_so_far(gpu, skipping):
    pair = pair_for(Tiny().to(gpu))
    pair.train([labelled(0, gpu, 10), *(labelled(count, gpu, count, length=4) for count in (1, 3, 6))])
    assert graphs(pair) == 2 and set(skipping) == {12, 6}


def test_a_batch_that_is_all_labelled_gets_no_guard(gpu, skipping):
    pair = pair_for(Tiny().to(gpu)).train([text(0, gpu)])
    assert detail(pair.ours, "graph") == "1 kept" and set(skipping) == {16}


def test_a_guard_is_added_only_where_it_pays_for_its_wait(gpu, skipping, monkeypatch):
    monkeypatch.setattr(capacity, "_FLOPS_FOR_SYNC", 1e12)
    pair = pair_for(Tiny().to(gpu)).train([labelled(0, gpu, 3)])
    assert detail(pair.ours, "graph") == "1 kept" and set(skipping) == {16}
    batch = {**labelled(0, gpu, 3), "attention_mask": torch.ones(2, 8, dtype=torch.long, device=gpu)}
    Pair(build("bert", gpu), without=["compile"]).train([batch])  # the mask has a guard already
    assert skipping[-1] == 4


def test_labels_that_the_model_chooses_keep_the_graph(gpu, skipping):
    def loss_fn(model, batch):
        chosen = model.embedding(batch["input_ids"])[..., 0] > 0.5
        return flat(model(batch["input_ids"]), torch.where(chosen, batch["labels"], -100))

    pair = Pair(Tiny().to(gpu), without=["compile"], loss_fn=loss_fn)
    assert {"head", "graph"} <= pair.train(text(seed, gpu) for seed in range(2)).used
    assert set(skipping) == {16}


@pytest.mark.parametrize("prompt", [0, 5])
def test_under_unpad_the_capacity_is_a_share_of_the_tokens(gpu, skipping, monkeypatch, prompt):
    monkeypatch.setattr(capacity, "_FLOPS_FOR_SYNC", 1e12)
    pair = Pair(build("llama", gpu), without=["compile", "update"])
    with flash_on_cpu():
        pair.train(ragged(seed, row, prompt=prompt) for seed, row in enumerate([[5, 11, 3], [12, 2, 5]]))
    tokens = int(detail(pair.ours, "unpad").split()[0])
    assert {"head", "graph"} <= pair.used and graphs(pair) == 1
    assert max(skipping) <= (tokens / 2 if prompt else tokens)


@pytest.mark.slow
def test_under_unpad_a_masked_loss_may_have_labels_on_the_padding(gpu, skipping):
    def loss_fn(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        losses = flat(logits, batch["labels"], reduction="none")
        return (losses * batch["attention_mask"].flatten()).sum() / batch["attention_mask"].sum()

    batches = [ragged(seed, [60, 3, 4, 5]) for seed in range(2)]
    batches[1]["labels"] = batches[1]["input_ids"]
    pair = Pair(build("bert", gpu), without=["compile", "update"], loss_fn=loss_fn)
    with flash_on_cpu():
        assert {"unpad", "head", "graph"} <= pair.train(batches).used, pair.ours.explain()
    assert skipping[0] < 240 <= skipping[-1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loss_in_chunks(gpu, chunked, skipping, reentrant):
    def loss_fn(model, batch):
        def loss(hidden):
            return flat(model.head(hidden), batch["labels"])

        return checkpoint(loss, model.blocks(model.embedding(batch["input_ids"])), use_reentrant=reentrant)

    pair = Pair(Tiny().to(gpu), without=["compile"], loss_fn=loss_fn)
    pair.train(labelled(seed, gpu, 7) for seed in range(2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frozen", [False, True])
def test_large_logits_in_chunks(dtype, frozen):
    """At the real thresholds: 4 GiB of logits, of which two thirds have a label."""
    device, model = torch.device("cuda", 0), Tiny(2**17).cuda()
    model.head.requires_grad_(not frozen)
    ids = torch.randint(VOCABULARY, (4, 4096), device=device)
    labels = (ids * 1000).masked_fill(ids % 3 == 0, -100)
    exact = copy.deepcopy(model)
    with torch.autocast("cuda", dtype):
        expected = flat(exact(ids), labels)
    (expected * 2**16).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in exact.parameters() if p.requires_grad]) / 2**16
    expected = expected.detach()
    step = stepbench.compile_step(
        model,
        adamw(model, lr=0.0),
        loss_fn=lambda model, batch: flat(model(batch[0]), batch[1]),
        autocast=dtype,
        scaler=torch.amp.GradScaler(),
        max_grad_norm=float("inf"),
        without=["compile"],
    )
    step((ids, labels))
    torch.testing.assert_close(step((ids, labels)), expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(step.grad_norm, norm, rtol=1e-2, atol=0)
    assert {"head", "graph"} <= used(step), step.explain()
