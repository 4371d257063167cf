"""The engine's forward and backward passes on the simulated GPU, for `--compile step` and for `boost`.

The engine's own techniques run: Dynamo traces each kind of block, the FX passes rewrite it, and `head` and
`direct` compute their gradients. These parts are replaced:

    Inductor     the rewritten graph runs eagerly, as a call that the simulator's compiler then fuses
    CUDA graphs  no tape is recorded, and every step runs the pass that would be captured
    Adam         its kernels take tables of addresses, so the tensors behind those are recorded instead
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepbench.axes.precision import FP8_CAPABILITY
from stepbench.base.patches import patched
from stepbench.compat import inductor, tensors
from stepbench.compat.function_mode import without_function_modes
from stepbench.fast.compiler import unused_outputs
from stepbench.fast.forward_backward import Finish, ForwardBackward, Outcome
from stepbench.fast.ops import wgrad
from stepbench.fast.ops.gradients import Gradients
from stepbench.fast.ops.packing import Packing
from stepbench.introspection.trees import tensors_in
from stepbench.meters.clock import Mark
from stepbench.runtime import cuda
from stepbench.runtime.patching import replaced, same_under_capture
from stepbench.simulator.compiled.compiler import Compiler
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.time.host import PYTHON

_make_wrapper_subclass: Callable[..., Tensor] = tensors.make_wrapper_subclass

# The real engine's Python in a pass: its fixed part, that of `unpad`, and the guard of each module and
# parameter. benchmarks/boost_host.py measures them, for a host whose calibration loop takes 1 ms.
_PASS_S, _UNPAD_S, _MEMBER_S = 1.22e-3, 0.54e-3, 1.5e-6


class _SideStream(cuda.SideStream):
    """Runs the work at once, and holds its tensors for as long as the second stream would."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque(maxlen=cuda.JOBS_IN_FLIGHT)

    def run(self, work: Callable[[], None]) -> None:
        work()
        self._jobs.append(work)

    def join(self) -> None:
        self._jobs.clear()


class Gpu:
    """What the techniques ask of `cuda.Cuda`."""

    has_triton, side_stream = True, _SideStream

    def __init__(self, device: torch.device) -> None:
        capability = torch.cuda.get_device_capability(device)
        self.is_hopper, self.has_fp8 = capability[0] == 9, capability >= FP8_CAPABILITY

    def release_memory(self) -> None:
        """Do nothing: the callers record where the cache is emptied."""

    def peak_above_now(self) -> int:
        return 0


class _HostSyncs:
    """What `head` asks of a warm-up's recorder of host syncs."""

    def __init__(self, simulator: Simulator, compiler: Compiler) -> None:
        self._trace, self._compiler, self.is_known = simulator.op_trace, compiler, simulator.is_known

    def as_in_warm_up(self, choose: Callable[[Any], int]) -> int:
        with self._trace.paused():
            return choose(self)

    def has_value_guards(self) -> bool:
        return self._compiler.has_value_guards


def record_adam(
    simulator: Simulator, optimizer: torch.optim.Optimizer, params: Sequence[Tensor], grads: Sequence[Tensor]
) -> None:
    """Record what the Adam kernel would read and write."""
    if params:
        updated = [*params, *tensors_in([optimizer.state[param] for param in params])]
        simulator.op_trace.add("stepbench::adam", "kernel", {}, [*updated, *grads], updated)


class SimulatedPasses:
    """Runs passes as their capture would."""

    def __init__(self, simulator: Simulator, compiler: Compiler, fwd_bwd: ForwardBackward) -> None:
        self._simulator, self._compiler, self._fwd_bwd = simulator, compiler, fwd_bwd
        compiler.may_compile = compiler.was_called = True

    def record_python(self, packing: Packing | None) -> None:
        """Record the host's time for the real engine's own work before a replay."""
        model = self._fwd_bwd.model
        members = len([*model.modules(), *model.parameters()])
        seconds = _PASS_S + (_UNPAD_S if packing else 0) + members * _MEMBER_S
        self._simulator.op_trace.add(PYTHON, "host", {"seconds": seconds}, [], [])

    @contextlib.contextmanager
    def begin(self, gradients: Gradients, packing: Packing | None) -> Iterator[Finish]:
        """Put the techniques in place for a forward pass. Yields the function that runs its backward pass."""
        fwd_bwd, techniques = self._fwd_bwd, self._fwd_bwd.techniques
        host_syncs: Any = _HostSyncs(self._simulator, self._compiler)
        stubs = [
            (inductor, "compile_graph", self._as_compiled),
            (tensors, "make_wrapper_subclass", self._make_lazy_logits),
            (inductor, "lower_as_concatenation", id),
            (wgrad, "takes_out_dtype", self._simulator.on_gpu),
            (unused_outputs, "results", lambda graph: []),  # its masks are added as AOTAutograd traces
        ]

        def finish(loss: Tensor, extras: Any, mark: Mark) -> Outcome:
            outcome = run_backward(loss, extras, mark)
            for name, reason in outcome.unused.items():
                techniques.mark_unused(name, reason)
            if regions and regions.failures:
                name, reason = next(iter(regions.failures.items()))
                self._compiler.cannot_predict(f"`{name}` fails on the simulated GPU: {reason}")
            return outcome

        regions = fwd_bwd.current_regions()
        with (
            patched(stubs),
            replaced(fwd_bwd, "packing", packing),
            same_under_capture("masks" in techniques),
            fwd_bwd.begin(gradients, self._outside, host_syncs) as run_backward,
        ):
            yield finish

    @contextlib.contextmanager
    def _outside(self) -> Iterator[None]:
        with without_function_modes(), self._compiler.with_dynamo():
            yield

    def _make_lazy_logits(self, *args: Any, **kwargs: Any) -> Tensor:
        made: Tensor = _make_wrapper_subclass(*args, **kwargs | {"device": "cpu"})
        self._simulator.place_on_gpu(made)
        return made

    def _as_compiled(self, module: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with self._compiler.compiled():
                return module.forward(*args)

        return run
