"""What datasheets and drivers say of GPUs: rates for MFU and floors, and memory for estimates."""

from dataclasses import dataclass
from typing import NamedTuple

from stepbench.core import parse
from stepbench.core.errors import unknown

# What a process holds outside PyTorch's allocator on an H100: the context, kernels and libraries' handles.
CONTEXT_BYTES = 800 * 10**6
USUAL = "h100"


class Peaks(NamedTuple):
    """Dense TFLOP/s, without sparsity."""

    bf16: float | None
    fp16: float
    tf32: float | None
    fp32: float


class Datasheet(NamedTuple):
    name: str  # exactly the driver's: an L4, an L40 and an L40S differ, and so do an A10 and an A10G
    capability: tuple[int, int]
    memory_bytes: int  # what CUDA can use, which is less than the nominal size
    gb_per_s: float
    peaks: Peaks


def _gib(size: float) -> int:
    return int(size * 2**30)


_A100 = Peaks(312, 312, 156, 19.5)
_H100 = Peaks(989.4, 989.4, 494.7, 66.9)
_RTX_4090 = Peaks(165.2, 165.2, 82.6, 82.6)  # with fp32 accumulation

GPUS = {
    "h100": Datasheet("NVIDIA H100 80GB HBM3", (9, 0), 85_017_493_504, 3350, _H100),
    "h100-pcie": Datasheet("NVIDIA H100 PCIe", (9, 0), _gib(79.1), 2000, Peaks(756, 756, 378, 51.2)),
    "h100-nvl": Datasheet("NVIDIA H100 NVL", (9, 0), _gib(93.0), 3900, Peaks(835.5, 835.5, 417.5, 60)),
    "h200": Datasheet("NVIDIA H200", (9, 0), _gib(139.7), 4800, Peaks(989, 989, 494.5, 67)),
    "b200": Datasheet("NVIDIA B200", (10, 0), _gib(178.3), 7700, Peaks(2250, 2250, 1100, 75)),
    "a100-80gb": Datasheet("NVIDIA A100-SXM4-80GB", (8, 0), _gib(79.1), 2039, _A100),
    "a100-40gb": Datasheet("NVIDIA A100-SXM4-40GB", (8, 0), _gib(39.4), 1555, _A100),
    "a100-80gb-pcie": Datasheet("NVIDIA A100 80GB PCIe", (8, 0), _gib(79.1), 1940, _A100),
    "a100-40gb-pcie": Datasheet("NVIDIA A100-PCIE-40GB", (8, 0), _gib(39.4), 1555, _A100),
    "l40s": Datasheet("NVIDIA L40S", (8, 9), _gib(44.3), 864, Peaks(362.05, 362.05, 183, 91.6)),
    "l4": Datasheet("NVIDIA L4", (8, 9), _gib(22.0), 300, Peaks(121, 121, 60, 30.3)),
    "a10": Datasheet("NVIDIA A10", (8, 6), _gib(22.0), 600, Peaks(125, 125, 62.5, 31.2)),
    "rtx-4090": Datasheet("NVIDIA GeForce RTX 4090", (8, 9), _gib(23.5), 1008, _RTX_4090),
    "t4": Datasheet("Tesla T4", (7, 5), _gib(14.56), 320, Peaks(None, 65, None, 8.1)),
}
_ALIASES = {"h100-sxm": "h100", "h100-80gb": "h100", "a100": "a100-80gb", "4090": "rtx-4090"}


@dataclass(frozen=True)
class Target:
    """The GPU that an estimate is for."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int | None  # None: nothing is asked to fit
    is_named: bool  # else its rates are not the user's


def parse_gpu(raw: object) -> str:
    def squeezed(text: object) -> str:
        return "".join(filter(str.isalnum, parse.word(text)))

    names = {**_ALIASES, **{key: key for key in GPUS}, **{gpu.name: key for key, gpu in GPUS.items()}}
    for name, key in names.items():
        if squeezed(name) == squeezed(raw):
            return key
    raise unknown("GPU", raw, GPUS, f"Choices: {', '.join(GPUS)}. For another, give --gpu-memory.")


def target(gpu: str | None, memory_bytes: int | None) -> Target:
    sheet = GPUS[gpu or USUAL]
    return Target(
        sheet.name, sheet.capability, memory_bytes or (sheet.memory_bytes if gpu else None), bool(gpu)
    )


def datasheet(device_name: str | None) -> Datasheet | None:
    return next((gpu for gpu in GPUS.values() if gpu.name == device_name), None)


def peak_tflops(device_name: str | None, precision: str | None) -> float | None:
    """The rate for a precision such as `bf16-mixed`, or None where either is not known."""
    gpu = datasheet(device_name)
    return gpu.peaks._asdict().get((precision or "").partition("-")[0]) if gpu else None
