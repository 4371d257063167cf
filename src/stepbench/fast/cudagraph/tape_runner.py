"""Running a tape: by replaying its CUDA graph, else by capturing a new one, else without a graph."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from stepbench.axes.optimizer import params_of
from stepbench.compat.dispatch import storage_id
from stepbench.fast import failure_reason
from stepbench.fast.compiler.regions import Outside
from stepbench.fast.cudagraph import capture
from stepbench.fast.cudagraph.capture import CapturedGraph, Forward, Update, WarmupResult
from stepbench.fast.cudagraph.graph_cache import Graph, GraphCache
from stepbench.fast.cudagraph.split_graph import SplitGraph, without_loss
from stepbench.fast.fallback import with_fallback
from stepbench.fast.forward_backward import Finish, ForwardBackward, Outcome
from stepbench.fast.ops import adam, tables
from stepbench.fast.ops.gradients import EarlyUpdate
from stepbench.fast.recording.call_tree import CallTree
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.lengths import Versions
from stepbench.fast.recording.probe import Probe
from stepbench.fast.recording.side_effects import NotReplayable
from stepbench.fast.recording.tape import Call, Tape
from stepbench.fast.techniques.update import FOREIGN_GRADIENT, NO_GRADIENT
from stepbench.meters.clock import Mark, no_mark
from stepbench.runtime.patching import same_under_capture
from stepbench.runtime.state.undo import Snapshot

T = TypeVar("T")
G = TypeVar("G", bound=Graph)

# Graphs are given up after 5 changes in a row that are at most 10 calls apart.
_QUIET_CALLS, _MAX_CHANGES = 10, 5
# Recording a tape costs a forward pass. So tapes that get no graph have a budget, which grows slowly.
_MAX_TAPES_WITHOUT_GRAPH, _CALLS_PER_TAPE = 32, 100
_SPLIT_DIFFERS = "a separate graph for the backward pass gives other gradients than one pass does"


class TapeRunner:
    """Owns a step's call tree and its graphs, and stops recording and capturing where that does not pay."""

    def __init__(
        self,
        fwd_bwd: ForwardBackward,
        before_pass: Callable[[], None],
        before_capture: Callable[[Collection[Tensor]], None],
    ) -> None:
        """`before_capture` gets the leaves that the backward pass reaches."""
        self._before_capture = before_capture
        self._fwd_bwd, self._techniques, self._before_pass = fwd_bwd, fwd_bwd.techniques, before_pass
        self._device, self._optimizer, gpu = fwd_bwd.device, fwd_bwd.config.optimizer, fwd_bwd.config.gpu
        self._accumulates = fwd_bwd.config.accumulate > 1  # then the update is in none of these graphs
        self._release_memory = gpu.release_memory if gpu else lambda: None
        self._graphs = GraphCache(self._release_memory, self._optimizer_state)
        self.tree = CallTree(self._techniques, self._on_change, self._require_room)
        self.calls = self._last_change = self._changes = self._last_tape = self._tapes_without_graph = 0
        self._probes = weakref.WeakKeyDictionary[Call, dict[Hashable, Probe]]()
        self.captures, self._tried_split = 0, weakref.WeakSet[Versions]()
        self.activations_of: object = None  # the split pass whose activations are in the graphs' pool
        self.keeps_changing = False  # some value changes so often that tapes are not worth recording

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def begin_call(self) -> None:
        self._graphs.calls = self.calls = self.calls + 1
        self.tree.is_settled = True

    def end_call(self) -> None:
        self.tree.end_call()
        if self.keeps_changing:
            self.tree.clear()

    def drop_graphs(self) -> None:
        """Delete all graphs and free their memory. It waits for the GPU."""
        self._graphs.clear()
        self._release_memory()

    def _on_change(self, name: str, graphs_are_stale: bool) -> None:
        """Note that a value that tapes depend on has changed. If that keeps happening, give up on graphs."""
        if graphs_are_stale:
            self._graphs.clear()
        if self._last_change == self.calls:  # several modules may have changed at once
            return
        self._changes = self._changes + 1 if self.calls - self._last_change <= _QUIET_CALLS else 1
        self._last_change = self.calls
        if self._changes >= _MAX_CHANGES:
            self.give_up_graphs(f"`{name}` keeps changing, and each value would need a new graph")
            self.keeps_changing = True

    def _require_room(self) -> None:
        """Raise NotReplayable if a new tape is not worth recording. A call counts only once."""
        if self._last_tape == self.calls:
            return
        if "graph" in self._techniques:
            self._graphs.require_room()
        if self._tapes_without_graph >= _MAX_TAPES_WITHOUT_GRAPH + self.calls // _CALLS_PER_TAPE:
            raise NotReplayable("too many different steps were recorded that could not be captured")
        self._tapes_without_graph, self._last_tape = self._tapes_without_graph + 1, self.calls

    def open_pass(
        self, deferred: Deferred, stack: contextlib.ExitStack, outside: Outside
    ) -> tuple[dict[int, Tensor], Finish]:
        """Run the tape so far without a graph, for a loss function that needs real values to go on.

        Returns those values by slot, and the function that runs the backward pass. The techniques stay in
        place until `stack` closes.
        """
        self._before_pass()
        tape = Tape(deferred.calls, self._device)

        def attempt(keep: bool = True) -> tuple[dict[int, Tensor], Finish]:
            with self.undone(deferred, only_on_error=keep), contextlib.ExitStack() as own:
                finish = own.enter_context(self._fwd_bwd.begin(None, outside))
                values = tape.run([inp.on(self._device) for inp in deferred.inputs], deferred.wanted)
                if keep:
                    stack.enter_context(own.pop_all())
            return values, finish

        return self._with_fallback(attempt, lambda: attempt(keep=False))

    def run(self, deferred: Deferred, loss_slot: int, mark: Mark) -> Outcome:
        """Run a complete tape, forward and backward. The outcome's extras are the other wanted slots."""
        # An update inside the graph would miss the gradients of another backward pass.
        optimizer = self._optimizer if "update" in self._techniques and not self._accumulates else None
        updates = optimizer is not None and all(param.grad is None for param in params_of(optimizer))
        key = (deferred.key, updates)
        found: Graph | Outcome | None = None
        if "graph" in self._techniques:
            if self._graphs.are_stale():
                self._on_change("optimizer.state", True)
            found = self._graphs.find(key, deferred.inputs)
        if found is None:
            self._before_pass()
            tape = Tape(deferred.calls, self._device)

            def forward(inputs: Sequence[Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
                values = tape.run(inputs, deferred.wanted)
                return values.pop(loss_slot), values

            attempt = functools.partial(self._attempt, key, updates, deferred, forward, mark)
            found = self._with_fallback(attempt, lambda: self._run_once(deferred, forward, mark=None))
        if isinstance(found, Outcome):
            return found
        assert isinstance(found, CapturedGraph)
        self.activations_of = None
        self._techniques.mark_unused("graph", None)
        checked = "; each batch is checked for the branches it takes" if found.has_value_guards else ""
        self._techniques.details["graph"] = f"{len(self._graphs)} kept{checked}"
        outcome = found.replay(deferred.inputs)
        mark("graph")
        return outcome

    def split_graph(self, deferred: Deferred) -> SplitGraph:
        """The two graphs of a tape that ends with its wanted outputs. It may raise NotReplayable."""
        key = (deferred.key, SplitGraph)
        if (graph := self._graphs.find(key, deferred.inputs)) is None:
            self._before_pass()
            if "graph" not in self._techniques:
                raise NotReplayable(self._techniques.reasons()["graph"])
            forward = without_loss(Tape(deferred.calls, self._device), deferred.wanted)
            make = functools.partial(SplitGraph, self._fwd_bwd, forward, deferred.inputs)
            graph = self._capture(key, deferred, forward, make)
            if (tape := deferred.calls[-1].versions) not in self._tried_split:
                self.activations_of = None
                with same_under_capture(drop_masks="masks" in self._techniques):
                    agrees = graph.agrees_with(self._fwd_bwd, forward, deferred.inputs)
                if not agrees:
                    self.give_up_graphs(_SPLIT_DIFFERS)
                    raise NotReplayable(_SPLIT_DIFFERS)
                self._tried_split.add(tape)
        assert isinstance(graph, SplitGraph)
        self._techniques.mark_unused("graph", None)
        return graph

    def _with_fallback(self, attempt: Callable[[], T], run_plain: Callable[[], object]) -> T:
        """`with_fallback`, and once more without the cached graphs if memory runs out."""
        try:
            return with_fallback(self._techniques, attempt, run_plain)
        except torch.OutOfMemoryError:
            if not self._graphs:
                raise
        self.drop_graphs()  # only a capture can use the memory that they hold
        return with_fallback(self._techniques, attempt, run_plain)

    def _attempt(
        self, key: Hashable, updates: bool, deferred: Deferred, forward: Forward, mark: Mark
    ) -> CapturedGraph | Outcome:
        """Capture and cache a graph if possible. Otherwise run the tape and return its outcome."""
        if "graph" in self._techniques:
            make = functools.partial(self._whole_graph, updates, deferred, forward, mark)
            try:
                return self._capture(key, deferred, forward, make)
            except NotReplayable as error:
                self._techniques.mark_unused("graph", str(error))
        return self._run_once(deferred, forward, mark)

    def _run_once(self, deferred: Deferred, forward: Forward, mark: Mark | None) -> Outcome:
        """Run the tape without a graph. With `mark=None` it is only a trial, whose effects are undone."""
        with self.undone(deferred, only_on_error=mark is not None):
            inputs = [inp.on(self._device) for inp in deferred.inputs]
            return self._fwd_bwd.run(lambda: forward(inputs), mark=mark or no_mark)

    def _capture(
        self, key: Hashable, deferred: Deferred, forward: Forward, make: Callable[[WarmupResult], G]
    ) -> G:
        """Probe and warm up the tape, have `make` capture it, and cache the graph. Each run is undone.

        Raises NotReplayable if it cannot be done.
        """
        self._graphs.require_room()
        probe, inputs = self._probe(deferred), deferred.inputs
        static = capture.StaticInputs(inputs, probe, self._device)
        if not static.match(inputs):
            raise NotReplayable("the step writes into a tensor of the batch that shares memory with another")
        self._graphs.make_room()
        undone = functools.partial(self.undone, deferred, also=[*probe.effects.written, *probe.buffers])
        tried: set[str] | None = None
        while tried != (tried := set(self._techniques)):  # once more, if one of them fails to compile
            with undone():
                warmup = capture.warm_up(self._fwd_bwd, forward, inputs, static, probe)
        reason = warmup.unsupported_reason
        if not reason:
            del probe
            self._before_capture(warmup.gradient_dtypes)
            try:
                with undone():
                    graph = make(warmup)
            except Exception as error:
                self._graphs.clear()  # their memory pool may be unusable
                if not (reason := failure_reason.not_capturable(error)):
                    raise
            else:
                self._graphs.add(key, graph)
                self.captures += 1
                self._tapes_without_graph = max(self._tapes_without_graph - 1, 0)
                return graph
        self.give_up_graphs(reason)
        raise NotReplayable(reason)

    def _whole_graph(
        self, updates: bool, deferred: Deferred, forward: Forward, mark: Mark, warmup: WarmupResult
    ) -> CapturedGraph:
        """Capture the forward and the backward pass, with the update if that can be part of it."""
        update, accumulates = None, self._accumulates and "update" in self._techniques
        if accumulates:
            unused = _why_not_summed(warmup)
        else:
            update, unused = self._update_in_graph(warmup, updates)
        mark("warm-up")
        sums = accumulates and not unused
        graph = CapturedGraph(self._fwd_bwd, forward, deferred.inputs, warmup, update, sums, mark)
        graph.unused["update"] = unused
        return graph

    def _probe(self, deferred: Deferred) -> Probe:
        """Probe the tape for a capture, since another batch may take other branches within the same tape.

        A tape that `unpad` has rewritten has no such branches. So its buckets share a probe of a short batch.
        """
        probed = deferred.shortened() if deferred.shortened else deferred
        trained = [storage_id(given.tensor) for given in probed.inputs if given.tensor.requires_grad]
        known = self._probes.setdefault(probed.calls[-1], {}) if deferred.shortened else {}
        if (key := (probed.key[1:], *trained)) in known:
            return known[key]
        probe, inputs = self.tree.probe(), [given.on(self._device) for given in probed.inputs]
        try:
            Tape(probed.calls, self._device).run(inputs, (), probe.invoke)
        finally:
            probe.undo()
        probe.buffers = {buffer: buffer for buffer in probe.buffers}  # frees their copies
        known.clear()
        if not probe.effects.written:  # they may be other tensors the next time
            known[key] = probe
        return probe

    def give_up_graphs(self, reason: str) -> None:
        """Disable the technique `graph`, and free its memory."""
        self._techniques.disable(["graph"], reason)
        self.drop_graphs()

    def _update_in_graph(self, warmup: WarmupResult, updates: bool) -> tuple[Update | None, str | None]:
        """Returns the update to capture and None, or None and why `optimizer.step()` must run instead."""
        if self._optimizer is None or "update" not in self._techniques:
            return None, None
        if not updates:
            return None, FOREIGN_GRADIENT
        stepped = set(params_of(self._optimizer))
        dtypes = {param: dtype for param, dtype in warmup.gradient_dtypes.items() if param in stepped}
        if not dtypes:
            return None, NO_GRADIENT
        if reason := adam.unsupported_reason(self._optimizer, dtypes):
            return None, reason
        ready = warmup.ready_early & stepped
        fused = ready & warmup.fusable if "fuse" in self._techniques else set()
        optimizer = adam.GraphedAdam(self._optimizer, dtypes, fused)
        early = EarlyUpdate(ready, optimizer.launch, fused, optimizer.launch_fused)
        clips = self._fwd_bwd.config.max_grad_norm is not None
        return Update(optimizer, set(dtypes), None if clips else early), None

    def _optimizer_state(self) -> object:
        with_update = "update" in self._techniques and not self._accumulates
        return self._optimizer and adam.captured_state(self._optimizer, with_update)

    @contextlib.contextmanager
    def undone(
        self, deferred: Deferred, only_on_error: bool = False, also: Iterable[Tensor] = ()
    ) -> Iterator[None]:
        """On exit, restore the RNG state and the existing tensors that the tape writes to."""
        written = list(also)
        for last in deferred.calls[-1:]:
            written += [*last.state, *(deferred.inputs[at].tensor for at in last.written)]
        snapshot = Snapshot(written, self._device, None)
        try:
            yield
        except BaseException:
            snapshot.restore()
            raise
        if not only_on_error:
            snapshot.restore()


def _why_not_summed(warmup: WarmupResult) -> str | None:
    """Why a `WeightedSum` cannot take these gradients, or None if it can."""
    if not warmup.gradient_dtypes:
        return NO_GRADIENT
    return None if all(map(tables.is_usual, warmup.gradient_dtypes)) else tables.UNUSUAL
