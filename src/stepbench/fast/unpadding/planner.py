"""Rewriting each batch's tape for a bucket's shapes, with its blocks on packed tokens where that is exact."""

import dataclasses
import enum
import itertools
import weakref
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor, nn

from stepbench.base.errors import StepbenchError, UnsupportedError, summary
from stepbench.fast.ops.attention import tile_table
from stepbench.fast.ops.packing import OFFSET_KEYWORDS, NoPacking, Packing
from stepbench.fast.recording.call_tree import CallTree
from stepbench.fast.recording.deferral import Deferred
from stepbench.fast.recording.lengths import Versions
from stepbench.fast.recording.probe import ProbeOutOfMemory
from stepbench.fast.recording.side_effects import NotReplayable
from stepbench.fast.recording.tape import Call, Input
from stepbench.fast.techniques import Techniques
from stepbench.fast.unpadding.buckets import Buckets, Sizes
from stepbench.fast.unpadding.packed_blocks import PackedTrials
from stepbench.fast.unpadding.padded_blocks import PaddedTrials
from stepbench.fast.unpadding.ragged import SHORTEST, RaggedBatch
from stepbench.fast.unpadding.tokenwise import BlockSummary
from stepbench.fast.unpadding.trial import Analysis
from stepbench.introspection.structure import repeated_blocks, transformers_models
from stepbench.runtime.flattening import flatten

_NOT_RAGGED = "the batch is not a dict with `input_ids` or `attention_mask` of shape [batch, length]"
_OTHER_LENGTH = "The batch's length may be an argument of a call"
_FIXED_LENGTH = f"the step does not run at another length. {_OTHER_LENGTH}"
_KEEPS_CHANGING = f"the loss function's calls keep changing. {_OTHER_LENGTH}"
_MAX_TAPES = 12  # for batches with one number of rows. Each needs its own analyses and graphs


class _Way(enum.Enum):
    """The ways to rewrite a tape, in the order in which they are tried."""

    PACKED = enum.auto()  # packed blocks, and the batch extended to a bucket's length
    PACKED_AS_GIVEN = enum.auto()  # for a tape that works at one length only, while no other has come
    PADDED = enum.auto()  # only extended, for the sake of its CUDA graph


@dataclasses.dataclass
class _Findings:
    """What is known about one tape, at all lengths."""

    rows: int
    fills: list[dict[str, float]]  # the choices that are left. An analysis that succeeds leaves only its own
    summaries: dict[nn.Module, BlockSummary] = dataclasses.field(default_factory=dict)
    analyses: dict[Hashable, Analysis] = dataclasses.field(default_factory=dict)
    refusals: dict[_Way, str] = dataclasses.field(default_factory=dict)


