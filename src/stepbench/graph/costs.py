"""Each operator's time and scratch memory, measured by running it alone. The whole step need not fit."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepbench.fast.snapshot import Snapshot
from stepbench.graph.layouts import laid_out_like
from stepbench.graph.program import (
    Op,
    Program,
    Storage,
    Value,
    allocated_bytes,
    ancestry,
    evaluate,
    signature,
    tensors_by_path,
)
from stepbench.meters import memory, trace
from stepbench.meters.clock import Mark
from stepbench.meters.dispatch import storage_id

_CPU_RUNS, _ENOUGH_CPU_S = 3, 0.2
_GPU_RUNS = 4
_MOST_DRAWN = 2**22 + 1
_SHARE_OF_RAM = 0.5
_QUEUEING_CYCLES = 600_000  # the GPU spins while the runs are queued, so that launching does not count

Call = Callable[[], Any]


@dataclass(frozen=True)
class Cost:
    seconds: float | None  # None: it cannot run alone
    scratch: int = 0
    sizes: tuple[int, ...] = ()  # of its real results. A recurrent layer's fake workspace is empty


_FREE, _UNMEASURED = Cost(0.0), Cost(None)


class Costs:
    """Operators that do the same work are measured once."""

    def __init__(self) -> None:
        self._by_signature: dict[object, Cost] = {}
        self._by_op: dict[Op, Cost] = {}

    def of(self, op: Op) -> Cost:
        return _UNMEASURED if op.is_collective else self._by_op.get(_original(op), _FREE)

    def seconds(self, op: Op) -> float:
        return self.of(op).seconds or 0.0

    def recomputed_seconds(self, program: Program) -> float:
        return sum(self.seconds(op) for op in program.ops if op.role == "recompute")

    def scratch(self, op: Op) -> int:
        return self.of(op).scratch

    def measure(self, program: Program) -> None:
        keys = {op: signature(op) for op in program.ops if _works(op) and _original(op) not in self._by_op}
        first: dict[object, Op] = {}
        for op, key in keys.items():
            if key not in self._by_signature:
                first.setdefault(key, op)
        if first:
            measure = _on_gpu if program.device.type == "cuda" else _on_cpu
            with _leaving_no_trace(program.device):
                costs = measure(list(first.values()), _Operands(program))
            self._by_signature.update(zip(first, costs, strict=True))
        for op, key in keys.items():
            cost = self._by_op[_original(op)] = self._by_signature[key]
            for storage in op.made:
                results = zip(op.outputs, cost.sizes, strict=False)
                storage.size = max(storage.size, sum(size for one, size in results if one.storage is storage))


def _original(op: Op) -> Op:
    return op.origins[0] if len(op.origins) == 1 else op


def _works(op: Op) -> bool:
    """An assertion is left out too: made-up operands could trip it."""
    return bool(op.made or op.writes) and op.role not in ("offload", "bookkeeping") and not op.is_collective


@contextlib.contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    snapshot = Snapshot([], device, None)
    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        snapshot.restore()


class _Operands:
    """Indices and masks are computed, since they must be valid. Weights and activations are made up."""

    def __init__(self, program: Program) -> None:
        self.device, self._ops = program.device, program.ops
        self._positions = {op: position for position, op in enumerate(program.ops)}
        self._inputs = {one.value: one for one in program.inputs}
        kinds = ("parameter", "optimizer_state", "host")
        self._learnt: set[Storage] = {one.value.storage for one in program.inputs if one.kind in kinds}
        self._averaged = {storage for op in program.ops if op.is_collective for storage in op.written}
        self._learnt |= self._averaged
        for op in program.ops:
            if not self._learnt.isdisjoint(op.touched):
                self._learnt.update(op.made, op.written)

    def call(self, op: Op) -> Call:
        needed = ancestry(self._ops[: self._positions[op]], op.inputs, self._is_real)
        taken = sum(storage.size for storage in {s for one in (*needed, op) for s in one.touched})
        if self.device.type == "cpu" and taken > _SHARE_OF_RAM * memory.free_ram_bytes():
            raise MemoryError  # the system would kill the process, and raise nothing
        args, kwargs = op.filled(evaluate(needed, op.inputs, self._supply))
        return functools.partial(op.func, *args, **kwargs)

    def _is_real(self, value: Value) -> bool:
        if value.storage not in self._learnt:
            return True
        if value.storage in self._averaged:  # computing it would need the other ranks
            return False
        return not (value.example.is_floating_point() or value.example.is_complex())

    def _supply(self, value: Value) -> Any:
        example = value.example
        if self._is_real(value):
            given = self._inputs[value].fetch()
            return given.detach().clone() if isinstance(given, Tensor) else given
        tensor, flat = laid_out_like(example)
        # Also valid as a probability, a divisor or under a root. Copying is much quicker than drawing.
        drawn = flat[:_MOST_DRAWN].uniform_(0.1, 0.9)
        for part in flat.split(_MOST_DRAWN)[1:]:
            part.copy_(drawn[: len(part)])
        return tensor


def _on_cpu(ops: list[Op], operands: _Operands) -> list[Cost]:
    times = [_or_none(_cpu_seconds, operands, op) for op in ops]
    sizes: dict[int, tuple[int, ...]] = {}

    def run_each(mark: Mark) -> None:
        for number, op in enumerate(ops):
            if times[number] is not None and (call := _or_none(_Operands.call, operands, op)):
                mark(f"before {number}")
                result = call()
                mark(str(number))
                sizes[number] = _sizes(op, result, operands.device)
                del call, result

    events = trace.trace_step(run_each, cpu_memory=True, gpu_kernels=False, lead_in=False).allocations
    scratch, since = {}, list[int]()
    for event in events:
        if isinstance(event, int):
            since.append(event)
            continue
        if event.isdigit():
            scratch[int(event)] = max(itertools.accumulate(since, initial=0)) - max(0, sum(since))
        since = []
    return [Cost(seconds, scratch.get(at, 0), sizes.get(at, ())) for at, seconds in enumerate(times)]


def _cpu_seconds(operands: _Operands, op: Op) -> float:
    call, times = operands.call(op), list[float]()
    for _ in range(_CPU_RUNS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if sum(times) > _ENOUGH_CPU_S:
            break
    return min(times)


def _on_gpu(ops: list[Op], operands: _Operands) -> list[Cost]:
    with torch.cuda.device(operands.device):
        costs = [_or_none(_gpu_cost, operands, op) or Cost(None) for op in ops]
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return costs


def _gpu_cost(operands: _Operands, op: Op) -> Cost:
    call = operands.call(op)
    call()  # loads the kernel, and takes the libraries' workspaces
    allocator = memory.CudaMemory(operands.device)
    result = call()
    _, peak, with_result = allocator.read()
    sizes = _sizes(op, result, operands.device)
    del result
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_QUEUEING_CYCLES)
    start.record()
    for _ in range(_GPU_RUNS):
        call()
    end.record()
    end.synchronize()
    return Cost(start.elapsed_time(end) / 1000 / _GPU_RUNS, peak - with_result, sizes)


def _sizes(op: Op, result: Any, device: torch.device) -> tuple[int, ...]:
    """Memory that results share counts for one of them. Fakes may share what the real ones do not."""
    real = tensors_by_path(result)
    owners = {storage_id(real[path]): path for path in op.paths if path in real}.values()
    return tuple(allocated_bytes(real[path], device) if path in owners else 0 for path in op.paths)


def _or_none(measure: Callable[[_Operands, Op], Any], operands: _Operands, op: Op) -> Any:
    try:
        return measure(operands, op)
    except (RuntimeError, IndexError, ValueError, MemoryError):  # it does not fit, or refuses made-up values
        return None
