"""Leak: `previews` keeps a view of each pinned batch, 4 MiB a step."""

import torch

data = torch.utils.data.TensorDataset(torch.randn(4096, 16384))
model, previews = torch.nn.Linear(16384, 8).cuda(), []
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for _epoch in range(3):
    for (batch,) in torch.utils.data.DataLoader(data, 64, pin_memory=True):
        model(batch.cuda(non_blocking=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        previews.append(batch[0, :16])
print("done")
