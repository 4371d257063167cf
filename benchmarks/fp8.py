"""`compile_step(fp8=True)` beside its bf16 step and torchao, with each target beside its figure.

python benchmarks/fp8.py speed [WORKLOAD...] [--rounds N] [--kernels N]
python benchmarks/fp8.py loss [--pretrained NAME_OR_FOLDER]

speed   Qwen2.5 1.5B and 7B, with random weights. torchao has its default recipe, torch.compile on each block
        and on the loss, and fused AdamW. The 7B needs an H200, and each of its ways has the GPU to itself.
loss    300 updates from real weights, on the same text: in bf16, and in FP8 through torchao and through us.
"""

import argparse
import statistics
import sys
import tempfile
import types
from pathlib import Path

import torch
import transformers
from common import Targets, table
from contender import OURS, Contender, Remote, measure, print_findings, room_gb, waves

import stepbench

BF16, FP8, TORCHAO = "compile_step", "compile_step, fp8=True", "torchao"
WAYS = (FP8, BF16, TORCHAO)


def _qwen(hidden, intermediate, heads, groups, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": 28}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": groups, "use_cache": False, **others}


WORKLOADS = {  # the config, the weights' dtype, the batch, the room for each way in GB, and the target
    "1.5b": (_qwen(1536, 8960, 12, 2, tie_word_embeddings=True), torch.float32, (8, 2048), 70, 1.2),
    "7b": (_qwen(3584, 18944, 28, 4, vocab_size=152064), torch.bfloat16, (4, 2048), 125, 1.3),
}
UPDATES, TEXT_SHAPE, PRETRAINED = 300, (8, 256), "distilbert/distilgpt2"
SEEDS_AT_ONCE = 6  # which take about 70 GB


def with_torchao(model):
    """Convert the layers within the blocks, as torchao's users do."""
    from torchao.float8 import convert_to_float8_training

    return convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")


class Qwen(Contender):
    def __init__(self, way, name, layers=None):
        config, dtype, shape, *_ = WORKLOADS[name]
        config = transformers.Qwen2Config(**config | ({"num_hidden_layers": layers} if layers else {}))
        self.way, self.device, self.fp8 = (
            TORCHAO if way == TORCHAO else OURS,
            torch.device("cuda"),
            way == FP8,
        )
        torch.manual_seed(0)
        with self.device:
            self.runner = model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
            ids = torch.randint(config.vocab_size, shape)
        if way == TORCHAO:
            for block in with_torchao(model).model.layers:
                block.compile()
            model.loss_function = torch.compile(model.loss_function)
        self.parts = types.SimpleNamespace(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
            batch={"input_ids": ids, "labels": ids},
            loss_fn=lambda model, batch: model(**batch).loss,
            autocast=torch.bfloat16 if dtype == torch.float32 else None,
        )


def compile_small_models(names, cache):
    """Fill the caches for all ways at once, from models of two layers, since the whole ones take turns."""
    remotes = [Remote(name, way, name, 2, kind=Qwen, cache=cache, gb=24) for name in names for way in WAYS]
    for wave in waves(remotes, room_gb()):
        for remote in wave:
            remote.start()
        measure(wave, "none", rounds=0)
        for remote in wave:
            remote.stop()


def time_wave(wave, args):
    for remote in wave:
        remote.start()
    measure(wave, "timed", args.rounds)
    for remote in wave:
        remote.reserved, remote.left_out = remote.ask("facts") or (None, {})
    for remote in wave:  # after all timing: the profiler slows a process for good
        remote.kernels = (args.kernels and remote.ask("kernels")) or []
        remote.stop()
        print(remote.name, remote.way, remote.ms["timed"], remote.reserved, flush=True)
        print_findings(remote, args.kernels)


def report_speed(remotes):
    ran = [remote for remote in remotes if not remote.failed]
    rows = ([one.name, one.way, f"{one.median('timed'):.1f}", f"{one.reserved / 1e9:.1f}"] for one in ran)
    table(["workload", "way", "ms a step", "reserved GB"], rows)
    targets = Targets()
    for name in dict.fromkeys(remote.name for remote in remotes):
        ms = {remote.way: remote.median("timed") for remote in ran if remote.name == name}
        for way, least in ((BF16, WORKLOADS[name][-1]), (TORCHAO, 1)):
            gain = ms[way] / ms[FP8] if {way, FP8} <= ms.keys() else None
            targets.add(f"{name}: FP8's speedup over {way}", gain, "at least", least, "×")
    return targets.report()


