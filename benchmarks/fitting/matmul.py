"""Fit the matmul model of `estimate` to public kernel times, and write coefficients/matmul.json.

    python benchmarks/fitting/matmul.py fit AICONFIGURATOR NEUSIGHT TRANSFORMER_SIZING TRACELENS [MEASURED...]
    python benchmarks/fitting/matmul.py measure OUT.csv

The four folders are checkouts of the repositories in SOURCES. `measure` times, on this machine's GPU, the
kernels that those lack. MEASURED is by default h100/matmul.csv. `fit` needs pandas, pyarrow and scipy.

Half of the (n, k) pairs are held out of each fit, and "errors" is for those. "borrowed" is the error on the
same kernels with coefficients that are borrowed from another GPU: that of a GPU with only a datasheet.
"""

import argparse
import ast
import functools
import itertools
import math
import re
import zlib
from pathlib import Path

import pandas as pd
from kernel_fits import AICONFIGURATOR, OWN, errors, fit, kernel_seconds, key_of, write

from stepbench.base.gpus import GPUS
from stepbench.simulator.time.fitted import nearest
from stepbench.simulator.time.gemm import ALIGNED, ITEMSIZES, Coefficients, family_of, modeled_seconds

SOURCES = {
    "bf16, fp8": "ai-dynamo/aiconfigurator 095f58a5 (Apache-2.0), "
    f"{AICONFIGURATOR}/*/gemm/{{sglang,trtllm}}/*/gemm_perf.parquet",
    "fp32": "sitar-lab/NeuSight 6945927d (MIT), scripts/asplos/data/dataset/test/{linear,bmm}.csv",
    "align2, align4 on a100": "jahatef/TransformerSizing 81d67396 (states no licence), "
    "results/vocab_{v,h}_sweep.out",
    "align2, align4 on h100": "AMD-AGI/TraceLens 171dd747 (MIT), tests/traces/h100/*/ops_unique_args.csv",
    "align2 on h100, large": "Frankaaay/FastWAM, docs/26-07-03: two times on an H200",
    "t4": "forums.developer.nvidia.com/t/about-gpu-peak-performance/264462: one rate",
    "v100, rtx-a6000": "mli/transformers-benchmarks 04df81d0, README.md: best rates, taken for 8192-cubed",
    "tf32": "no measurement but the RTX A6000's: bf16's terms, at the peak of TF32",
    "GPUs without an entry in errors or here": "borrowed, and scaled to their power limit",
}
# GPU, precision, alignment, m, n, k, TFLOP/s
PUBLISHED = [
    ("h200", "bf16", 2, 72000, 3072, 3072, 95.7),
    ("h200", "bf16", 2, 72000, 14336, 3072, 99.1),
    ("h100", "bf16", 4, 256, 30522, 512, 194),  # TraceLens's 141 rows, which ran in a tile of 256
    ("rtx-a6000", "tf32", ALIGNED, 8192, 8192, 8192, 60),
    ("t4", "fp16", ALIGNED, 4096, 4096, 4096, 24),
    ("v100-16gb", "fp16", ALIGNED, 8192, 8192, 8192, 95),
    ("v100-16gb", "fp32", ALIGNED, 8192, 8192, 8192, 14),
    ("rtx-a6000", "fp16", ALIGNED, 8192, 8192, 8192, 95),
]
WATTS = {"h100": 700, "h100-pcie": 350, "h100-nvl": 400, "h200": 700, "b200": 1000, "l40s": 350, "l4": 72}
WATTS |= {"a100-80gb": 400, "a100-40gb": 400, "a100-80gb-pcie": 300, "a100-40gb-pcie": 250, "t4": 70}
WATTS |= {"a10": 150, "a10g": 300, "a40": 300, "rtx-a6000": 300, "v100-16gb": 300, "v100-32gb": 300}
WATTS |= {"rtx-5090": 575, "rtx-4090": 450, "rtx-3090": 350}
SYSTEMS = {
    "a100_sxm": "a100-80gb",
    "l40s": "l40s",
    "h100_sxm": "h100",
    "h200_sxm": "h200",
    "b200_sxm": "b200",
}
COLUMNS = ["gpu", "precision", "alignment", "batch", "m", "n", "k", "seconds"]
START = {"rate": 0.8, "depth": 100, "edge": 100, "tail": 0.7, "bandwidth": 0.85, "overlap": 2, "fixed_us": 3}
BOUNDS = {
    "rate": (0.1, 2.5),
    "depth": (0, 1000),
    "edge": (16, 200),
    "tail": (0, 1),
    "bandwidth": (0.4, 1),
    "overlap": (1, 6),
    "fixed_us": (1, 80),
}
HIGHEST_RATE = 0.95  # of a GPU that its power limit does not hold back
SAMPLE = 700  # kernels in a fit
MANY = 200  # with fewer kernels, only the rate is fitted


