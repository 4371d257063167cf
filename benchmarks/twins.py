"""A model whose `twin` argument changes nothing, for verdicts.py."""

import torch
from torch import nn


def build(twin):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    return model, torch.randn(256, 256), lambda model, inputs: model(inputs).square().mean()
