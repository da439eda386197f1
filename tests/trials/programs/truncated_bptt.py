"""Healthy. A recurrent forecaster chains its state and its summed loss through a window, then runs
backward and detaches. The window grows from 8 to 48 ticks over the first six epochs of 14, and each
window's graph is freed before the next."""

import torch
from torch import nn
from torch.nn import functional as F


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 64)
        self.readout = nn.Linear(64, 4)
        self.hidden = None

    def forward(self, reading):
        self.hidden = self.cell(reading, self.hidden)
        return self.readout(self.hidden)


def train_epoch(model, series, optimizer, window):
    model.hidden = None
    ticks = len(series) - 1
    total, pending = 0.0, 0.0
    for tick in range(ticks):
        pending = pending + F.mse_loss(model(series[tick]), series[tick + 1])
        if (tick + 1) % window == 0 or tick + 1 == ticks:
            optimizer.zero_grad()
            (pending / window).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            total += pending.item()
            pending = 0.0
            model.hidden = model.hidden.detach()
    return total / ticks


def main():
    torch.manual_seed(0)
    series = torch.sin(0.1 * torch.arange(193)[:, None, None] + 6.28 * torch.rand(32, 4))
    model = Forecaster()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    for epoch in range(1, 15):
        window = min(8 * epoch, 48)
        loss = train_epoch(model, series, optimizer, window)
        print(f"epoch {epoch}: window {window}, loss {loss:.4f}")


if __name__ == "__main__":
    main()
