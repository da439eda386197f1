"""Healthy. Segmentation with a persistent DataLoader worker and early stopping. Each validation
collects all its predictions and masks, 4 MiB, then scores and clears them. Each better epoch
replaces the one copy of the best weights."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset


class Squares(Dataset):
    def __init__(self, count, seed):
        self.count, self.seed = count, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.seed + index)
        top, left = torch.randint(32, (2,), generator=generator).tolist()
        mask = torch.zeros(1, 64, 64)
        mask[:, top : top + 32, left : left + 32] = 1
        return mask + 0.5 * torch.randn(1, 64, 64, generator=generator), mask


class Dice:
    def __init__(self):
        self.predictions, self.masks = [], []

    def update(self, logits, masks):
        self.predictions.append(logits.sigmoid())
        self.masks.append(masks)

    def compute_and_reset(self):
        predictions, masks = torch.cat(self.predictions) > 0.5, torch.cat(self.masks)
        self.predictions.clear()
        self.masks.clear()
        return (2 * (predictions * masks).sum() / (predictions.sum() + masks.sum())).item()


@torch.no_grad()
def validate(model, loader, metric):
    model.eval()
    for images, masks in loader:
        metric.update(model(images), masks)
    return metric.compute_and_reset()


def main():
    torch.manual_seed(0)
    training = DataLoader(
        Squares(64, seed=0), batch_size=4, shuffle=True, num_workers=1, persistent_workers=True
    )
    validation = DataLoader(Squares(128, seed=1000), batch_size=8)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    metric = Dice()
    best_score, best_state, stale = -1.0, None, 0
    for epoch in range(14):
        model.train()
        for images, masks in training:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(images), masks).backward()
            optimizer.step()
        score = validate(model, validation, metric)
        print(f"epoch {epoch}: dice {score:.3f}")
        if score > best_score + 0.005:
            best_score, best_state, stale = score, copy.deepcopy(model.state_dict()), 0
        else:
            stale += 1
            if stale == 5:
                break
    model.load_state_dict(best_state)
    print(f"restored dice {validate(model, validation, metric):.3f}")


if __name__ == "__main__":
    main()
