"""A graph serves only the batches that would take its branches."""

import pytest
import torch
from torch.nn import functional
from training import Pair, build, mlp, points, squares, text

from stepbench.fast import graphs
from stepbench.fast.crossings import Player, Recorder

pytestmark = pytest.mark.usefixtures("quick_compiler")
QUICK = ["compile"]


@pytest.fixture
def masked_calls(monkeypatch):
    """Whether each call of SDPA had a mask."""
    calls, real = [], functional.scaled_dot_product_attention

    def noting(*args, attn_mask=None, **kwargs):
        calls.append(attn_mask is not None)
        return real(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", noting)
    return calls


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_padded_batches_after_unpadded_ones(gpu, name):
    pair = Pair(build(name, gpu, initializer_range=0.3))
    pair.train(text(seed, gpu, padded=padded) for seed, padded in enumerate([0, 0, 3, 0, 1]))
    assert "2 kept; each batch is checked" in pair.ours.explain()


@pytest.mark.parametrize("use_cache", [False, True])  # transformers tells sequences apart only without it
def test_packed_batches_after_unpacked_ones(gpu, use_cache):
    pair = Pair(build("llama", gpu, initializer_range=0.3, use_cache=use_cache))
    pair.train(text(seed, gpu, packed=length) for seed, length in enumerate([8, 3, 8, 5]))
    assert "graph" in pair.used


@pytest.mark.parametrize(
    ("padded", "without", "masked"), [(None, [], False), (0, [], False), (2, [], True), (0, ["masks"], True)]
)
def test_a_mask_is_dropped_only_when_it_is_idle(gpu, masked_calls, padded, without, masked):
    pair = Pair(build("llama", gpu, use_cache=False), without=QUICK + without)
    pair.ours(text(0, gpu, padded=padded))
    assert masked_calls[-1] == masked and "graph" in pair.used
    assert ("each batch is checked" in pair.ours.explain()) == (padded is not None and not without)


def test_a_mask_that_the_loss_function_derives_from_a_batch_on_the_cpu(gpu):
    def masking(model, batch):
        mask = torch.ones_like(batch["input_ids"])
        mask[:, 1:].masked_fill_(batch["labels"][:, 1:] == -100, 0)
        return model(batch.pop("input_ids"), attention_mask=mask, **batch).loss

    batches = [text(seed, "cpu", padded=padded) for seed, padded in enumerate([0, 3, 0])]
    batches = [{"input_ids": batch["input_ids"], "labels": batch["labels"]} for batch in batches]
    pair = Pair(build("llama", gpu, initializer_range=0.3), without=QUICK, loss_fn=masking).train(batches)
    assert "2 kept" in pair.ours.explain() and all("input_ids" in batch for batch in batches)


def test_the_users_own_branches_and_constants(gpu):
    def branching(model, x):
        weights = torch.tensor([1.0, 2.0, 3.0], device=x.device)
        return (model(x) * weights)[:, [0, 2]].square().mean() * (2 if x[0, 0] > 0 else 1)

    pair = Pair(mlp(gpu), without=QUICK, loss_fn=branching).train(points(seed, gpu) for seed in range(8))
    assert "2 kept" in pair.ours.explain()


def test_constants_are_uploaded_before_the_capture():
    def indices_and_sum():
        return torch.zeros(4, device="meta")[torch.tensor([0, 2])] + torch.tensor([1.0, 2.0]).to("meta")

    recorder = Recorder(torch.device("meta"), [])
    with recorder.watching():
        indices_and_sum()
    assert [upload.dtype for upload in recorder.uploads] == [torch.long, torch.float32]
    assert recorder.obstacle is None
    player = Player(torch.device("meta"), [], recorder.uploads)
    with player.watching():
        indices_and_sum()
    player.require_all_used()


def test_graphs_are_bounded_and_idle_ones_make_way(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(graphs, "_IDLE_CALLS", 4)
    pair, graphed = Pair(mlp(gpu), without=QUICK, loss_fn=squares), []
    for seed, size in enumerate([2, 3, 4, 4, 4, 3, 2]):
        pair(points(seed, gpu, size))
        graphed.append("graph" in pair.used)
    pair.assert_same_weights()
    assert graphed == [True, True, False, False, True, True, False]
