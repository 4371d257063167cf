import subprocess
import sys
from pathlib import Path

import pytest
from helpers import rendered

MODELS = Path(__file__).with_name("flag_models.py")


@pytest.mark.slow
def test_the_precision_wins_over_the_models_code(estimate):
    options = {"gpu": "a100", "precision": "fp32,tf32,bf16-mixed"}
    plain = estimate(f"{MODELS}:plain", **options).rows
    fp32, tf32, mixed = estimate(f"{MODELS}:allows_tf32", **options).rows
    assert fp32.floor_ms == plain[0].floor_ms > tf32.floor_ms == plain[1].floor_ms
    assert "--precision fp32 overrides" in fp32.warnings[0] and not tf32.warnings
    assert mixed.observed["backend_flags"] == {"backends.cuda.matmul.fp32_precision": "tf32"}
    assert not any("backend_flags" in row.observed for row in (*plain, fp32, tf32))


def test_a_step_that_changes_its_own_precision_is_refused(run, estimate):
    for command in (run, estimate):
        (row,) = command(f"{MODELS}:rounds_in_the_step", precision="fp32").rows
        assert row.status == "unsupported" and "so it is not fp32" in row.reason


def test_other_flags_are_kept_and_named(run):
    results = run(f"{MODELS}:deterministic")
    assert results.rows[0].observed["backend_flags"] == {"are_deterministic_algorithms_enabled": True}
    assert "are_deterministic_algorithms_enabled=True" in rendered(results)


_EVERY_WAY = """
import sys, torch, stepbench
from stepbench.axes.precision import fp32_arithmetic
from stepbench.worker.steps.backend_flags import BackendFlags

stepbench.build(sys.argv[1], precision="fp32", device="cpu")
assert torch.get_float32_matmul_precision() == "highest"
b = torch.backends
for precision, device in (("fp32", "cuda"), ("tf32", "cuda"), ("fp32", "cpu")):
    for way in (
        "torch.set_float32_matmul_precision('medium')",
        "torch.set_float32_matmul_precision('highest')",
        "b.cudnn.allow_tf32 = not b.cudnn.allow_tf32",
        "b.fp32_precision = 'tf32'",
        "b.cudnn.fp32_precision = 'tf32'",
        "b.cudnn.conv.fp32_precision = 'ieee'",
        "b.mkldnn.conv.fp32_precision = 'bf16'",
    ):
        with fp32_arithmetic(precision):
            flags = BackendFlags(precision, torch.device(device))
            exec(way)
            if flags.enforce():
                assert b.cuda.matmul.allow_tf32 == b.cudnn.allow_tf32 == (precision == "tf32"), way
                torch.get_float32_matmul_precision()  # it raises if torch's two interfaces disagree
            assert flags.observations() == {}, way
        b.fp32_precision = b.cudnn.fp32_precision = b.mkldnn.conv.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
"""


# TF32 counts only where the operator and the device take it. Of a GPU, only the flags are real here.
_FOR_A_WHILE = """
import contextlib, torch
from stepbench import Row
from stepbench.axes.precision import fp32_arithmetic
from stepbench.worker.measure.arithmetic import Arithmetic

@contextlib.contextmanager
def matmuls(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")

def seen(device, block, operator):
    row = Row(id="a", model="a", variant={"precision": "fp32", "compile": "off"})
    with fp32_arithmetic("fp32"):
        with Arithmetic(torch.device(device)) as watched, block:
            operator(torch.ones(2, 2, 2), torch.ones(2, 2, 2))
    watched.record(row)
    return row.observed.get("computes_in"), row.observed.get("backend_flags")

TF32 = {"backends.cuda.matmul.fp32_precision": "tf32"}
for capability, kind in (((9, 0), "tf32"), ((7, 5), None)):
    torch.cuda.get_device_capability = lambda device: capability
    assert seen("cuda", matmuls("high"), torch.bmm) == (kind, TF32)
    assert seen("cuda", matmuls("high"), torch.conv1d) == (None, None)
    flags = lambda: torch.backends.cudnn.flags(enabled=True, benchmark=True)  # which allows TF32
    assert seen("cuda", flags(), torch.conv1d)[0] == kind
    assert seen("cuda", flags(), torch.bmm) == (None, {"backends.cudnn.benchmark": True})
BF16 = {"backends.mkldnn.matmul.fp32_precision": "bf16"}
for amx, kind in ((True, "bf16"), (False, None)):
    torch.cpu._is_amx_tile_supported = lambda: amx
    assert seen("cpu", matmuls("medium"), torch.bmm) == (kind, BF16)
"""


@pytest.mark.slow
def test_each_of_torchs_ways_to_switch_tf32_is_undone_or_seen():
    """In a process of its own, since the flags are the whole process's."""
    subprocess.run([sys.executable, "-c", _EVERY_WAY + _FOR_A_WHILE, f"{MODELS}:allows_tf32"], check=True)
