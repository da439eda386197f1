"""Train a small denoiser, then sample from it with guidance towards a target point."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv
torch.manual_seed(0)
STEPS = 200
betas = torch.linspace(1e-4, 0.04, STEPS)
alpha_bar = torch.cumprod(1 - betas, 0)
denoiser = nn.Sequential(
    nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
)


def predict_noise(x, t):
    return denoiser(torch.cat([x, (t / STEPS).expand(len(x), 1)], 1))


def train():
    optimizer = torch.optim.Adam(denoiser.parameters(), lr=2e-3)
    for _ in range(100):
        clean = F.normalize(torch.randn(128, 2))
        t = torch.randint(STEPS, (128, 1))
        noise = torch.randn_like(clean)
        noisy = alpha_bar[t].sqrt() * clean + (1 - alpha_bar[t]).sqrt() * noise
        optimizer.zero_grad()
        F.mse_loss(predict_noise(noisy, t), noise).backward()
        optimizer.step()


class Sampler:
    def __init__(self, count, target):
        self.latents = torch.randn(count, 2, requires_grad=True)
        self.target = target

    def step(self, t):
        x = self.latents.detach().requires_grad_() if FIXED else self.latents
        (pull,) = torch.autograd.grad((x - self.target).square().sum(), x)
        noise = predict_noise(x, t)
        mean = (x - betas[t] / (1 - alpha_bar[t]).sqrt() * noise) / (1 - betas[t]).sqrt()
        self.latents = mean - betas[t] * pull + betas[t].sqrt() * torch.randn_like(x)


train()
denoiser.eval()
sampler = Sampler(512, torch.tensor([1.0, 0.0]))
for t in torch.arange(STEPS).flip(0):
    sampler.step(t)
print("centre of the samples:", sampler.latents.mean(0).tolist())
