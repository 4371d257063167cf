"""What a script reads on the simulated GPU."""

import pytest
import torch

from stepbench.base import gpus
from stepbench.simulator.context import simulate_gpu


@pytest.fixture
def simulator():
    with simulate_gpu(gpus.target("l4", None), for_script=True) as gpu:
        yield gpu.simulator


def activations():
    return torch.empty(100, 100, device="cuda") * 2


def test_checks_and_logging_see_a_healthy_run(simulator):
    hidden = activations()
    loss = hidden.mean()
    total = torch.zeros((), device="cuda").add_(hidden.sum())
    assert loss.item() == float(total) == hidden[0, 0].item() == 1
    assert torch.isfinite(loss) and torch.isfinite(total) and torch.isfinite(hidden).all()
    assert not (torch.isnan(loss) or torch.isinf(hidden).any() or torch.isnan(hidden).sum() > 0)
    assert f"{loss:.1f}" == "1.0" and "1." in repr(hidden)
    assert hidden.cpu().numpy().shape == (100, 100) and hidden[0, :2].tolist() == [1, 1]
    assert (simulator.branched_at, simulator.counted_at) == (None, None)


def test_what_follows_from_the_batch_is_real_and_an_unknown_mask_selects_all(simulator):
    labels = torch.tensor([3, -100, 5, -100] * 25).cuda()
    hidden = activations()
    assert (labels != -100).sum().item() == 50 and hidden[labels != -100].shape == (50, 100)
    assert hidden[hidden > 0].shape == (10_000,) and (hidden > 0).nonzero().shape == (10_000, 2)


def test_a_count_that_a_model_reads_from_its_weights_is_noted(simulator):
    simulator.in_model = True
    int((activations() > 0).sum())
    assert "test_guessing.py" in simulator.counted_at


def test_large_data_on_the_host_is_real_and_parameters_are_not(simulator):
    assert simulator.is_known(torch.zeros(2**25 + 1, dtype=torch.uint8))
    assert not simulator.is_known(torch.nn.Linear(1000, 1000).weight)
