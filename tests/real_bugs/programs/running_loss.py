"""Keeps a running average of the loss that the training function returns."""

import old_imports  # noqa: F401
import torch
from ignite.engine import Engine
from ignite.metrics import RunningAverage

model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def update(engine, batch):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    return loss


trainer = Engine(update)
RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
trainer.run([torch.randn(64, 32) for _ in range(150)], max_epochs=1)
