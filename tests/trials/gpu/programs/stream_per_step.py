"""No lasting leak: a new stream each step gives cuBLAS a workspace for each of torch's 32 pooled
streams.
"""

import torch

model = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _step in range(200):
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        model(torch.randn(64, 1024, device="cuda"))
    torch.cuda.synchronize()
    model(torch.randn(64, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("done")
