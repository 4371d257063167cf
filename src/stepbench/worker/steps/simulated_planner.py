"""`unpad`'s planner on the simulated GPU: it chooses each batch's bucket, and the positions to compute.

The planner's own analyses run, on a tape of one call. They follow operators and the batch, whose values are
real. What needs the values of activations is replaced:

    comparing two trial runs     left out, since it only confirms what the rules for operators have shown
    trying FlashAttention        it runs in 16 bits from Ampere on, up to a head dim of 256
    blocks that cannot be packed only values can show that they ignore padding, so there is no prediction

The buckets are those that a long run settles on, and the largest batch gets the largest.
"""

import contextlib
import gc
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from stepbench.base.errors import UnsupportedError
from stepbench.base.patches import patched
from stepbench.compat.dispatch import disable_current_modes
from stepbench.compat.flags import Flags
from stepbench.fast.ops.packing import Packing
from stepbench.fast.ops.varlen_attention import AttentionCall
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.lengths import Versions
from stepbench.fast.recording.tape import Call, Input, Output
from stepbench.fast.techniques import Techniques
from stepbench.fast.unpadding import dependence, extension, packed_blocks, padded_blocks, tokenwise, trial
from stepbench.fast.unpadding.buckets import Buckets, Sizes
from stepbench.fast.unpadding.planner import Planner
from stepbench.fast.unpadding.ragged import RaggedBatch, per_token_tensors
from stepbench.introspection.trees import map_tensors, tensors_in
from stepbench.runtime.flattening import flatten
from stepbench.simulator.compiled.calls import Unpredictable
from stepbench.simulator.device import values
from stepbench.simulator.device.device_mode import GPU
from stepbench.simulator.device.fake_tensors import Layout
from stepbench.simulator.device.simulator import Simulator
from stepbench.simulator.memory.alloc_trace import Change

_BATCHES_TO_SETTLE = 64  # by which the buckets have been planned and opened
_MAX_MASK_ELEMENTS = 2**28  # the analyses read attention masks, so those are really computed
_FLASH_CAPABILITY, _FLASH_HEAD_DIM = (8, 0), 256
# The trials name this device. Dispatch modes see all of the simulator's tensors there.
_CPU = torch.device("cpu")


class Planned(NamedTuple):
    """How one batch runs."""

    arguments: Any
    packing: Packing | None = None
    positions: Sequence[Tensor] = ()  # for the packing

    def begin(self) -> Any:
        """Start a pass, and return the arguments to run it with."""
        if self.packing:
            self.packing.begin(*self.positions)
        return self.arguments


class _SettledBuckets(Buckets):
    """Buckets that no longer change with the number of batches, of which a simulation has few."""

    most_tokens = 0  # of the batches that they were planned for

    def settle(self, batches: Sequence[Sizes]) -> None:
        for batch in itertools.islice(itertools.cycle(batches), _BATCHES_TO_SETTLE):
            super().plan_if_due(extend=True)
            super().use(batch, super().choose(batch, extend=True))
            self.most_tokens = max(self.most_tokens, batch.tokens)
        self._waiting = []

    def plan_if_due(self, extend: bool) -> bool:
        return False

    def use(self, batch: Sizes, bucket: Sizes) -> None:
        """Open no bucket. The largest batch comes first here, and all later ones would run in its bucket."""

    def choose(self, batch: Sizes, extend: bool) -> Sizes:
        chosen = super().choose(batch, extend)
        if not extend or batch.tokens < self.most_tokens:
            return chosen
        return max([chosen, *(b for b in self._open if b.holds(batch))], key=lambda b: (b.tokens, b.length))


class _Tree:
    """What the planner asks of the call tree. The tape's one call is the same at every length."""

    def record_at(self, length: int, calls: Sequence[Call], inputs: Sequence[Input]) -> None:
        calls[0].versions.by_length[length] = calls[0]