def aiconfigurator(root):
    """Yield the tables of F.linear in bf16, and of TensorRT-LLM's FP8 linear layer.

    They were timed in CUDA graphs, with several weights in turn. vLLM's are left out: its weights are not
    random, which saves power and raises the clock.
    """
    for system, key in SYSTEMS.items():
        paths = [*root.glob(f"{AICONFIGURATOR}/{system}/gemm/[st]*/*/gemm_perf.parquet")]
        table = pd.concat(pd.read_parquet(path).assign(backend=path.parts[-3]) for path in sorted(paths))
        table = table.groupby(["gemm_dtype", "backend", "m", "n", "k"], as_index=False).latency.median()
        table = table[table.m >= 64].assign(gpu=key, alignment=ALIGNED, batch=1, seconds=table.latency / 1e3)
        bf16 = table[table.gemm_dtype == "bfloat16"].groupby(COLUMNS[:1] + COLUMNS[2:-1], as_index=False)
        yield bf16.seconds.mean().assign(precision="bf16")
        # The FP8 times include finding the input's scale and casting it: 5 bytes an element, and three
        # small kernels. Take that off, and keep the shapes where it is a small part.
        fp8 = table.query("gemm_dtype == 'fp8' and backend == 'trtllm' and n >= 16384 and seconds > 1e-4")
        casts = 8e-6 + 5 * fp8.m * fp8.k / (0.9e9 * GPUS[key].gb_per_s)
        yield fp8.assign(precision="fp8", seconds=fp8.seconds - casts)


def neusight(root):
    """Yield the tables of fp32 kernels. Their N is the dimension that is summed over."""
    for name in ("linear", "bmm"):
        table = pd.read_csv(root / f"scripts/asplos/data/dataset/test/{name}.csv")
        table = table.rename(columns={"B": "batch", "M": "m", "N": "k", "K": "n"})
        keys = table.Device.map(key_of)
        yield table.assign(gpu=keys, precision="fp32", alignment=ALIGNED, seconds=table.Latency / 1e3)


def transformer_sizing(root):
    """Return the misaligned fp16 kernels among an A100's sweeps of a vocabulary and of a hidden size."""
    text = "".join((root / f"results/vocab_{name}_sweep.out").read_text() for name in "vh")
    rows = []
    for *shape, tflops in re.findall(r"TFLOP/s\) for (\d+)x(\d+)x(\d+), b=1: ([\d.]+)", text):
        m, k, n = map(int, shape)
        alignment = math.gcd(2 * n, 2 * k, ALIGNED)
        rows.append(("a100-80gb", "fp16", alignment, 1, m, n, k, 2e-12 * m * n * k / float(tflops)))
    return pd.DataFrame(rows, columns=COLUMNS).query("alignment < @ALIGNED")


def tracelens(root):
    """Return the bf16 matmuls in profiles of five models' forward passes on an H100."""
    rows = []
    for path in sorted(root.glob("tests/traces/h100/*/ops_unique_args.csv")):
        for _, op in pd.read_csv(path).iterrows():
            if op["name"] in ("aten::mm", "aten::addmm", "aten::bmm") and "BFloat16" in op["Input type"]:
                left, right = ast.literal_eval(op["Input Dims"])[op["name"] == "aten::addmm" :][:2]
                (*batch, m, k), n = left, right[-1]
                alignment, seconds = math.gcd(2 * n, 2 * k, ALIGNED), op.total_direct_kernel_time_mean / 1e6
                rows.append(("h100", "bf16", alignment, math.prod(batch), m, n, k, seconds))
    return pd.DataFrame(rows, columns=COLUMNS)


