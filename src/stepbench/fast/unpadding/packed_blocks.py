"""Deciding whether a tape gives the same results with its blocks on packed tokens.

All of these must hold:

- The blocks mix tokens only in attention (tokenwise.py), and only their hidden state is used outside them.
- The model builds its attention mask from the batch's own, and it hides the padding.
- More padding on the right changes neither the blocks' inputs nor the results.

Whether the loss depends on padded positions may differ from batch to batch, so that is left to a check.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.base.errors import UnsupportedError
from stepbench.fast.ops.packing import BlockCall, explicit_masks, is_mask
from stepbench.fast.ops.varlen_attention import AttentionCall, Window, flash_agrees_with_sdpa, mask_of
from stepbench.fast.unpadding.buckets import Sizes
from stepbench.fast.unpadding.ragged import MASK, POSITIONS, RaggedBatch
from stepbench.fast.unpadding.tokenwise import BlockChecker, BlockSummary
from stepbench.fast.unpadding.trial import Analysis, SeenCall, Trials
from stepbench.runtime.state.undo import Snapshot


class PackedTrials(Trials):
    """Trial runs in which a block runs only when it is first seen, to be checked."""

    def analyze(
        self, batch: RaggedBatch, bucket: Sizes, extend: bool, summaries: dict[nn.Module, BlockSummary]
    ) -> Analysis:
        """Analyze the tape at the bucket's length, or raise UnsupportedError with the reason.

        With `extend`, batches may be shorter than that. `summaries` has the blocks that an earlier analysis
        of this tape has checked, and gains the others.
        """
        self._summaries, self._checked_masks = summaries, list[Tensor]()
        self._checker = BlockChecker(self._blocks, self._keep_private)
        self._agrees: dict[tuple[AttentionCall, Window], bool] = {}
        short, seen = self.run_extended(batch) if extend else (batch, self.run(batch))
        whole = short.extended(bucket.length)
        at = torch.arange(bucket.length, device="cpu")
        unpadded = whole.with_row(MASK, at >= 0).with_row(POSITIONS, at % bucket.longest)
        # This one has padding on both sides, and positions that both jump and start again.
        real = (at >= bucket.length // 3) & (at < bucket.length - bucket.length // 4)
        padded = whole.with_row(MASK, real).with_row(POSITIONS, (at % 6 * 4 // 3) % bucket.longest)
        runs = [self.run(sample, len(seen.calls)).calls for sample in (unpadded, padded)]

        windows: dict[int, Window | None] = {}
        calls = []
        for call, *samples in zip(seen.calls, *runs, strict=True):
            masks = [self._masks_of(sample)[0] for sample in samples]
            if id(masks[0]) not in windows:
                windows[id(masks[0])] = _window_of([mask[0, 0] for mask in masks], (unpadded, padded), extend)
            window = windows[id(masks[0])]
            uses_flash = window and self._suits_flash(call.block, window)
            calls.append(BlockCall(call.block, window if uses_flash else None, call.unpacks))
        assert seen.check
        return Analysis(calls, *seen.check)

    def _try_block(self, call: SeenCall, run: Callable[..., Any], arguments: Any) -> Any:
        masks, call.compared = self._masks_of(call), call.inputs
        if len(masks) != 1:
            raise UnsupportedError(f"{type(call.block).__name__} gets no boolean mask of the batch's shape")
        if not any(masks[0] is mask for mask in self._checked_masks):
            allowed = {at for at, key in self._batch.keys.items() if key in (MASK, POSITIONS)}
            if not (self._recorder.is_known(masks[0]) and self._recorder.sources_of(masks[0]) <= allowed):
                raise UnsupportedError(f"the attention mask depends on more than `{MASK}` and `{POSITIONS}`")
            if self._is_shaped_by_the_loss_function(masks[0]):
                raise UnsupportedError(f"the model gets another `{MASK}` than the batch's own")
            self._checked_masks = [*self._checked_masks[-3:], masks[0]]
        if call.block not in self._summaries:
            shape = (self._batch.rows, self._batch.length)
            self._summaries[call.block] = self._checker.check(call.block, run, arguments, shape)
        return self._summaries[call.block].result

    def _patches(self) -> AbstractContextManager[object]:
        return explicit_masks()

    def _masks_of(self, call: SeenCall) -> list[Tensor]:
        return [tensor for tensor in call.inputs if is_mask(tensor, (self._batch.rows, self._batch.length))]

    def _suits_flash(self, block: nn.Module, window: Window) -> bool:
        """Whether FlashAttention can run all of the block's attention with this window."""
        summary = self._summaries[block]
        if summary.is_causal - {window[1] == 0}:
            raise UnsupportedError(f"{type(block).__name__} attends differently when it gets no mask")
        for attention in summary.attention:
            if (attention, window) not in self._agrees:
                random_state = Snapshot([], self._device, None)
                try:
                    self._agrees[attention, window] = flash_agrees_with_sdpa(attention, window, self._device)
                finally:
                    random_state.restore()
        return summary.flash_is_enabled and all(self._agrees[call, window] for call in summary.attention)


def _window_of(masks: Sequence[Tensor], batches: Sequence[RaggedBatch], extend: bool) -> Window | None:
    """The window that describes a block's masks for these batches, or None if they are irregular.

    The first batch has the longest sequence that the bucket can hold. Raises if a mask shows padding.
    """
    device = masks[0].device
    reals = [torch.from_numpy(batch.real[0]).to(device) for batch in batches]
    ids = [torch.from_numpy(batch.starts[0].cumsum()).to(device) for batch in batches]
    longest = int((ids[0] == 1).sum())
    reach = int(masks[0][longest - 1, :longest].sum()) - 1, int(masks[0][0, :longest].sum()) - 1
    window = (reach[0] if reach[0] < longest - 1 else None, reach[1] if reach[1] < longest - 1 else None)
    is_regular = min(reach) >= 0
    shows_padding = False
    for mask, sequence_ids, real in zip(masks, ids, reals, strict=True):
        is_regular &= torch.equal(mask[real], (mask_of(sequence_ids, window) & real)[real])
        shows_padding |= bool(mask[:, ~real].any())
    if extend and not batches[0].has_mask and not (is_regular and batches[0].is_packed):
        shows_padding = any(bool(mask.triu(1).any()) for mask in masks)  # only causality can hide it
    if shows_padding:
        raise UnsupportedError(f"the model attends to padding, since no `{MASK}` hides it")
    return window if is_regular else None
