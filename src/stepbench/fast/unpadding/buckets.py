"""Choosing a few sizes that serve a whole stream of batches.

Each bucket has a CUDA graph, whose capture costs as much as a hundred steps. So captures should be few and
early. The largest should come first, since smaller graphs then fit into the memory that it has freed.

The first batches get coarse buckets as they need them. Their sizes then give a *plan*: fine buckets for the
usual sizes, and one with room for a rare large batch. The next batches run in those buckets from the largest
down, so that all are captured at once. Later, a bucket opens only for a batch that fits in none, and a new
plan is made only if the sizes have drifted.
"""

import statistics
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from stepbench.base.numbers import round_up

_BATCHES_PER_PLAN = 24  # that a plan is made from
_BATCHES_TO_CAPTURE = 14  # after a plan. A bucket that none of them fits in is given up
_BATCHES_PER_REVIEW, _MAX_WASTE = 200, 1.1  # a new plan, if the buckets were this much larger than fine ones
_DEVIATIONS = 3.5  # of the largest bucket above the mean number of tokens
_FINE, _COARSE = 4, 2  # sizes to each doubling
_MIN_TOKEN_STEP, _MIN_LENGTH_STEP = 64, 8


class Sizes(NamedTuple):
    """The sizes of a batch, or a bucket's upper bounds for them."""

    rows: int
    length: int  # of the padded rows
    tokens: int  # that the blocks compute
    sequences: int  # 0 if the tokens cannot be described by offsets
    longest: int  # of the sequences
    is_packed: bool = True  # otherwise the blocks compute all the rows * length

    @classmethod
    def padded(cls, rows: int, length: int) -> "Sizes":
        return cls(rows, length, rows * length, 0, length, False)

    @property
    def kind(self) -> tuple[int, bool, bool]:
        """What a batch and its bucket must have in common."""
        return self.rows, bool(self.sequences), self.is_packed

    def holds(self, batch: "Sizes") -> bool:
        return self.kind == batch.kind and all(bound >= size for bound, size in zip(self, batch, strict=True))


