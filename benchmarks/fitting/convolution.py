"""Fit simulator/time/coefficients/convolution.json.

python benchmarks/fitting/convolution.py fit CHECKOUTS [--own FILE ...]
python benchmarks/fitting/convolution.py measure FILE    on a GPU: the times and workspaces of a spread of
                                                         convolutions, beside our predictions, for --own

CHECKOUTS is a folder with a checkout of each repository in SOURCES, by its name. `fit` needs openpyxl, and it
runs the files of KernelBench's problems to learn their shapes. Fit matmuls and memory-bound kernels first.
"""

import argparse
import ast
import csv
import json
import runpy
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import kernel_fits
import pandas as pd
import timm
import torch

from stepbench.base.gpus import GPUS, target
from stepbench.base.numbers import round_up
from stepbench.simulator import convolutions
from stepbench.simulator.context import simulate_gpu
from stepbench.simulator.convolutions import Convolution
from stepbench.simulator.memory.workspace import convolution_workspace
from stepbench.simulator.time import convolution, fitted, kernels

SOURCES = {
    "TraceLens": "AMD-AGI/TraceLens 171dd747 (MIT), tests/traces/h100: bf16, forward",
    "KernelBench": "ScalingIntelligence/KernelBench 423217d9 (MIT), results/timing: H100s, tf32, forward",
    "DeepBench": "baidu-research/DeepBench da81ba78 (Apache-2.0), results/train: V100 and T4, all passes",
    "NeuSight": "sitar-lab/NeuSight 6945927d (MIT), scripts/asplos/data/dataset/train: fp32, forward",
    "pytorch-image-models": "huggingface/pytorch-image-models aa4b5850 (Apache-2.0), results: fp16 steps",
}
# No public kernel times cover depthwise and grouped convolutions in training, or RTX cards. Whole steps of
# these stand in. None is of a family that benchmarks/published/timm_steps.py holds out.
MODELS = """efficientnet_b0 mobilenetv2_100 mnasnet_100 efficientnetv2_rw_s mixnet_m hardcorenas_a
convnext_tiny convmixer_768_32 xception41 dla34 dla60x_c resnest26d gcresnext26ts repvgg_a2 resnetv2_50
vgg11_bn vgg16"""
TIMM_TABLES = {
    "train-amp-nchw-pt112-cu113-rtx3090": "rtx-3090",
    "train-amp-nhwc-pt112-cu113-rtx3090": "rtx-3090",
    "infer-amp-nchw-pt240-cu124-rtx3090": "rtx-3090",
    "infer-amp-nhwc-pt240-cu124-rtx3090": "rtx-3090",
    "infer-amp-nchw-pt240-cu124-rtx4090": "rtx-4090",
    "infer-amp-nhwc-pt240-cu124-rtx4090": "rtx-4090",
    "infer-amp-nchw-pt291-cu130-5090": "rtx-5090",
}
# For each term: where the fit starts, its bounds, and what it means.
TERMS = {
    "tensor_cores_slowdown": (1.2, 0.7, 3, "an implicit GEMM's main loop, relative to cuBLAS's"),
    "fp32_slowdown": (1.2, 0.7, 3, "the same without tensor cores"),
    "tensor_cores_dgrad": (1.1, 0.8, 2, "a further factor for this pass"),
    "tensor_cores_wgrad": (1.1, 0.8, 2, "likewise"),
    "fp32_dgrad": (1.1, 0.8, 2, "likewise"),
    "fp32_wgrad": (1.1, 0.8, 3, "likewise"),
    "strided_dgrad": (1.3, 1, 4, "a further factor for dgrad with a stride"),
    "dgrad_3d": (2, 1, 8, "and for dgrad in three dimensions"),
    "grouped": (1.3, 1, 4, "a further factor with groups"),
    "copy_us": (2, 1, 5, "the fixed time of a transpose or a depthwise kernel"),
    "l2_hit_rate": (0.4, 0, 0.9, "the share of such a kernel's bytes that are in the L2 cache, if all fit"),
    "copy_cycles": (0.5, 0.1, 2, "an SM's cycles for each element that cuDNN transposes"),
    "copy_of_few": (2, 1, 8, "a factor on those where at least half of the copy is padding"),
    "winograd_matmul": (1.2, 0.7, 3, "Winograd's matmuls, relative to cuBLAS's"),
    "winograd_copy": (1.2, 0.3, 3, "its transforms, relative to streaming their bytes"),
    "native_cycles": (2, 0.1, 5, "PyTorch's depthwise kernel: an SM's cycles for each element"),
    "native_per_tap": (0.1, 0.02, 0.5, "and for each tap of each element"),
    "native_dgrad": (1.3, 1, 3, "a factor for this pass"),
    "native_wgrad": (2, 1, 6, "likewise"),
    "cudnn_cycles": (0.3, 0.01, 3, "the same four for cuDNN's depthwise kernels"),
    "cudnn_per_tap": (0.03, 0.008, 0.3, ""),
    "cudnn_dgrad": (1.3, 1, 3, ""),
    "cudnn_wgrad": (2, 1, 8, ""),
    "channels_last_cycles": (0.3, 0.01, 3, "the same four for its channels-last ones"),
    "channels_last_per_tap": (0.03, 0.008, 0.3, ""),
    "channels_last_dgrad": (1.3, 1, 3, ""),
    "channels_last_wgrad": (2, 1, 8, ""),
}
BY_GPU = "tensor_cores_slowdown"  # the one term that is fitted for each GPU
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "tf32": torch.float, "fp32": torch.float}


