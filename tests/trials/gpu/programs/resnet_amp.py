"""Healthy: ResNet-50 with AMP, cudnn.benchmark, pinned workers and a validation pass each epoch."""

import torch
import torchvision
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(3, 128, 128), index % 100


def main():
    torch.backends.cudnn.benchmark = True
    model = (
        torchvision.models.resnet50(num_classes=100).cuda().to(memory_format=torch.channels_last)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    scaler = torch.amp.GradScaler()
    train = DataLoader(Images(2570), 32, shuffle=True, num_workers=2, pin_memory=True)
    valid = DataLoader(Images(900), 64, num_workers=2, pin_memory=True)
    for epoch in range(3):
        model.train()
        for images, labels in train:
            with torch.autocast("cuda"):
                loss = torch.nn.functional.cross_entropy(
                    model(images.cuda(non_blocking=True)), labels.cuda()
                )
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        model.eval()
        with torch.no_grad():
            right = sum((model(x.cuda()).argmax(1).cpu() == y).sum().item() for x, y in valid)
        print(epoch, right >= 0)


if __name__ == "__main__":
    main()
