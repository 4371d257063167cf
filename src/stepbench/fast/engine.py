"""The gradients of one batch: by a graph that exists, else by a new one, else without one."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.axes.optimizer import weights_of
from stepbench.core.errors import UnsupportedError
from stepbench.fast import adam, batches, blame, cuda
from stepbench.fast.capture import Captured, Rehearsal, Update, rehearse
from stepbench.fast.fallback import with_fallback
from stepbench.fast.gradients import EarlyUpdate
from stepbench.fast.graphs import MOST_GRAPHS, Graphs
from stepbench.fast.passes import Outcome, Passes
from stepbench.fast.places import Derived
from stepbench.fast.replicas import Replicas
from stepbench.fast.snapshot import Snapshot, put_back
from stepbench.fast.state import State
from stepbench.fast.survey import Survey
from stepbench.fast.techniques import Techniques
from stepbench.fast.update import Sums
from stepbench.meters.clock import Mark
from stepbench.workloads.structure import transformers_models
from stepbench.workloads.trees import map_tensors, tensors_in

# The wrapper keeps autograd's accumulators alive, and they run on the stream on which they were made.
_TIED_TO_A_STREAM = (
    "DistributedDataParallel ties the backward pass to a stream that cannot be captured. "
    "Pass a model that is not wrapped, and `process_group`"
)


class Engine:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Any],
        optimizer: torch.optim.Optimizer | None,
        max_grad_norm: float | None,
        sums: Sums | None,
        device: torch.device,
        techniques: Techniques,
        replicas: Replicas | None,
    ) -> None:
        self._model, self._loss_fn, self._optimizer = model, loss_fn, optimizer
        self._max_grad_norm, self._sums = max_grad_norm, sums
        self._device, self._techniques, self._replicas = device, techniques, replicas
        self.gpu = cuda.open_gpu(device)
        self._leave_out_for_machine()
        self.passes = Passes(model, loss_fn, self.weights, device, techniques)
        self.graphs = Graphs(self.gpu, self._scan) if self.gpu else None
        self._surveyed = False
        self._overwritten: list[Tensor] = []
        self._used_again: set[Tensor] = set()  # weights that the backward pass may read after their gradient
        self._leaves: list[Tensor] = []
        self._buffers: list[Tensor] = []
        self._first_shapes: list[torch.Size] | None = None
        self.settled = True  # the next call with this batch has nothing to prepare

    def _leave_out_for_machine(self) -> None:
        if self.gpu is None:
            for name in ("graph", "masks", "attend", "head", "direct", "overlap", "update", "fuse"):
                self._techniques.leave_out(name, "it needs an NVIDIA GPU")
        elif not self.gpu.has_triton:
            for name in ("compile", "head", "update"):
                self._techniques.leave_out(name, "it needs Triton")
        elif not self.gpu.is_hopper:
            for name in ("attend", "fuse"):
                self._techniques.leave_out(name, "its kernel is made for the H100's generation")
        if self._replicas and self._replicas.wrapper:
            self._techniques.leave_out("graph", _TIED_TO_A_STREAM)
        if "graph" not in self._techniques:
            self._techniques.leave_out("direct", "it pays only within a graph")
        if not transformers_models(self._model):
            self._techniques.leave_out("masks", "only transformers builds masks of its own accord")

    def weights(self) -> list[Tensor]:
        stepped = weights_of(self._optimizer) if self._optimizer else ()
        return [
            w for w in dict.fromkeys([*self._model.parameters(), *stepped, *self._leaves]) if w.requires_grad
        ]

    def run(self, batch: Any, mark: Mark) -> Outcome:
        signature = self._signature(batch)
        found: Captured | Outcome | None = None
        if self.graphs is not None and signature is not None:
            found = self.graphs.find(signature, batch)
        self.settled = True
        if found is None:
            found = self._prepare(signature, batch, mark)
        if isinstance(found, Captured):
            self._note_graph(found)
            found = found.replay(batch)
            mark("graph")
        for name, reason in found.idle.items():
            self._techniques.note_idle(name, reason)
        return found

    def drop_graphs(self) -> None:
        if self.graphs is not None and self.gpu:
            self.graphs.clear()
            self.gpu.release_memory()
        if self._sums:
            self._sums.release()

    def _signature(self, batch: Any) -> Hashable | None:
        if self.graphs is None or "graph" not in self._techniques:
            return None
        self.graphs.begin_call()
        if self.graphs.restless:
            self._give_up_graphs(f"`{self.graphs.restless}` keeps changing, and a graph has it baked in")
            return None
        try:
            return batches.signature(batch), batches.backend_switches(), self.passes.autocast
        except UnsupportedError as error:
            self._techniques.note_idle("graph", str(error))
            return None

    def _note_graph(self, graph: Captured) -> None:
        count = len(self.graphs or ())
        asked = "; each batch is checked for the branches it takes" * graph.asks_questions
        self._techniques.note_idle("graph", None)
        self._techniques.details["graph"] = f"{count} kept{asked}"

    def _prepare(self, signature: Hashable | None, batch: Any, mark: Mark) -> Captured | Outcome:
        shapes = [tensor.shape for tensor in tensors_in(batch)]
        self._first_shapes = self._first_shapes or shapes
        self.passes.shapes_vary |= shapes != self._first_shapes
        self.passes.follow_structure()
        if not self._surveyed:
            self._survey(batch)
        self._respect_hooks()
        attempt = functools.partial(self._attempt, signature, batch, mark)
        plainly = functools.partial(self._run_and_undo, batch)
        try:
            return with_fallback(self._techniques, attempt, plainly)
        except torch.OutOfMemoryError:
            if not self.graphs:
                raise
        self.drop_graphs()  # only a capture can use the memory that they hold
        return with_fallback(self._techniques, attempt, plainly)

    def _respect_hooks(self) -> None:
        weights = self.weights()
        if not self._replicas and torch.distributed.is_available() and torch.distributed.is_initialized():
            names, why = ("graph", "head", "direct"), "gradients may be shared between processes"
        elif any(type(weight) not in (Tensor, nn.Parameter) for weight in weights):
            names, why = ("graph", "head", "direct"), "a weight is a tensor subclass"
        elif any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights):
            names, why = ("graph", "direct"), "a weight has a gradient hook"  # type: ignore[assignment]
        else:
            return
        if "graph" in self._techniques:  # once: it waits for the GPU, and every later call comes here
            self.drop_graphs()
        for name in names:
            self._techniques.leave_out(name, why)

    def _survey(self, batch: Any) -> None:
        state = self._scan()
        self._note_tensors(state)
        if state.irreversible:
            self._surveyed = True
            self._techniques.leave_out("graph", f"a rehearsal would use up part of `{state.irreversible}`")
            return
        survey = Survey([*state.tensors, *self.weights()], self._device)
        try:
            with self._undone(state), contextlib.suppress(Exception):  # the real pass will say what is wrong
                copy = self._copy(batch)
                with torch.no_grad(), torch.compiler.set_stance("force_eager"), survey:
                    self.passes.forward(copy)
                self._overwritten, self._surveyed = list(survey.overwritten), True
        finally:
            put_back(survey.overwritten)
        self._used_again = {weight for weight in self.weights() if survey.uses(weight) > 1}
        if survey.host_draw:
            self._techniques.leave_out("graph", f"{survey.host_draw} uses a random number drawn on the CPU")
        if survey.collective:  # one rank alone may meet a new shape, and rehearse
            self._techniques.leave_out("graph", f"{survey.collective} talks to other ranks")

    def _note_tensors(self, state: State) -> None:
        """The loss function may use modules that neither the model nor the optimizer holds."""
        self._leaves = [tensor for tensor in state.tensors if tensor.is_leaf and tensor.requires_grad]
        self._buffers = state.buffers

    def _attempt(self, signature: Hashable | None, batch: Any, mark: Mark) -> Captured | Outcome:
        if self.graphs is not None and signature is not None and "graph" in self._techniques:
            if not self.graphs.make_room():
                self._techniques.note_idle("graph", f"{MOST_GRAPHS} graphs for other batches are in use")
            elif graph := self._capture(batch, mark):
                self.graphs.add(signature, graph)
                return graph
        snapshot = self._snapshot(None)
        try:
            return self.passes.run(self._copy(batch), mark=mark)
        except BaseException:
            snapshot.restore()
            raise

    def _run_and_undo(self, batch: Any) -> None:
        with self._undone(self._scan()):
            self.passes.run(self._copy(batch))

    def _capture(self, batch: Any, mark: Mark) -> Captured | None:
        assert self.gpu and self.graphs is not None
        state = self._scan()
        self._note_tensors(state)
        with self._undone(state):
            rehearsal = rehearse(self.gpu, self.passes, batch)
            changed = state.change()
        if rehearsal.obstacle:
            self._give_up_graphs(rehearsal.obstacle)
            return None
        if changed:  # it may be a cache that fills once, so the next call tries again
            self.graphs.note_change(changed)
            self._techniques.note_idle("graph", f"the forward pass changes `{changed}`")
            self.settled = False
            return None

        update = self._update_in_graph(rehearsal)
        if self._sums:
            self._sums.reserve(rehearsal.gradient_types)
        mark("rehearsal")
        try:
            with self._undone(state):
                return Captured(self.gpu, self.passes, batch, rehearsal, update, mark)
        except Exception as error:
            self.graphs.clear()  # their memory pool may be spoilt
            if not (reason := blame.not_capturable(error)):
                raise
        self._give_up_graphs(reason)
        return None

    def _give_up_graphs(self, reason: str) -> None:
        self._techniques.leave_out("graph", reason)
        self.drop_graphs()

    def _update_in_graph(self, rehearsal: Rehearsal) -> Update | None:
        if self._optimizer is None or "update" not in self._techniques:
            return None
        stepped = set(weights_of(self._optimizer))
        kinds = {weight: dtype for weight, dtype in rehearsal.gradient_types.items() if weight in stepped}
        reason = (
            adam.obstacle(self._optimizer, kinds) if kinds else "no weight of the optimizer has a gradient"
        )
        self._techniques.note_idle("update", reason)
        if reason:
            return None
        ready = (rehearsal.from_one_product & stepped) - self._used_again
        fused = ready & rehearsal.fusable if "fuse" in self._techniques else set()
        optimizer = adam.GraphedAdam(self._optimizer, kinds, fused)
        early = EarlyUpdate(ready, optimizer.launch, fused, optimizer.launch_products)
        clips = self._max_grad_norm is not None
        return Update(optimizer, set(kinds), None if clips else early, self._max_grad_norm)

    def _scan(self) -> State:
        in_graph = "update" in self._techniques
        optimizer = (
            Derived(functools.partial(adam.baked_in, self._optimizer, in_graph)) if self._optimizer else None
        )
        return State(self._device, model=self._model, loss_fn=self._loss_fn, optimizer=optimizer)

    def _snapshot(self, state: State | None) -> Snapshot:
        return Snapshot({*self._model.buffers(), *self._buffers, *self._overwritten}, self._device, state)

    @contextlib.contextmanager
    def _undone(self, state: State) -> Iterator[None]:
        snapshot = self._snapshot(state)
        try:
            yield
        finally:
            snapshot.restore()

    def _copy(self, batch: Any) -> Any:
        """A pass may write into its batch. One that is partly on the CPU is taken to be meant so."""
        placed = any(tensor.device == self._device for tensor in tensors_in(batch))
        return map_tensors(
            lambda tensor: tensor.to(tensor.device if placed else self._device, copy=True), batch
        )
