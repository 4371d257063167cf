"""--precision fp8. A CPU runs torchao's own code, with an emulated FP8 matmul."""

import pytest
import torch
from recipe_rows import checked_rows
from torch import nn
from torchao.float8.float8_linear import Float8Linear

import stepbench
from stepbench.axes import precision
from stepbench.base.errors import UnsupportedError
from stepbench.report.precision_notes import recipe_notes
from stepbench.results.row import Process, Row
from stepbench.results.stats import Rule
from stepbench.results.summary import summarize
from stepbench.workloads import fp8

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def converted(model="mini-llama", **options):
    model = stepbench.build(model, **{"device": "cpu", "precision": "fp8", "batch": 2, "seq": 16, **options})[
        0
    ]
    return {name: part for name, part in model.named_modules() if isinstance(part, Float8Linear)}


def test_the_head_the_adapters_and_unaligned_layers_stay_as_they_are():
    names = converted(train="lora:16", set={"intermediate_size": 100})
    assert len(names) == 8 and all("self_attn" in name and "lora" not in name for name in names)
    with pytest.raises(UnsupportedError, match="FP8 would change nothing"):
        converted("mini-gpt2")


class NormLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2))
        self.head, self.norm = nn.Linear(16, 32), nn.LayerNorm(16)


@pytest.mark.parametrize("head_first", [False, True])
def test_the_head_is_found_wherever_it_is_defined_and_is_named(head_first):
    model = NormLast()
    if head_first:
        model._modules["blocks"] = model._modules.pop("blocks")
    observed = fp8.apply(model, 16)
    (note,) = recipe_notes(Row(id="", model="", variant={}, observed=observed))
    assert note == "2 of 3 linear layers are in FP8. Left out: head."


def test_unaligned_layers_beside_torchs_attention_are_refused_for_their_sizes():
    with pytest.raises(UnsupportedError, match="whose sizes are multiples of 16"):
        fp8.apply(nn.TransformerEncoderLayer(24, 2, 40), 16)


def test_a_model_that_is_converted_already_is_refused_for_that():
    model = NormLast()
    fp8.apply(model, 16)
    with pytest.raises(UnsupportedError, match="the model's layers are Float8Linear"):
        fp8.apply(model, 16)


@pytest.mark.parametrize(
    ("options", "pads"),
    [({}, False), ({"seq": 15}, True), ({"lengths": "lognormal:8"}, True), ({"model": "mini-bert"}, True)],
)
def test_tokens_are_padded_unless_every_layer_gets_a_multiple_of_16(options, pads):
    assert {layer.config.pad_inner_dim for layer in converted(**options).values()} == {pads}


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    with pytest.raises(UnsupportedError, match="Ada, Hopper or newer"):
        precision.require_support("fp8-true", torch.device("cuda", 0))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"seq": 15, "train": "lora:4"}])
def test_fp8_has_the_flops_of_bf16_and_is_shown_with_its_error(device, options):
    changes = [{}, {"precision": "fp8"}, {"precision": "fp8", "checkpointing": "on"}]
    exact, fp8, checkpointed = checked_rows("mini-llama", device, changes, **options)
    assert (fp8.check.verdict, fp8.check.approximation.reference) == ("approximate", exact.id)
    assert 0.02 < fp8.check.approximation.gradients < 0.4
    assert not checkpointed.failed_check
    assert fp8.flops_per_step == checkpointed.flops_per_step == exact.flops_per_step > 0
    assert (fp8.observed["fp8_linears"], fp8.observed["linears"]) == (14, 15)
    assert 0.5 < fp8.observed["fp8_share"] < 0.9

    fp8.processes = [Process(step_ms=[1.0])]
    summarize(fp8, Rule(sequential=False), "NVIDIA H100 80GB HBM3")
    assert fp8.mfu == pytest.approx(fp8.tflops_per_s / 1978.9)