class SimulatedPlanner(Planner):
    """Plans a call with real arguments, where its base class plans a tape."""

    def __init__(self, simulator: Simulator, techniques: Techniques) -> None:
        tree: Any = _Tree()
        super().__init__(techniques, tree, drop_graphs=lambda: None)
        self._simulator, self._device = simulator, _CPU
        # By the inputs' rows, since the analyses of a full batch do not hold for an epoch's short last one.
        self._versions = defaultdict[tuple[torch.Size, ...], Versions](Versions)
        self._settled = self._buckets = _SettledBuckets(self._buckets.max_positions)

    def expect(self, batches: Sequence[Any]) -> None:
        """Plan the buckets for a run on batches like these."""
        with self._without_trace():
            ragged = [_ragged(tensors) for tensors in map(per_token_tensors, batches) if tensors]
            sizes = [batch.sizes(batch.real, batch.sequence_lengths()) for batch in ragged]
        self._lengths_vary |= len({batch.length for batch in ragged}) > 1
        self._settled.settle(sizes)

    def plan_call(self, call: Callable[[Any], Any], arguments: Any, named: Any) -> Planned:
        """Plan `call(arguments)`, which returns the tensors that are used. `named` has the batch by key.

        Raises Unpredictable for a batch that has padding or varies in length, and is not packed.
        """
        tensors = list({id(tensor): tensor for tensor in tensors_in(arguments)}.values())
        per_token = per_token_tensors(named) if "unpad" in self._techniques else {}

        def with_tensors(others: Sequence[Tensor]) -> Any:
            by_id = dict(zip(map(id, tensors), others, strict=True))
            return map_tensors(lambda tensor: by_id[id(tensor)], arguments)

        def run(*given: Tensor) -> Tensor:
            return torch.cat([used.flatten().float() for used in tensors_in(call(with_tensors(given)))])

        with self._without_trace(), self._without_values():
            tape, packing = self.plan(self._tape(run, tensors), per_token)
            is_ragged = bool(per_token) and (self._lengths_vary or not _ragged(per_token).is_dense())
        if packing is None:
            if is_ragged:
                raise Unpredictable(
                    f"`unpad` may not pack its batches: {self._techniques.reasons()['unpad']}"
                )
            return Planned(arguments)
        inputs = [
            given.tensor.to(GPU, non_blocking=True) if given.upload else given.tensor for given in tape.inputs
        ]
        return Planned(with_tensors(inputs[: len(tensors)]), packing, inputs[len(tensors) :])

    def _analysis(
        self, way: Any, findings: Any, deferred: Deferred, batch: RaggedBatch, bucket: Sizes
    ) -> Any:
        if bucket.rows * bucket.length**2 > _MAX_MASK_ELEMENTS:
            raise UnsupportedError(
                f"the mask of {bucket.rows}×{bucket.length} tokens is too large to analyze"
            )
        return super()._analysis(way, findings, deferred, batch, bucket)

    def _tape(self, function: Callable[..., Tensor], tensors: list[Tensor]) -> Deferred:
        """Return a tape that calls the function on the tensors, and has its result in slot 0."""
        slots = tuple(-1 - at for at in range(len(tensors)))
        call = Call(function, flatten((tuple(tensors), {}), {}), slots, Flags.now(_CPU.type))
        versions = self._versions[tuple(tensor.shape[:1] for tensor in tensors)]
        call.outputs, call.versions = [Output((), 0, (torch.Size(),), shared=False)], versions
        lengths = [*versions.by_length, *(tensor.shape[1] for tensor in tensors if tensor.ndim > 1)]
        versions.by_length = dict.fromkeys(lengths, call)
        return Deferred([call], [Input(tensor, in_batch=True) for tensor in tensors], (0,), (call,))

    @contextlib.contextmanager
    def _without_trace(self) -> Iterator[None]:
        """Leave the context's operators and temporaries out of the traces, since it runs only once."""
        events = self._simulator.alloc_trace.events
        start = len(events)
        with self._simulator.op_trace.paused():
            yield
        if len(events) > start:
            torch.clear_autocast_cache()
            gc.collect()
            counts = Counter(event.block for event in events[start:] if isinstance(event, Change))
            events[start:] = [e for e in events[start:] if isinstance(e, str) or counts[e.block] == 1]

    def _without_values(self) -> contextlib.AbstractContextManager[None]:
        @contextlib.contextmanager
        def only_simulator() -> Iterator[None]:
            with disable_current_modes(), self._simulator:
                yield

        def with_large_masks(output: Layout, *others: Any) -> bool:
            is_mask = output.dtype == torch.bool and math.prod(output.size) <= _MAX_MASK_ELEMENTS
            return is_mask or worth_computing(output, *others)

        worth_computing = values.worth_computing
        modules = (dependence, extension, tokenwise, trial)
        return patched(
            [
                *((module, "disable_current_modes", only_simulator) for module in modules),
                (values, "worth_computing", with_large_masks),
                (extension, "extremes_of", lambda tree: []),
                (trial, "require_same_values", lambda *_: None),
                (packed_blocks, "flash_agrees_with_sdpa", _flash_runs),
                (padded_blocks.PaddedTrials, "analyze", _needs_values),
            ]
        )


def _ragged(per_token: dict[str, Tensor]) -> RaggedBatch:
    return RaggedBatch(list(map(Input, per_token.values())), dict(enumerate(per_token)), {})


def _flash_runs(call: AttentionCall, *_: object) -> bool:
    is_supported = torch.cuda.get_device_capability() >= _FLASH_CAPABILITY and call.dtype.itemsize == 2
    return is_supported and all(head_dim <= _FLASH_HEAD_DIM for _, head_dim in call.heads)


def _needs_values(*_: object) -> NoReturn:
    raise UnsupportedError("only real values can show whether the blocks ignore added padding")