def speed(args):
    names = args.workloads or list(WORKLOADS)
    with tempfile.TemporaryDirectory() as cache:
        compile_small_models(names, cache)
        remotes = [
            Remote(name, way, name, kind=Qwen, cache=cache, gb=WORKLOADS[name][3])
            for name in names
            for way in WAYS
        ]
        for wave in waves(remotes, room_gb()):
            time_wave(wave, args)
    return report_speed(remotes)


class Finetune:
    """One way's training on the source of Python's standard library, which every machine has."""

    def __init__(self, way, pretrained, seed):
        self.way, self.pretrained, self.seed = way, pretrained, seed

    def _model(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.pretrained, dtype=torch.float32)
        for parent in list(model.modules()):  # torchao converts only nn.Linear, which GPT-2 does not use
            for name, layer in list(parent.named_children()):
                if isinstance(layer, transformers.pytorch_utils.Conv1D):
                    setattr(parent, name, linear := torch.nn.Linear(*layer.weight.shape))
                    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
        model.config.use_cache = False
        return model.cuda().eval()  # without dropout, so that the runs differ only by their rounding

    def _batches(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.pretrained)
        files = sorted(Path(statistics.__file__).parent.glob("*.py"))
        texts = [file.read_text(errors="replace") for file in files]
        ids = torch.tensor([token for row in tokenizer(texts, verbose=False)["input_ids"] for token in row])
        rows = ids[: len(ids) // TEXT_SHAPE[1] * TEXT_SHAPE[1]].view(-1, TEXT_SHAPE[1])
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.seed))
        return rows[order].cuda().split(TEXT_SHAPE[0])[:UPDATES]

    def losses(self):
        model = with_torchao(self._model()) if self.way == TORCHAO else self._model()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, UPDATES)

        def plain(batch):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        options = {"autocast": torch.bfloat16, "max_grad_norm": 1.0, "fp8": True}
        step, found = stepbench.compile_step(model, optimizer, **options) if self.way == FP8 else plain, []
        for ids in self._batches():
            found.append(step({"input_ids": ids, "labels": ids}))
            schedule.step()
        if self.way == FP8 and not step.techniques["fp8"]["used"]:
            raise RuntimeError(step.explain())
        return torch.stack(found).tolist()


def loss_curves(seeds, pretrained, cache):
    """Return the losses of each way with each seed, from processes that all run at once."""
    remotes = {
        (way, seed): Remote("loss", way, pretrained, seed, kind=Finetune, cache=cache)
        for way in WAYS
        for seed in seeds
    }
    for remote in remotes.values():
        remote.start()
        remote.send("losses")
    curves = {key: remote.receive() for key, remote in remotes.items()}
    for remote in remotes.values():
        remote.stop()
    if None in curves.values():
        sys.exit("A run failed.")
    return curves


def loss(args):
    """Rounding is as good as random, so each way runs with many orders of the text."""
    seeds, curves = range(args.seeds), {}
    with tempfile.TemporaryDirectory() as cache:
        for first in seeds[::SEEDS_AT_ONCE]:
            curves |= loss_curves(seeds[first : first + SEEDS_AT_ONCE], args.pretrained, cache)

    def distances(way):
        return [
            1000 * (torch.tensor(curves[way, s]) - torch.tensor(curves[BF16, s])).abs().mean() for s in seeds
        ]

    def row(way):
        last = statistics.fmean(value for seed in seeds for value in curves[way, seed][-50:])
        name = "plain bf16" if way == BF16 else way
        found = distances(way)
        return [name, *(f"{pick(found):.2f}e-3" for pick in (statistics.fmean, min, max)), f"{last:.4f}"]

    table(
        ["way", "mean distance from bf16's losses", "least", "most", "mean of the last 50 losses"],
        map(row, WAYS),
    )
    targets = Targets()
    gaps = [float(ours - theirs) for ours, theirs in zip(distances(FP8), distances(TORCHAO), strict=True)]
    error = statistics.stdev(gaps) / len(gaps) ** 0.5
    print(f"\nOur distance minus torchao's: {statistics.fmean(gaps):+.2f}e-3, standard error {error:.2f}e-3")
    ours, theirs = (statistics.fmean(map(float, distances(way))) for way in (FP8, TORCHAO))
    targets.add("FP8's mean distance from bf16's losses, against torchao's", ours, "at most", theirs, "e-3")
    return targets.report()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["speed", "loss"])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", type=int, default=0, help="list so many of each step's slowest kernels")
    parser.add_argument("--pretrained", default=PRETRAINED, help="a causal language model's name or folder")
    parser.add_argument("--seeds", type=int, default=24, help="orders of the text, at least 2")
    args = parser.parse_args()
    return (speed if args.part == "speed" else loss)(args)


if __name__ == "__main__":
    sys.exit(main())
