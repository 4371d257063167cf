import pytest
import torch

from stepbench.script.boost import pace
from stepbench.script.timeline import clock


@pytest.fixture(autouse=True)
def _engages_as_early_on_a_gpu():
    """Here it keeps its own setting."""


def observed(monkeypatch, device, seconds):
    """The pace after steps of these durations, up to the one that ends the observation."""
    now = 0.0
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now)
    monkeypatch.setattr(clock.Clock, "follow", lambda *_: None)
    found = pace.Pace(wait_s=0)
    for step_s in seconds:
        now += step_s
        found.end_step(torch.device(device), was_preparing=False, was_boosted=False)
        if found.stage is not pace.Stage.OBSERVING:
            break
    return found


def test_a_gpus_slow_first_steps_are_not_the_time_as_written(monkeypatch):
    found = observed(monkeypatch, "cuda", [2.0, 0.2, 0.15, 0.1, *[0.05] * 20])
    assert found.updates == 11 and found.typical_plain_ms() == pytest.approx(50)


@pytest.mark.parametrize(("device", "step_s", "steps"), [("cuda", 1.1, 6), ("cuda", 30, 3), ("cpu", 0.05, 3)])
def test_long_steps_and_a_cpus_are_boosted_sooner(monkeypatch, device, step_s, steps):
    assert observed(monkeypatch, device, [step_s] * 20).updates == steps
