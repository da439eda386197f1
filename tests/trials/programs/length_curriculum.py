"""Train a convolutional language model on sequences that get longer as it learns."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, 16)
        self.mix = nn.Conv1d(16, 16, 3)
        self.head = nn.Linear(16, 256)

    def forward(self, tokens):
        hidden = self.mix(F.pad(self.embed(tokens).transpose(1, 2), (2, 0)))
        return self.head(hidden.relu().transpose(1, 2))


def curriculum(steps, shortest, longest):
    for step in range(steps):
        length = shortest + (longest - shortest) * step // (steps - 1)
        tokens = (torch.randint(256, (16, 1)) + torch.arange(length + 1)) % 256
        yield tokens[:, :-1], tokens[:, 1:]


model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step, (source, target) in enumerate(curriculum(120, 16, 512)):
    logits = model(source)
    loss = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 30 == 29:
        print(f"length {source.shape[1]}: loss {loss.item():.3f}")
