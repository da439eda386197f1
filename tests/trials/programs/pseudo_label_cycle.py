"""Train on a few labelled images and an endless stream of pseudo-labelled ones."""

import itertools
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

FIXED = "fixed" in sys.argv
torch.manual_seed(0)
templates = torch.randn(10, 3, 32, 32)


class Unlabelled(Dataset):
    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        return templates[index % 10] + torch.randn(3, 32, 32)


def forever(loader):
    while True:
        yield from loader


def main():
    classes = torch.arange(160) % 10
    examples = TensorDataset(templates[classes] + torch.randn(160, 3, 32, 32), classes)
    labelled = DataLoader(examples, batch_size=16, shuffle=True)
    pool = DataLoader(Unlabelled(), batch_size=48, shuffle=True)
    unlabelled = forever(pool) if FIXED else itertools.cycle(pool)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(15):
        for images, labels in labelled:
            extra = next(unlabelled)
            with torch.no_grad():
                confidence, guesses = model(extra).softmax(1).max(1)
            agreement = F.cross_entropy(model(F.dropout(extra, 0.3)), guesses, reduction="none")
            loss = F.cross_entropy(model(images), labels) + (agreement * (confidence > 0.9)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"loss {loss.item():.4f}, confidence {confidence.mean().item():.2f}")


if __name__ == "__main__":
    main()
