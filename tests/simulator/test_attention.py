"""Which attention kernel is simulated, and what it holds."""

import pytest
import torch
from helpers import config_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepbench.simulator.device.attention import Attention

T4, A100, L4, H100, B200 = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0)
RELEASES = [(2, 11), (2, 12), (2, 13), (2, 14)]
SMALL = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def chosen(attention, dtype=torch.float16, keys=4, dims=(64, 64), dropout=0.0, gqa=False, offset=0, batch=1):
    def tensor(heads, dim):
        flat = torch.empty(offset + batch * heads * 8 * dim, dtype=dtype, device="meta", requires_grad=True)
        return flat[offset:].view(batch, heads, 8, dim)

    with attention.cuda_priority_order():
        attention(
            tensor(4, dims[0]), tensor(keys, dims[0]), tensor(keys, dims[1]), None, dropout, enable_gqa=gqa
        )
    return attention.chosen.pop()


@pytest.mark.parametrize(
    ("capability", "call", "by_release"),
    [
        (H100, {"dropout": 0.1}, "cudnn flash flash flash"),
        (H100, {"dropout": 0.125}, "cudnn cudnn cudnn cudnn"),
        (H100, {"batch": 2**16}, "cudnn cudnn flash flash"),
        (A100, {"dtype": torch.float32, "offset": 1}, "efficient efficient math math"),
        (T4, {"keys": 2, "gqa": True}, "math math math efficient"),
        (L4, {"keys": 2, "gqa": True, "dtype": torch.float32}, "math math math efficient"),
        (T4, {"keys": 2, "gqa": True, "dtype": torch.bfloat16}, "math math math math"),
        (A100, {"keys": 1}, "math math math flash"),
        (H100, {"dims": (160, 160)}, "cudnn cudnn cudnn flash"),
        (H100, {"dims": (256, 256)}, "cudnn cudnn cudnn cudnn"),
        (B200, {"dims": (256, 256)}, "flash flash flash cudnn"),
        (B200, {"dims": (192, 128)}, "cudnn cudnn cudnn cudnn"),
        (L4, {"dims": (256, 256), "dropout": 0.5}, "efficient efficient efficient efficient"),
    ],
)
def test_each_release_makes_its_own_choice(capability, call, by_release):
    assert [chosen(Attention(capability, release), **call) for release in RELEASES] == by_release.split()


def test_the_installed_release_takes_grouped_queries_where_it_says_so(estimate):
    documented = (
        "Memory-efficient attention also supports" in torch.nn.functional.scaled_dot_product_attention.__doc__
    )
    (row,) = estimate("mini-llama", gpu="t4").rows
    assert row.observed["attention_kernel"] == ("efficient" if documented else "math")


def test_torchs_own_settings_steer_the_choice(monkeypatch):
    attention, query = Attention(H100, (2, 11)), torch.empty(1, 4, 8, 64, dtype=torch.float16, device="meta")
    order = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with attention.cuda_priority_order(), sdpa_kernel(order, set_priority=True):
        attention(query, query, query)
    assert attention.chosen.pop() == "efficient"
    with monkeypatch.context() as patch:
        patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert chosen(attention) == "flash"
    monkeypatch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
    assert chosen(attention) == "flash"


def test_flash_attention_takes_the_memory_of_pytorchs_build_of_it(estimate):
    options = {"batch": 8, "seq": 1024, "gpu": "a100", "attention": "sdpa:flash,flash_attention_2"}
    built_in, package = estimate("mini-llama", **options).rows
    assert package.memory.by_phase == pytest.approx(built_in.memory.by_phase, rel=0.001)
    assert package.floor_ms == pytest.approx(built_in.floor_ms)
    assert (package.fits, package.observed["attention_kernel"]) == ("yes", "flash_attention_2")


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [{"model_type": "gemma2"}, {"model_type": "gpt_oss", "num_local_experts": 4}],
    ids=["cap", "sinks"],
)
def test_kernels_from_outside_sdpa_hold_no_matrix(estimate, tmp_path, config):
    model = config_file(tmp_path, **SMALL, **HEADS, **config, sliding_window=128)
    options = {"batch": 2, "padding": 0.25, "gpu": "h100", "precision": "bf16-true"}
    rows = estimate(model, seq="1024,2048", attention="flex_attention,flash_attention_2", **options).rows
    assert [row.reason for row in rows] == [None] * 4
    kept = {(row.variant["attention"], row.variant["seq"]): row.memory.by_kind["activations"] for row in rows}
    for kernel in ("flex_attention", "flash_attention_2"):
        assert kept[kernel, 2048] == pytest.approx(2 * kept[kernel, 1024], rel=0.01)


@pytest.mark.parametrize(
    ("options", "cause"), [({"gpu": "t4"}, "Ampere"), ({"gpu": "h100", "precision": "fp32"}, "fp16 or bf16")]
)
def test_what_flash_attention_refuses_is_unsupported(estimate, options, cause):
    (row,) = estimate("mini-llama", attention="flash_attention_2", **options).rows
    assert row.status == "unsupported" and cause in row.reason


@pytest.mark.slow
def test_a_model_without_sdpa_is_offered_flex_attention(estimate, tmp_path):
    model = config_file(tmp_path, **SMALL, **HEADS, model_type="gpt_oss", num_local_experts=4)
    (row,) = estimate(
        model, batch=1, seq=4096, attention="eager", gpu_memory="1.2GB", precision="bf16-true"
    ).rows
    assert row.remedies[0].changes == {"attention": "flex_attention"}