class Sample(NamedTuple):
    """A measured time, of which `known` is not that of the passes."""

    source: str
    gpu: str
    passes: Counter  # by (Convolution, Pass)
    seconds: float
    known: float = 0


def square(
    batch, channels, filters, side, kernel, stride=1, groups=1, precision="fp32", is_channels_last=False
):
    """A 2-D convolution that is padded to keep its size, unless its kernel is even."""
    result = (side + 2 * (kernel // 2) * (kernel % 2) - kernel) // stride + 1
    sizes = [(size, size) for size in (side, result, kernel, stride)]
    return Convolution(batch, channels, filters, *sizes, precision, groups, is_channels_last)


def simulated(source, gpu, seconds, run, *arguments):
    """The sample for what `run` does after it has called its first argument."""
    with simulate_gpu(target(gpu, None)) as simulation, simulation.simulator.op_trace.recording() as phases:
        run(lambda: simulation.simulator.op_trace.end_phase("setup"), *arguments)
        simulation.simulator.op_trace.end_phase("timed")
    passes, known = Counter(), 0
    for op in phases[-1].ops:
        known += kernels.seconds(op, GPUS[gpu]) if kernels.family(op) != "convolution" else 0
        if kernels.family(op) == "convolution":
            conv, names = convolution.described(op)
            passes.update((conv, name) for name in names)
            known += convolution.other_seconds(op, conv, GPUS[gpu])
    return Sample(source, gpu, passes, seconds, known)


def tracelens_samples(root):
    csv.field_size_limit(2**30)
    for path in sorted(root.glob("tests/traces/h100/*/ops_unique_args.csv")):
        for line in csv.DictReader(path.open(encoding="utf-8")):
            if line["name"] == "aten::cudnn_convolution":
                x, w = ast.literal_eval(line["Input Dims"])[:2]
                padding, stride = map(ast.literal_eval, ast.literal_eval(line["Concrete Inputs"])[2:4])
                sides = zip(x[2:], w[2:], padding, stride, strict=True)
                result = tuple((side + 2 * pad - kernel) // step + 1 for side, kernel, pad, step in sides)
                conv = Convolution(x[0], x[1], w[0], x[2:], result, w[2:], tuple(stride), "bf16")
                seconds = float(line["total_direct_kernel_time_median"]) * 1e-6
                yield Sample("TraceLens", "h100", Counter([(conv, "fprop")]), seconds)


def kernelbench_samples(root):
    def run(start, problem):
        with torch.device("cuda"), torch.no_grad():
            model, inputs = problem["Model"](*problem["get_init_inputs"]()), problem["get_inputs"]()
            start()
            model(*inputs)

    for folder, gpu in (("H100_Modal", "h100"), ("H100_PCIe_LambdaLabs", "h100-pcie")):
        times = json.loads((root / "results/timing" / folder / "baseline_time_torch.json").read_text())[
            "level1"
        ]
        for path in sorted(root.glob("KernelBench/level1/*_conv_*.py")):
            yield simulated("KernelBench", gpu, times[path.name]["mean"] * 1e-3, run, runpy.run_path(path))


def deepbench_samples(root):
    """In fp16, its tensors are channels-last, and it pads their channels itself."""
    for name, gpu in (("V100", "v100-16gb"), ("T4", "t4")):
        sheets = pd.read_excel(
            root / f"results/train/DeepBench_NV_{name}.xlsx", sheet_name=[0, 1], header=None
        )
        for precision, sheet in zip(("fp32", "fp16"), sheets.values(), strict=True):
            for line in sheet[sheet.apply(is_convolution, axis=1)].itertuples(index=False):
                w, h, channels, batch, filters, s, r, pad_w, pad_h, step_w, step_h = map(int, line[2:13])
                result = (h + 2 * pad_h - r) // step_h + 1, (w + 2 * pad_w - s) // step_w + 1
                widths = [round_up(width, 8 if precision == "fp16" else 1) for width in (channels, filters)]
                shape = (h, w), result, (r, s), (step_h, step_w)
                conv = Convolution(batch, *widths, *shape, precision, 1, precision == "fp16")
                for which, ms in zip(("fprop", "dgrad", "wgrad"), line[13:16], strict=True):
                    if isinstance(ms, float) and ms > 0:
                        yield Sample(f"DeepBench {precision}", gpu, Counter([(conv, which)]), ms * 1e-3)


def is_convolution(line):
    """Whether a line of DeepBench's sheet has a convolution's eleven sizes, and then a time."""
    return pd.to_numeric(line.iloc[2:14], errors="coerce").notna().all()


def neusight_samples(root):
    """Every tenth, of those that take long enough for the launch, which its times include, not to matter."""
    names = {"NVIDIA A100 80GB PCIe": "a100-80gb-pcie", "Tesla V100-PCIE-32GB": "v100-32gb", "Tesla T4": "t4"}
    for name, gpu in names.items():
        table = pd.read_csv(root / f"scripts/asplos/data/dataset/train/collect/conv/p2.1.0/{name}.csv")
        for line in table[table.Latency > 0.3][::10].itertuples():
            conv = square(line.B, line.Input_Channel, line.Output_Channel, line.Input_Size, line.Kernel_Szie)
            yield Sample("NeuSight", gpu, Counter([(conv, "fprop")]), line.Latency * 1e-3)


def timm_samples(root):
    """The optimizer is left out, and so are the waits for the host. The batches are large enough for that."""

    def run(start, name, batch, side, is_training, layout):
        with torch.device("cuda"):
            model = timm.create_model(name).to(memory_format=layout).train(is_training)
            images = torch.empty(batch, 3, side, side, memory_format=layout)
        start()
        with torch.autocast("cuda"), torch.set_grad_enabled(is_training):
            loss = model(images).float().sum()
        if is_training:
            loss.backward()

    for table, gpu in TIMM_TABLES.items():
        mode, _, layout = table.split("-")[:3]
        lines = (
            pd.read_csv(root / f"results/benchmark-{table}.csv").drop_duplicates("model").set_index("model")
        )
        for name in MODELS.split():
            batch, side, ms = (
                lines.loc[name, f"{mode}_{key}"] for key in ("batch_size", "img_size", "step_time")
            )
            memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
            arguments = name, int(batch), int(side), mode == "train", memory_format
            yield simulated(f"timm {mode} {layout}", gpu, ms * 1e-3, run, *arguments)


def own_samples(path):
    measured = json.loads(path.read_text())
    gpu = kernel_fits.key_of(measured["gpu"]) or sys.exit(
        f"{path} is from {measured['gpu']}, an unknown GPU."
    )
    for line in measured["passes"]:
        yield Sample("own", gpu, Counter([(square(*line["shape"]), line["pass"])]), line["seconds"])


def predicted(samples, terms):
    """`terms` has the term of each GPU under "NAME GPU"."""
    by_gpu = {
        gpu: terms | {name.split()[0]: value for name, value in terms.items() if name.endswith(f" {gpu}")}
        for gpu in {sample.gpu for sample in samples}
    }
    return [
        sample.known
        + sum(
            count * convolution.pass_seconds(conv, name, GPUS[sample.gpu], by_gpu[sample.gpu])
            for (conv, name), count in sample.passes.items()
        )
        for sample in samples
    ]


def fit_samples(samples):
    """Fit on every other sample to report the errors on the rest, and then on all."""
    ranges = {name: found for name, found in TERMS.items() if name != BY_GPU}
    for sample in samples:
        if any(conv.uses_tensor_cores for conv, _ in sample.passes):
            ranges[f"{BY_GPU} {sample.gpu}"] = TERMS[BY_GPU]
    start = {name: found[0] for name, found in ranges.items()}
    bounds = {name: found[1:3] for name, found in ranges.items()}

    def fit_on(some, start):
        counts = Counter(
            sample.source for sample in some
        )  # so that a large table does not outweigh the others
        weights = [min(1, (60 / counts[sample.source]) ** 0.5) for sample in some]
        return kernel_fits.fit(
            lambda terms: predicted(some, terms), start, bounds, [s.seconds for s in some], weights
        )

    half, groups = fit_on(samples[::2], start), defaultdict(list)
    for sample in samples[1::2]:
        groups[f"{sample.source}, {sample.gpu}"].append(sample)
    errors = {
        name: kernel_fits.errors(predicted(some, half), [sample.seconds for sample in some])
        for name, some in groups.items()
    }
    terms, by_gpu = fit_on(samples, half), defaultdict(dict)
    for name, gpu in (name.split() for name in terms if " " in name):
        by_gpu[name][gpu] = terms[f"{name} {gpu}"]
    contents = {
        "sources": SOURCES
        | {"own": "our H100 times in benchmarks/fitting/h100/convolution.json"}
        | {"whole steps in the fit": " ".join(MODELS.split())},
        "meanings": {name: found[3] for name, found in TERMS.items() if found[3]},
        "by_gpu": by_gpu,
        "shared": {name: value for name, value in terms.items() if " " not in name},
        "errors in percent, on half of the samples after a fit on the others": errors,
    }
    kernel_fits.write("convolution", contents)


def public_samples(checkouts):
    readers = tracelens_samples, kernelbench_samples, deepbench_samples, neusight_samples, timm_samples
    if missing := [name for name in SOURCES if not (checkouts / name).is_dir()]:
        sys.exit(f"{checkouts} has no checkout of {', '.join(missing)}.")
    return [sample for name, read in zip(SOURCES, readers, strict=True) for sample in read(checkouts / name)]


def fit(args):
    fit_samples(
        public_samples(args.checkouts) + [sample for path in args.own for sample in own_samples(path)]
    )
    print(json.dumps(fitted.coefficients.__wrapped__("convolution"), indent=1))


def spread(is_tiny):
    """Yield the arguments of `square`: the layers of ResNets, MobileNets, ConvNeXt and a patch embedding."""
    layers = [(3, 64, 224, 7, 2, 1), (3, 768, 224, 16, 16, 1), (320, 1280, 7, 1, 1, 1)]
    for width, side in ((64, 56), (128, 28), (256, 14), (512, 7)):
        layers += [(width, width, side, 3, 1, groups) for groups in (1, 16)]
        layers += [(width, 4 * width, side, 1, 1, 1), (4 * width, width, side, 1, 1, 1)]
        layers += [(width, 2 * width, side, 3, 2, 1)]
    layers += [
        (64, 64, 112, 3, 1, 1),
        (320, 320, 32, 3, 1, 1),
        (1280, 1280, 8, 3, 1, 1),
        (3, 32, 224, 3, 2, 1),
    ]
    layers += [
        (24, 144, 56, 1, 1, 1),
        (480, 80, 14, 1, 1, 1),
        (128, 32, 28, 3, 1, 1),
        (256, 512, 56, 1, 2, 1),
    ]
    for width, side in ((96, 56), (672, 14)):
        layers += [(width, width, side, *kernel, width) for kernel in ((3, 1), (5, 2), (7, 1))]
    settings = [(64, "bf16", False), (64, "bf16", True), (64, "fp16", False), (64, "tf32", False)]
    for batch, precision, is_channels_last in [*settings, (256, "bf16", False), (32, "fp32", False)]:
        for layer in layers[2::8] if is_tiny else layers:
            yield 1 if is_tiny else batch, *layer, precision, is_channels_last


def calls(conv, device):
    """Return a function for each pass."""
    layout = torch.channels_last if conv.is_channels_last else torch.contiguous_format
    x, w, y = (
        torch.randn(shape, device=device, dtype=DTYPES[conv.precision]).contiguous(memory_format=layout)
        for shape in (
            (conv.batch, conv.channels, *conv.image),
            (conv.filters, conv.channels // conv.groups, *conv.kernel),
            (conv.batch, conv.filters, *conv.result),
        )
    )
    settings = (
        conv.stride,
        [size // 2 * (size % 2) for size in conv.kernel],
        [1, 1],
        False,
        [0, 0],
        conv.groups,
    )
    return {
        "fprop": lambda: torch.convolution(x, w, None, *settings),
        "dgrad": lambda: torch.ops.aten.convolution_backward(y, x, w, None, *settings, [True, False, False]),
        "wgrad": lambda: torch.ops.aten.convolution_backward(y, x, w, None, *settings, [False, True, False]),
    }


def workspace_bytes(call):
    """Return the most that the call allocates beyond its results."""
    torch.cuda.reset_peak_memory_stats()
    _results = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def measure(args):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name, lines = torch.cuda.get_device_name() if device == "cuda" else "a CPU", []
    gpu = GPUS[kernel_fits.key_of(name) or "h100"]
    print(
        "| convolution | pass | algorithm | µs | predicted | workspace MB | predicted |\n" + "|---" * 7 + "|"
    )
    for shape in spread(is_tiny=device == "cpu"):
        conv = square(*shape)
        torch.backends.cudnn.allow_tf32 = conv.precision == "tf32"
        for which, call in calls(conv, device).items():
            seconds = kernel_fits.kernel_seconds(call, device, repeats=3)
            workspace = workspace_bytes(call) if device == "cuda" else None
            lines.append({"shape": shape, "pass": which, "seconds": seconds, "workspace_bytes": workspace})
            ours = convolution.pass_seconds(conv, which, gpu, convolution.terms_for(gpu))
            megabytes = [
                "?" if n is None else f"{n / 1e6:.1f}"
                for n in (workspace, convolution_workspace(conv, which))
            ]
            cells = (
                shape,
                which,
                convolutions.algorithm(conv, which),
                f"{seconds * 1e6:.0f}",
                f"{ours * 1e6:.0f}",
            )
            print("| " + " | ".join(map(str, [*cells, *megabytes])) + " |")
    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    args.file.write_text(json.dumps({"gpu": name, **versions, "passes": lines}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    (fitting := modes.add_parser("fit")).set_defaults(run=fit)
    fitting.add_argument("checkouts", type=Path)
    fitting.add_argument("--own", type=Path, nargs="+", default=[kernel_fits.OWN / "convolution.json"])
    (measuring := modes.add_parser("measure")).set_defaults(run=measure)
    measuring.add_argument("file", type=Path)
    arguments = parser.parse_args()
    arguments.run(arguments)
