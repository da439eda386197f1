"""Trains an autoencoder with a vector quantiser in the middle."""

import torch
from vector_quantize_pytorch import VectorQuantize

encoder, decoder = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
quantiser = VectorQuantize(dim=32, codebook_size=64)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for _ in range(100):
    rows = torch.randn(4, 128, 32)
    codes, _, commitment = quantiser(encoder(rows))
    loss = (decoder(codes) - rows).square().mean() + commitment.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
