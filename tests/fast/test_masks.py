"""A graph serves only the batches that would take its branches."""

import pytest
import torch
import transformers.integrations.moe
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from training import SIZES, VOCABULARY, Pair, build, detail, mlp, points, squares, text, why_not

from stepbench import UnsupportedError
from stepbench.fast.cudagraph import graph_cache
from stepbench.fast.forward_backward import ForwardBackward
from stepbench.fast.recording.host_syncs import SyncPlayer, SyncRecorder

pytestmark = pytest.mark.usefixtures("quick_compiler")
QUICK = ["compile", "unpad"]


@pytest.fixture
def masked_calls(monkeypatch):
    """Whether each call of SDPA in a warm-up or a capture had a mask."""
    calls, run = [], ForwardBackward.run

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is functional.scaled_dot_product_attention:
                calls.append(kwargs.get("attn_mask") is not None)
            return func(*args, **(kwargs or {}))

    def noting(*args):
        with Noting():
            return run(*args)

    monkeypatch.setattr(ForwardBackward, "run", noting)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_padded_batches_after_unpadded_ones(gpu, name):
    pair = Pair(build(name, gpu, initializer_range=0.3), without=["unpad"])
    pair.train(text(seed, gpu, padded=padded) for seed, padded in enumerate([0, 0, 3, 0, 1]))
    assert "2 kept; each batch is checked" in detail(pair.ours, "graph")


@pytest.mark.slow
@pytest.mark.parametrize("use_cache", [False, True])  # transformers tells sequences apart only without it
def test_packed_batches_after_unpacked_ones(gpu, use_cache):
    pair = Pair(build("llama", gpu, initializer_range=0.3, use_cache=use_cache), without=["unpad"])
    pair.train(text(seed, gpu, packed=length) for seed, length in enumerate([8, 3, 8, 5]))
    assert "graph" in pair.used


@pytest.mark.parametrize(
    ("padded", "without", "masked"), [(None, [], False), (0, [], False), (2, [], True), (0, ["masks"], True)]
)
def test_a_mask_is_dropped_only_when_it_is_idle(gpu, masked_calls, padded, without, masked):
    pair = Pair(build("llama", gpu, use_cache=False), without=QUICK + without)
    pair.ours(text(0, gpu, padded=padded))
    assert masked_calls[-1] == masked and "graph" in pair.used
    assert ("each batch is checked" in detail(pair.ours, "graph")) == (padded is not None and not without)


def test_a_mask_that_the_loss_function_derives_from_a_batch_on_the_cpu(gpu):
    def masking(model, batch):
        mask = torch.ones_like(batch["input_ids"])
        mask[:, 1:].masked_fill_(batch["labels"][:, 1:] == -100, 0)
        return model(batch.pop("input_ids"), attention_mask=mask, **batch).loss

    batches = [text(seed, "cpu", padded=padded) for seed, padded in enumerate([0, 3, 0])]
    batches = [{"input_ids": batch["input_ids"], "labels": batch["labels"]} for batch in batches]
    pair = Pair(build("llama", gpu, initializer_range=0.3), without=QUICK, loss_fn=masking).train(batches)
    assert "2 kept" in detail(pair.ours, "graph") and all("input_ids" in batch for batch in batches)


def test_the_users_own_branches_and_constants(gpu):
    def branching(model, x):
        weights = torch.tensor([1.0, 2.0, 3.0], device=x.device)
        y = (model(x) * weights)[:, [0, 2]]
        return (y.square() if x[0, 0] > 0 else y.abs()).mean()

    pair = Pair(mlp(gpu), without=QUICK, loss_fn=branching).train(points(seed, gpu) for seed in range(8))
    assert "2 kept" in detail(pair.ours, "graph")


def test_constants_are_uploaded_before_the_capture():
    def indices_and_sum():
        return torch.zeros(4, device="meta")[torch.tensor([0, 2])] + torch.tensor([1.0, 2.0]).to("meta")

    recorder = SyncRecorder(torch.device("meta"), [])
    with recorder.watching():
        indices_and_sum()
    assert [upload.dtype for upload in recorder.uploads] == [torch.long, torch.float32]
    assert recorder.unsupported_reason is None
    player = SyncPlayer(torch.device("meta"), recorder.recorded())
    with player.watching():
        indices_and_sum()
    player.require_same_operators()


def test_a_freed_tensor_that_was_written_to_does_not_hide_a_later_one():
    recorder = SyncRecorder(torch.device("cpu"), [source := torch.ones(2)])
    with recorder.watching():
        for _ in range(50):
            torch.rand(2).add_(1)
            assert recorder.is_known(source + 1)


def test_graphs_are_bounded_and_idle_ones_make_way(gpu, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_GRAPHS", 2)
    monkeypatch.setattr(graph_cache, "_CALLS_BEFORE_EVICTION", 4)
    pair, graphed = Pair(mlp(gpu), without=QUICK, loss_fn=squares), []
    for seed, size in enumerate([2, 3, 4, 4, 4, 3, 2]):
        pair(points(seed, gpu, size))
        graphed.append("graph" in pair.used)
    pair.assert_same_weights()
    assert graphed == [True, True, False, False, True, True, False]


def test_a_model_cannot_tell_a_capture_from_its_warm_up(gpu, monkeypatch):
    """transformers' experts would switch to a kernel that copies an expert for each token."""
    asked, run = [], ForwardBackward.run

    def asking(passes, forward, *rest, **options):
        def ask_first():
            asked.append(torch.cuda.is_current_stream_capturing())
            return forward()

        return run(passes, ask_first, *rest, **options)

    monkeypatch.setattr(ForwardBackward, "run", asking)
    assert "graph" in Pair(mlp(gpu), without=QUICK, loss_fn=squares).train([points(0, gpu)]).used
    assert asked == [False, False]


def test_a_capture_that_runs_other_operators_than_its_warm_up_is_refused():
    recorder = SyncRecorder(torch.device("cpu"), [])
    with recorder.watching():
        torch.ones(2).sin()
    player = SyncPlayer(torch.device("cpu"), recorder.recorded())
    with player.watching():
        torch.ones(2).cos()
    with pytest.raises(UnsupportedError, match="another branch under capture"):
        player.require_same_operators()


@pytest.mark.slow
def test_experts_keep_the_kernel_of_eager_under_capture(gpu, monkeypatch):
    strategies = getattr(transformers.integrations.moe, "_DEVICE_STRATEGIES", {})
    monkeypatch.setitem(strategies, "cpu", lambda device: (2e12, False))  # as on an A100
    sizes = {**SIZES, "vocab_size": VOCABULARY, "eos_token_id": 2, "num_experts": 4, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.OlmoeConfig(**sizes)).to(gpu).train()
    pair = Pair(model, without=QUICK).train([text(0, gpu)] * 2)
    assert not any("under capture" in why_not(pair.ours, name) for name in pair.ours.techniques)
    assert "graph" in pair.used or gpu.type == "cuda"  # where fp32 experts wait for the GPU
