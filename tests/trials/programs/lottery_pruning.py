"""Prune the smallest weights in rounds, rewinding the rest to their first values each time."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
model.append(nn.Linear(512, 8))
layers = [module for module in model if isinstance(module, nn.Linear)]
initial = [layer.weight.detach().clone() for layer in layers]
masks = [torch.ones_like(weight) for weight in initial]

for round_number in range(10):
    for layer, weight, mask in zip(layers, initial, masks, strict=True):
        with torch.no_grad():
            layer.weight.copy_(weight)
        prune.custom_from_mask(layer, "weight", mask)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(15):
        x = torch.randn(64, 256)
        loss = F.cross_entropy(model(x), x[:, :8].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for index, layer in enumerate(layers):
        prune.l1_unstructured(layer, "weight", amount=0.2)
        masks[index] = layer.weight_mask.clone()
        prune.remove(layer, "weight")
    kept = sum(mask.sum().item() for mask in masks) / sum(mask.numel() for mask in masks)
    print(f"round {round_number}: loss {loss.item():.3f}, {kept:.0%} of the weights left")
