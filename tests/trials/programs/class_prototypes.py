"""After each update, a second forward pass refreshes running class prototypes in a preallocated
buffer. It runs with gradients on, so the buffer chains one graph a step, each with 512 KiB of
activations, for 160 steps. With `fixed`, the refresh runs with gradients off."""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "fixed" in sys.argv
CLASSES = 4


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 2048), nn.ReLU(), nn.Linear(2048, 16))
        self.head = nn.Linear(16, CLASSES)
        self.register_buffer("prototypes", torch.zeros(CLASSES, 16))

    def forward(self, inputs):
        return self.head(self.encoder(inputs))

    def refresh_prototypes(self, inputs, labels):
        with torch.set_grad_enabled(not FIXED):
            members = F.one_hot(labels, CLASSES).float().T
            means = members @ self.encoder(inputs) / members.sum(1, keepdim=True).clamp(min=1)
            self.prototypes.mul_(0.9).add_(means, alpha=0.1)


@torch.no_grad()
def nearest_prototype_accuracy(model, inputs, labels):
    distances = torch.cdist(model.encoder(inputs), model.prototypes)
    return (distances.argmin(1) == labels).float().mean().item()


def main():
    torch.manual_seed(0)
    inputs = torch.randn(1408, 16)
    labels = inputs[:, :CLASSES].argmax(1)
    loader = DataLoader(TensorDataset(inputs[:1280], labels[:1280]), batch_size=64, shuffle=True)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for epoch in range(8):
        for batch, targets in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(batch), targets).backward()
            optimizer.step()
            model.refresh_prototypes(batch, targets)
        accuracy = nearest_prototype_accuracy(model, inputs[1280:], labels[1280:])
        print(f"epoch {epoch}: accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
