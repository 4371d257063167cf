"""Real training loops of several kinds, each watched in turn in one process. Prints their rows as JSON."""

import functools
import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stepbench.meters.flops import FlopCounter
from stepbench.results.row import Row
from stepbench.script.hooks.install import install
from stepbench.script.hooks.session import Session
from stepbench.study.script.row import ScriptRow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTHS = [5, 9, 14, 20] * 12  # each batch of four has 48 tokens in 80 positions
EXAMPLES = [{"input_ids": list(range(1, length + 1))} for length in LENGTHS]


def llama(attention="sdpa"):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=72, **sizes, use_cache=False, attn_implementation=attention)
    return LlamaForCausalLM(config)


def padded(examples):
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def flops_of(loss):
    with FlopCounter() as counter:
        value = loss()
        counter.in_backward = True
        value.backward()
    return counter.flops


def flops_of_examples():
    """Those of a step's eight examples, if each ran alone."""
    model = llama()
    return sum(flops_of(lambda one=one: model(**padded([one])).loss) for one in EXAMPLES[:8])


def trainer_options(folder):
    return {
        "output_dir": folder,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
    }


def trainer(attention="sdpa", **options):
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(**trainer_options(folder) | options)
        Trainer(llama(attention), arguments, padded, EXAMPLES).train()


def trl(**options):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(number): number for number in range(72)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="71")
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(**trainer_options(folder), max_length=None, **options)
        data = Dataset.from_list(EXAMPLES)
        SFTTrainer(llama(), arguments, train_dataset=data, processing_class=tokenizer).train()


def lightning():
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    fit = L.Trainer(devices=1, max_epochs=1, accumulate_grad_batches=2, **quiet).fit
    fit(Module(), DataLoader(EXAMPLES, 4, collate_fn=padded))


def convnet():
    layers = [nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.Conv2d(8, 8, 3, groups=4, dilation=2)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(8, 2, 2, 2), nn.Flatten(), nn.Linear(128, 5))


def images(views=1):
    """Three epochs with batches of 6, 6, 6 and 1."""
    model = convnet().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(19, 3, 16, 16), torch.randint(5, (19,))), 6)
    for _ in range(3):
        for at, (x, y) in enumerate(loader):
            x, y = x.to(DEVICE), y.to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = sum(F.cross_entropy(model(x), y) for _ in range(views))
            loss.backward()
            if at % 2:
                optimizer.step()
                optimizer.zero_grad()


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(40, 16), nn.Linear(16, 48), nn.Linear(16, 40)
        self.dropout = nn.Dropout()

    def forward(self, idx, targets):
        heads = (part.unflatten(2, (2, 8)).transpose(1, 2) for part in self.qkv(self.embed(idx)).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(self.dropout(mixed)).flatten(0, 1), targets.flatten())


def nano(each_step=lambda step: None):
    """No DataLoader, and the next batch is fetched between the loss and its backward pass."""
    torch.manual_seed(0)
    model, text = Gpt().to(DEVICE), torch.randint(40, (500,))
    optimizer = torch.optim.AdamW(model.parameters())

    def get_batch():
        rows = torch.stack([text[at : at + 13] for at in torch.randint(480, (3,))])
        return rows[:, :-1].to(DEVICE), rows[:, 1:].to(DEVICE)

    batch = get_batch()
    for step in range(6):
        for _ in range(4):
            loss = model(*batch) / 4
            batch = get_batch()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(step)
    return model.head.weight.flatten().tolist()


def frozen_llama(fp8=False, reentrant=None):
    """Only the value projections train, so the first layer's query and key need no gradient either."""
    model = llama()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("v_proj" in name or (bool(reentrant) and "embed" in name))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.disable_input_require_grads()
    if fp8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
    return model


def frozen(**options):
    model = frozen_llama(**options).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for ids in torch.randint(72, (6, 12, 12), device=DEVICE):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()


def gan():
    generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    first, second = (torch.optim.SGD(part.parameters(), lr=0.01) for part in (critic, generator))
    for x in torch.randn(6, 5, 4):
        (critic(generator(x).detach()) - critic(x)).sum().backward()
        first.step()
        critic(generator(x)).sum().backward()
        second.step()


def own_profiler():
    """It starts in the middle of the pass whose FLOPs are being counted."""
    model, seen = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for at, x in enumerate(torch.randn(6, 5, 4)):
        loss = model(x).sum()
        if at == 1:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                loss.backward()
            seen = [event.name for event in profile.events()]
        else:
            loss.backward()
        optimizer.step()
    return "aten::mm" in seen


LOOPS = {
    "trainer": trainer,
    "trainer_eager_checkpointed": functools.partial(trainer, "eager", gradient_checkpointing=True),
    "trainer_saving": functools.partial(trainer, save_strategy="steps", save_steps=4),
    "trl": trl,
    "trl_padding_free": functools.partial(trl, padding_free=True),
    "trl_padding_free_rounded": functools.partial(trl, padding_free=True, pad_to_multiple_of=64),
    "lightning": lightning,
    "images": images,
    "two_views": functools.partial(images, 2),
    "nano": nano,
    "frozen": frozen,
    "frozen_fp8": functools.partial(frozen, fp8=True),
    "frozen_fp8_checkpointed": functools.partial(frozen, fp8=True, reentrant=False),
    "frozen_fp8_reentrant": functools.partial(frozen, fp8=True, reentrant=True),
    "gan": gan,
    "own_profiler": own_profiler,
}


def main(path, *names):
    ids = torch.ones(12, 12, dtype=torch.int64)
    found = {
        "flops": {
            "llama": flops_of_examples(),
            "image": flops_of(lambda: convnet()(torch.ones(1, 3, 16, 16)).sum()),
            "nano": flops_of(lambda: Gpt()(ids, ids)),
            "frozen": flops_of(lambda: frozen_llama()(ids, labels=ids).loss),
            "frozen_but_inputs": flops_of(lambda: frozen_llama(reentrant=True)(ids, labels=ids).loss),
        },
    }
    install(session := Session(print, None, None))
    for name in names or LOOPS:
        report = ScriptRow(None)
        session.__init__(lambda *message, to=report: to.receive(*json.loads(json.dumps(message))), None, None)
        returned = LOOPS[name]()
        session.finish()
        row = report.fill(Row(id=name, model=name, variant={}), 0)
        found[name] = {"row": row.model_dump(mode="json"), "returned": returned}
    found["unwatched_nano"] = nano()  # the session has finished
    Path(path).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
