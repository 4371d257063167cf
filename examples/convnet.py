"""A model of your own: stepbench run examples/convnet.py:build --set channels_last=false,true"""

import torch
from torch import nn
from torch.nn import functional


def build(batch=16, image_size=64, width=32, channels_last=False):
    def stage(inputs):
        return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.GELU())

    stages = [stage(3), stage(width), stage(width)]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    images, labels = torch.randn(batch, 3, image_size, image_size), torch.randint(10, (batch,))
    if channels_last:
        model.to(memory_format=torch.channels_last)
        images = images.contiguous(memory_format=torch.channels_last)
    return model, (images, labels), lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1])
