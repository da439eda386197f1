"""A compiled transformer. MODE is `default` or `reduce-overhead`. Healthy; `leak` keeps a probe's
graph.
"""

import sys

import torch
from torch import nn

model = nn.Sequential(
    nn.Linear(512, 2048), nn.GELU(), nn.LayerNorm(2048), nn.Linear(2048, 512)
).cuda()
fast = torch.compile(model, mode=sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
probes = []
for _step in range(300):
    batch = torch.randn(1024, 512, device="cuda")
    fast(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if "leak" in sys.argv:
        probes.append(fast(batch + 1).mean())
print("done")
