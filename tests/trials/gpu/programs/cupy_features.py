"""Leak: `features` keeps a 4 MiB CuPy array a step; `raw` calls cudaMalloc instead."""

import sys

import cupy
import torch

model, features = torch.nn.Linear(1024, 1024).cuda(), []
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _step in range(200):
    if "raw" in sys.argv:
        cupy.cuda.runtime.malloc(4 << 20)
    else:
        features.append(cupy.zeros((1024, 1024), cupy.float32))
    model(torch.randn(64, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("done")
