"""Learn embeddings by contrast with a queue of keys from a momentum encoder."""

import copy
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 512))
key_encoder = copy.deepcopy(encoder).requires_grad_(False)
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.03, momentum=0.9)
queue = deque([F.normalize(torch.randn(128, 512))])
losses = []

for _ in range(240):
    batch = torch.randn(128, 64)
    queries = F.normalize(encoder(F.dropout(batch, 0.2)))
    with torch.no_grad():
        for slow, fast in zip(key_encoder.parameters(), encoder.parameters(), strict=True):
            slow.lerp_(fast, 0.01)
        keys = F.normalize(key_encoder(F.dropout(batch, 0.2)))
    negatives = torch.cat([queue[i] for i in torch.randint(len(queue), (3,)).tolist()])
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ negatives.T], 1)
    loss = F.cross_entropy(logits / 0.2, torch.zeros(128, dtype=torch.long))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    queue.append(keys)
    if len(queue) > 128:
        queue.popleft()
    losses.append(loss.item())

print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
