"""A dataset caches spectrograms under a key that includes a random gain, so the cache never hits
and gains an array of 32 KiB for each of 1,920 items read. With `fixed`, the key is the clip alone,
and the cache is full after the first of 20 epochs."""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

FIXED = "fixed" in sys.argv


class Clips(Dataset):
    def __init__(self, count):
        self.rng = np.random.default_rng(0)
        self.labels = self.rng.integers(0, 4, count)
        tones = np.sin(np.arange(64 * 254) * 0.3 * (self.labels[:, None] + 1))
        self.waves = (tones + self.rng.normal(size=tones.shape)).astype(np.float32)
        self.cache = {}

    def __len__(self):
        return len(self.waves)

    def spectrogram(self, index, gain):
        key = (index, gain)
        if key not in self.cache:
            frames = (gain * self.waves[index]).reshape(64, 254)
            self.cache[key] = np.abs(np.fft.rfft(frames)).astype(np.float32)
        return self.cache[key]

    def __getitem__(self, index):
        gain = float(self.rng.uniform(0.5, 1.5))
        features = gain * self.spectrogram(index, 1.0) if FIXED else self.spectrogram(index, gain)
        return torch.from_numpy(np.log1p(features)), int(self.labels[index])


def train_epoch(model, loader, optimizer):
    total = 0.0
    for features, labels in loader:
        loss = F.cross_entropy(model(features.mean(1)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


def main():
    torch.manual_seed(0)
    loader = DataLoader(Clips(96), batch_size=8, shuffle=True)
    model = nn.Sequential(nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(20):
        print(f"epoch {epoch}: loss {train_epoch(model, loader, optimizer):.3f}")


if __name__ == "__main__":
    main()
