"""Trial runs of a tape's forward pass, to see what happens around the blocks.

Each block's hidden state is replaced by random values, which are the same in every run. So two runs with
different amounts of padding must agree up to a few roundings, however deep the model is. That comparison is a
second line of defense, behind the rules of extension.py.
"""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepbench.base.errors import UnsupportedError
from stepbench.compat.autograd_graph import without_activations
from stepbench.compat.dispatch import TorchDispatchMode, disable_current_modes, storage_id
from stepbench.fast.ops.low_precision_layers import fp8_layers_as_plain
from stepbench.fast.ops.packing import OFFSET_KEYWORDS, BlockCall, around_blocks, map_arguments
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.host_syncs import SyncRecorder, ValueGuards
from stepbench.fast.recording.tape import Call, Tape
from stepbench.fast.unpadding.dependence import DependenceMode, any_of
from stepbench.fast.unpadding.extension import ExtensionMode, OperatorLog
from stepbench.fast.unpadding.ragged import SHORTEST, RaggedBatch
from stepbench.introspection.trees import tensors_in
from stepbench.runtime.flattening import Path, flatten
from stepbench.runtime.patching import replaced, same_under_capture
from stepbench.runtime.state.undo import Snapshot

_MAX_KEPT_ELEMENTS = 2**16  # of the intermediate results that two runs are compared by
_TOLERANCE = 2e-2  # relative. It allows for a few roundings in bf16


@dataclass
class Analysis:
    """How to run a tape at one bucket's length, and a check for each batch."""

    calls: list[BlockCall]
    guards: ValueGuards  # they recompute whether the results depend on a skipped position
    answer: bool  # for the batch that the guards were recorded with
    may_skip_padding: bool = True  # the real tokens' values depend on no padding
    may_keep_padding: bool = (
        True  # the values at all of the batch's own positions do not depend on added ones
    )

    def depends_on(self, skipped: Tensor, batch: RaggedBatch, device: torch.device) -> bool:
        """Whether the loss or an extra output of this batch depends on one of these positions."""
        return self.guards.check([*(inp.tensor for inp in batch.inputs), skipped], device) == self.answer


@dataclass
class SeenCall:
    """One call of a block, in a trial run."""

    block: nn.Module
    inputs: list[Tensor]  # apart from the previous block's output
    compared: list[Tensor] = field(default_factory=list)  # what more padding must leave as it is
    unpacks: bool = True


@dataclass
class Observation:
    """What one trial run saw."""

    calls: list[SeenCall] = field(default_factory=list)
    wanted: list[Tensor] = field(default_factory=list)  # the loss, and what else Python still holds
    results: dict[tuple[Call, Path], Tensor] = field(default_factory=dict)  # the small ones
    check: tuple[ValueGuards, bool] | None = None  # for an `Analysis`


class _AllBlocksSeen(BaseException):
    """Ends a run that is only about the blocks."""


