"""No bug of the program's: every image has a new size, so cuDNN's plan cache fills."""

import torch
import torchvision

model = torchvision.models.resnet18().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(250):
    images = torch.randn(2, 3, 128 + step * 7 % 190, 128 + step * 11 % 170, device="cuda")
    model(images).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("done")
