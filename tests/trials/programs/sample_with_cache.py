"""Healthy. After training, a small attention model samples six texts. Its key and value cache grows
by 16 KiB a token through `torch.cat`, and is dropped when each text is done. The last text is the
longest."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 32
WIDTH = 128


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, past=None):
        hidden = self.embed(tokens)
        queries, keys, values = self.project(hidden).chunk(3, dim=-1)
        if past is not None:
            keys = torch.cat([past[0], keys], dim=1)
            values = torch.cat([past[1], values], dim=1)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=past is None)
        return self.head(hidden + attended), (keys, values)


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(70):
        tokens = (torch.randint(VOCABULARY, (8, 1)) + torch.arange(17)) % VOCABULARY
        logits, _ = model(tokens[:, :-1])
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()


@torch.no_grad()
def best_of(model, prompt, length, candidates=16):
    tokens = torch.full((candidates, 1), prompt)
    scores = torch.zeros(candidates)
    past = None
    for _ in range(length):
        logits, past = model(tokens[:, -1:], past)
        log_probs = logits[:, -1].log_softmax(-1)
        chosen = torch.multinomial(log_probs.exp(), 1)
        scores += log_probs.gather(1, chosen)[:, 0]
        tokens = torch.cat([tokens, chosen], dim=1)
    return tokens[scores.argmax()].tolist()


def main():
    torch.manual_seed(0)
    model = Decoder()
    train(model)
    model.eval()
    for prompt, length in enumerate((60, 90, 45, 80, 70, 120)):
        print("".join(chr(ord("A") + token) for token in best_of(model, prompt, length)))


if __name__ == "__main__":
    main()
