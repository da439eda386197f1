"""Makes a class activation map for each of many checkpoints, collecting after each."""

import gc

import old_imports  # noqa: F401
import torch
from pytorch_grad_cam import GradCAM
from torch import nn


def explain(image):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(12544, 4)
    )
    return GradCAM(model, model[2])(image).mean()


for _ in range(80):
    explain(torch.randn(1, 3, 32, 32))
    gc.collect()
