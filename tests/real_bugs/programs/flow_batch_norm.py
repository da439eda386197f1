"""Fits a normalising flow that has batch norm layers."""

import torch
from nflows import distributions, flows, transforms

layers = []
for _ in range(2):
    layers += [transforms.MaskedAffineAutoregressiveTransform(8, 32), transforms.BatchNorm(8)]
flow = flows.Flow(transforms.CompositeTransform(layers), distributions.StandardNormal([8]))
optimizer = torch.optim.Adam(flow.parameters())
for _ in range(100):
    optimizer.zero_grad()
    loss = -flow.log_prob(torch.randn(256, 8)).mean()
    loss.backward()
    optimizer.step()
