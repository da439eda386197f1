"""DDP or FSDP2 over NCCL, under torchrun. Healthy; `leak` keeps outputs, `groups` makes a group
every 10th step.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.cuda.set_device(0)
dist.init_process_group("nccl")
model = nn.Sequential(
    *(nn.TransformerEncoderLayer(256, 4, batch_first=True) for _ in range(2))
).cuda()
if "fsdp" in sys.argv:
    for layer in model:
        fully_shard(layer)
    fully_shard(model)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
kept = []
for step in range(80 if "groups" in sys.argv else 1500):
    output = model(torch.randn(16, 64, 256, device="cuda"))
    loss = output.square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach()
    group = dist.new_group([0]) if "groups" in sys.argv and step % 10 == 0 else None
    dist.all_reduce(total, group=group)
    if "leak" in sys.argv:
        kept.append(output.detach())
dist.destroy_process_group()
print("done")
