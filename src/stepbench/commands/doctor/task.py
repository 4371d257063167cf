"""The worker task of `doctor`. It tests a feature by running it, where that is cheap."""

import importlib
import os
import shutil
import warnings
from collections.abc import Iterator

import torch

from stepbench.axes import apex, attention, precision
from stepbench.axes.parallel import backend
from stepbench.base.errors import UnsupportedError, summary
from stepbench.base.gpus import peak_tflops
from stepbench.meters.cpu_load import usable_cores
from stepbench.meters.nvml import Gpu
from stepbench.spec.job import Finding, Job, Outcome
from stepbench.worker.describe import room_for_ranks
from stepbench.worker.machine import choose_device, cpu_name, installed

_PACKAGES = {
    "transformers": "presets and Hub models need it: pip install transformers",
    "peft": "--train lora needs it: pip install peft",
    "bitsandbytes": "--quantize nf4 and --optimizer adamw-8bit need it: pip install bitsandbytes",
    "torchao": "--precision fp8 needs it: pip install torchao",
    "liger-kernel": "--kernels liger needs it: pip install liger-kernel",
    "diffusers": "diffusers models and their presets need it: pip install diffusers",
    "timm": "timm:NAME, resnet50 and vit-giant need it: pip install timm",
    "flash-attn": "--attention flash_attention_2 needs it: pip install flash-attn. sdpa:flash does not",
    "pandas": "results.to_pandas() needs it: pip install pandas",
    "wandb": "--wandb needs it: pip install wandb",
}
_USED_MODULES = {  # of packages that import little by themselves
    "transformers": "transformers.modeling_utils",
    "liger-kernel": "liger_kernel.transformers",
    "diffusers": "diffusers.models.modeling_utils",
}


def examine(job: Job) -> Iterator[Outcome]:
    """Report the installed libraries, the devices, and the features that they support."""
    device = choose_device("auto")
    findings = [Finding(name="torch", ok=True, detail=str(torch.__version__))]
    findings += [_library(package, advice) for package, advice in _PACKAGES.items()]
    findings.append(Finding(name="CPU", ok=True, detail=f"{cpu_name()}, {len(usable_cores())} cores"))
    findings += _gpu(device)
    kernels = [kernel for kernel in attention.SDPA_KERNELS if _sdpa_runs(kernel, device)]
    sdpa = f"{', '.join(kernels)} on {device}"
    findings.append(Finding(name="SDPA kernels", ok=bool(kernels), detail=sdpa))
    findings += [_fp8(device), _compiler(device)]
    room = room_for_ranks(device, None)
    ranks = f"{backend(device)}, up to --world-size {room.most}" if room.most else room.limit
    findings.append(Finding(name="--parallel", ok=bool(room.most), detail=ranks))
    reason = apex.unsupported_reason("adamw", device)
    findings.append(Finding(name="Apex", ok=not reason, detail=reason or "FusedAdam and FusedSGD"))
    yield Outcome(findings=findings)


def _library(package: str, advice: str) -> Finding:
    """Report whether a library is installed, and whether it imports."""
    if not (version := installed(package)):
        return Finding(name=package, ok=False, detail=advice)
    try:
        importlib.import_module(_USED_MODULES.get(package, package.replace("-", "_")))
    except Exception as error:
        return Finding(name=package, ok=False, detail=f"{version} fails to import: {summary(error, 200)}")
    return Finding(name=package, ok=True, detail=version)


def _gpu(device: torch.device) -> list[Finding]:
    """Report each GPU, and whether NVML and MFU are available. Without a GPU, say why there is none."""
    if device.type != "cuda":
        why = (
            "torch sees none: check nvidia-smi and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else "this torch is built without CUDA: see pytorch.org/get-started"
        )
        return [Finding(name="GPU", ok=False, detail=f"{why}. Rows run on the CPU")]
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    findings = [
        Finding(name=f"cuda:{index}", ok=True, detail=f"{card.name}, {card.total_memory / 1e9:.1f} GB")
        for index, card in enumerate(cards)
    ]
    gpu, peak = Gpu.open(device), peak_tflops(torch.cuda.get_device_name(device), "fp16")
    nvml = f"driver {gpu.driver_version()}" if gpu else "no process memory, energy or throttle warnings"
    mfu = f"against {peak:g} TFLOP/s in 16 bits" if peak else "no datasheet rate for this GPU, so no MFU"
    return [
        *findings,
        Finding(name="NVML", ok=bool(gpu), detail=nvml),
        Finding(name="MFU", ok=bool(peak), detail=mfu),
    ]


def _fp8(device: torch.device) -> Finding:
    """Report whether the device has FP8 tensor cores."""
    if device.type != "cuda":
        return Finding(name="FP8", ok=False, detail="a CPU only emulates it, for checking the numbers")
    try:
        precision.require_support("fp8", device)
    except UnsupportedError as error:
        return Finding(name="FP8", ok=False, detail=str(error))
    peak = peak_tflops(torch.cuda.get_device_name(device), "fp8")
    return Finding(name="FP8", ok=True, detail="tensor cores" + (f", {peak:g} TFLOP/s" if peak else ""))


def _sdpa_runs(kernel: str, device: torch.device) -> bool:
    """Whether an SDPA kernel can run a small forward and backward pass on the device."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    heads = torch.randn(1, 2, 64, 64, device=device, dtype=dtype, requires_grad=True)
    try:
        with warnings.catch_warnings(action="ignore"), attention.kernel_restriction(f"sdpa:{kernel}"):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()
    except RuntimeError:
        return False
    return True


def _compiler(device: torch.device) -> Finding:
    """Report whether torch.compile has a C++ compiler and, on a GPU, Triton."""
    candidates = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if not (compiler := next(filter(shutil.which, candidates), None)):
        return Finding(name="torch.compile", ok=False, detail="--compile needs a C++ compiler: install g++")
    triton = installed("triton")
    if device.type == "cuda" and not triton:
        return Finding(name="torch.compile", ok=False, detail="a GPU needs Triton: pip install triton")
    return Finding(name="torch.compile", ok=True, detail=compiler + (f", Triton {triton}" if triton else ""))
