"""The check finds a faulty technique and leaves no trace, and what fails or does not pay runs as written."""

import time

import pytest
import torch
from boosting import CPU, Net, boosted, classify, language_model, same, used, why_not
from hypothesis import given
from hypothesis import strategies as st
from simulated_gpu import SimulatedGpu

from stepbench.fast.boost import engine
from stepbench.fast.compiler import backend
from stepbench.fast.ops import adam, packing
from stepbench.meters.projections import Projector
from stepbench.script.boost import pace


@given(
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from([2.0**-8, 2.0**-11, 2.0**-17]),
    st.booleans(),
)
def test_flipping_bits_perturbs_by_a_rounding_error_and_is_undone_exactly(dtype, roundoff, transposed):
    start = torch.randn(40, 50, generator=torch.Generator().manual_seed(0)).to(dtype)
    start = start.T if transposed else start
    tensor, projector = start.clone(), Projector(CPU, 0)
    projector.flip_bits(tensor, "a", roundoff)
    moved = (tensor.double() - start).norm() / start.double().norm()
    assert 0.3 < moved / max(roundoff, torch.finfo(dtype).eps / 2) < 1.5
    projector.flip_bits(tensor, "a", roundoff)
    assert torch.equal(tensor, start)


@pytest.mark.slow
@pytest.mark.parametrize("reads_the_loss", [False, True])
def test_a_technique_that_computes_something_else_is_switched_off_before_it_trains(
    monkeypatch, capsys, reads_the_loss
):
    real = backend._linear
    monkeypatch.setattr(backend, "_linear", lambda *args: real(*args) * 1.02)
    row = same(lambda: language_model(CPU, lambda out: out.loss.item() if reads_the_loss else None))
    assert "compile" in used(row) and "merge" not in used(row)
    assert "the check failed with it" in why_not(row, "merge") and "merge" in row.check.reason
    assert "switched off merge: the check failed" in capsys.readouterr().err


def test_the_first_padded_batch_is_checked_too(monkeypatch):
    real = packing.gather_positions
    monkeypatch.setattr(packing, "gather_positions", lambda *args: real(*args).roll(1, 1))
    row = same(lambda: language_model(CPU, lengths=[[6, 6]] * 5 + [[6, 3]] * 2), without=["compile"])
    assert "the check failed with it" in why_not(row, "unpad") and row.boost.checks == 2


def test_a_wrong_update_is_found_before_it_is_used(gpu, monkeypatch):
    real = adam._hyperparameters
    monkeypatch.setattr(adam, "_hyperparameters", lambda group: real(group | {"lr": 1.1 * group["lr"]}))

    def train():
        layer = torch.nn.Linear(8, 8).to(gpu)
        optimizer = torch.optim.Adam(layer.parameters(), 0.01)
        for _ in range(5):
            layer(torch.ones(2, 8, device=gpu)).square().sum().backward()
            optimizer.step()
        return layer.weight.detach()

    assert "the check failed" in why_not(same(train, without=["graph", "compile"]), "update")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("a bug")])
@pytest.mark.parametrize("place", ["fast.cudagraph.capture.warm_up", "fast.boost.check.Reference._sketch"])
def test_running_out_of_memory_or_a_fault_of_ours_does_not_end_the_script(gpu, monkeypatch, error, place):
    def fail(*_):
        raise error

    monkeypatch.setattr(f"stepbench.{place}", fail)
    row = same(lambda: classify(gpu))
    assert "graph" not in used(row)
    assert ("memory" if isinstance(error, torch.OutOfMemoryError) else "a bug") in why_not(row, "graph")


@pytest.mark.slow
def test_graphs_are_given_up_if_they_leave_too_little_memory(gpu, monkeypatch):
    from stepbench.runtime.cuda import Cuda

    monkeypatch.setattr(SimulatedGpu if gpu.type == "cpu" else Cuda, "spare_memory", lambda _: (100, 2**30))
    row = same(lambda: classify(gpu))
    assert "too little memory" in why_not(row, "graph") and row.boost.passes == 4


def test_a_gpu_older_than_hopper_gets_the_other_techniques(gpu, monkeypatch):
    monkeypatch.setattr(SimulatedGpu, "is_hopper", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    row = same(lambda: classify(gpu), without=["compile", "update"])
    assert "graph" in used(row) and "Hopper" in why_not(row, "attend")


@pytest.mark.parametrize(("plain_s", "boosted_s", "goes_on"), [(0.0, 0.05, False), (0.1, 0.0, True)])
def test_steps_that_are_no_faster_go_back_to_the_script_as_written(monkeypatch, plain_s, boosted_s, goes_on):
    monkeypatch.setattr(pace, "_STEPS_TO_JUDGE", 3)
    calls, real = [], engine.ScriptEngine.call
    monkeypatch.setattr(engine.ScriptEngine, "call", lambda *args: calls.append(1) or real(*args))

    def after(**_):
        time.sleep(boosted_s if calls else plain_s)
        calls.clear()

    _, (row,) = boosted(lambda: classify(CPU, between=after, steps=16))
    assert (row.boost.reason is None or "no faster" not in row.boost.reason) == goes_on
    assert (row.boost.steps == 12) == goes_on and (row.step_ms.median < row.boost.plain_ms) == goes_on


def test_deepspeed_is_left_alone():
    wrapper = type("DeepSpeedEngine", (Net,), {"__module__": "deepspeed.runtime.engine"})
    row = same(lambda: classify(CPU, model=wrapper(CPU)))
    assert "DeepSpeed" in row.boost.reason and not used(row) and row.check.verdict == "skipped"
