"""Fit the attention model of `estimate` to public kernel times, and write coefficients/attention.json.

    python benchmarks/fitting/attention.py fit AICONFIGURATOR CUDNN_FRONTEND TRACELENS [MEASURED...]
    python benchmarks/fitting/attention.py measure OUT.csv

The three folders are checkouts of the repositories in SOURCES, cuDNN's with its history. Fit matmuls first,
since rates here are shares of theirs. `measure` times SDPA's kernels on this machine's GPU, with the short
sequences, dropout and masks that the public tables lack. `fit` needs pandas, pyarrow and scipy.

"errors" is from cross-validation: each half of the sequence lengths is predicted by a fit to the other.
"""

import argparse
import ast
import functools
import io
import itertools
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from kernel_fits import AICONFIGURATOR, OWN, errors, fit, kernel_seconds, key_of, write

from stepbench.base.gpus import GPUS
from stepbench.simulator.time.attention import Coefficients, Shape, modeled_seconds
from stepbench.simulator.time.fitted import nearest

SOURCES = {
    "forward passes": f"ai-dynamo/aiconfigurator 095f58a5 (Apache-2.0), {AICONFIGURATOR}/*/*attention. Its "
    "FlashAttention 3 and 4 stand in for cuDNN at short lengths",
    "h200, b200": "NVIDIA/cudnn-frontend de355c70, 0b1577c8 and df73764a (MIT), benchmark/",
    "flash on a100 and h100, efficient": "Dao-AILab/flash-attention 0251105a (BSD-3-Clause), "
    "assets/flash2_*_fwd_bwd_benchmark.png",
    "efficient backward": "NVIDIA/cutlass, pull request 992",
    "fp32": "facebookresearch/xformers, pull request 587",
    "flex": "pytorch/pytorch, pull request 137036: one shape on an RTX A6000",
    "where dropout starts": "Dao-AILab/flash-attention, pull request 2439: another kernel, on a GB10",
    "errors within models": "AMD-AGI/TraceLens 171dd747 (MIT), tests/traces/h100/*/ops_unique_args.csv",
}
PASSES = ("forward", "backward")
MATMULS = {"forward": 2, "backward": 5, "both": 7}
START = {"rate": 0.7, "softmax": 16, "traffic": 1, "fixed_us": 6}
BOUNDS = {"rate": (0.1, 1.5), "softmax": (0, 128), "traffic": (0, 4)}
BACKWARD_FIXED_US = 12  # it has three kernels, and no table has calls short enough to show their cost
SAME_CHIP = {"h200": "h100"}

# TFLOP/s of both passes at 512 to 16,384 tokens, by (head dim, causal), with 16,384 tokens of width 2,048.
CHARTS = {
    ("flash", "h100"): {
        (64, False): (215, 254, 274, 288, 294, 296),
        (128, False): (248, 294, 320, 326, 335, 338),
        (64, True): (141, 192, 232, 257, 273, 284),
        (128, True): (163, 221, 265, 294, 308, 328),
    },
    ("flash", "a100-80gb"): {
        (64, False): (132, 153, 162, 171, 175, 176),
        (128, False): (None, 173, 187, 196, 201, 203),
        (64, True): (88, 119, 140, 156, 165, 171),
        (128, True): (99, 133, 155, 173, 182, 189),
    },
    ("efficient", "a100-80gb"): {
        (64, False): (68, 73, 76, 77, 75, 75),
        (128, False): (83, 91, 95, 96, 97, 98),
        (64, True): (51, 60, 66, 68, 69, 67),
        (128, True): (58, 72, 82, 87, 91, 92),
    },
}
EFFICIENT_BACKWARD_US = {(16, 2048): 1254.9, (16, 4096): 4016.8, (8, 8192): 7835.5, (16, 8192): 15580.3}
FP32_TO_FP16 = {"forward": (4836 / 1472, 5843 / 1679, 13158 / 3090, 27171 / 7032), "backward": (2363 / 718,)}
FLEX_TO_FLASH = {"forward": 1655.8 / 1816.6, "backward": 7561.2 / 6655.0}
# (matmuls, TFLOP/s with dropout, its overhead) at head dim 64 without a mask, on 48 SMs.
DROPOUT = (2, 62.4, 0.245), (2, 67.6, 0.219), (5, 49.9, 0.090), (5, 53.7, 0.089)