class Planner:
    """Chooses a bucket and the positions to compute for each batch, and keeps the analyses of the tapes."""

    def __init__(self, techniques: Techniques, tree: CallTree, drop_graphs: Callable[[], None]) -> None:
        self._techniques, self._tree, self._drop_graphs = techniques, tree, drop_graphs
        self._model, self._device = techniques.config.model, techniques.config.device
        configs = [getattr(m.config, "text_config", m.config) for m in transformers_models(self._model)]
        limits = [getattr(config, "max_position_embeddings", None) for config in configs]
        self._buckets = Buckets(min((n for n in limits if isinstance(n, int) and n > 0), default=None))
        pad_ids = [getattr(config, "pad_token_id", None) for config in configs]
        self._pad_id = next((n for n in pad_ids if isinstance(n, int) and n >= 0), 0)
        self._findings = weakref.WeakKeyDictionary[Versions, dict[Hashable, _Findings]]()
        self._first_length: int | None = None
        self._lengths_vary = False

    @property
    def settled(self) -> bool:
        """Whether more batches like those so far would need no new bucket."""
        has_buckets = "graph" in self._techniques and "unpad" not in self._techniques.reasons()
        return not has_buckets or self._buckets.settled

    def plan(self, deferred: Deferred, per_token: dict[str, Tensor]) -> tuple[Deferred, Packing | None]:
        """The tape to run in place of this one, and its packing. Without one, it is the same tape."""
        try:
            planned = self._plan(deferred, per_token)
        except UnsupportedError as error:
            self._techniques.mark_unused("unpad", str(error))
            return deferred, None
        self._techniques.mark_unused("unpad", None)
        return planned

    def _plan(self, deferred: Deferred, per_token: dict[str, Tensor]) -> tuple[Deferred, Packing]:
        batch = RaggedBatch.among(deferred.inputs, per_token)
        if batch is None:
            raise UnsupportedError(_NOT_RAGGED)
        self._first_length = self._first_length or batch.length
        self._lengths_vary |= batch.length != self._first_length
        findings = self._findings_of(deferred, batch)
        for way in _Way:
            if way not in findings.refusals and self._may_pay(way, batch):
                if not self._lengths_vary and batch.is_dense():
                    raise UnsupportedError("the batch has no padding, and its length has not changed")
                if planned := self._plan_by(way, findings, deferred, batch):
                    return planned
        raise UnsupportedError(", and ".join(dict.fromkeys(findings.refusals.values())))

    def _findings_of(self, deferred: Deferred, batch: RaggedBatch) -> _Findings:
        """What is known about the tape. If tapes keep being new, `unpad` is disabled."""
        tapes, key = self._findings.setdefault(deferred.calls[-1].versions, {}), deferred.key[1:]
        if key not in tapes:
            known = [findings for others in self._findings.values() for findings in others.values()]
            if sum(findings.rows == batch.rows for findings in known) >= _MAX_TAPES:
                self._techniques.disable(["unpad"], _KEEPS_CHANGING)
                raise UnsupportedError(_KEEPS_CHANGING)
            tapes[key] = _Findings(batch.rows, batch.fill_choices(self._pad_id))
        return tapes[key]

    def _may_pay(self, way: _Way, batch: RaggedBatch) -> bool:
        if way is _Way.PADDED:  # a first length that a bucket could have is likely to stay
            as_given = Sizes.padded(batch.rows, batch.length)
            will_vary = self._lengths_vary or self._buckets.without_graphs(as_given, True) != as_given
            return will_vary and "graph" in self._techniques
        return way is _Way.PACKED or not self._lengths_vary

    def _plan_by(
        self, way: _Way, findings: _Findings, deferred: Deferred, batch: RaggedBatch
    ) -> tuple[Deferred, Packing] | None:
        """None if the tape can never be rewritten in this way. Raises if only this batch cannot."""
        if any(at in batch.keys and not batch.inputs[at].upload for at in deferred.calls[-1].written):
            raise UnsupportedError("the step writes into the batch")
        extend, has_graphs = way is not _Way.PACKED_AS_GIVEN, "graph" in self._techniques
        if extend and batch.length < SHORTEST and len(deferred.calls) > 1:  # the analysis does not cover it
            raise UnsupportedError(f"the batch has fewer than {SHORTEST} positions")
        if has_graphs and self._buckets.plan_if_due(extend):
            self._drop_graphs()
        for kept in batch.kept_choices():
            lengths = batch.sequence_lengths() if kept is batch.real and way is not _Way.PADDED else []
            sizes = (
                Sizes.padded(batch.rows, batch.length) if way is _Way.PADDED else batch.sizes(kept, lengths)
            )
            bucket = (self._buckets.choose if has_graphs else self._buckets.without_graphs)(sizes, extend)
            if (analysis := self._analysis(way, findings, deferred, batch, bucket)) is None:
                return None
            extended = batch.extended(bucket.length)
            skipped = np.ones((batch.rows, bucket.length), bool)
            skipped[:, : batch.length] = ~kept
            is_exact = analysis.may_keep_padding or (analysis.may_skip_padding and kept is batch.real)
            if is_exact and not analysis.depends_on(torch.from_numpy(skipped), extended, self._device):
                break
        else:
            raise UnsupportedError("the loss or an extra output would depend on added padding")
        keeps_padding = bool(kept.all() and not batch.real.all())
        if keeps_padding and way is _Way.PACKED_AS_GIVEN:
            raise UnsupportedError("the loss or an extra output depends on padded positions")

        kind = NoPacking if way is _Way.PADDED else Packing
        packing = kind(analysis.calls, bucket[:2], bucket.tokens, bucket.longest if lengths else None)
        packing.filled = sizes.tokens / bucket.tokens
        if has_graphs:
            self._buckets.use(sizes, bucket)
        how = "FlashAttention" if packing.uses_flash else "attention on padded rows"
        if way is _Way.PADDED:
            how = f"the padding is computed too, since {findings.refusals[_Way.PACKED]}"
        elif keeps_padding:
            how = "the padding is computed too, since the loss depends on it"
        given = f"{int(batch.real.sum())} tokens, of {batch.real.size} in the batch"
        self._techniques.details["unpad"] = f"{bucket.tokens} positions for {given}; {how}"
        # Skipped positions fill the bucket.
        index = torch.from_numpy(skipped.argsort(axis=None, kind="stable")[: bucket.tokens])
        offsets = offsets_for(lengths, bucket)
        sequences = torch.tensor(offsets, dtype=torch.int32, device="cpu"), tile_table(offsets)
        rewritten = _rewritten(deferred, extended, packing, bucket, index, *sequences)
        if extend:
            rewritten.shortened = lambda: _at_length_of(batch.sample(SHORTEST), deferred)
        return rewritten, packing

    def _analysis(
        self, way: _Way, findings: _Findings, deferred: Deferred, batch: RaggedBatch, bucket: Sizes
    ) -> Analysis | None:
        """The tape's analysis for this bucket. None if it has failed, and `findings` then says why.

        It also sets the values that the batch is extended with.
        """
        key, extend = (way, bucket.length, bucket.longest), way is not _Way.PACKED_AS_GIVEN
        reasons = []
        for fills in findings.fills:
            batch.fills = fills
            if key in findings.analyses:
                return findings.analyses[key]
            subject = (deferred, repeated_blocks(self._model), bucket.length, self._device)
            summaries = dict(findings.summaries)
            try:
                if way is _Way.PADDED:
                    analysis = PaddedTrials(*subject).analyze(batch)
                else:
                    analysis = PackedTrials(*subject).analyze(batch, bucket, extend, summaries)
                # With these two lengths recorded, the shapes at all between them follow.
                for other in (batch.extended(bucket.length), batch.sample(SHORTEST)) if extend else ():
                    self._tree.record_at(other.length, deferred.calls, other.inputs)
                break
            except (torch.OutOfMemoryError, ProbeOutOfMemory):  # a later batch may find room
                self._drop_graphs()
                raise UnsupportedError("an uncompiled forward pass ran out of memory") from None
            except (StepbenchError, NotReplayable) as error:
                reasons.append(str(error))
            except Exception as error:
                reasons.append(f"{_FIXED_LENGTH}. It raised {summary(error, 200)}")
        else:
            findings.refusals[way] = reasons[0]
            return None
        findings.summaries, findings.analyses[key] = summaries, analysis
        findings.fills = [batch.fills] if extend else findings.fills
        for call in deferred.calls:
            call.versions.may_interpolate |= extend
            if call.guard and not call.guard.owner.uses_dynamo:  # their values would make each tape a new one
                call.guard.unread_keywords |= OFFSET_KEYWORDS.intersection(call.keywords)
        return analysis