def predict(terms, family, kernels):
    terms = Coefficients(**terms)
    shapes = kernels[["gpu", "m", "n", "k", "batch", "precision"]].to_numpy().tolist()
    return [modeled_seconds(terms, family, GPUS[key], *shape) for key, *shape in shapes]


def sampled(kernels):
    """Draw kernels as training has them: thin ones and those of many milliseconds are rare."""
    weights = kernels[["m", "n", "k"]].min(axis=1).clip(128, 512) / kernels.seconds.clip(lower=3e-3)
    return kernels.sample(min(SAMPLE, len(kernels) // 2), weights=weights, random_state=0, replace=True)


def borrowed(family, key, found):
    """Return the coefficients of the most similar GPU in `found`, with a rate for this one's power limit.

    Large matmuls run at that limit. If an SM's power goes with the square of its clock, FLOP/s go with
    sqrt(watts * SMs). Between generations of data-center chips, only the share of the peak carries over.
    """
    other = nearest(GPUS[key], found)
    gpu, lender, terms = GPUS[key], GPUS[other], found[other]
    is_new_chip = gpu.capability != lender.capability and gpu.capability in ((7, 0), (8, 0), (9, 0), (10, 0))
    if family.startswith("align") or is_new_chip:
        return terms
    scale = math.sqrt(WATTS[key] * gpu.multiprocessors / (WATTS[other] * lender.multiprocessors))
    peak = "fp32" if family == "fp32" else "fp16"
    rate = terms["rate"] * scale * getattr(lender.peaks, peak) / getattr(gpu.peaks, peak)
    return terms | {"rate": round(min(rate, HIGHEST_RATE), 3)}


def like_bf16(family, terms):
    """Return bf16's terms for another dtype. A step of the main loop has the same bytes in each."""
    return terms | {"depth": terms["depth"] * 2 / ITEMSIZES[family]}


def fit_family(family, kernels, bf16):
    """Return the coefficients for each GPU that has kernels, and the kernels that were held out."""
    found, held_out = {}, {}
    chips = kernels.gpu.replace("h200", "h100") if family.startswith("align") else kernels.gpu
    for key, own in sorted(kernels.groupby(chips), key=lambda group: -len(group[1])):
        start, free = START, ["rate"]
        if len(own) >= MANY:
            is_held = [zlib.crc32(f"{n} {k}".encode()) % 2 == 0 for n, k in zip(own.n, own.k, strict=True)]
            held_out[key], own = sampled(own[is_held]), sampled(own[[not held for held in is_held]])
        if family in ("bf16", "fp32"):
            start, free = (START, BOUNDS) if key in held_out else (borrowed(family, key, found), free)
        elif family in ("fp8", "tf32"):
            start = like_bf16(family, bf16[key])
        else:
            start = bf16[key] | {"edge": 128}
            free += ["depth"] if own.k.min() < 128 else []
        bounds = {name: BOUNDS[name] for name in free}
        found[key] = fit(functools.partial(predict, family=family, kernels=own), start, bounds, own.seconds)
    return found, held_out


def fit_all(args):
    profiled = tracelens(args.tracelens)
    published = [(*row[:3], 1, *row[3:6], 2e-12 * math.prod(row[3:6]) / row[6]) for row in PUBLISHED]
    tables = [*aiconfigurator(args.aiconfigurator), *neusight(args.neusight), transformer_sizing(args.sizing)]
    tables += [profiled.query("alignment == 2 and seconds > 2e-5"), *map(pd.read_csv, args.measured)]
    tables += [pd.DataFrame(published, columns=COLUMNS)]
    kernels = pd.concat([table[COLUMNS] for table in tables], ignore_index=True).dropna()
    kernels["family"] = list(map(family_of, map(GPUS.get, kernels.gpu), kernels.precision, kernels.alignment))
    result = {"sources": SOURCES | {path.name: "our own times" for path in args.measured}}
    result |= {"kernels": {}, "errors": {}, "borrowed": {}}
    for family in ("bf16", "fp32", "tf32", "fp8", "align4", "align2"):
        found, held_out = fit_family(family, kernels[kernels.family == family], result["kernels"].get("bf16"))
        result["errors"][family], result["borrowed"][family] = {}, {}
        for key, held in sorted(held_out.items()):
            others = {other: found[other] for other in held_out if other != key}
            for name, terms in (("errors", found[key]), ("borrowed", borrowed(family, key, others))):
                result[name][family][key] = errors(predict(terms, family, held), held.seconds)
        if family == "fp32":  # NeuSight's times include the launch
            found = {key: terms | {"fixed_us": START["fixed_us"]} for key, terms in found.items()}
        if family == "tf32":
            bf16 = result["kernels"]["bf16"]
            found = {key: like_bf16(family, bf16[key]) for key in GPUS if GPUS[key].peaks.tf32} | found
        elif not family.startswith("align"):
            keys = [key for key, gpu in GPUS.items() if family != "fp8" or gpu.peaks.fp8]
            found = {key: found.get(key) or borrowed(family, key, found) for key in keys}
        result["kernels"][family] = found
    h100 = result["kernels"]["bf16"]["h100"]
    long = sampled(kernels.query("gpu == 'h100' and family == 'bf16' and seconds > 3e-3 and k >= 1024"))
    aligned = profiled.query("alignment == @ALIGNED and m >= 64")
    for name, some in (
        ("within models", aligned),
        ("over 3 ms, when the power limit lowers the clock", long),
    ):
        result[f"errors on h100 {name}"] = errors(predict(h100, "bf16", some), some.seconds)
    write("matmul", result)


def measure(args):
    """Time the three matmuls of linear layers and of eager attention, with aligned and misaligned rows.

    TF32's terms are those of the forward pass, whose operands have the layout that is quickest.
    """
    import torch

    key = key_of(torch.cuda.get_device_name()) if args.device == "cuda" else "cpu"
    if key is None:
        raise SystemExit(f"{torch.cuda.get_device_name()} is not in the table of GPUs.")
    linear = [(1, m, n, k) for m in (512, 4096) for n, k in ((16, 4096), (3072, 768), (4096, 4096))]
    shapes = [
        *linear,
        (1, 4096, 50257, 768),
        (1, 4096, 30522, 768),
        (96, 1024, 1024, 64),
        (192, 197, 197, 64),
        (4096, 49, 49, 32),
        (1024, 77, 77, 64),
        *((1, 4096, size, 1024) for size in (8, 60, 1001, 1002, 1004, 32001, 32002, 32004)),
        *((1, 32768, n, k) for n, k in ((384, 96), (1536, 384), (16, 2048))),
    ]
    rows = []
    for (batch, m, n, k), precision in itertools.product(shapes, ("fp16", "tf32")):
        if args.device == "cpu":
            batch, m, n, k = (size % 32 + 8 for size in (batch, m, n, k))
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        options = {"device": args.device, "dtype": torch.float16 if precision == "fp16" else torch.float32}
        x, weight, grad = (
            torch.randn(batch, *size, **options).squeeze(0) for size in ((m, k), (n, k), (m, n))
        )
        alignment = math.gcd(ITEMSIZES[precision] * math.gcd(n, k), ALIGNED)
        passes = (x, weight.mT), (grad, weight), (grad.mT, x)
        for left, right in passes[:1] if (precision, alignment) == ("tf32", ALIGNED) else passes:
            seconds = kernel_seconds(lambda left=left, right=right: left @ right, args.device)
            rows.append((key, precision, alignment, batch, left.shape[-2], *right.shape[:-3:-1], seconds))
    pd.DataFrame(rows, columns=COLUMNS).to_csv(args.out, index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    fitting, measuring = modes.add_parser("fit"), modes.add_parser("measure")
    for source in ("aiconfigurator", "neusight", "sizing", "tracelens"):
        fitting.add_argument(source, type=Path)
    fitting.add_argument("measured", type=Path, nargs="*", default=[OWN / "matmul.csv"])
    fitting.set_defaults(run=fit_all)
    measuring.add_argument("out", type=Path)
    measuring.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the code"
    )
    measuring.set_defaults(run=measure)
    arguments = parser.parse_args()
    arguments.run(arguments)
