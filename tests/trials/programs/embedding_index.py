"""Healthy. After contrastive training, 128 batches are embedded into one index of 64 MiB, made with
`torch.empty`, so resident memory climbs while it is filled. Then 80 queries keep only row numbers.
"""

import torch
from torch import nn
from torch.nn import functional as F


def augment(batch):
    return batch + 0.2 * torch.randn_like(batch)


def train(encoder, documents):
    optimizer = torch.optim.Adam(encoder.parameters())
    for _ in range(80):
        batch = documents[torch.randint(len(documents), (32,))]
        first, second = F.normalize(encoder(augment(batch))), F.normalize(encoder(augment(batch)))
        loss = F.cross_entropy(first @ second.T / 0.1, torch.arange(len(batch)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@torch.inference_mode()
def build_index(encoder, documents, batch_size=256):
    index = torch.empty(len(documents), 512)
    for start in range(0, len(documents), batch_size):
        rows = slice(start, start + batch_size)
        index[rows] = F.normalize(encoder(documents[rows]))
    return index


@torch.inference_mode()
def search(encoder, index, query):
    return (index @ encoder(query)).topk(5).indices.tolist()


def main():
    torch.manual_seed(0)
    documents = torch.randn(32768, 32)
    encoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 512))
    train(encoder, documents)
    encoder.eval()
    index = build_index(encoder, documents)
    results = {row: search(encoder, index, augment(documents[row])) for row in range(80)}
    print(f"recall at 5: {sum(row in found for row, found in results.items()) / len(results):.2f}")


if __name__ == "__main__":
    main()
