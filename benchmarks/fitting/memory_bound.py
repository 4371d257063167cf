"""Fit simulator/time/coefficients/memory_bound.json: kernels without matmuls.

python benchmarks/fitting/memory_bound.py fit TRACELENS NEUSIGHT
python benchmarks/fitting/memory_bound.py measure FILE     on an H100: time the calls of probes.py

TRACELENS and NEUSIGHT are checkouts of the repositories in SOURCES. `fit` also reads h100/memory_bound.json,
which `measure` wrote.
"""

import argparse
import ast
import csv
import json
import re
from collections import Counter
from pathlib import Path

import kernel_fits
import numpy as np
import pandas as pd
import probes
import scipy.optimize
import torch

from stepbench.base.gpus import GPUS, target
from stepbench.simulator.context import simulate_gpu
from stepbench.simulator.time.launches import Launch, launches
from stepbench.simulator.time.memory_bound import TERMS, launch_seconds
from stepbench.simulator.time.records import Operand, OpRecord

SOURCES = {
    "kernels": "AMD-AGI/TraceLens 171dd747 (MIT), tests/traces/h100/*/ops_unique_args.csv",
    "each type of kernel": "our H100 times in benchmarks/fitting/h100/memory_bound.json",
    "foreach, optimizer": "our H100 times of fp32 AdamW alone, and the bf16 update of h100-steps.jsonl:14",
    "bandwidth of the h100": "our measurement of a large copy",
    "other bandwidths": "sitar-lab/NeuSight 6945927d (MIT), scripts/asplos/data/dataset/test/elem.csv",
}
H100_COPY_GB_PER_S = 3020
H100 = GPUS["h100"]
# Where a fit starts: (fixed µs, cycles, a block's cycles).
START = {
    "vectorized": (1.5, 0.2),
    "transcendental": (1.5, 0.4),
    "casting": (1.5, 0.8),
    "strided": (1.5, 0.8),
    "strided-casting": (1.5, 1.0),
    "transposing": (1.5, 2.0),
    "random": (2.0, 0.6),
    "row-reduction": (2.5, 0.4, 20),
    "column-reduction": (6.0, 0.5, 30),
    "cat": (2.0, 0.5),
    "strided-cat": (2.0, 1.1),
    "gather": (2.5, 1.5),
    "row-gather": (1.5, 0.2, 100),
    "scatter": (3.0, 2.0),
    "sorted-scatter": (3.0, 1.0),
    "embedding-backward": (3.0, 2.0),
    "sort": (10.0, 10.0),
    "short-softmax": (2.0, 0.7, 20),
    "long-softmax": (3.0, 1.4),
    "layer-norm": (2.5, 0.7, 200),
    "layer-norm-backward": (2.5, 0.7, 200),
    "layer-norm-weights": (2.5, 0.3),
    "group-norm": (3.0, 0.8, 100),
    "channels-last-norm": (3.0, 0.8),
    "batch-norm": (3.0, 0.5),
    "batch-norm-apply": (3.0, 0.5, 100),
    "batch-norm-backward": (3.0, 1.0),
    "cudnn-batch-norm": (3.0, 0.5),
    "cudnn-batch-norm-backward": (3.0, 1.0),
    "pool": (2.0, 1.0),
    "max-pool-backward": (2.0, 3.0),
    "mean-pool-backward": (2.0, 3.0),
    "one-block": (3.0, 4000.0),
    "foreach": (5.0, 0.2),
    "optimizer": (5.0, 1.6),
    "8-bit-optimizer": (3.0, 8.0),
}
DTYPES = {"c10::BFloat16": torch.bfloat16, "c10::Half": torch.half, "float": torch.float, "bool": torch.bool}
ELEMENTWISE = "add|mul|div|sub|pow|neg|gelu|silu|sigmoid|tanh|rsqrt|clamp|copy_|fill_"


def dense(shape, dtype, like=None):
    """An operand whose dimensions lie in the order of `like`'s, as an elementwise operator's result does."""
    source = (
        torch.empty_strided(shape, like.stride, device="meta") if like else torch.empty(shape, device="meta")
    )
    return Operand(tuple(shape), torch.empty_like(source).stride(), dtype, 0)


def traced_op(line):
    """The OpRecord for a line of TraceLens's table of operators, or None for one that is not fitted on."""
    name = line["name"].removeprefix("aten::")
    columns = [ast.literal_eval(line[key] or "()") for key in ("Input Dims", "Input Strides", "Input type")]
    reads = [
        Operand(dims, strides, DTYPES[t], 0)
        for dims, strides, t in zip(*columns, strict=False)
        if t in DTYPES and dims
    ]
    if not reads or "double" in line["Input type"].replace("'double', 'Scalar'", "").replace(
        "', 'double')", ""
    ):
        return None
    first, arguments = reads[0], {"dim": -1, "normalized_shape": reads[0].shape[-1:]}
    if re.fullmatch(f"({ELEMENTWISE})_?", name) and "Memcpy" not in line["kernel_details_summary"]:
        shape = torch.broadcast_shapes(*(operand.shape for operand in reads))
        widest = max((operand.dtype for operand in reads), key=lambda dtype: dtype.itemsize)
        like = next((operand for operand in reads if operand.shape == shape), None)
        result = first if name.endswith("_") else dense(shape, widest, like)
        reads = reads[name in ("copy_", "fill_") :]
    elif name in ("native_layer_norm", "_softmax"):
        result = dense(first.shape, first.dtype)
    elif name == "mean" and "[-1]" in line["Concrete Inputs"]:
        result = dense(first.shape[:-1], first.dtype)
    else:
        return None
    return OpRecord(name, "kernel", arguments, tuple(reads), (result,))


