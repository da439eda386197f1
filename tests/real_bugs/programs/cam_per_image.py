"""Makes a class activation map for each image, with a new GradCAM each time."""

import inspect

import old_imports  # noqa: F401
import torch
from pytorch_grad_cam import GradCAM
from torch import nn

model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 28 * 28, 4)
)
several = "target_layers" in inspect.signature(GradCAM).parameters
for _ in range(80):
    cam = GradCAM(model, [model[2]] if several else model[2])
    cam(torch.randn(1, 3, 32, 32))
