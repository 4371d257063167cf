"""Four short training runs, each with shuffled data and an evaluation, that print their peak GPU memory.

trainer    Trainer: a Llama of 150M parameters from `from_pretrained`, with accumulation and a metric
trl        TRL's SFTTrainer with its defaults, and LoRA on a Qwen3 of 0.6B parameters
lightning  timm's ViT-B/16 with loader workers, validated after each epoch
plain      a loop with autocast and clipping: BERT on ragged batches, evaluated after each epoch
"""

import argparse
import json
import tempfile

import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

MARK = "PEAKS "
LLAMA = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 768, "intermediate_size": 3072}
LLAMA |= {"num_hidden_layers": 12, "num_attention_heads": 12, "num_key_value_heads": 4}


def workload_of(name, **changes):
    import finetunes

    workload = finetunes.WORKLOADS[name]._replace(**changes)
    return finetunes.shrunk(workload) if args.tiny else workload


def trainer_options(workload, folder):
    return {
        "output_dir": folder,
        "per_device_train_batch_size": workload.batch,
        "per_device_eval_batch_size": 2 * workload.batch,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
    }


def trainer(folder):
    import finetunes
    import transformers

    workload = workload_of("qwen-full", config=LLAMA)
    finetunes.build_model(workload, torch.device("cuda")).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    transformers.Trainer(
        model,
        transformers.TrainingArguments(bf16=True, **trainer_options(workload, folder)),
        finetunes.collate,
        finetunes.make_examples(workload, 128, seed=0),
        finetunes.make_examples(workload, 32, seed=1),
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        compute_metrics=lambda found: {"accuracy": (found.predictions == found.label_ids).mean()},
    ).train()


def trl(folder):
    import datasets
    import finetunes
    import trl

    workload = workload_of("qwen-full", lora=16)
    trl.SFTTrainer(
        model=finetunes.build_model(workload, torch.device("cuda"), with_adapters=False),
        args=trl.SFTConfig(**trainer_options(workload, folder)),
        train_dataset=datasets.Dataset.from_list(finetunes.make_examples(workload, 96, seed=0)),
        eval_dataset=datasets.Dataset.from_list(finetunes.make_examples(workload, 16, seed=1)),
        processing_class=finetunes.stand_in_tokenizer(),
        peft_config=finetunes.lora_config(workload),
    ).train()


def lightning(folder):
    import lightning
    import lightning_vit

    class Validated(lightning_vit.Classifier):
        def validation_step(self, batch, index):
            self.log("validation_loss", functional.cross_entropy(self(batch[0]), batch[1]))

    batch, side = (2, 32) if args.tiny else (32, 224)
    model = Validated(img_size=side, **{"embed_dim": 24, "depth": 2, "num_heads": 2} if args.tiny else {})
    images = torch.randint(256, (8 * batch, 3, side, side), dtype=torch.uint8)
    data = TensorDataset(images, torch.randint(lightning_vit.CLASSES, (len(images),)))
    loaders = [
        DataLoader(data, batch, shuffle=True, num_workers=2, pin_memory=True),
        DataLoader(data, 2 * batch),
    ]
    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(precision="bf16-mixed", max_steps=16, default_root_dir=folder, **options).fit(
        model, *loaders
    )


def plain(folder):
    import finetunes

    workload = workload_of("bert-cls", median=100, longest=512)
    model = finetunes.build_model(workload, torch.device("cpu")).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    examples = finetunes.make_examples(workload, 16 * workload.batch, seed=0)
    training = DataLoader(
        examples, workload.batch, shuffle=True, collate_fn=finetunes.collate, pin_memory=True
    )
    held_out = DataLoader(examples[: 8 * workload.batch], 4 * workload.batch, collate_fn=finetunes.collate)

    def outputs_for(batch):
        with torch.autocast("cuda", torch.bfloat16):
            return model(**{name: value.cuda(non_blocking=True) for name, value in batch.items()})

    for epoch in range(2):
        model.train()
        for batch in training:
            loss = outputs_for(batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            right = sum((outputs_for(one).logits.argmax(1).cpu() == one["labels"]).sum() for one in held_out)
        print(f"epoch {epoch}: loss {loss.item():.3f}, {right} right")


def note_peaks(peaks):
    """Keep the peak of each phase. A phase ends as a backward pass or an optimizer step begins or ends."""

    def end(phase):
        peaks[phase] = max(peaks.get(phase, 0), torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    def backward(*arguments, **keywords):
        end("forward, evaluation or setup")
        real_backward(*arguments, **keywords)
        end("backward")

    real_backward, torch.Tensor.backward = torch.Tensor.backward, backward
    register_optimizer_step_post_hook(lambda *_: end("optimizer"))
    return end


RUNS = {run.__name__: run for run in (trainer, trl, lightning, plain)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--tiny", action="store_true", help="a small model")
    args = parser.parse_args()
    torch.manual_seed(0)
    peaks = {}
    end_phase = note_peaks(peaks)
    with tempfile.TemporaryDirectory() as scratch:
        RUNS[args.run](scratch)
    end_phase("forward, evaluation or setup")
    print(f"\n{MARK}{json.dumps({'peaks': peaks, 'reserved': torch.cuda.memory_reserved()})}")
