"""Trains the head of a frozen network with differential privacy."""

import old_imports  # noqa: F401
import torch
from opacus import PrivacyEngine

model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.ReLU(), torch.nn.Linear(128, 2))
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model[2].parameters(), 0.01)
engine = PrivacyEngine(
    model, batch_size=64, sample_size=6400, alphas=[10], noise_multiplier=1.0, max_grad_norm=1.0
)
engine.attach(optimizer)
for _ in range(100):
    optimizer.zero_grad()
    model(torch.randn(64, 128)).square().mean().backward()
    optimizer.step()
