"""Meta-learn sine waves with MAML and report how much adaptation helps."""

import sys
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

FIXED = "fixed" in sys.argv
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
curves = defaultdict(list)


def sample_task():
    amplitude, phase = torch.rand(1) * 4 + 0.1, torch.rand(1) * torch.pi
    x = torch.rand(544, 1) * 10 - 5
    y = amplitude * torch.sin(x + phase)
    return (x[:32], y[:32]), (x[32:], y[32:])


def error(weights, x, y):
    return F.mse_loss(functional_call(net, weights, x), y)


def adapt(weights, support):
    grads = torch.autograd.grad(error(weights, *support), list(weights.values()), create_graph=True)
    return {name: w - 0.01 * g for (name, w), g in zip(weights.items(), grads, strict=True)}


for _ in range(120):
    optimizer.zero_grad()
    for _ in range(2):
        support, query = sample_task()
        weights = dict(net.named_parameters())
        before = error(weights, *query)
        after = error(adapt(weights, support), *query)
        (after / 2).backward()
        curves["before"].append(before.item() if FIXED else before)
        curves["after"].append(after.item())
    optimizer.step()

for name, values in curves.items():
    print(f"{name} adaptation: {sum(values[-40:]) / 40:.3f}")
