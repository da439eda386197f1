"""Train with a moving average after warm-up and stochastic weight averaging near the end."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel, get_ema_multi_avg_fn, update_bn

torch.manual_seed(0)
inputs = torch.randn(160, 1024)
batches = [(x, x[:, :4].argmax(1)) for x in inputs.split(16)]
model = nn.Sequential(nn.Linear(1024, 2048), nn.BatchNorm1d(2048), nn.ReLU(), nn.Linear(2048, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
averages = {}

for epoch in range(12):
    if epoch == 4:
        averages["ema"] = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.95))
    if epoch == 9:
        averages["swa"] = AveragedModel(model)
        schedule = SWALR(optimizer, swa_lr=0.005, anneal_epochs=2)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if "ema" in averages:
            averages["ema"].update_parameters(model)
    if "swa" in averages:
        averages["swa"].update_parameters(model)
        schedule.step()

for name, averaged in averages.items():
    update_bn(batches, averaged)
    averaged.eval()
    with torch.no_grad():
        print(name, sum(F.cross_entropy(averaged(x), y).item() for x, y in batches) / len(batches))
