"""A small Llama in a plain loop, or under Trainer. Its arguments turn on things that scripts do."""

import random
import sys
import tempfile

import torch
import transformers
from torch.nn import functional
from torch.utils.data import DataLoader

VOCABULARY, LONGEST, BATCH, EPOCHS = 16384, 512, 16, 10


def make_model():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def collate(lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": mask, "attention_mask": mask.clone(), "labels": mask.masked_fill(mask == 0, -100)}


def loss_of(model, batch):
    return model(**batch).loss


def build(loss="masked"):
    """One batch for `estimate` to build a step on. Its loss may also count the padding."""
    batch = collate([LONGEST] * BATCH if loss == "dense" else [LONGEST] + [LONGEST // 8] * (BATCH - 1))
    return make_model(), batch | ({"labels": batch["input_ids"].clone()} if loss == "all" else {}), loss_of


def train(model, loader, modes):
    optimizer = torch.optim.AdamW(model.parameters(), fused="unfused" not in modes)
    for mode in {"default", "reduce-overhead", "max-autotune"} & modes:
        model = torch.compile(model, mode=mode)
    for batch in (batch for _ in range(EPOCHS) for batch in loader):
        batch = {key: tensor.cuda() for key, tensor in batch.items()}
        with torch.autocast("cuda", torch.bfloat16):
            outputs = model(**batch)
            loss = outputs.loss
            if "own-loss" in modes:
                loss = functional.cross_entropy(outputs.logits.flatten(0, 1), batch["labels"].flatten())
        if "holds" not in modes:
            del outputs
        if "reads" in modes:
            print(loss.item())
        loss.backward()
        del loss
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    modes, rng = set(sys.argv[1].split("+")), random.Random(0)
    lengths = [LONGEST] + [
        rng.randint(16, 128) if "ragged" in modes else LONGEST for _ in range(40 * BATCH - 1)
    ]
    lengths[::BATCH] = [
        rng.randint(LONGEST // 2, LONGEST) if "ragged" in modes else LONGEST for _ in range(40)
    ]
    if "short" in modes:  # each epoch has a full batch and a short one
        lengths = lengths[: BATCH + BATCH // 4]
    model = make_model().cuda()
    if "prints" in modes:
        model.lm_head.register_forward_hook(lambda *_: print("a graph break"))
    if "counts" in modes:
        model.model.layers[0].mlp.calls = []
        model.model.layers[0].mlp.register_forward_hook(lambda mlp, *_: mlp.calls.append(1))
    if "draws" in modes:
        model.lm_head.register_forward_hook(lambda _, args, logits: logits if torch.rand([]) < 2 else None)
    if "trainer" in modes:
        arguments = transformers.TrainingArguments(
            tempfile.mkdtemp(), per_device_train_batch_size=BATCH, bf16=True, remove_unused_columns=False
        )
        transformers.Trainer(model, arguments, collate, lengths).train()
    else:
        train(model, DataLoader(lengths, BATCH, collate_fn=collate), modes)
