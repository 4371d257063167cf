"""Running a graph's code: directly at first and, on a GPU, as a CUDA graph once its inputs stay put."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from stepbench.core.errors import summary
from stepbench.fast import cuda
from stepbench.graph import operators
from stepbench.graph.program import Program
from stepbench.meters.clock import Mark

_NO_GPU = "there is no GPU"


class Replay:
    def __init__(self, program: Program) -> None:
        self._gpu = cuda.open_gpu(program.device)
        self._names = ["the module", *(one.name for one in program.inputs)]
        self._never = _host_work(program) if self._gpu else _NO_GPU
        self._captured: tuple[Callable[[], None], Sequence[Tensor]] | None = None
        self._baked: list[object] = []
        self._steady_calls, self._patience = 0, 1
        self._changed: str | None = None

    @property
    def is_captured(self) -> bool:
        return self._captured is not None

    @property
    def is_settled(self) -> bool:
        return self.is_captured or self._never is not None

    @property
    def obstacle(self) -> str | None:
        """Why the latest call was no replay."""
        if self._never or self.is_captured:
            return self._never
        if self._changed:
            return f"{self._changed} has changed, and a CUDA graph would have it baked in"
        return "it is captured in the second call"

    def drop(self) -> None:
        if self._captured and self._gpu:
            self._gpu.release_memory()  # it waits for the replays
            self._captured = None
            self._gpu.release_memory()
        self._steady_calls = 0

    def __call__(self, module: fx.GraphModule, inputs: list[Any], mark: Mark) -> Sequence[Tensor]:
        """A replay's results are lent until the next call."""

        def run() -> Sequence[Tensor]:
            # Some kernels keep less for the backward pass when gradients are off.
            with operators.marking(mark), torch.enable_grad():
                return module.forward(*(one.detach() if isinstance(one, Tensor) else one for one in inputs))  # type: ignore[no-any-return]

        if not self._never:
            self._follow([module.forward, *(x.data_ptr() if isinstance(x, Tensor) else x for x in inputs)])
            if not self._captured and self._steady_calls >= self._patience:
                self._capture(run, mark)
            self._steady_calls += 1
        if not self._captured:
            return run()
        replay, results = self._captured
        replay()
        mark("graph")
        return results

    def _follow(self, baked: list[object]) -> None:
        if baked == self._baked:
            return
        differing = (
            name for name, old, new in zip(self._names, self._baked, baked, strict=False) if old != new
        )
        self._changed, self._baked = next(differing, None), baked
        if self._captured:  # a capture costs several steps, so each one in vain makes the next wait longer
            self._patience *= 2
        self.drop()

    def _capture(self, run: Callable[[], Sequence[Tensor]], mark: Mark) -> None:
        assert self._gpu

        def marked() -> Sequence[Tensor]:
            mark("capture")
            return run()

        try:
            self._captured = self._gpu.capture(marked)
        except RuntimeError as error:
            self._never = f"the capture failed with {summary(error, 200)}"
        if not self._captured:
            self._gpu.release_memory()


def _host_work(program: Program) -> str | None:
    """A replay runs nothing on the CPU, and has the CPU's numbers baked in."""
    if any(op.is_collective for op in program.ops):
        return "the step talks to other ranks, which is kept out of CUDA graphs"
    used = program.used_values()

    def is_on_host(value: Any) -> bool:
        return value in used and isinstance(value.example, Tensor) and value.example.device != program.device

    for one in program.inputs:
        if one.kind not in ("constant", "host") and is_on_host(one.value):
            return f"{one.name} is on the CPU"
    drawn = (op.outputs[0] for op in program.ops if op.is_random)
    return "the step draws random numbers on the CPU" if any(map(is_on_host, drawn)) else None
