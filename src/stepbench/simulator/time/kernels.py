"""Give each operator its time on a GPU, from the model for its kind of kernel."""

import re

from stepbench.base.gpus import Datasheet
from stepbench.simulator.time import attention, convolution, matmul, memory_bound
from stepbench.simulator.time.records import OpRecord
from stepbench.simulator.time.roofline import precision_of

_PCIE_BYTES_PER_S = 25e9  # PCIe 4.0 with pinned memory
_GAP_S = 1.4e-6  # between two kernels outside a CUDA graph: the median in 35 traces of an H100

_SOLVERS = re.compile(r"_?linalg_(?!vector_norm|cross)|cholesky|triangular_solve|_[cp]dist|_trilinear")
_KNOWN_NAMESPACES = ("", "triton", "bitsandbytes", "fsdp", "inductor", "stepbench", "_c10d_functional")

_MODELS = {
    "matmul": matmul.seconds,
    "attention": attention.seconds,
    "convolution": convolution.seconds,
    "memory-bound": memory_bound.seconds,
    "transfer": lambda op, gpu: (op.writes or op.reads)[0].nbytes / _PCIE_BYTES_PER_S,
}


def family(op: OpRecord) -> str | None:
    """Return the operator's kind of kernel, or None if it launches none, or communicates."""
    if op.kind != "kernel":
        return "transfer" if op.kind == "transfer" else None
    if not op.flops:
        return "memory-bound"
    if "attention" in op.name or op.name.startswith(attention.OURS):
        return "attention"
    return "convolution" if "convolution" in op.name else "matmul"


def certainty(op: OpRecord) -> str:
    """Return the kind of kernel by which `interval` judges how well the operator's time is known."""
    if family(op) == "convolution":
        return "fp32 convolution" if precision_of(op) in ("fp32", "fp64") else "convolution"
    if op.launcher != "eager":
        return "compiled"
    return "library" if "::" in op.name or "grouped_mm" in op.name else ""


def why_unknown(op: OpRecord) -> str | None:
    """Say why no model covers the operator, if none does. A guess could be wrong by any factor."""
    if op.kind == "module" and op.name == "RNN":
        return "cuDNN's kernels for recurrent layers are not modeled"
    if op.kind != "kernel" or op.flops:
        return None
    if op.arguments.get("has_matmul"):
        return f"the FLOPs of the Triton kernel {op.name.removeprefix('triton::')} are not known"
    namespace = op.name.rpartition("::")[0]
    if _SOLVERS.match(op.name) or namespace not in _KNOWN_NAMESPACES:
        return f"the kernels of {op.name} are not modeled"
    return None


def seconds(op: OpRecord, gpu: Datasheet) -> float:
    """Return the time of the operator's kernels."""
    name = family(op)
    gap = 0 if op.launcher == "graph" else _GAP_S
    return _MODELS[name](op, gpu) + gap if name else 0.0