def offsets_for(lengths: list[int], bucket: Sizes) -> list[int]:
    """Where each sequence starts among the packed tokens, in a list of the bucket's fixed size.

    FlashAttention leaves the rows of no sequence unwritten. So the positions that fill the bucket are cut
    into sequences too. The remaining sequences are empty.
    """
    ends = [0, *itertools.accumulate(lengths)]
    spare = bucket.sequences - len(lengths) + -(-bucket.tokens // bucket.longest)
    return ends + [min(ends[-1] + bucket.longest * (1 + n), bucket.tokens) for n in range(spare)]


def _at_length_of(batch: RaggedBatch, deferred: Deferred) -> Deferred:
    calls = [call.versions.by_length[batch.length] for call in deferred.calls]
    return Deferred(calls, list(batch.inputs), deferred.wanted)


def _rewritten(
    deferred: Deferred, batch: RaggedBatch, packing: Packing, bucket: Sizes, *positions: Tensor
) -> Deferred:
    """The tape at the bucket's length, with a first call that hands `positions` to the packing."""
    inputs = [*batch.inputs, *(Input(tensor, upload=True, in_batch=True) for tensor in positions)]
    slots = tuple(-1 - at for at in range(len(batch.inputs), len(inputs)))
    begin = Call(packing.begin, flatten((positions, {}), {}), slots, deferred.calls[0].flags)
    calls = _at_length_of(batch, deferred).calls
    key = (calls[-1], *deferred.key[1:], bucket)
    return Deferred([begin, *calls], inputs, deferred.wanted, key)
