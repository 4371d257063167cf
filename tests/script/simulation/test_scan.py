"""Finding a real DataLoader's largest batches."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from stepbench.script.simulation.scan import scan
from stepbench.simulator.device.guessing import GuessingSimulator

LENGTHS = [5, 90, 7, 8, 100, 6, 9, 80, 10, 11]
EXAMPLES = [torch.ones(length, dtype=torch.long) for length in LENGTHS]


def scanned(loader, seconds=60):
    return scan(loader, seconds, GuessingSimulator((9, 0), {}))


def shapes(found, field):
    return [list(batch.content[field].shape) for batch in found.batches]


def packed(examples):
    return {"ids": torch.cat(examples)[None]}


def padded(examples):
    ids = torch.nn.utils.rnn.pad_sequence(examples, batch_first=True)
    return {"ids": ids, "mask": ids > 0}


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


@pytest.mark.parametrize(
    ("data", "options", "tokens"),
    [
        (EXAMPLES, {}, 8 + 100 + 6),
        (EXAMPLES, {"shuffle": True, "drop_last": True}, 100 + 90 + 80),
        (EXAMPLES, {"shuffle": True, "num_workers": 1}, 100 + 90 + 80),
        (EXAMPLES, {"sampler": WeightedRandomSampler([1] * 10, 3)}, 3 * 100),
        (Stream(EXAMPLES), {}, 100 + 90 + 80),
    ],
)
def test_the_longest_examples_meet_unless_the_order_is_fixed(data, options, tokens):
    found = scanned(DataLoader(data, 3, collate_fn=packed, **options))
    assert shapes(found, "ids")[0] == [1, tokens]
    assert (found.is_complete, found.examples, found.is_random) == (True, 10, False)


def test_only_a_padded_batch_is_sure_to_come():
    shares = [scanned(DataLoader(EXAMPLES, 3, True, collate_fn=c)).certain_share for c in (padded, packed)]
    assert shares == [1, pytest.approx(110 / 270)]


def test_a_batch_with_padding_runs_although_the_longest_examples_have_none():
    truncated = [example[:80] for example in EXAMPLES]
    found = scanned(DataLoader(truncated, 3, shuffle=True, collate_fn=padded))
    assert shapes(found, "ids") == [[3, 80]] * 2
    assert [bool(batch.content["mask"].all()) for batch in found.batches] == [True, False]


def test_the_longest_source_meets_the_longest_target():
    def collate(pairs):
        return [padded([torch.ones(length) for length in side])["ids"] for side in zip(*pairs, strict=True)]

    found = scanned(DataLoader([(100, 1), (90, 20), (80, 25), (1, 50)], 2, shuffle=True, collate_fn=collate))
    assert (shapes(found, 0)[0], shapes(found, 1)[0]) == ([2, 100], [2, 50])


def test_a_sampler_with_a_token_budget_keeps_its_own_batches():
    class Budget:
        def __iter__(self):
            return iter([[4], [0, 2, 3, 5, 6, 8, 9] * 2, [1], [7]])

    found = scanned(DataLoader(EXAMPLES, batch_sampler=Budget(), collate_fn=padded))
    assert found.order == "sampled" and shapes(found, "ids") == [[14, 11], [1, 100]]


def test_a_scan_that_runs_out_of_time_says_so():
    found = scanned(DataLoader(Stream(itertools.cycle(EXAMPLES)), 3, collate_fn=padded), seconds=0.05)
    assert not (found.is_complete or found.is_stacked) and found.examples >= 3


def test_stacked_examples_need_no_full_scan():
    found = scanned(DataLoader(TensorDataset(torch.zeros(5000, 3, 4, 4)), 64, shuffle=True))
    assert found.is_stacked and found.examples < 1000 and shapes(found, 0) == [[64, 3, 4, 4]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_random_sizes_are_noticed(shuffle):
    def crop(examples):
        return torch.ones(len(examples), random.randint(1, 10**4))

    assert scanned(DataLoader(EXAMPLES, 3, shuffle, collate_fn=crop)).is_random
