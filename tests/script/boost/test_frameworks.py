"""Trainer, TRL, Lightning, Accelerate and diffusers log, evaluate and save the same under boost."""

import functools
import random

import peft
import pytest
import torch
import transformers
from boosting import QUICK, boosted, same, seeded, used, weights
from torch import nn
from torch.nn import functional
from training import NO_DROPOUT, SIZES, VOCABULARY, build

from stepbench.fast.boost.host_copies import HostCopies

pytestmark = pytest.mark.slow
TIMES = ("runtime", "per_second")
LORA = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def examples(count=28):
    draw = random.Random(0)
    return [[draw.randrange(3, VOCABULARY) for _ in range(draw.randrange(4, 13))] for _ in range(count)]


def collate(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def options(folder, device, **others):
    common = {"per_device_train_batch_size": 3, "max_steps": 6, "logging_steps": 1, "save_strategy": "no"}
    common |= {"report_to": [], "disable_tqdm": True, "use_cpu": device.type == "cpu", "bf16": False}
    return {"output_dir": str(folder), "learning_rate": 0.05, "optim": "sgd", **common, **others}


def logged(trainer):
    """All the numbers that it has logged, but its times."""
    history = trainer.state.log_history
    return [{key: value for key, value in log.items() if not key.endswith(TIMES)} for log in history]


def trained(model, folder, device, cls=transformers.Trainer, resume=None, **others):
    data = [{"input_ids": ids} for ids in examples()]
    arguments = transformers.TrainingArguments(**options(folder, device, **others))
    trainer = cls(model, arguments, train_dataset=data, eval_dataset=data[:4], data_collator=collate)
    trainer.train(resume_from_checkpoint=resume)
    return logged(trainer), weights(model)


def test_trainer_with_accumulation_evaluation_and_a_second_epoch(gpu, tmp_path):
    def train():
        more = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 5}
        return trained(build("llama", gpu), tmp_path, gpu, **more)

    row = same(train)
    assert {"graph", "unpad", "compile", "direct"} <= used(row) and row.boost.checked == "step"


