"""Healthy. A physics-informed network takes second derivatives with `create_graph=True`, and trains
with Adam and then L-BFGS. The L-BFGS history is a pair of plain lists that gain 67 KiB an iteration
until they hold 25 entries, early in its 140 steps; from then on the oldest entry is dropped."""

import math

import torch
from torch import nn


def derivative(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def physics_loss(model, grid):
    points = grid.clone().requires_grad_()
    curvature = derivative(derivative(model(points), points), points)
    residual = curvature + (3 * math.pi) ** 2 * torch.sin(3 * math.pi * points)
    return residual.square().mean() + 100 * model(grid[[0, -1]]).square().mean()


def fit(model, grid, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = physics_loss(model, grid)
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


def main():
    torch.manual_seed(0)
    grid = torch.linspace(-1, 1, 64)[:, None]
    model = nn.Sequential(
        nn.Linear(1, 90), nn.Tanh(), nn.Linear(90, 90), nn.Tanh(), nn.Linear(90, 1)
    )
    history = fit(model, grid, torch.optim.Adam(model.parameters(), lr=5e-3), steps=60)
    refiner = torch.optim.LBFGS(
        model.parameters(), max_iter=1, max_eval=10, history_size=25, line_search_fn="strong_wolfe"
    )
    history += fit(model, grid, refiner, steps=140)
    print(f"loss {history[0]:.3g}, after Adam {history[59]:.3g}, at the end {history[-1]:.3g}")


if __name__ == "__main__":
    main()
