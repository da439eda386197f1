"""Fits a regression, and reports its loss."""

import old_imports  # noqa: F401
import torch
from torchbearer import Trial

model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
data = torch.utils.data.TensorDataset(torch.randn(9600, 32), torch.randn(9600, 64))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
trial = Trial(model, optimizer, torch.nn.MSELoss(), metrics=["loss"], verbose=0)
trial.with_train_generator(torch.utils.data.DataLoader(data, 64)).run(1)
