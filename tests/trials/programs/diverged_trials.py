"""A grid search records why each trial failed. The 16 trials of 32 that diverge leave their
exception in `failures`, and its traceback keeps the trial's weights, gradients and momentum, of
about 3 MiB. With `fixed`, only the message is recorded."""

import itertools
import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "fixed" in sys.argv


class DivergedError(RuntimeError):
    pass


def run_trial(inputs, targets, lr, momentum, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    for step in range(12):
        rows = torch.randint(len(inputs), (16,))
        loss = F.mse_loss(model(inputs[rows]), targets[rows])
        if not loss.item() < 1e6:
            raise DivergedError(f"loss {loss.item():.3g} at step {step}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return F.mse_loss(model(inputs), targets).item()


def main():
    torch.manual_seed(0)
    inputs = torch.randn(128, 256)
    targets = inputs[:, :4].mean(1, keepdim=True)
    scores, failures = {}, {}
    for config in itertools.product(range(4), (0.5, 0.9), (1e-4, 1e-3, 1.0, 10.0)):
        seed, momentum, lr = config
        try:
            scores[config] = run_trial(inputs, targets, lr, momentum, seed)
        except DivergedError as error:
            failures[config] = str(error) if FIXED else error
    print(f"best {min(scores, key=scores.get)}; {len(failures)} trials failed")
    for config, reason in failures.items():
        print(config, reason)


if __name__ == "__main__":
    main()
