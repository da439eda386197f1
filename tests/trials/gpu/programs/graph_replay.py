"""A training step captured as a CUDA graph, then replayed. Healthy; `leak` keeps each output."""

import sys
import time

import torch
from torch import nn

model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).cuda()
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
batch = torch.randn(256, 512, device="cuda")
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
torch.cuda.current_stream().wait_stream(side)
graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    output = model(batch)
    output.square().mean().backward()
    optimizer.step()
outputs = []
for _step in range(1000):
    batch.normal_()
    graph.replay()
    time.sleep(0.005)
    if "leak" in sys.argv:
        outputs.append(output.detach().clone())
print("done")
