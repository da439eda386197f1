"""Healthy. Fine-tuning unfreezes one of six blocks after each epoch, and each brings 768 KiB of
gradients and Adam state. All are unfrozen after epoch 6 of 16, and memory is level from then on."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(256, 256) for _ in range(6))
        self.head = nn.Linear(256, 5)

    def forward(self, features):
        for block in self.blocks:
            features = features + F.gelu(block(features))
        return self.head(features)


def train_epoch(model, loader, optimizer):
    losses = []
    for inputs, labels in loader:
        optimizer.zero_grad(set_to_none=False)
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def main():
    torch.manual_seed(0)
    inputs = torch.randn(192, 256)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :5].argmax(1)), batch_size=16, shuffle=True)
    model = Network()
    model.blocks.requires_grad_(False)
    frozen = list(model.blocks)
    optimizer = torch.optim.AdamW(model.head.parameters(), lr=1e-3)
    for epoch in range(1, 17):
        print(f"epoch {epoch}: loss {train_epoch(model, loader, optimizer):.3f}")
        if frozen:
            block = frozen.pop().requires_grad_(True)
            optimizer.add_param_group({"params": block.parameters(), "lr": 1e-3 / 2**epoch})


if __name__ == "__main__":
    main()
