"""The ways in which ragged.py trains the fine-tunes of scripts/finetunes.py."""

import contextlib
import io
import itertools
import tempfile
import time

import torch
import transformers
from contender import OURS, Contender
from scripts import finetunes

import stepbench
from stepbench.meters.clock import latency_ms, synchronize
from stepbench.runtime.cuda import Cuda

DENSE, WARM, TRAINER = "dense", "warm", "Trainer"
WAYS = (OURS, DENSE, WARM, TRAINER)
_EXPLAINED = 10  # updates
_TRAINER_WARMUP = 2  # updates. It keeps nothing from the earlier ones, so it skips them


def _restart_peak(device):
    """What only warming up needed counts against nobody."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


class Finetuning:
    """One way to fine-tune, in a `Remote`'s process. The updates after the first `untimed` are measured."""

    def __init__(self, way, workload, device, untimed, timed, seed):
        self.way, self.workload, self.device = way, workload, torch.device(device)
        self.untimed, self.timed = untimed, timed
        self.examples = finetunes.make_examples(workload, (untimed + timed) * workload.per_update, seed)
        self.tokens = finetunes.mean_tokens(workload, self.examples[untimed * workload.per_update :])


class WithCompileStep(Finetuning):
    """On padded batches from the CPU, or for DENSE on one unpadded batch with an update's tokens."""

    kernels = Contender.kernels

    def __init__(self, *arguments):
        super().__init__(*arguments)
        workload, examples = self.workload, self.examples
        if self.way == DENSE:
            batch = finetunes.dense_batch(workload, self.tokens)
            self.tokens, self.updates = batch["input_ids"].numel(), [[batch]] * (self.untimed + self.timed)
        else:
            batches = [
                finetunes.collate(examples[at : at + workload.batch])
                for at in range(0, len(examples), workload.batch)
            ]
            count = workload.accumulate
            self.updates = [batches[at : at + count] for at in range(0, len(batches), count)]
        self.model = finetunes.build_model(workload, self.device)
        self.ready_s, self.captures = 0.0, 0
        capture = Cuda.capture_parts

        def counted(*arguments):
            self.captures += 1
            return capture(*arguments)

        Cuda.capture_parts = counted

    def prepare(self, without):
        """Train up to the first timed update."""
        optimizer, self.schedule = finetunes.optimizer_and_schedule(self.model, len(self.updates))
        options = {"max_grad_norm": finetunes.CLIP, "accumulate": len(self.updates[0]), "without": without}
        autocast = torch.bfloat16 if self.device.type == "cuda" else None
        synchronize(self.device)
        start = time.perf_counter()
        self.step = stepbench.compile_step(self.model, optimizer, autocast=autocast, **options)
        self._update(self.updates[0])
        synchronize(self.device)
        self.ready_s = time.perf_counter() - start
        for batches in self.updates[1 : self.untimed]:
            self._update(batches)
        synchronize(self.device)
        _restart_peak(self.device)
        self.coming = itertools.cycle(self.updates[self.untimed :])

    def _update(self, batches):
        """A call that captures a graph, and so any that compiles for one, counts as time until ready."""
        for batch in batches:
            start, captures = time.perf_counter(), self.captures
            self.loss = self.step(batch)
            self.ready_s += (time.perf_counter() - start) * (self.captures > captures)
        self.schedule.step()

    def train(self, count):
        """Milliseconds an update, for the next of the timed ones. After the last, they start again."""
        return (
            latency_ms(lambda: [self._update(next(self.coming)) for _ in range(count)], self.device) / count
        )

    def first_pass(self):
        """The timed updates, with whatever captures fall among them."""
        before = self.captures
        ms = self.train(self.timed)
        if not self.loss.isfinite():
            raise ValueError("the loss is not finite")
        figures = {"ms": ms, "tokens": self.tokens, "gb": torch.cuda.max_memory_reserved() / 1e9}
        return figures | {"ready_s": self.ready_s, "captures": self.captures, "late": self.captures - before}

    def reasons(self):
        """What some timed micro-batches leave out. It trains on them again, since asking takes time."""
        found = {}
        for batch in itertools.chain(*self.updates[self.untimed :][:_EXPLAINED]):
            self.step(batch)
            found |= {
                name: state["reason"] for name, state in self.step.techniques.items() if state["reason"]
            }
        return found


class WithTrainer(Finetuning):
    """transformers' Trainer, with Liger and padding-free batches. A classifier or a CPU gets neither."""

    def reserved_gb(self):
        workload, device = self.workload, self.device
        is_lean = not workload.classifies and device.type == "cuda"
        attention, flatten = finetunes.padding_free()
        model = finetunes.build_model(workload, device, attention if is_lean else "sdpa")

        class Peak(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == _TRAINER_WARMUP:
                    _restart_peak(device)

        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            options = finetunes.trainer_options(workload, device, _TRAINER_WARMUP + self.timed, folder)
            arguments = transformers.TrainingArguments(use_liger_kernel=is_lean, **options)
            examples = self.examples[(self.untimed - _TRAINER_WARMUP) * workload.per_update :]
            collator = finetunes.collate if workload.classifies else flatten
            transformers.Trainer(model, arguments, collator, examples, callbacks=[Peak()]).train()
        return torch.cuda.max_memory_reserved() / 1e9
