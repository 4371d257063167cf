"""Whatever a loss does with the logits, it gets the right result."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from training import VOCABULARY, Pair, text

CLASSES = VOCABULARY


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
