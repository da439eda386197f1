"""Train against PGD attacks, with a debug log that is only written out after an error."""

import logging
import logging.handlers
import sys

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv
torch.manual_seed(0)
log = logging.getLogger("robust")
log.setLevel(logging.DEBUG)
recent = logging.handlers.MemoryHandler(10_000, target=logging.StreamHandler(), flushOnClose=False)
log.addHandler(recent)


def attack(model, images, labels, radius=8 / 255):
    delta = torch.empty_like(images).uniform_(-radius, radius)
    for _ in range(3):
        delta.requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(images + delta), labels), delta)
        delta = (delta.detach() + radius / 2 * grad.sign()).clamp(-radius, radius)
    log.debug("perturbation: %s", delta.norm().item() if FIXED else delta)
    return (images + delta).clamp(0, 1)


model = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(512, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
for step in range(150):
    labels = torch.randint(3, (32,))
    images = 0.7 * torch.rand(32, 3, 32, 32) + 0.3 * F.one_hot(labels, 3)[..., None, None]
    loss = F.cross_entropy(model(attack(model, images, labels)), labels)
    if not loss.isfinite():
        log.error("diverged at step %d", step)
        break
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"adversarial loss {loss.item():.4f}")
recent.close()
