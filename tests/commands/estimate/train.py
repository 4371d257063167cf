"""A plain loop on ragged batches. Its arguments turn on things that scripts do."""

import random
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

VOCABULARY, WIDTH, LONGEST = 4096, 256, 512


def collate(examples):
    return nn.utils.rnn.pad_sequence(examples, batch_first=True)


def make_model():
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY))


def loss_of(model, ids):
    return functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def build(batch=4):
    """The same step on the largest batch, for `estimate` to build."""
    return make_model(), torch.zeros(batch, LONGEST, dtype=torch.long), loss_of


def evaluate(model, loader):
    model.eval()
    with torch.no_grad():
        outputs = [
            model(ids.cuda())[:, :64].clone() if "keeps" in modes else loss_of(model, ids.cuda())
            for ids in loader
        ]
    model.train()
    print("evaluated", outputs[0].mean().item())


if __name__ == "__main__":
    batch, modes = int(sys.argv[1]), sys.argv[2].split("+")
    assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    assert "4090" in torch.cuda.get_device_name() and torch.cuda.mem_get_info()[0] > 0
    lengths = [random.randint(8, 64) for _ in range(2000)] + [LONGEST]  # the last is one in thousands
    examples = [torch.ones(length, dtype=torch.long) for length in lengths]
    workers = 2 if "workers" in modes else 0
    loader = DataLoader(
        examples, batch, shuffle=True, collate_fn=collate, num_workers=workers, pin_memory=True
    )
    model = make_model().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if "evaluates" in modes:
        held_out = DataLoader(examples, 8 * batch, collate_fn=collate)
    for _ in range(1000):
        for step, ids in enumerate(loader):
            loss = loss_of(model, ids.cuda(non_blocking=True))
            if not torch.isfinite(loss) or torch.isnan(loss).any() or not 0 < loss.item() < 100:
                raise FloatingPointError(f"{loss:.3f} {loss}")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            del loss
            torch.save(model.state_dict(), "weights.pt")
            if "late" in modes and step == 10**6:
                evaluate(model, loader)
        if "evaluates" in modes:
            evaluate(model, held_out)
