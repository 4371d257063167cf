"""Profiling one more step after the measured ones, to see which kernels the script runs."""

import contextlib
from collections.abc import Callable
from typing import Any

from stepbench.meters.profiler import Trace, profiler
from stepbench.spec.watch_protocol import Topic


class ExtraStep:
    """Profiles the step that follows `steps` measured ones."""

    def __init__(self, send: Callable[[Topic, Any], None], steps: int) -> None:
        self._send, self._steps = send, steps
        self._profile: Any = None

    def after_step(self, measured: int, on_gpu: bool) -> None:
        with contextlib.suppress(RuntimeError):  # the script may be running a profiler of its own
            if measured == self._steps and self._profile is None:
                self._profile = profiler(on_gpu).__enter__()
            elif measured > self._steps and self._profile is not None:
                profile, self._profile = self._profile, None
                profile.__exit__(None, None, None)
                trace = Trace(frozenset(event.name() for event in profile.kineto_results.events()), [], None)
                kernel = "+".join(trace.sdpa_kernels) or None
                self._send(
                    "inspected", {"attention_kernel": kernel, "cuda_graphs": trace.launched_cuda_graphs}
                )
