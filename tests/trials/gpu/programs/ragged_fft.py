"""Leak: every clip has a new length, so cuFFT's plan cache grows outside the allocator."""

import torch

model = torch.nn.Linear(64, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(300):
    clip = torch.randn(4, 16000 + 37 * step, device="cuda")
    optimizer.zero_grad()
    spectrum = torch.fft.rfft(clip).abs()
    model(spectrum[:, :64]).square().mean().mul(1e-6).backward()
    optimizer.step()
print("plans", torch.backends.cuda.cufft_plan_cache.size)