def round_up_geometric(size: int, per_doubling: int, min_step: int = 1) -> int:
    """Round up to one of `per_doubling` evenly spaced sizes between two powers of two."""
    below = 1 << max(size - 1, 1).bit_length() - 1
    return round_up(size, max(below // per_doubling, min_step))


class Buckets:
    """The buckets of one step."""

    def __init__(self, max_positions: int | None) -> None:
        """`max_positions` is the model's, beyond which a batch is never extended."""
        self.max_positions = max_positions
        self._open: set[Sizes] = set()
        self._waiting: list[Sizes] = []  # planned and not yet used, from the largest down
        self._recent = deque[tuple[Sizes, Sizes]](maxlen=_BATCHES_PER_REVIEW)  # batches with their buckets
        self._batches = self._planned_at = 0

    @property
    def settled(self) -> bool:
        """Whether more batches like those so far would need no capture."""
        return not self._waiting and (self._planned_at > 0 or len({batch for batch, _ in self._recent}) <= 1)

    def choose(self, batch: Sizes, extend: bool) -> Sizes:
        """The bucket for a batch. Without `extend`, it has the batch's own length."""

        def suits(bucket: Sizes) -> bool:
            return bucket.holds(batch) and (extend or bucket.length == batch.length)

        if waiting := next(filter(suits, self._waiting), None):
            return waiting
        if fitting := list(filter(suits, self._open)):
            return min(fitting, key=lambda bucket: (bucket.tokens, bucket.length, bucket))
        others = [bucket for bucket in self._open if bucket.kind == batch.kind]
        largest = _largest([batch, *others]) if batch.is_packed else batch
        return self._around(batch, largest, _COARSE if others else _FINE, extend)

    def without_graphs(self, batch: Sizes, extend: bool) -> Sizes:
        """The sizes without CUDA graphs. Only the length is rounded, since each needs an analysis."""
        length = self._bound(batch.length, _FINE, batch.length) if extend else batch.length
        tokens = min(max(batch.tokens, 2), batch.rows * length)  # a size of 1 would be compiled separately
        return batch._replace(length=length, tokens=tokens, longest=self._bound(length, 0, batch.longest))

    def use(self, batch: Sizes, bucket: Sizes) -> None:
        """Note that the batch runs in this bucket."""
        self._batches += 1
        self._recent.append((batch, bucket))
        self._open.add(bucket)
        in_time = self._batches - self._planned_at < _BATCHES_TO_CAPTURE
        self._waiting = [other for other in self._waiting if other != bucket and in_time]

    def plan_if_due(self, extend: bool) -> bool:
        """Make a plan if it is time for one. Returns whether the graphs so far should be dropped."""
        if not self._planned_at:
            if self._batches < _BATCHES_PER_PLAN:
                return False
        elif self._batches - self._planned_at < _BATCHES_PER_REVIEW or self._batches % _BATCHES_PER_PLAN:
            return False
        self._planned_at, is_first = self._planned_at or self._batches, not self._planned_at
        needed = sum(self._around(batch, batch, _FINE, extend).tokens for batch, _ in self._recent)
        if not is_first and sum(bucket.tokens for _, bucket in self._recent) <= _MAX_WASTE * needed:
            return False
        batches = [batch for batch, _ in self._recent]
        ((kind, _),) = Counter(batch.kind for batch in batches).most_common(1)
        planned = self._planned([batch for batch in batches if batch.kind == kind], extend)
        planned = {
            next((b for b in self._open if b.holds(new) and b.tokens == new.tokens), new) for new in planned
        }
        self._planned_at = self._batches
        if planned <= self._open:
            return False
        grows = is_first or max(b.tokens for b in planned) > max(b.tokens for b in self._open)
        self._open = set() if grows else self._open & planned
        self._waiting = sorted(planned - self._open, key=lambda bucket: -bucket.tokens)
        return grows

    def _planned(self, batches: Sequence[Sizes], extend: bool) -> set[Sizes]:
        """Fine buckets over the range of all but the smallest tenth, and one for a rare large batch."""
        largest, counts = _largest(batches), [batch.tokens for batch in batches]
        planned, tokens = set(), sorted(counts)[len(counts) // 10]
        while tokens <= largest.tokens:
            usual = largest._replace(length=min(largest.length, tokens), longest=min(largest.longest, tokens))
            usual = usual if extend else largest
            usual = usual if usual.is_packed else Sizes.padded(usual.rows, -(-tokens // usual.rows))
            planned.add(bucket := self._around(usual._replace(tokens=tokens), largest, _FINE, extend))
            tokens = bucket.tokens + 1
        tokens = max(largest.tokens, round(statistics.mean(counts) + _DEVIATIONS * statistics.pstdev(counts)))
        top = self._around(largest, largest, _FINE, extend)
        if extend and not _is_truncated_at(largest.length, batches):
            top = top._replace(length=self._bound(top.length + 1, _COARSE, largest.length))
        top = top._replace(tokens=min(tokens, top.rows * top.length))
        top = top._replace(longest=top.longest if top.sequences > top.rows else top.length)
        return {*planned, self._around(top, top, _FINE, extend)}

    def _around(self, batch: Sizes, largest: Sizes, per_doubling: int, extend: bool) -> Sizes:
        """A new bucket with little more tokens than the batch has.

        Padding around packed blocks is cheap. So in its other sizes it covers `largest`, as far as its tokens
        can, and more batches fit in it.
        """
        if not batch.is_packed:
            return Sizes.padded(batch.rows, self._bound(batch.length, per_doubling, batch.length))
        tokens = round_up_geometric(batch.tokens, per_doubling, _MIN_TOKEN_STEP)
        length = max(batch.length, min(largest.length, tokens))
        length = self._bound(length, _COARSE, batch.length) if extend else batch.length
        if largest.sequences > batch.rows:  # batches come packed
            sequences = round_up_geometric(largest.sequences, 1)
            longest = min(self._bound(largest.longest, 1, batch.longest), length)
        else:
            sequences, longest = batch.sequences and batch.rows, self._bound(length, 0, batch.longest)
        return Sizes(batch.rows, length, min(tokens, batch.rows * length), sequences, longest)

    def _bound(self, length: int, per_doubling: int, needed: int) -> int:
        """The length rounded up, but not beyond the model's positions unless the `needed` length is."""
        length = round_up_geometric(length, per_doubling, _MIN_LENGTH_STEP) if per_doubling else length
        return (
            min(length, self.max_positions) if self.max_positions and needed <= self.max_positions else length
        )


def _is_truncated_at(longest: int, batches: Sequence[Sizes]) -> bool:
    """Whether the longest length looks like the data's limit: it has come twice, or is a power of two."""
    return longest.bit_count() == 1 or sum(batch.length == longest for batch in batches) > 1


def _largest(batches: Sequence[Sizes]) -> Sizes:
    return Sizes(*map(max, zip(*batches, strict=True)))
