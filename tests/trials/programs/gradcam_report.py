"""After training, Grad-CAM explains 100 images. Each explainer registers a hook and never removes
it, so the layer keeps every explainer, and each keeps its own gradient of 256 KiB. With `fixed`,
the hook is removed."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "fixed" in sys.argv


class GradCam:
    def __init__(self, model, layer):
        self.model = model
        self.activations = None
        self.gradients = None
        self.handle = layer.register_forward_hook(self.capture)

    def capture(self, module, inputs, output):
        self.activations = output

    def heatmap(self, image):
        score = self.model(image[None]).max()
        (gradients,) = torch.autograd.grad(score, self.activations)
        self.gradients = gradients.contiguous()
        weights = self.gradients.mean((2, 3), keepdim=True)
        return (weights * self.activations).sum(1).relu()[0].detach()


def train(model, images, labels):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(2):
        for rows in torch.randperm(len(images)).split(4):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()


def share_in_centre(model, image):
    explainer = GradCam(model, model[1])
    heatmap = explainer.heatmap(image)
    if FIXED:
        explainer.handle.remove()
    return (heatmap[16:48, 16:48].sum() / heatmap.sum().clamp(min=1e-9)).item()


def main():
    torch.manual_seed(0)
    labels = torch.randint(2, (100,))
    images = torch.randn(100, 1, 64, 64)
    images[:, 0, 24:40, 24:40] += 3 * labels[:, None, None]
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.AvgPool2d(16),
        nn.Flatten(),
        nn.Linear(256, 2),
    )
    train(model, images, labels)
    model.eval()
    shares = [share_in_centre(model, image) for image in images]
    print(f"mean share of the heatmap in the centre: {sum(shares) / len(shares):.2f}")


if __name__ == "__main__":
    main()