class Timed(NamedTuple):
    kernel: str
    gpu: str
    passes: str  # forward, backward or both
    shape: Shape
    seconds: float
    weight: float = 1


def square(heads, tokens, head_dim, is_causal=False, window=None):
    hidden = max(tokens - window, 0) ** 2 / tokens**2 if window else 0
    return Shape(int(heads), int(tokens), int(tokens), head_dim, (1 - hidden) / (2 if is_causal else 1))


def at_rate(kernel, key, passes, shape, tflops):
    flops = 2 * MATMULS[passes] * shape.heads * shape.queries * shape.keys * shape.visible * shape.head_dim
    return Timed(kernel, key, passes, shape, flops / tflops / 1e12)


def published():
    for (kernel, key), chart in CHARTS.items():
        for (head_dim, is_causal), rates in chart.items():
            for tokens, tflops in zip((2**power for power in range(9, 15)), rates, strict=True):
                shape = square(16384 // tokens * 2048 // head_dim, tokens, head_dim, is_causal)
                yield from [at_rate(kernel, key, "both", shape, tflops)] if tflops else []
    for (heads, tokens), microseconds in EFFICIENT_BACKWARD_US.items():
        yield Timed("efficient", "a100-80gb", "backward", square(heads, tokens, 128), microseconds / 1e6)


def aiconfigurator(root):
    """Yield forward passes. The causal tables also write a KV cache, so only their long sequences count."""
    for kernel, key, path, shortest in (
        ("cudnn", "h100", "h100_sxm/encoder_attention/sglang/0.5.14", 64),
        ("cudnn", "b200", "b200_sxm/encoder_attention/vllm/0.24.0", 64),
        ("flash", "l40s", "l40s/encoder_attention/vllm/0.24.0", 64),
        ("flash", "a100-80gb", "a100_sxm/attention/sglang/0.5.10", 8192),
    ):
        is_causal = "encoder" not in path
        name = "context" if is_causal else "encoder"
        table = pd.read_parquet(root / AICONFIGURATOR / path / f"{name}_attention_perf.parquet")
        table = table[table.isl.between(shortest, 16384) & (table.batch_size * table.num_heads >= 16)]
        for row in table[table.latency < 30].sample(200, random_state=0).itertuples():
            shape = square(row.batch_size * row.num_heads, row.isl, row.head_dim, is_causal)
            yield Timed(kernel, key, "forward", shape, row.latency / 1e3, 0.4)


def cudnn_frontend(root):
    def table(commit, path):
        return pd.read_csv(
            io.BytesIO(subprocess.check_output(["git", "-C", root, "show", f"{commit}:{path}"]))
        )

    for _, row in table("de355c70", "benchmark/benchmark_results.csv").iterrows():
        shape = square(row.Batch * row.Heads, row["Sequence length"], row["Head dim"], row.Causal)
        for kernel, name in (("flash", "Pytorch"), ("cudnn", "cuDNN BF16")):
            for passes, column in zip(PASSES, ("FWD", "BWD"), strict=True):
                yield at_rate(kernel, "h200", passes, shape, row[f"{name} {column} (TFLOPs/s)"])
    folder = "benchmark/sdpa_benchmark_training"
    for name in ("llama3.1_20260227_034703", "gpt_oss_20260227_034819", "dsv3_20260227_034744"):
        rows = table("df73764a", f"{folder}/results/h200_919_only_cudnn/{name}.csv")
        for row in rows.query("success and data_type == 'bfloat16' and not deterministic_bwd").itertuples():
            head_dim, window = (row.head_dim_qk + row.head_dim_vo) / 2, np.nan_to_num(row.sliding_window_size)
            heads, is_causal = row.batch_size * row.num_q_heads, row.attn_mask != "no_mask"
            shape = square(heads, row.q_seqlen, head_dim, is_causal, window)
            for passes, ms in zip(PASSES, (row.fwd_time_ms, row.bwd_time_ms), strict=True):
                yield Timed("cudnn", "h200", passes, shape, ms / 1e3)
    rows = table("0b1577c8", f"{folder}/artifacts/sdpa_bf16_benchmark_results_NVIDIA_B200.csv")
    for row in rows.query("2048 <= q_seqlen <= 32768").itertuples():  # shorter ones wait for the host
        if kernel := {"pyt_cudnn": "cudnn", "pyt_flash_attention": "flash"}.get(row.backend):
            shape = square(row.batch_size * row.num_q_heads, row.q_seqlen, row.head_dim, row.is_causal)
            for passes, ms in zip(PASSES, (row.forward_time, row.backward_time), strict=True):
                yield Timed(kernel, "b200", passes, shape, ms / 1e3)


def tracelens(root):
    """Yield the forward passes of PyTorch's flash kernel in profiles of models, which no fit takes in."""
    for path in sorted(root.glob("tests/traces/h100/*/ops_unique_args.csv")):
        for _, op in pd.read_csv(path).query("name == 'aten::_flash_attention_forward'").iterrows():
            (batch, queries, heads, head_dim), key = ast.literal_eval(op["Input Dims"])[:2]
            is_causal = ast.literal_eval(op["Concrete Inputs"])[8] == "True"
            shape = Shape(batch * heads, queries, key[1], head_dim, 0.5 if is_causal else 1)
            yield Timed("flash", "h100", "forward", shape, op.total_direct_kernel_time_mean / 1e6)


def measured(path):
    for kernel, key, passes, *shape, seconds in pd.read_csv(path).to_numpy().tolist():
        yield Timed(kernel, key, passes, Shape(*shape), seconds)


def predict(rows, terms, slowdown=None, picoseconds=None):
    """Return each row's time. `terms` and `slowdown` have an entry for each pass."""
    slowdown, picoseconds = slowdown or dict.fromkeys(PASSES, 1), picoseconds or {"dropout": 0, "bias": 0}

    def seconds(row, name):
        own = Coefficients(**terms[name])
        return modeled_seconds(own, GPUS[row.gpu], name == "backward", row.shape, slowdown[name], picoseconds)

    return [sum(seconds(row, name) for name in PASSES if row.passes in (name, "both")) for row in rows]


def fit_rows(rows, predict_terms, start, bounds):
    seconds, weights = np.array([(row.seconds, row.weight) for row in rows]).T
    return fit(predict_terms, start, bounds, seconds, weights)


def fit_kernel(rows, start):
    """Fit both passes at once, since some rows give only their sum. What no row shows stays as in `start`."""

    def nested(flat):
        return {name: {term: flat[name, term] for term in START} for name in PASSES}

    bounds = {}
    for name in PASSES:
        if shown := [row for row in rows if row.passes in (name, "both")]:
            bounds |= {(name, term): BOUNDS[term] for term in BOUNDS}
            if len({row.shape.head_dim for row in shown}) == 1:
                del bounds[name, "softmax"]
            if min(row.seconds for row in shown) < 2e-5:
                bounds[name, "fixed_us"] = (1, 20)
    flat = {(name, term): start[name][term] for name in PASSES for term in START}
    return nested(fit_rows(rows, lambda terms: predict(rows, nested(terms)), flat, bounds))


def cross_validated(rows, start):
    lengths = sorted({row.shape.queries for row in rows})
    halves = [[row for row in rows if row.shape.queries in lengths[half::2]] for half in (0, 1)]
    predicted = predict(halves[0], fit_kernel(halves[1], start)) + predict(
        halves[1], fit_kernel(halves[0], start)
    )
    return errors(predicted, [row.seconds for row in halves[0] + halves[1]])


def fit_all(args):
    rows = [*published(), *aiconfigurator(args.aiconfigurator), *cudnn_frontend(args.cudnn)]
    rows += itertools.chain(*map(measured, args.measured))
    plain = [row for row in rows if not (row.shape.has_dropout or row.shape.has_bias)]
    kernels, held_out = {"flash": {}, "cudnn": {}}, {"flash": {}, "cudnn": {}}
    for kernel, found in kernels.items():
        chips = {SAME_CHIP.get(row.gpu, row.gpu) for row in plain if row.kernel == kernel}
        for key in sorted(chips, key=list(GPUS).index):
            own = [row for row in plain if (row.kernel, SAME_CHIP.get(row.gpu, row.gpu)) == (kernel, key)]
            start = {"forward": START, "backward": START | {"fixed_us": BACKWARD_FIXED_US}}
            start = found[nearest(GPUS[key], found)] if found else start
            found[key], held_out[kernel][key] = fit_kernel(own, start), cross_validated(own, start)

    def with_fits(some, times, picoseconds=None):
        for row in some:
            table = kernels.get(row.kernel, kernels["flash"])
            terms = table[nearest(GPUS[row.gpu], table)]
            yield from predict([row], terms, times.get(row.kernel), picoseconds)

    def multiple(kernel, start):
        own, bounds = [row for row in plain if row.kernel == kernel], dict.fromkeys(PASSES, (0.5, 20))
        return (
            fit_rows(own, lambda terms: [*with_fits(own, {kernel: terms})], start, bounds) if own else start
        )

    times = {"efficient": multiple("efficient", dict.fromkeys(PASSES, 2))}
    fp32 = {
        name: round(times["efficient"][name] * statistics.median(FP32_TO_FP16[name]), 2) for name in PASSES
    }
    times |= {
        "fp32": multiple("fp32", fp32),
        "flex": {name: round(FLEX_TO_FLASH[name], 2) for name in PASSES},
    }
    costs = (48 * 2 * matmuls * 64 / tflops * extra / (1 + extra) for matmuls, tflops, extra in DROPOUT)
    picoseconds = dict.fromkeys(("dropout", "bias"), round(statistics.mean(costs)))
    if others := [row for row in rows if row.shape.has_dropout or row.shape.has_bias]:
        bounds = dict.fromkeys(picoseconds, (0, 500))
        picoseconds = fit_rows(others, lambda terms: [*with_fits(others, times, terms)], picoseconds, bounds)
    profiled = [*tracelens(args.tracelens)]
    result = {"sources": SOURCES | {path.name: "our own times" for path in args.measured}, "kernels": kernels}
    result |= {"times flash": times, "picoseconds a score": picoseconds, "errors": held_out}
    result["errors within models on h100"] = errors(
        [*with_fits(profiled, times)], [r.seconds for r in profiled]
    )
    write("attention", result)


def measure(args):
    """Time both passes of each of SDPA's kernels that this GPU has."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    key = key_of(torch.cuda.get_device_name()) if args.device == "cuda" else "cpu"
    if key is None:
        raise SystemExit(f"{torch.cuda.get_device_name()} is not in the table of GPUs.")
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    backends |= dict.fromkeys(("efficient", "fp32"), SDPBackend.EFFICIENT_ATTENTION)
    sizes = (2, 128, 64), (32, 197, 64), (16, 512, 64), (4, 2048, 64), (4, 512, 128), (2, 4096, 128)
    rows = []
    for kernel, size, option in itertools.product(backends, sizes, ("plain", "causal", "dropout", "bias")):
        batch, tokens, head_dim = size if args.device == "cuda" else (1, size[1] // 64, 8)
        like = {"device": args.device, "dtype": torch.float32 if kernel == "fp32" else torch.float16}
        inputs = [torch.randn(batch, 16, tokens, head_dim, **like, requires_grad=True) for _ in range(3)]
        mask = torch.zeros(batch, 1, tokens, tokens, **like) if option == "bias" else None
        arguments = (*inputs, mask, 0.1 if option == "dropout" else 0.0, option == "causal")
        with sdpa_kernel(backends[kernel]):
            try:
                output = scaled_dot_product_attention(*arguments)
            except RuntimeError:
                print(f"The {kernel} kernel cannot run {option} attention of {size}.")
                continue
            grad = torch.randn_like(output)
            calls = {
                "forward": functools.partial(scaled_dot_product_attention, *arguments),
                "backward": functools.partial(torch.autograd.grad, output, inputs, grad, retain_graph=True),
            }
            shape = square(batch * 16, tokens, head_dim, option == "causal")
            shape = shape._replace(has_dropout=option == "dropout", has_bias=option == "bias")
            rows += [(kernel, key, name, *shape, kernel_seconds(calls[name], args.device)) for name in PASSES]
    pd.DataFrame(rows, columns=["kernel", "gpu", "passes", *Shape._fields, "seconds"]).to_csv(
        args.out, index=False
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    fitting, measuring = modes.add_parser("fit"), modes.add_parser("measure")
    for source in ("aiconfigurator", "cudnn", "tracelens"):
        fitting.add_argument(source, type=Path)
    fitting.add_argument("measured", type=Path, nargs="*", default=[OWN / "attention.csv"])
    fitting.set_defaults(run=fit_all)
    measuring.add_argument("out", type=Path)
    measuring.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the code"
    )
    measuring.set_defaults(run=measure)
    arguments = parser.parse_args()
    arguments.run(arguments)
