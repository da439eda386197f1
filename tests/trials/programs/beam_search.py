"""Decode sentences from shortest to longest by beam search, keeping only the best tokens."""

from dataclasses import dataclass

import torch
from torch import nn

torch.manual_seed(0)
WIDTH, VOCABULARY = 8, 8000


@dataclass
class Hypothesis:
    token: int
    score: float
    state: torch.Tensor
    log_probs: torch.Tensor | None = None
    previous: "Hypothesis | None" = None

    def tokens(self):
        """Return each token with the entropy of the choice that gave it."""
        if self.previous is None:
            return []
        entropy = -(self.log_probs.exp() * self.log_probs).sum().item()
        return [*self.previous.tokens(), (self.token, entropy)]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 64)
        self.cell = nn.GRUCell(64, 64)
        self.head = nn.Linear(64, VOCABULARY)

    def forward(self, tokens, states):
        states = self.cell(self.embed(tokens), states)
        return self.head(states).log_softmax(1), states


@torch.no_grad()
def decode(decoder, context, length):
    beam = [Hypothesis(0, 0.0, context)]
    for _ in range(length):
        tokens = torch.tensor([h.token for h in beam])
        log_probs, states = decoder(tokens, torch.stack([h.state for h in beam]))
        totals = log_probs + torch.tensor([[h.score] for h in beam])
        scores, picks = totals.flatten().topk(WIDTH)
        extended = []
        for score, pick in zip(scores.tolist(), picks.tolist(), strict=True):
            row, token = divmod(pick, VOCABULARY)
            extended.append(Hypothesis(token, score, states[row], log_probs[row], beam[row]))
        beam = extended
    return beam[0].tokens()


decoder = Decoder().eval()
outputs = [decode(decoder, torch.randn(64), length) for length in range(30, 130, 10)]
print(len(outputs), "sentences,", sum(map(len, outputs)), "tokens")
