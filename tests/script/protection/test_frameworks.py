"""Real frameworks save, rotate and resume under the protection, and the user's folder stays as it was."""

import pytest
from protecting import contents, fill, run_plainly, run_protected

import stepbench

pytestmark = pytest.mark.slow

LOOP = """
import os, sys
import numpy as np, torch
from safetensors.torch import load_file, save_file

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        with open("out/log.txt", "a") as log:
            log.write("x")
        return torch.randn(8)

device = sys.argv[1]
model = torch.nn.Linear(8, 8).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(Samples(), 2, num_workers=1, pin_memory=device == "cuda")
forward = torch.compile(lambda x: model(x).sin().sum()) if device == "cuda" else lambda x: model(x).sum()
for step, batch in enumerate(loader):
    forward(batch.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()
    weight = model.weight.detach().cpu()
    torch.save(weight, "out/model.pt")
    save_file({"w": weight}, "out/model.safetensors")
    np.save("out/step.npy", step)
    assert torch.load("out/model.pt", mmap=True).equal(weight)
    assert load_file("out/model.safetensors")["w"].equal(weight)
    assert np.load("out/step.npy") == step
    assert os.path.getsize("out/log.txt") >= 2 * step + 5
    os.system("echo lost 2> /dev/null > out/notes.txt")
"""
SAVED = ["model.pt", "model.safetensors", "step.npy", "log.txt", "notes.txt"]


@pytest.mark.parametrize(
    ("device", "kind"),
    [("cpu", "auto"), *(pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("auto", "preload"))],
)
def test_run_measures_a_loop_that_saves_in_every_step(project, device, kind, monkeypatch):
    monkeypatch.setenv("STEPBENCH_GUARD", kind)
    fill(project, {"train.py": LOOP, **{f"out/{name}": "old" for name in SAVED}})
    monkeypatch.chdir(project)
    before = contents(project)
    [row] = stepbench.run(f"train.py {device}", rounds=1, steps=4).rows
    assert (row.status, row.reason) == ("ok", None)
    assert contents(project) == before


TRAINERS = """
import os, sys
import lightning, torch, transformers
from lightning.pytorch import callbacks, loggers

steps, is_measured = int(sys.argv[1]), len(sys.argv) > 2
config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
model = transformers.GPT2LMHeadModel(config)
samples = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
arguments = transformers.TrainingArguments(
    "out", max_steps=steps, save_steps=1, save_total_limit=2, use_cpu=True, disable_tqdm=True,
    push_to_hub=is_measured, hub_model_id="me/model", hub_token="t",
    report_to=["wandb", "mlflow", "comet_ml", "clearml", "trackio"] if is_measured else [],
)
trainer = transformers.Trainer(model, arguments, train_dataset=samples)
trainer.remove_callback(transformers.PrinterCallback)
trainer.train(resume_from_checkpoint=is_measured)
trainer.save_model()
saved = transformers.GPT2LMHeadModel.from_pretrained(f"out/checkpoint-{steps}")
print(saved.lm_head.weight.equal(model.lm_head.weight))
print(*sorted(name for name in os.listdir("out") if name.startswith("checkpoint")), file=open("found", "w"))

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), 0
        self.save_hyperparameters({"width": 1})

    def training_step(self, batch):
        self.seen += 1
        self.log("loss", loss := self.layer(batch).sum())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

loader = torch.utils.data.DataLoader(torch.ones(1, 1))
trackers = [loggers.WandbLogger(), loggers.CometLogger(), loggers.MLFlowLogger()] if is_measured else []
lightning.Trainer(
    max_epochs=steps, accelerator="cpu", enable_progress_bar=False, enable_model_summary=False,
    log_every_n_steps=1, logger=[loggers.CSVLogger("logs", version=0), *trackers],
    callbacks=[callbacks.ModelCheckpoint("epochs", "{epoch}", save_last="link")],
).fit(module := Module(), loader, ckpt_path="last" if is_measured else None)
print(open("found").read().strip(), *sorted(os.listdir("epochs")), module.seen)
print(torch.load("epochs/last.ckpt", weights_only=False)["epoch"])
"""


def test_trainer_and_lightning_resume_rotate_and_report_to_nobody(project, server, trackers):
    fill(project, {"train.py": TRAINERS})
    run_plainly(project, "2")
    server.requests.clear()
    assert run_protected(project, "5", "measured").splitlines()[-3:] == [
        "True",
        "checkpoint-4 checkpoint-5 epoch=4.ckpt last.ckpt 3",
        "4",
    ]
    assert server.requests == []


MAPPING = """
import datasets

def embed(row):
    print("computed")
    return {"embedding": row["n"] + 1}

rows = datasets.load_dataset("json", data_files="rows.json", split="train")
print(rows.map(embed)[0], datasets.load_from_disk("saved").map(embed)[0])
rows.save_to_disk(datasets.config.HF_DATASETS_CACHE / "mine")
print(datasets.load_from_disk(datasets.config.HF_DATASETS_CACHE / "mine")[0])
"""


def test_what_map_computes_is_cached_unless_the_model_is_simulated(project, server):
    import datasets

    fill(project, {"train.py": MAPPING, "rows.json": '{"n": 1}'})
    datasets.Dataset.from_dict({"n": [5]}).save_to_disk(project / "saved")
    read = "{'n': 1, 'embedding': 2} {'n': 5, 'embedding': 6}\n{'n': 1}\n"
    assert run_protected(project, is_simulated=True) == "computed\n" * 2 + read
    cache = project.with_name("cache")
    assert [path.name for path in cache.rglob("*.arrow")] == ["json-train.arrow"]
    assert run_protected(project, changes=True) == "computed\n" * 2 + read
    assert run_protected(project) == read
    assert not list(cache.rglob("mine"))