def test_trainer_keeps_a_nan_out_of_its_log_without_waiting_for_each_loss(gpu, tmp_path, monkeypatch):
    waits, real = [], torch.isnan

    def isnan(loss):
        waits.append(isinstance(answer := real(loss), torch.Tensor))
        return answer

    class Spoiled(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + (torch.nan if self.state.global_step == 5 else 0.0)

    monkeypatch.setattr(torch, "isnan", isnan)
    more = {"logging_steps": 4, "max_steps": 8}
    same(
        lambda: trained(build("llama", gpu), tmp_path, gpu, Spoiled, **more),
        without=[*QUICK, "compile"],
    )
    assert waits[-3:] == [False] * 3


def test_trainer_sets_train_mode_and_counts_flops_anew_only_after_a_change(tmp_path, monkeypatch):
    cpu, walks, real = torch.device("cpu"), [], transformers.PreTrainedModel.train

    @functools.wraps(real)
    def noting(model, mode=True):
        walks.append(isinstance(model, transformers.LlamaForCausalLM))
        return real(model, mode)

    class Growing(transformers.Trainer):
        def training_step(self, model, *args):
            if self.state.global_step == 5:
                model.extra = nn.Linear(2, 2).eval()
            if self.state.global_step == 6:
                model.model.norm.eval()
            loss = super().training_step(model, *args)
            assert all(module.training for module in model.modules())
            return loss

    def train():
        model = build("llama", cpu)
        walks.clear()
        return trained(model, tmp_path, cpu, Growing, max_steps=9)

    monkeypatch.setattr(transformers.PreTrainedModel, "train", noting)
    seeded(train)
    plain_walks = sum(walks)
    same(train, without=["compile"])
    assert sum(walks) == plain_walks - 3


def test_trainer_walks_through_the_parameters_in_no_boosted_update(gpu, tmp_path, monkeypatch):
    walks, real = [], nn.Module.named_parameters

    class Noting(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            walks.append(0)

    @functools.wraps(real)
    def noting(*args, **kwargs):
        walks[-1:] = [count + 1 for count in walks[-1:]]
        return real(*args, **kwargs)

    def train():
        walks.clear()
        trainer = functools.partial(transformers.Trainer, callbacks=[Noting()])
        return trained(build("llama", gpu), tmp_path, gpu, trainer, max_steps=9)

    monkeypatch.setattr(nn.Module, "named_parameters", noting)
    same(train, [*QUICK, "compile"])
    assert walks[1] >= 3 and min(walks[4:]) == 0


def test_trainer_clips_and_clears_a_gradient_that_a_new_parameter_gets(gpu, tmp_path):
    class Growing(transformers.Trainer):
        def training_step(self, model, *args):
            if self.state.global_step == 5:
                model.extra = nn.Parameter(torch.ones(2, device=gpu))
            loss = super().training_step(model, *args)
            if self.state.global_step >= 5:
                assert model.extra.grad is None
                model.extra.square().sum().backward()
            return loss

    more = {"max_steps": 8}
    same(lambda: trained(build("llama", gpu), tmp_path, gpu, Growing, **more), [*QUICK, "compile"])


def test_trainer_s_batches_are_not_read_back_from_the_gpu(gpu, tmp_path, monkeypatch):
    found, real = [], HostCopies.swap_in

    def swap_in(self, tape, per_token):
        inputs, swapped = real(self, tape, per_token)
        found.append(swapped["attention_mask"] is not per_token["attention_mask"])
        if gpu.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 16 < len(found) < 19 else "default")
        return inputs, swapped

    def train():
        more = {"gradient_accumulation_steps": 2, "logging_steps": 50, "max_steps": 13}
        data = [{"input_ids": ids} for ids in examples(6)]
        arguments = transformers.TrainingArguments(**options(tmp_path, gpu, **more))
        arguments.train_sampling_strategy = "sequential"
        transformers.Trainer(model := build("llama", gpu), arguments, collate, data * 13).train()
        return weights(model)

    monkeypatch.setattr(HostCopies, "swap_in", swap_in)
    try:
        same(train, [*QUICK, "compile"])
    finally:
        if gpu.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert found == [False] * 2 + [True] * 18


def test_a_subclass_of_trainer_edits_its_labels_through_data(gpu, tmp_path):
    class Editing(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            inputs["labels"].data[:, :3] = -100
            return super().training_step(model, inputs, *args)

    assert "graph" in used(
        same(lambda: trained(build("llama", gpu), tmp_path, gpu, Editing), [*QUICK, "compile"])
    )


def test_trainer_in_bf16_with_lora(gpu, tmp_path):
    def train():
        return trained(peft.get_peft_model(build("llama", gpu), LORA), tmp_path, gpu, bf16=True)

    assert {"graph", "unpad", "compile"} <= used(same(train, tolerance=0.05))


def test_a_subclass_of_trainer_with_its_own_loss(tmp_path):
    class Smoothed(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs).logits[:, :-1].flatten(0, 1)
            return functional.cross_entropy(logits, labels[:, 1:].flatten(), label_smoothing=0.1)

    cpu = torch.device("cpu")
    assert "unpad" in used(same(lambda: trained(build("llama", cpu), tmp_path, cpu, Smoothed)))


def test_a_boosted_checkpoint_resumes_without_boost_and_dropout_keeps_the_order_of_data(tmp_path):
    cpu, seen = torch.device("cpu"), []

    class Noting(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            seen.append(inputs["input_ids"].tolist())
            return super().training_step(model, inputs, *args)

    def train(folder, resume=None):
        model = build("bert", cpu, hidden_dropout_prob=0.1)
        saving = {"save_strategy": "steps", "save_steps": 5, "max_steps": 7, "per_device_train_batch_size": 7}
        trained(model, tmp_path / folder, cpu, Noting, resume, **saving)

    plain_state = seeded(lambda: train("plain"))[1]
    order, seen[:] = seen[:], []
    (_, state, _), (row,) = boosted(lambda: train("boosted"))
    assert seen == order and torch.equal(state, plain_state) and "compile" in used(row)
    seen.clear()
    train("resumed", str(tmp_path / "boosted" / "checkpoint-5"))
    assert seen == order[5:]


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_trl_with_its_defaults(gpu, tmp_path, kind):
    import datasets
    import trl

    texts = [" ".join(f"w{at}" for at in ids) for ids in examples()]

    def train():
        shared = {"processing_class": tokenizer(), "peft_config": LORA}
        if kind == "sft":
            data = datasets.Dataset.from_dict({"text": texts})
            arguments = trl.SFTConfig(**options(tmp_path, gpu, max_steps=9))
            trainer = trl.SFTTrainer(build("llama", gpu), arguments, train_dataset=data, **shared)
        else:
            pairs = {"prompt": texts, "chosen": [f" {t}" for t in texts[::-1]], "rejected": [" w5 w9"] * 28}
            arguments = trl.DPOConfig(**options(tmp_path, gpu, max_steps=9))
            data = datasets.Dataset.from_dict(pairs)
            trainer = trl.DPOTrainer(build("llama", gpu), args=arguments, train_dataset=data, **shared)
        trainer.train()
        return logged(trainer), weights(trainer.model)

    row = same(train)
    # DPOTrainer sets up checkpointing anew in each step, which no graph survives.
    expected = {"graph", "unpad", "compile"} if kind == "sft" else {"compile"}
    assert expected <= used(row) and row.check.verdict == "match", row.observed


def test_an_accelerate_loop_with_a_classifier(gpu):
    import accelerate

    def train():
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(cpu=gpu.type == "cpu", gradient_accumulation_steps=2)
        config = transformers.BertConfig(vocab_size=VOCABULARY, **SIZES, **NO_DROPOUT)
        model = transformers.BertForSequenceClassification(config)
        data = [{"input_ids": ids} for ids in examples(36)]
        loader = torch.utils.data.DataLoader(data, 3, shuffle=True, collate_fn=collate)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), loader
        )
        total, predictions = 0, []
        for batch in loader:
            with accelerator.accumulate(model):
                outputs = model(**{**batch, "labels": batch["input_ids"][:, 0] % 2})
                total += outputs.loss.detach().float()
                accelerator.backward(outputs.loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            predictions.append(outputs.logits.detach())
        return total, predictions, weights(model)

    assert {"graph", "unpad", "compile"} <= used(same(train))


def test_lightning_with_logging_clipping_and_validation(gpu):
    import lightning
    import timm

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 1}
            self.model = timm.models.VisionTransformer(num_classes=3, **sizes)

        def forward(self, images):
            return self.model(images)

        def training_step(self, batch):
            logits = self(batch[0])
            loss = functional.cross_entropy(logits, batch[1])
            self.log_dict(
                {"loss": loss, "hits": (logits.argmax(-1) == batch[1]).float().mean()}, on_epoch=True
            )
            return loss

        def validation_step(self, batch):
            self.log("validation", functional.cross_entropy(self.model(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train():
        data = torch.utils.data.TensorDataset(torch.randn(16, 3, 8, 8), torch.arange(16) % 3)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator=gpu.type, devices=1, max_epochs=2, gradient_clip_val=0.5, **quiet
        )
        loaders = (torch.utils.data.DataLoader(data, 4, shuffle=shuffle) for shuffle in (True, False))
        trainer.fit(model := Classifier(), *loaders)
        return trainer.callback_metrics, weights(model)

    assert {"graph", "compile"} <= used(same(train))


def test_a_diffusers_loop(gpu):
    import diffusers

    def train():
        sizes = {"num_attention_heads": 1, "attention_head_dim": 16, "num_layers": 2, "sample_size": 4}
        model = diffusers.DiTTransformer2DModel(
            in_channels=2, norm_num_groups=1, num_embeds_ada_norm=10, **sizes
        )
        for block in model.transformer_blocks:
            block.norm1.emb.class_embedder.dropout_prob = 0.0
        model, schedule, losses = model.to(gpu), diffusers.DDPMScheduler(10), []
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(6):
            images, noise = torch.randn(2, 3, 2, 4, 4).to(gpu)
            steps = torch.randint(10, (3,)).to(gpu)
            predicted = model(schedule.add_noise(images, noise, steps), steps, steps % 2).sample
            (loss := functional.mse_loss(predicted, noise)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, weights(model)

    assert {"graph", "compile"} <= used(same(train, QUICK))
