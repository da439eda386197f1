"""Federated averaging copies the global model for each client of each round. One shared optimizer
is pointed at each copy, and its `state` keeps every earlier copy's weights, gradients and two Adam
moments: 1 MiB for each of 80 client updates. With `fixed`, the state is cleared for each client."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "fixed" in sys.argv


def make_client():
    inputs = torch.randn(48, 124) + 0.3 * torch.randn(124)
    return inputs, inputs[:, :4].argmax(1)


def local_update(global_model, optimizer, inputs, labels):
    model = copy.deepcopy(global_model)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    if FIXED:
        optimizer.state.clear()
    for batch, targets in zip(inputs.split(16), labels.split(16), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(model(batch), targets).backward()
        optimizer.step()
    return model.state_dict()


def run_round(model, optimizer, clients):
    chosen = torch.randperm(len(clients))[:4].tolist()
    states = [local_update(model, optimizer, *clients[index]) for index in chosen]
    model.load_state_dict({key: torch.stack([s[key] for s in states]).mean(0) for key in states[0]})


def main():
    torch.manual_seed(0)
    clients = [make_client() for _ in range(10)]
    test_inputs, test_labels = make_client()
    model = nn.Sequential(nn.Linear(124, 512), nn.ReLU(), nn.Linear(512, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=20)
    for number in range(20):
        run_round(model, optimizer, clients)
        schedule.step()
        with torch.no_grad():
            accuracy = (model(test_inputs).argmax(1) == test_labels).float().mean().item()
        print(f"round {number}: accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