def traced_cat(line):
    """The launch for a line with a concatenation. The table lacks the dtype, but the kernel's name has it."""
    if size := re.search(r"CatArrayBatchedCopy<[^,]*OpaqueType<([24])u>", line["kernel_details_summary"]):
        elements = sum(int(np.prod(shape)) for shape in ast.literal_eval(line["Input Dims"])[0])
        return [Launch("strided-cat", elements, 2 * elements * int(size[1]))]
    return None


def tracelens_samples(root):
    csv.field_size_limit(2**30)
    for path in sorted(root.glob("tests/traces/h100/*/ops_unique_args.csv")):
        for line in csv.DictReader(path.open(encoding="utf-8")):
            kernels = traced_cat(line) or ((op := traced_op(line)) and launches(op))
            if kernels:
                yield kernels, float(line["total_direct_kernel_time_median"]) * 1e-6


def optimizer_samples():
    """AdamW's step alone. Foreach AdamW moves 80 bytes a parameter in eight passes."""
    for parameters, fused, fused_ms, foreach, foreach_ms in [
        (109.5e6, 8, 1.13, 48, 3.26),
        (774e6, 40, 8.05, 304, 22.75),
    ]:
        yield [Launch("optimizer", parameters, 28 * parameters, fused)], fused_ms / 1000
        yield [Launch("foreach", 8 * parameters, 80 * parameters, foreach)], foreach_ms / 1000
    yield [Launch("optimizer", 6738e6, 14 * 6738e6, 322)], 42.73 / 1000


def fit_kernels(samples):
    """Return the L2 hit rate, and the terms by kernel. Long kernels count more, as in a step."""
    start = np.log([0.3, *(value for terms in START.values() for value in terms)])
    seconds = np.array([seconds for _, seconds in samples])
    weights = np.clip(seconds / 30e-6, 0.1, 1) ** 0.5

    def unpack(logs):
        hit_rate, *values = np.exp(logs).tolist()
        values = iter(values)
        return hit_rate, {name: [next(values) for _ in terms] for name, terms in START.items()}

    def residuals(logs):
        errors = weights * np.log(predicted(samples, *unpack(logs)) / seconds)
        return np.concatenate([errors, 0.03 * (logs - start)])

    return unpack(scipy.optimize.least_squares(residuals, start, loss="soft_l1", f_scale=0.05).x)


def predicted(samples, hit_rate, kernels):
    return [
        sum(launch_seconds(launch, H100, hit_rate, *kernels[launch.kernel]) for launch in launched)
        for launched, _ in samples
    ]


def bandwidth_shares(neusight):
    table = pd.read_csv(neusight / "scripts/asplos/data/dataset/test/elem.csv").query("OPName == 'add'")
    rates = (12 * table.B * table.H / table.Latency / 1e6).groupby(table.Device).median()
    rates = rates.rename({"Tesla V100-PCIE-32GB": GPUS["v100-32gb"].name})  # which has the same memory
    return {key: rates[gpu.name] / gpu.gb_per_s for key, gpu in GPUS.items() if gpu.name in rates}


def fit(args):
    own = json.loads((kernel_fits.OWN / "memory_bound.json").read_text())["seconds"]
    samples = [*tracelens_samples(args.tracelens), *optimizer_samples(), *own_samples(own)]
    held_out = samples[::2]
    errors = kernel_fits.errors(predicted(held_out, *fit_kernels(samples[1::2])), [s for _, s in held_out])
    hit_rate, kernels = fit_kernels(samples)
    counts = Counter(name for launched, _ in samples for name in {launch.kernel for launch in launched})
    shares = {"h100": H100_COPY_GB_PER_S / H100.gb_per_s, **bandwidth_shares(args.neusight)}
    contents = {
        "sources": SOURCES,
        "share_of_bandwidth": {key: round(float(value), 3) for key, value in shares.items()},
        "l2_hit_rate": round(hit_rate, 3),
        "kernels": {
            name: {term: round(value, 3) for term, value in zip(TERMS, [*terms, 0], strict=False)}
            | {"samples": counts[name]}
            for name, terms in kernels.items()
        },
        "errors on half of the samples, fitted on the other half": errors,
    }
    kernel_fits.write("memory_bound", contents)


def own_samples(measured):
    """Simulate the calls that `measure` has timed, for their kernels."""
    for case, seconds in measured:
        with simulate_gpu(target("h100", None)) as gpu, gpu.simulator.op_trace.recording() as phases:
            calls = probes.calls(case, "cuda")
            gpu.simulator.op_trace.end_phase("inputs")
            for name in seconds:
                calls[name]()
                gpu.simulator.op_trace.end_phase(name)
            del calls
        for name, ops, _ in phases[1:]:
            yield [launch for op in ops if op.kind == "kernel" for launch in launches(op)], seconds[name]


def measure(args):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    measured = [
        (case, {name: kernel_fits.kernel_seconds(call, device) for name, call in calls.items()})
        for case in probes.cases(is_tiny=device == "cpu")
        for calls in [probes.calls(case, device)]
    ]
    name = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    args.file.write_text(json.dumps({"gpu": name, "torch": torch.__version__, "seconds": measured}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    (fitting := modes.add_parser("fit")).set_defaults(run=fit)
    for argument in ("tracelens", "neusight"):
        fitting.add_argument(argument, type=Path)
    (measuring := modes.add_parser("measure")).set_defaults(run=measure)
    measuring.add_argument("file", type=Path)
    arguments = parser.parse_args()
    arguments.run(arguments)
