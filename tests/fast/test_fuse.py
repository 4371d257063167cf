"""Adam within a gradient's product gives what the product and then Adam give."""

import pytest
import torch
from torch import nn
from training import adamw, used
from transformers.pytorch_utils import Conv1D

import stepbench

pytestmark = pytest.mark.usefixtures("quick_compiler")


class Ragged(nn.Module):
    """Merged layers, a weight that is [in, out], partial tiles, and more rows of tiles than in a band."""

    def __init__(self):
        super().__init__()
        self.tall, self.short, self.back = nn.Linear(24, 1160), nn.Linear(24, 264), Conv1D(24, 1160)
        self.wide, self.odd = nn.Linear(264, 136, bias=False), nn.Linear(136, 3)

    def forward(self, x):
        one, other = self.tall(x).tanh(), self.short(x).tanh()
        return self.back(one).square().mean() + self.odd(self.wide(other)).square().mean()


def call(model, x):
    return model(x)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [0, 9], ids=["square", "wide"])
def test_tiles_of_both_shapes_cover_ragged_weights(gpu, monkeypatch, padding):
    monkeypatch.setattr("stepbench.fast.kernels.wgrad_adam._MAX_EXTRA_PADDING", padding)
    weights = []
    for without in (["fuse"], []):
        torch.manual_seed(0)
        model = Ragged().to(gpu)
        optimizer = adamw(model, weight_decay=0.3)
        step = stepbench.compile_step(model, optimizer, loss_fn=call, autocast=torch.float16, without=without)
        for rate in (1e-2, 3e-2):
            optimizer.param_groups[0]["lr"] = rate
            step(torch.randn(70, 24).to(gpu))
        weights.append(model.state_dict())
    assert {"merge", "fuse"} <= used(step), step.explain()
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
