"""`boost`'s engine on the simulated GPU, for the steps that it would run whole, as one CUDA graph.

The real engine records the script from its model's call to its `backward`, and runs that tape in a capture.
Here the same stretch of the script runs at once, with the techniques in place. Whatever would make the real
engine split the step or run it by blocks raises Unpredictable.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stepbench.base.patches import patched
from stepbench.compat.function_mode import DisableTorchFunctionSubclass
from stepbench.compat.modules import has_backward_hooks
from stepbench.fast.boost.deferral import named_arguments
from stepbench.fast.boost.engine import ScriptEngine
from stepbench.fast.boost.graph_memory import MARGIN
from stepbench.fast.forward_backward import Finish
from stepbench.fast.ops.gradients import Gradients
from stepbench.fast.ops.lazy_logits import Head, LazyLogits
from stepbench.fast.recording.placeholder import Placeholder
from stepbench.fast.recording.torch_functions import DESCRIBING
from stepbench.fast.techniques import Techniques
from stepbench.fast.unpadding.ragged import per_token_tensors
from stepbench.introspection.source_lines import quoted_caller
from stepbench.introspection.trees import map_tensors, tensors_in
from stepbench.meters.clock import no_mark
from stepbench.runtime.patching import is_cache, replaced_in_class
from stepbench.runtime.state.python_state import PythonState
from stepbench.runtime.state.undo import host_random_state
from stepbench.runtime.user_code import package_of
from stepbench.simulator.compiled.calls import Unpredictable
from stepbench.simulator.context import SimulatedGpu
from stepbench.simulator.memory.alloc_trace import EMPTY_CACHE, Block
from stepbench.worker.steps.simulated_passes import SimulatedPasses
from stepbench.worker.steps.simulated_planner import Planned, SimulatedPlanner

GiveUp = Callable[[str], NoReturn]


class SimulatedEngine(ScriptEngine):
    """A `ScriptEngine` that only shows the simulator its allocations and kernels."""

    def __init__(
        self,
        gpu: SimulatedGpu,
        sample: Callable[[], Sequence[Any]],
        give_up: GiveUp,
        techniques: Techniques,
        on_check: Callable[[], None],
    ) -> None:
        """`sample()` returns some of the training batches. `give_up(reason)` ends the estimate."""
        super().__init__(techniques, on_check)
        self._simulator, self._compiler, self._give_up = gpu.simulator, gpu.compiler, give_up
        self._passes = SimulatedPasses(gpu.simulator, gpu.compiler, self.fwd_bwd)
        self._simulated_planner, self._sample = SimulatedPlanner(gpu.simulator, techniques), sample
        self._open: contextlib.ExitStack | None = None  # from the model's call to `backward`
        self._is_packed = False
        self._live_before: set[Block] = set()
        self._outputs: list[weakref.ref[Any]] = []  # the tensors and caches that this pass has returned
        self._unread: list[Any] = []  # the families of lazy logits that were postponed
        self._copies: list[Tensor] = []  # of the parameters, for postponed outputs

    @property
    def is_recording(self) -> bool:
        return self._open is not None

    def room_needed(self) -> int:
        """Return the bytes that must stay free for the real engine to run its passes as these ran."""
        return max(self.memory.needed_bytes(), MARGIN * sum(copy.nbytes for copy in self._copies))

    def call(
        self, module: nn.Module, run: Callable[[], Any], args: Sequence[Any], kwargs: Any, may_record: bool
    ) -> Any:
        if not (may_record or self.is_recording):  # an evaluation that lacks `no_grad`
            return run()
        if self._is_packed:
            self._give_up("the script calls its model twice in a pass on packed tokens")
        planned = Planned((args, kwargs)) if self.is_recording else self._begin(module, args, kwargs)
        drawn, (args, kwargs) = host_random_state(), planned.begin()
        result = module(*args, **kwargs) if planned.packing else run()
        if host_random_state() != drawn:
            self._give_up("the forward pass draws random numbers with Python or NumPy")
        if line := self._simulator.random_read_at:
            self._give_up(f"{line} reads a value that a CUDA graph cannot")
        if planned.packing:
            result = self._without_positions(result, _shape_of(module, args, kwargs))
        parts = result.values() if isinstance(result, Mapping) else result if type(result) is tuple else ()
        self._outputs += map(weakref.ref, [*tensors_in(result), *filter(is_cache, parts)])
        return result

    def close(self, reason: str = "the script calls no `backward`") -> None:
        if self._open:
            self._give_up(reason)

    @contextlib.contextmanager
    def backward(self, outputs: Sequence[Any], accumulates: bool) -> Iterator[None]:
        if not self.is_busy:
            self._give_up("a backward pass is not the plain `backward()` of a loss from the model's call")
        yield

    def _begin(self, module: nn.Module, args: Sequence[Any], kwargs: Any) -> Planned:
        """Plan the call's batch, and open the pass that would be captured."""
        if not self.passes:
            self._simulated_planner.expect(self._sample())
        self._require_whole_steps()
        planned = self._plan(module, args, kwargs)
        self._passes.record_python(planned.packing)
        self._live_before = set(self._simulator.alloc_trace.live)
        self._open = stack = contextlib.ExitStack()
        if self.passes == 1:  # the first may fill a cache
            stack.enter_context(self._requiring_unchanged_blocks())
        self._is_packed = planned.packing is not None
        stack.enter_context(self._compiler.captured())
        compute_kept = Head.compute_kept

        def compute_unless_postponed(head: Head) -> None:
            if not self._unread:
                compute_kept(head)

        stack.enter_context(patched([(Head, "compute_kept", compute_unless_postponed)]))
        finish = stack.enter_context(
            self._passes.begin(Gradients(self.fwd_bwd.side_stream()), planned.packing)
        )

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            until_called.close()
            if any(value is not None and value is not False for value in (*args, *kwargs.values())):
                self._give_up(f"{quoted_caller()} passes an option to `backward`")
            self._finish(finish, loss)

        until_called = stack.enter_context(contextlib.ExitStack())
        until_called.enter_context(replaced_in_class(Tensor, "backward", backward))
        return planned

    def _require_whole_steps(self) -> None:
        self._disable_for_params()
        self.fwd_bwd.follow_structure()
        if "graph" not in self.techniques:
            self._give_up(f"boost can have no CUDA graph here: {self.techniques.reasons()['graph']}")
        parts = self.fwd_bwd.model.modules()
        if has_backward_hooks(self.fwd_bwd.model):
            self._give_up("a module has a backward hook")
        if any(package_of(getattr(part.forward, "__module__", None)) == "liger_kernel" for part in parts):
            self._give_up("boost cannot capture Liger's kernels")
        if any(family.computed for family in self._unread):
            self._give_up("the script reads its logits after the backward pass")

    @contextlib.contextmanager
    def _requiring_unchanged_blocks(self) -> Iterator[None]:
        """A block that changes Python state has to run in each step, and so is not compiled."""
        with self._simulator.paused():
            state = PythonState(torch.device("cpu"), {"blocks": self.fwd_bwd.compiled_modules})
        yield
        with self._simulator.paused():
            # The snapshot also has any global whose name the blocks' code has, which the script may set.
            if changed := next((name for name, _ in state.changes() if name.startswith("blocks")), None):
                self._give_up(f"the step changes `{changed}`, so boost may not compile its blocks")

    def _plan(self, module: nn.Module, args: Sequence[Any], kwargs: Any) -> Planned:
        def used_outputs(arguments: Any) -> list[Tensor]:
            result, shape = module(*arguments[0], **arguments[1]), _shape_of(module, *arguments)
            if not (used := [tensor for tensor in tensors_in(result) if not _has_positions(tensor, shape)]):
                self._give_up("the script computes its loss from each position of a padded batch")
            return used

        self._shapes = [tensor.shape for tensor in tensors_in((args, kwargs))]
        self._note_shapes()
        named = named_arguments(module, args, kwargs)
        per_token = per_token_tensors(named) if "unpad" in self.techniques else {}
        if not all(map(self.host_copies.has, per_token.values())) and "attention_mask" in per_token:
            per_token["attention_mask"].cpu()  # the planner waits for the GPU to read it
        try:
            planned = self._simulated_planner.plan_call(used_outputs, (args, kwargs), named)
        except Unpredictable as error:
            self._give_up(str(error))
        if self.fwd_bwd.shapes_vary and not planned.packing:
            self._give_up("its batches vary in shape, and each shape needs a CUDA graph of its own")
        return planned

    def _without_positions(self, result: Any, shape: tuple[int, ...]) -> Any:
        """Replace the outputs that have a value for each position, which a packed pass does not compute."""

        def unread(tensor: Tensor) -> Tensor:
            if not _has_positions(tensor, shape):
                return tensor
            made = _Unread((tensor.shape, None, tensor.dtype, "cpu", False))
            made.give_up = self._give_up
            return made

        return map_tensors(unread, result)

    def _finish(self, finish: Finish, loss: Tensor) -> None:
        """Run the backward pass, end the capture, and hand the gradients to the script."""
        copied = self._postpone()
        assert self._open
        with self._open, self._busy():
            outcome = finish(loss, None, no_mark)
        self._open, self._is_packed, self._copies = None, False, []
        if not self.passes:  # as around a capture
            self._simulator.alloc_trace.events.append(EMPTY_CACHE)
        with torch.no_grad():
            self._copies = list(torch._foreach_mul(copied, 1)) if copied else []
            for block in filter(None, map(self._simulator.block_of, outcome.gradients.values())):
                block.kind = "gradients"
            with self._simulator.allocating_as("gradients"):
                self.grad_buffer.add(outcome.gradients)
        del outcome
        for block in self._simulator.alloc_trace.live - self._live_before:  # what the script holds
            block.outlives_graph = True
        self._count_pass(is_whole=True)
        self.has_replayed = True

    def _postpone(self) -> list[Tensor]:
        """Postpone the large outputs that the script holds. Return the parameters to copy for them."""
        held, self._outputs = [alive for ref in self._outputs if (alive := ref()) is not None], []
        constant = {param for param in self._under_adapters if not param.requires_grad}
        copied: list[Tensor] = [param for param in self.fwd_bwd.model.parameters() if param not in constant]
        copied_bytes = sum(param.nbytes for param in copied)

        def is_postponed(output: Any) -> bool:
            if is_cache(output) or isinstance(output, _Unread):
                return True
            return bool(2 * output.numel() * output.dtype.itemsize > copied_bytes)

        later = list(filter(is_postponed, held))
        self._unread = [t.family for t in later if isinstance(t, LazyLogits) and not t.family.computed]
        return copied if later else []


class _Unread(Placeholder):
    """An output that a packed pass does not compute. Using it ends the estimate."""

    give_up: GiveUp

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in DESCRIBING:
            unread = next(tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, _Unread))
            unread.give_up(f"{quoted_caller()} uses an output at each position of a padded batch")
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _shape_of(module: nn.Module, args: Sequence[Any], kwargs: Any) -> tuple[int, ...]:
    """Return the rows and the length of the call's batch."""
    return next(iter(per_token_tensors(named_arguments(module, args, kwargs)).values())).shape[:2]


def _has_positions(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return tensor.ndim > 2 and tensor.shape[:2] == shape
