"""Computes a relevance map for each image."""

import torch
from torch import nn
from zennit.composites import LayerMapComposite
from zennit.rules import Epsilon, ZPlus

model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8 * 28 * 28, 4)
)
rules = [(nn.Conv2d, ZPlus()), (nn.Linear, Epsilon())]
for _ in range(80):
    image = torch.randn(4, 3, 32, 32, requires_grad=True)
    with LayerMapComposite(rules).context(model) as modified:
        output = modified(image)
        torch.autograd.backward(output, torch.ones_like(output))
