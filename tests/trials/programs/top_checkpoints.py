"""A manager keeps the best three checkpoints. It drops worse ones from its ranking, but not from
`states`, which gains 2 MiB of weights in each of 36 epochs. With `fixed`, it drops both."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

FIXED = "fixed" in sys.argv


class CheckpointManager:
    def __init__(self, keep):
        self.keep = keep
        self.ranking = []
        self.states = {}

    def update(self, epoch, score, model):
        self.states[epoch] = copy.deepcopy(model.state_dict())
        self.ranking.append((score, epoch))
        self.ranking.sort()
        while len(self.ranking) > self.keep:
            _, worst = self.ranking.pop()
            if FIXED:
                del self.states[worst]

    def best(self):
        return self.states[self.ranking[0][1]]


def train_epoch(model, loader, optimizer):
    model.train()
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


@torch.no_grad()
def validate(model, inputs, targets):
    model.eval()
    return F.cross_entropy(model(inputs), targets).item()


def main():
    torch.manual_seed(0)
    inputs = torch.randn(192, 512)
    targets = inputs[:, :4].argmax(1)
    loader = DataLoader(TensorDataset(inputs[:128], targets[:128]), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    manager = CheckpointManager(keep=3)
    for epoch in range(36):
        train_epoch(model, loader, optimizer)
        manager.update(epoch, validate(model, inputs[128:], targets[128:]), model)
    model.load_state_dict(manager.best())
    print(f"best loss {validate(model, inputs[128:], targets[128:]):.3f}")


if __name__ == "__main__":
    main()