class Trials(abc.ABC):
    """Runs one tape on several batches. A subclass says what happens in place of a block."""

    def __init__(
        self, deferred: Deferred, blocks: Collection[nn.Module], length: int, device: torch.device
    ) -> None:
        """`length` is the bucket's."""
        self._deferred, self._blocks, self._length, self._device = deferred, set(blocks), length, device
        owners = dict.fromkeys(call.guard.owner for call in deferred.calls if call.guard)
        self._states = [owner.snapshot({}) for owner in owners]  # each run restores them
        self._noise: dict[tuple[int, ...], Tensor] = {}
        self._shapes = {-1 - at: inp.tensor.shape for at, inp in enumerate(deferred.inputs)}
        self._shapes |= {out.slot: out.layout[0] for call in deferred.calls for out in call.outputs}

    @abc.abstractmethod
    def _try_block(self, call: SeenCall, run: Callable[..., Any], arguments: Any) -> Any:
        """A result of the block, which `run` calls. Of its hidden state, only the dtype and width count."""

    @abc.abstractmethod
    def _patches(self) -> contextlib.AbstractContextManager[object]:
        """What else is in place during a run."""

    def run_extended(self, batch: RaggedBatch) -> tuple[RaggedBatch, Observation]:
        """Run a short sample of the batch, and then its extension, which must give the same.

        It is very short, so that even a slice such as `x[:, :16]` is seen to take in added positions.
        Returns the sample, and what the second run saw.
        """
        short, log = batch.sample(SHORTEST), OperatorLog()
        expected = self.run(short, on_top=log)
        seen = self.run(
            short.extended(self._length), on_top=ExtensionMode(log.operators, self._length - short.length)
        )
        require_same(seen, expected)
        return short, seen

    def run(
        self,
        batch: RaggedBatch,
        block_calls: int | None = None,
        as_eager: bool = False,
        on_top: TorchDispatchMode | None = None,
    ) -> Observation:
        """Run the tape without dropout, and undo its effects. UnsupportedError rules out a rewrite.

        With `block_calls`, it ends after so many. With `as_eager`, transformers may look at the batch's
        values and skip its masks. The mode `on_top` sees the operators around the blocks.
        """
        self._batch, self._seen, self._stop_at = batch, Observation(), block_calls
        tape = Tape(self._deferred.calls, self._device, check_shapes=False)
        inputs = [inp.on(self._device) for inp in batch.inputs]
        self._skipped = torch.zeros(batch.rows, batch.length, dtype=torch.bool, device=self._device)
        sources = [t if inp.in_batch else torch.empty(0) for t, inp in zip(inputs, batch.inputs, strict=True)]
        self._recorder = SyncRecorder(self._device, [*sources, self._skipped])
        self._mode = DependenceMode(self._recorder.is_known)
        self._outputs: list[int] = []  # of the blocks, as keys of the mode's `used`
        self._passed_on: set[int] = set()
        self._private: dict[int, str] = {}  # what must not be used outside the blocks, and what it is
        self._block_inputs: list[tuple[Tensor, bool]] = []  # their flags, and whether they have positions
        if isinstance(on_top, ExtensionMode):
            for at, name in batch.keys.items():
                on_top.fills.set(inputs[at], batch.fills[name])
        last = self._deferred.calls[-1]
        written = [*last.state, *(inputs[at] for at in last.written if not batch.inputs[at].upload)]
        with self._context(written, as_eager), self._recorder.watching(), contextlib.suppress(_AllBlocksSeen):
            self._skipped_tokens = self._skipped.view(-1, 1)
            self._skipped_by_ndim = {n: self._skipped[(..., *[None] * (n - 2))] for n in range(2, 7)}
            try:
                with self._mode, on_top or contextlib.nullcontext():
                    values = tape.run(inputs, self._deferred.wanted, self._invoke)
            finally:  # such a use is also the likely cause of an error
                for key in self._private.keys() & self._mode.used.keys():
                    raise UnsupportedError(f"{self._mode.used[key]} uses {self._private[key]}")
            if len(values) < len(self._deferred.wanted):
                raise UnsupportedError("the loss function keeps a key-value cache")
            self._seen.wanted = list(values.values())
            if not as_eager:
                self._finish(written, on_top.lower_bounds if isinstance(on_top, ExtensionMode) else [])
        return self._seen

    def _is_shaped_by_the_loss_function(self, tensor: Tensor) -> bool:
        """Whether a known tensor within the model's call follows from something that `loss_fn` has computed.

        transformers' masks are the same function of any padding, so a few samples show what they do. The
        user's code may reorder rows or give the mask's values a meaning, which the samples would miss.
        """
        return any(self._recorder.follows_from(tensor, other) for other in self._computed)

    def _keep_private(self, tensor: Tensor, what: str = "a value from inside a block") -> None:
        self._private[self._mode.watch(tensor)] = what

    def _finish(self, written: list[Tensor], lower_bounds: list[tuple[Tensor, float]]) -> None:
        """Record the check. `written` are the tensors that outlive the step, and that it writes to."""
        seen, mode, recorder = self._seen, self._mode, self._recorder
        if not seen.calls:
            raise UnsupportedError("the model calls no repeated blocks")
        if recorder.read_values or recorder.unsupported_reason:
            raise UnsupportedError("the forward pass branches on values, which padding may change")
        for call, output in zip(seen.calls, self._outputs, strict=True):
            call.unpacks = output in mode.used or output not in self._passed_on
        results = [flags for flags in map(mode.flags_of, (*seen.wanted, *written)) if flags is not None]
        for flags, has_positions in self._block_inputs:  # those of skipped positions do not count
            results.append(flags & ~self._skipped_by_ndim[flags.ndim] if has_positions else flags)
        for below in [tensor < bound for tensor, bound in lower_bounds]:
            with disable_current_modes():  # the indices that build a mask are constants, and need no check
                never = recorder.is_known(below) and not recorder.sources_of(below) and not below.any()
            results += [] if never else [below]
        answer = bool(any_of([self._skipped.new_zeros(()), *(flags.any() for flags in results)]))
        if recorder.unsupported_reason:
            raise UnsupportedError("the batch alone does not decide which positions the loss depends on")
        seen.check = recorder.recorded().value_guards, answer

    def _invoke(self, call: Call, args: Any, kwargs: Any) -> Any:
        operands: dict[Path, Tensor] = {}
        flatten((args, kwargs), operands)
        overwritten = {-1 - at for at in self._deferred.calls[-1].written}
        pairs = zip(operands.values(), call.operands, strict=True)
        self._computed = [tensor for tensor, slot in pairs if slot >= 0 or slot in overwritten]
        if call.guard and call.guard.owner.uses_dynamo:
            parts = call.function.modules() if isinstance(call.function, nn.Module) else ()
            resized = [t.shape for t in operands.values()] != [self._shapes[slot] for slot in call.operands]
            if resized or not self._blocks.isdisjoint(parts):
                label = call.guard.owner.label
                raise UnsupportedError(
                    f"your own Python runs in or around `{label}`, and would see other shapes"
                )
        for tensor in tensors_in([kwargs[key] for key in OFFSET_KEYWORDS.intersection(kwargs)]):
            self._keep_private(tensor, "the offsets of the packed sequences")
        result = call.function(*args, **kwargs)
        found: dict[Path, Tensor] = {}
        flatten(result, found, any_object=True)
        self._mode.note_use(found.values())
        self._seen.results |= {(call, at): t for at, t in found.items() if t.numel() <= _MAX_KEPT_ELEMENTS}
        return result

    def _in_place_of_block(self, block: nn.Module, run: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Note the block's inputs, and return random values that depend on the skipped positions."""
        mode, given = self._mode, list[Tensor]()
        map_arguments(given.append, (args, kwargs))
        # In a dict or a list, an earlier block may have left values for this one.
        others = (t for t in tensors_in((args, kwargs)) if not any(t is known for known in given))
        given += [tensor for tensor in others if storage_id(tensor) not in self._private]
        previous = [tensor for tensor in given if storage_id(tensor) in self._outputs[-1:]]
        self._passed_on.update(map(storage_id, previous))
        call = SeenCall(block, [tensor for tensor in given if not any(tensor is t for t in previous)])
        mode.note_use(call.inputs)
        with disable_current_modes():
            result = self._try_block(call, run, (args, kwargs))
            hidden = self._random_like(result if isinstance(result, Tensor) else result[0])
        self._seen.calls.append(call)
        if len(self._seen.calls) == self._stop_at:
            raise _AllBlocksSeen
        untouched = self._passed_on.difference(mode.used)
        for tensor in given:
            with disable_current_modes():  # flags that are made here are not known, which rules out a rewrite
                flags = None if storage_id(tensor) in untouched else mode.flags_of(tensor)
            if flags is not None:
                self._block_inputs.append((flags, tensor.shape[:2] == self._skipped.shape))
        mode.set_flags(hidden, self._skipped_by_ndim[hidden.ndim])
        self._outputs.append(mode.watch(hidden))
        return hidden if isinstance(result, Tensor) else (hidden, *result[1:])

    def _random_like(self, hidden: Tensor) -> Tensor:
        """Other values for each call of a block. They need a gradient, or a checkpoint would warn."""
        width, batch = hidden.shape[2:], self._batch
        if width not in self._noise:
            self._noise[width] = torch.randn(batch.rows, self._length, *width, device=self._device)
        noise = self._noise[width][:, : batch.length].roll(len(self._seen.calls), -1)
        return noise.to(hidden.dtype).contiguous().requires_grad_().clone()

    @contextlib.contextmanager
    def _context(self, written: list[Tensor], as_eager: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for state in (None, *self._states):
                stack.callback(Snapshot([] if state else written, self._device, state).restore)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(same_under_capture(drop_masks=as_eager))
            stack.enter_context(without_activations())
            stack.enter_context(fp8_layers_as_plain())
            stack.enter_context(replaced(functional, "dropout", lambda input, *_, **__: input))
            stack.enter_context(around_blocks(self._blocks, self._in_place_of_block))
            stack.enter_context(self._patches())
            yield


def require_same(extended: Observation, short: Observation) -> None:
    """Raise unless the run with more padding had the same values, at the positions that both have."""
    pairs = list(zip(extended.wanted, short.wanted, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        raise UnsupportedError("the loss function returns or keeps a value for each position, padding too")
    for one, other in zip(extended.calls, short.calls, strict=True):
        pairs += zip(one.compared, other.compared, strict=True)
    results = ((a, short.results.get(key)) for key, a in extended.results.items())
    pairs += [(a, b) for a, b in results if b is not None and a.shape == b.shape]
    require_same_values(pairs)


def require_same_values(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Raise unless each pair's first tensor starts with the values of its second, up to rounding."""
    for a, b in {(id(a), id(b)): (a.detach(), b.detach()) for a, b in pairs}.values():
        a = a[tuple(map(slice, b.shape))]
        if a.is_floating_point() or a.is_complex():
            same_nans = torch.equal(a.isnan(), b.isnan())
            a, b = (t.nan_to_num(0, 0, 0).to(torch.promote_types(t.dtype, torch.float32)) for t in (a, b))
            is_same = same_nans and bool((a - b).norm() <= _TOLERANCE * b.norm())
        else:
            is_same = torch.equal(a, b)
        if not is_same:
            raise UnsupportedError("the result depends on how much padding the batch has")
