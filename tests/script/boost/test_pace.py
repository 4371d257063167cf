import pytest
import torch
from torch.nn import functional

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


def test_what_attention_costs_only_for_a_new_shape_is_not_in_the_time_as_written(monkeypatch):
    """The fakes are cuDNN's plans, which take a second in each direction, and the events."""
    now, planned = 0.0, set()

    def plan(*key):
        nonlocal now
        now += key not in planned
        planned.add(key)

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return plan("forward", len(x)) or x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return plan("backward", len(gradient)) or gradient

    class Event:
        def __init__(self, enable_timing):
            self.at, self.record, self.query = now, lambda: None, lambda: True

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attend := Attention.apply)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now)
    monkeypatch.setattr(clock.Clock, "follow", lambda *_: None)
    found = pace.Pace(wait_s=0)
    for length in range(1, 12):
        x = torch.ones(length, requires_grad=True)
        with found.first_uses.timing(x):
            for _ in range(3):
                x = functional.scaled_dot_product_attention(x)
        x.sum().backward()
        now += 0.05
        found.end_step(torch.device("cuda"), was_preparing=False, was_boosted=False)
    assert list(found.plain_ms) == pytest.approx([50] * 10) and now > 22
    assert functional.scaled_dot_product_attention is attend
