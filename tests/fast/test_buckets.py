"""A few buckets hold any stream of batches."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stepbench.fast.cudagraph.graph_cache import MAX_GRAPHS
from stepbench.fast.ops.attention import tile_table
from stepbench.fast.unpadding.buckets import Buckets, Sizes
from stepbench.fast.unpadding.planner import offsets_for


def sizes_of(lengths, packed=False):
    rows, length = (1, sum(lengths)) if packed else (len(lengths), max(lengths))
    return Sizes(rows, length, sum(lengths), len(lengths), max(lengths))


def lognormal(rows, median, cap, batches=2000):
    rng = random.Random(0)
    return [
        [min(max(int(median * rng.lognormvariate(0, 0.7)), 1), cap) for _ in range(rows)]
        for _ in range(batches)
    ]


def chosen(stream, packed=False, limit=None, sizes_of=sizes_of):
    """Each batch's bucket, and the numbers of the batches that would capture a graph."""
    buckets, found, graphs, captures = Buckets(limit), [], set(), []
    for at, lengths in enumerate(stream):
        if buckets.plan_if_due(extend=True):
            graphs.clear()
        found.append(buckets.choose(sizes_of(lengths, packed), extend=True))
        buckets.use(sizes_of(lengths, packed), found[-1])
        captures += [at] * (found[-1] not in graphs)
        graphs.add(found[-1])
    return found, captures


def waste(found, stream):
    return sum(bucket.tokens for bucket in found) / sum(map(sum, stream))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("rows", "median", "cap"), [(4, 260, 1024), (2, 260, 1024), (32, 40, 128), (8, 300, 4096)]
)
def test_lognormal_lengths_take_few_captures_nearly_all_early_and_waste_little(rows, median, cap, packed):
    stream = lognormal(rows, median, cap)
    found, captures = chosen(stream, packed)
    assert len(captures) <= 18 and sum(at >= 40 for at in captures) <= 6  # a second plan may add a few
    assert waste(found[40:], stream[40:]) < 1.2
    planned = [found[at].tokens for at in captures if 24 <= at < 38]
    assert planned[0] == max(planned) > max(map(sum, stream[:24]))


def test_padded_buckets_stay_within_the_length_at_which_the_data_is_truncated():
    stream = lognormal(8, 300, 1024)
    found, captures = chosen(stream, sizes_of=lambda lengths, _: Sizes.padded(8, max(lengths)))
    assert max(bucket.length for bucket in found) == 1024 and len(captures) <= 10 and captures[-1] < 40


@pytest.mark.parametrize(("longest", "leaves_room"), [(1024, False), (1000, True)])
def test_one_batch_as_long_as_a_power_of_two_shows_where_the_data_is_truncated(longest, leaves_room):
    stream = [[longest, 700], *([200 + 10 * at, 100] for at in range(40))]
    assert (max(bucket.length for bucket in chosen(stream)[0]) > 1024) == leaves_room


def test_one_batch_that_repeats_is_captured_once():
    assert chosen([[500, 300, 200, 450]] * 500)[1] == [0]


@pytest.mark.parametrize("descending", [False, True])
def test_buckets_follow_batches_that_are_sorted_by_length(descending):
    lengths = sorted((n for (n,) in lognormal(1, 300, 8192, 16000)), reverse=descending)
    stream = [lengths[at : at + 4] for at in range(0, len(lengths), 4)]
    found, captures = chosen(stream)
    assert len(set(found[-200:])) <= MAX_GRAPHS and len(captures) <= 40 and waste(found, stream) < 1.6


@given(
    st.lists(st.lists(st.integers(1, 700), min_size=1, max_size=5), min_size=1, max_size=45), st.booleans()
)
def test_a_bucket_holds_its_batch_and_its_offsets_cover_every_position(stream, packed):
    for lengths, bucket in zip(stream, chosen(stream, packed, limit=700)[0], strict=True):
        batch, offsets = sizes_of(lengths, packed), torch.tensor(offsets_for(lengths, bucket))
        assert bucket.holds(batch) and bucket.tokens <= bucket.rows * bucket.length
        assert bucket.longest <= 700 and (packed or bucket.length <= 700)
        assert offsets.diff()[: len(lengths)].tolist() == lengths and offsets[-1] == bucket.tokens
        assert offsets.diff().min() >= 0 and offsets.diff().max() <= bucket.longest
        assert len(offsets) == len(offsets_for([1], bucket))
        assert tile_table(offsets.tolist()).shape == tile_table(offsets_for([1], bucket)).shape
