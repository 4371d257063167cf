"""--kernels liger. Without a GPU, its kernels run in Triton's interpreter, which a worker does not allow."""

import numpy as np
import pytest
import torch
import triton.language as tl
from recipe_rows import assembled, checked_rows
from transformers.models.llama import modeling_llama
from triton.runtime import interpreter

from stepbench.base.errors import UnsupportedError

KERNELS = ["FusedLinearCrossEntropy", "RMSNorm", "Rope", "SiLUMul"]
ONE_LAYER = {"num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def _liger_undone(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)


@pytest.fixture
def interpreted(monkeypatch):
    """Give Triton's interpreter what Liger's kernels need: libdevice's rsqrt, and floats as tensors."""
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only where there is no GPU")
    convert = interpreter._implicit_cvt

    def with_floats(value):
        if type(value) is not float:
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(np.float32([value]), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", with_floats)
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: 1 / tl.sqrt(x))


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        ("mini-gpt2", {}, "no kernels for models of type gpt2"),
        ("mini-llama", {"train": "lora:4:lm_head"}, "head cannot be adapted"),
        (
            "mini-llama",
            {"set": {"architectures": "LlamaForSequenceClassification"}},
            "needs a language model",
        ),
    ],
)
def test_a_model_that_liger_would_skip_or_break_is_unsupported(model, values, message):
    with pytest.raises(UnsupportedError, match=message):
        assembled(model, kernels="liger", **values)


def test_a_cpu_is_unsupported(run):
    (row,) = run("mini-llama", kernels="liger").rows
    assert row.status == "unsupported" and "needs a GPU" in row.reason


@pytest.mark.slow
@pytest.mark.parametrize("phases", ["all", "forward"])
def test_liger_has_the_numbers_and_the_flops_of_the_plain_model(interpreted, phases):
    own_norm = modeling_llama.LlamaRMSNorm
    small = {"batch": 1, "seq": 4, "precision": "fp32", "set": ONE_LAYER, "phases": phases}
    plain, liger = checked_rows("mini-llama", "cpu", [{}, {"kernels": "liger"}], **small)
    assert liger.check.verdict == "match" and liger.observed["liger_kernels"] == KERNELS
    assert liger.flops_per_step == plain.flops_per_step > 0
    assert modeling_llama.LlamaRMSNorm is own_norm


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["off", "default"])
def test_liger_matches_on_a_gpu_with_and_without_compiling(mode):
    torch.compiler.reset()  # as in a worker. Earlier tests would make the blocks' shapes dynamic
    changes = [{}, {"kernels": "liger", "compile": mode}]
    plain, liger = checked_rows("mini-llama", "cuda", changes, set=ONE_LAYER)
    assert liger.check.verdict == "match", liger.check.reason
    assert liger.observed["liger_kernels"] == KERNELS
    assert liger.flops_per_step == plain.flops_per_step > 0
