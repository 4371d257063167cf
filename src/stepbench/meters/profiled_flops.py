"""Count model FLOPs from the operators and shapes in a profile, by the rules of `flops.py`.

A dispatch mode can change which kernels run, and keeps compiled code from running. The profiler only looks
on, so this is the count for a run that must not change.
"""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.autograd.profiler import record_function

from stepbench.compat.autograd_graph import nodes_below
from stepbench.compat.low_precision import LINEAR_4BIT
from stepbench.meters.needed_gradients import needed_gradients, of_attention, of_linear

_NEEDED = "stepbench::needed gradients "  # then a 0 or a 1 for each input of the running node
_BACKWARD_NODE = "autograd::engine::evaluate_function"
# The position of the first matrix among each operator's arguments.
_MATMULS = dict.fromkeys(("mm", "bmm", "_scaled_mm", "_int_mm", "_grouped_mm"), 0)
_MATMULS |= dict.fromkeys(("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_"), 1)
_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention")
# These do matmuls that no operator's shapes show.
_OPAQUE = re.compile(r"triton_tem|flex_attention|FlexAttention|flash_attn|aten::(_cudnn|mkldnn|miopen)_rnn")
_DTYPES = {"double": "fp64", "float": "fp32", "c10::BFloat16": "bf16", "c10::Half": "fp16"}
_DTYPES |= dict.fromkeys(("c10::Float8_e4m3fn", "c10::Float8_e5m2"), "fp8")


@dataclass
class Counted:
    """One operator call that does matmuls."""

    name: str
    flops: int
    sizes: tuple[int, ...]  # m, k and n of a matmul, or the numbers of queries and keys
    dtype: str
    in_backward: bool

    @property
    def is_batched(self) -> bool:
        return "bmm" in self.name or "attention" in self.name


def opaque_operator(names: Iterable[str]) -> str | None:
    """Return one of the names whose FLOPs cannot be counted, if there is one."""
    return min(filter(_OPAQUE.search, names), default=None)


def mark_needed_gradients(outputs: Iterable[object]) -> None:
    """Have each node that computes an unneeded gradient say so in the profile, which has no `requires_grad`.

    Call it before the backward pass from `outputs`.
    """

    def mark(needed: list[bool], gradients: object) -> None:
        with record_function(_NEEDED + "".join("01"[wanted] for wanted in needed)):
            pass

    for node in nodes_below(outputs):
        if (needed := needed_gradients(node)) and not all(needed):
            node.register_prehook(functools.partial(mark, needed))


def counted_operators(events: Iterable[Any]) -> Iterator[Counted]:
    """Yield the matmuls, convolutions and attention among a profile's raw events, without recomputation."""
    backward_until: dict[int, int] = {}  # by thread
    recomputing_until: dict[int, int] = {}
    node_until: dict[int, int] = {}  # by thread: the end of the latest node
    marks: dict[int, tuple[int, list[bool]]] = {}  # by thread: the latest, and the end of its node
    outer: dict[int, tuple[int, Counted]] = {}  # by thread: the latest one, and when it ended
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.duration_ns())):
        name, thread, start = event.name(), event.start_thread_id(), event.start_ns()
        end = start + event.duration_ns()
        if name.startswith(_BACKWARD_NODE):
            backward_until[thread] = max(end, backward_until.get(thread, 0))
            node_until[thread] = end
            continue
        if name.startswith(_NEEDED):
            marks[thread] = node_until[thread], [digit == "1" for digit in name.removeprefix(_NEEDED)]
            continue
        needed = marks[thread][1] if thread in marks and start < marks[thread][0] else None
        in_backward = start < backward_until.get(thread, 0)
        # Autograd runs with gradients off, and turns them on only to recompute a checkpoint. A forward call
        # then has a sequence number, though the operators within a custom autograd function have none.
        if in_backward and event.sequence_nr() >= 0 and not event.fwd_thread_id():
            recomputing_until[thread] = max(end, recomputing_until.get(thread, 0))
        if name.startswith(("aten::", LINEAR_4BIT)) and (
            found := _count(name := name.removeprefix("aten::"), event, needed)
        ):
            dtype = _DTYPES.get(event.dtypes()[_MATMULS.get(name, 0)], "other")
            if thread in outer and start < outer[thread][0]:
                if outer[thread][1].dtype != "fp8":  # which a CPU emulates with wider matmuls
                    outer[thread][1].dtype = dtype  # autocast calls the operator again, in its own dtype
                continue
            counted = Counted(name, *found, dtype, in_backward)
            outer[thread] = end, counted
            if start >= recomputing_until.get(thread, 0):
                yield counted


def _count(name: str, event: Any, needed: Sequence[bool] | None) -> tuple[int, tuple[int, ...]] | None:
    """Return the call's FLOPs and sizes, or None if it has no dense matmul of its own.

    `needed` is set within a node that computes gradients which nothing needs.
    """
    if name in _MATMULS:
        left, right = event.shapes()[_MATMULS[name] :][:2]
        if min(len(left), len(right)) < 2:
            return None
        groups = left[0] if len(left) == len(right) == 3 else 1
        flops = 2 * groups * math.prod(sizes := (*left[-2:], right[-1]))
        return of_linear(flops, needed) if needed else flops, sizes
    if name == LINEAR_4BIT:
        (*leading, inputs), (outputs, _) = event.shapes()[0], event.concrete_inputs()[2]
        return 2 * math.prod(sizes := (math.prod(leading), inputs, outputs)), sizes
    if _FUSED_ATTENTION.match(name):
        is_backward = name.endswith("_backward")
        query, key, value = event.shapes()[is_backward:][:3]
        if min(map(len, (query, key, value))) < 2:  # a nested tensor
            return None
        scores = math.prod(query[:-1]) * key[-2]
        if is_backward:
            flops = of_attention(scores, query[-1], value[-1], needed or [True] * 3)
        else:
            flops = 2 * scores * (query[-1] + value[-1])
        return flops, (query[-2], key[-2])
    if name == "convolution":
        (inputs, weight, *_), values = event.shapes(), event.concrete_inputs()
        made = math.prod(inputs) if values[6] else _convolved_elements(inputs, weight, *values[3:6])
        return 2 * made * math.prod(weight[1:]), ()
    if name == "convolution_backward":
        (gradient, inputs, weight, *_), values = event.shapes(), event.concrete_inputs()
        forward = 2 * math.prod(inputs if values[7] else gradient) * math.prod(weight[1:])
        return forward * sum(values[10][:2]), ()
    return None


def _convolved_elements(inputs: list[int], weight: list[int], *settings: list[int]) -> int:
    """Count a convolution's output. `settings` are the stride, the padding and the dilation."""
    elements = inputs[0] * weight[0]
    for axis, (size, kernel) in enumerate(zip(inputs[2:], weight[2:], strict=True)):
        stride, padding, dilation = (setting[axis % len(setting)] for setting in settings)
        elements *= (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    return elements
