"""Count the FLOPs of one micro-batch during warm-up, as rates that give those of any other batch.

The profiler records the operators from a pass's first call to the end of its backward pass. For text, the
count becomes FLOPs per token and per pair of tokens in an example, so padding adds none:

    step's FLOPs = per_token × Σ length + per_pair × Σ length²

For other inputs, it becomes FLOPs per element of the model's first input.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from stepbench.base.errors import summary
from stepbench.compat import dynamo_hooks
from stepbench.meters.profiled_flops import Counted, counted_operators, mark_needed_gradients, opaque_operator
from stepbench.meters.profiler import Trace, operator_profiler
from stepbench.script.profilers import BorrowedProfiler
from stepbench.script.timeline.segments import Segment
from stepbench.script.timeline.steps import Steps
from stepbench.script.timeline.work import CallInputs, Work
from stepbench.spec.watch_protocol import FlopRates, Topic

_MAX_SEGMENTS = 512  # a longer pass is an evaluation or a rollout
_MAX_ATTEMPTS = 3


class FlopProbe:
    """Follows the timeline, and profiles one pass of a warm-up step after the first."""

    def __init__(self, send: Callable[[Topic, Any], None], steps: Steps) -> None:
        self._send, self._steps = send, steps
        self._profiler = BorrowedProfiler()
        self._segments: list[Segment] = []  # of the pass that is being profiled, or waits for its phases
        self._operators: list[Counted] | None = None
        self._attempts = self._tried_in = 0
        self._starts_pass = True
        os.register_at_fork(before=self.cancel)  # or a loader's worker would record for ever

    def on_segment(self, ended: Segment, segment: Segment) -> None:
        ends_pass = ended.kind == "backward" and ended.grad
        if self._operators is not None:
            self.report()
        elif self._segments:
            if ends_pass:
                self._stop()
            elif len(self._segments) < _MAX_SEGMENTS:
                self._segments.append(segment)
            else:
                self.cancel()
        elif segment.kind == "call" and self._starts_pass and self._is_due():
            self._attempts, self._tried_in = self._attempts + 1, self._steps.count
            if self._profiler.start(operator_profiler):
                self._segments = [segment]
            else:
                self._give_up("the script runs a profiler of its own")
        self._starts_pass = (self._starts_pass or ends_pass) and segment.kind != "call"

    def before_backward(self, outputs: Iterable[object]) -> None:
        """Prepare any backward pass, also one that reentrant checkpointing starts within another."""
        if self._segments and self._operators is None and not dynamo_hooks.compiling():
            mark_needed_gradients(outputs)

    @property
    def is_finished(self) -> bool:
        return not (self._steps.warmup_left or self._segments)

    def cancel(self) -> None:
        if self._profiler.stop():
            self._segments = []

    def report(self) -> None:
        """Send the rates, once the pass has its phases and the GPU has delivered its lengths."""
        if self._operators is None or self._segments[-1].phase is None or self._segments[-1].ms is None:
            return
        calls = [segment for segment in self._segments if segment.kind == "call"]
        operators, self._operators, self._segments = self._operators, None, []
        if any(call.phase != "forward" or call.compiled for call in calls):
            self._send("counted", FlopRates(unknown="the pass in warm-up also evaluated or compiled"))
        elif not (inputs := [call.inputs for call in calls if call.inputs and call.grad]):
            self._give_up("no module was seen to get the batch")
        else:
            self._attempts = _MAX_ATTEMPTS
            self._send("counted", _rates(operators, inputs))

    def _is_due(self) -> bool:
        steps = self._steps
        return steps.warmup_left > 0 and steps.count > self._tried_in and self._attempts < _MAX_ATTEMPTS

    def _stop(self) -> None:
        if not (profile := self._profiler.stop()):
            return self._give_up("the script runs a profiler of its own")
        events = profile.kineto_results.events()
        names = frozenset(event.name() for event in events)
        self._send("attention", Trace(names, [], None).sdpa_kernels)
        if dynamo_hooks.uses_cuda_graphs():
            return self._give_up("CUDA graphs hide their operators")
        if opaque := opaque_operator(names):
            return self._give_up(f"the matmuls within {opaque} cannot be seen")
        try:
            self._operators = list(counted_operators(events))
        except (IndexError, TypeError, ValueError) as error:  # the times are useful without a count
            return self._give_up(f"the profile could not be read ({summary(error, 80)})")
        if any("CompiledFunctionBackward" in name for name in names):
            _cap_backward(self._operators)
        return None

    def _give_up(self, reason: str) -> None:
        self._attempts, self._segments = _MAX_ATTEMPTS, []
        self._send("counted", FlopRates(unknown=reason))


def _cap_backward(operators: list[Counted]) -> None:
    """Hold backward to twice forward. In a compiled backward pass, recomputation looks like the rest."""
    backward = [operator for operator in operators if operator.in_backward]
    own = sum(operator.flops for operator in backward)
    most = 2 * (sum(operator.flops for operator in operators) - own)
    for operator in backward if own > most else ():
        operator.flops = operator.flops * most // own


def _rates(operators: Sequence[Counted], calls: Sequence[CallInputs]) -> FlopRates:
    work = Work()
    for call in calls:
        work.add_call(call)
    if not (total := sum(operator.flops for operator in operators)) or not work.elements:
        return FlopRates(unknown="the pass has no matmul or convolution")
    rates = FlopRates(calls=work.calls, dtype=_main_dtype(operators))
    if not work.tokens:
        return rates._replace(per_element=total / work.elements)
    shapes = [call.ids for call in calls if call.ids and call.callee == calls[0].callee]
    lengths = {length for _, length in shapes}
    padded = lengths | set(map(math.prod, shapes))
    attention, on_positions, rest = 0, 0, list[Counted]()
    for operator in operators:
        if operator.is_batched and sum(size in lengths for size in operator.sizes) >= 2:
            attention += operator.flops
        elif not operator.sizes or padded.intersection(operator.sizes):
            on_positions += operator.flops
        else:
            rest.append(operator)
    rest_of = work.tokens if _rows_of_main_matmul(rest) <= work.tokens else work.positions
    per_token = on_positions / work.positions + sum(operator.flops for operator in rest) / rest_of
    per_pair = attention / sum(rows * length**2 for rows, length in shapes)
    return rates._replace(per_token=per_token, per_pair=per_pair)


def _rows_of_main_matmul(operators: Sequence[Counted]) -> int:
    """The rows that go through the costliest weight. A chunked loss may first pick out the real tokens."""
    rows = Counter[tuple[int, ...]]()
    for operator in operators:
        rows[operator.sizes[1:]] += 0 if operator.in_backward else operator.sizes[0]
    return rows[max(rows, key=lambda weight: rows[weight] * math.prod(weight), default=())]


def _main_dtype(operators: Sequence[Counted]) -> str:
    """The dtype of most FLOPs. Where its flag allows it, a GPU runs an fp32 operator in TF32."""
    backends: Any = torch.backends
    flops = Counter[str]()
    for operator in operators:
        flag = backends.cudnn.conv if operator.name.startswith("convolution") else backends.cuda.matmul
        is_tf32 = operator.dtype == "fp32" and flag.fp32_precision == "tf32"
        flops["tf32" if is_tf32 else operator.dtype] += operator.flops
    return flops.most_common(1)[0][0]
