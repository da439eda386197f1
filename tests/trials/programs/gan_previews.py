"""Train a GAN with a callback that encodes a sheet of samples every few steps."""

import io
import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv
torch.manual_seed(0)


class Preview:
    def __init__(self, every):
        self.every = every
        self.noise = torch.randn(256, 16)
        self.stream = io.BytesIO()
        self.sent = 0

    def __call__(self, step, generator):
        if step % self.every:
            return
        with torch.no_grad():
            sheet = generator(self.noise).view(-1, 32, 32).numpy()
        if FIXED:
            self.stream.seek(0)
            self.stream.truncate()
        start = self.stream.tell()
        np.save(self.stream, sheet)
        self.sent += self.stream.tell() - start


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(steps, callbacks):
    generator = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1024), nn.Tanh())
    critic = nn.Sequential(nn.Linear(1024, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-4, betas=(0.5, 0.999))
    for step in range(steps):
        real = torch.sin(torch.linspace(0, 20, 1024) + 6 * torch.rand(32, 1))
        fake = generator(torch.randn(32, 16))
        d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        descend(d_optimizer, d_loss)
        descend(g_optimizer, F.softplus(-critic(fake)).mean())
        for callback in callbacks:
            callback(step, generator)
    return d_loss.item()


preview = Preview(every=4)
print(f"critic loss {fit(240, [preview]):.3f}, {preview.sent >> 20} MiB of previews encoded")
