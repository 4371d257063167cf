"""The time that the host takes to launch a step's operators: Python, the dispatcher and CUDA's driver.

It is a sum of costs in microseconds, one for each of the events that `events` counts. They are those of the
reference host, an ordinary cloud machine with an H100. `--host-speed` divides them.
"""

from collections.abc import Iterator, Mapping, Sequence

from stepbench.simulator.time import fitted
from stepbench.simulator.time.records import OpRecord

# For operators on CPU tensors, such as an offloaded optimizer's. Round figures for a few cores.
_CPU_BYTES_PER_S, _CPU_FLOPS_PER_S = 20e9, 200e9
PYTHON = "python"  # the name of a record for Python that launches nothing. Its argument is its `seconds`
_CALLBACKS = ("backward", "saved-tensor hook")
# By a part of the operator's name. The last two include the Python of torchao and of bitsandbytes.
_LIBRARY_CALLS = ("cudnn_attention", "attention", "convolution", "grouped_mm", "scaled_mm", "gemm_4bit")
_COMPILED_CALLS = {"inductor::call": "inputs", "inductor::replay": "inputs", "cuda::graph_launch": "kernels"}


def seconds(ops: Sequence[OpRecord], costs_us: Mapping[str, float] | None = None) -> list[float]:
    """Return the host's time for each operator. `costs_us` replaces the fitted costs."""
    costs = costs_us or fitted.coefficients("host")["microseconds"]
    times, last_node = [], None
    for op in ops:
        time = 1e-6 * sum(costs[event] * count for event, count in events(op, op.node != last_node))
        if op.kind == "host" and op.writes:
            time += op.nbytes / _CPU_BYTES_PER_S + op.flops / _CPU_FLOPS_PER_S
        if op.name == PYTHON:
            time += op.arguments["seconds"]
        times.append(time)
        last_node = op.node
    return times


def events(op: OpRecord, starts_node: bool) -> Iterator[tuple[str, int]]:
    """Yield what the host does for the operator, and how often."""
    if op.launcher == "graph":
        return
    if starts_node and op.node is not None and op.launcher == "eager":
        yield "autograd node", 1
    if op.name in _COMPILED_CALLS:
        yield op.name, 1
        yield f"{op.name} {_COMPILED_CALLS[op.name]}", op.arguments[_COMPILED_CALLS[op.name]]
    elif op.kind == "host":
        yield op.name if op.name in _CALLBACKS else "view", 1
    elif op.kind in ("module", "collective"):
        yield op.kind, 1
    elif op.flops:
        matmul = "inductor matmul" if op.launcher == "inductor" else "matmul"
        yield next((name for name in _LIBRARY_CALLS if name in op.name), matmul), 1
    elif op.launcher == "inductor":
        yield "inductor kernel", 1
    else:
        yield "python kernel" if op.name.startswith(("triton::", "bitsandbytes::")) else "kernel", 1
        if op.name.startswith(("_foreach_", "_fused_", "_amp_foreach_", "fsdp::")):
            yield "tensor in a list", len(op.reads)
    if op.syncs:
        yield "sync", 1
