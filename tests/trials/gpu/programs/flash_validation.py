"""Leak: validation runs with gradients on and `scores` keeps each graph: flash attention, bf16,
cuDNN LSTM.
"""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.TransformerEncoderLayer(256, 4, batch_first=True)
        self.recur = nn.LSTM(256, 256, batch_first=True)

    def forward(self, tokens):
        with torch.autocast("cuda", torch.bfloat16):
            tokens = self.attend(tokens)
        return self.recur(tokens.float())[0].square().mean()


model, scores = Net().cuda(), []
optimizer = torch.optim.AdamW(model.parameters())
for _epoch in range(6):
    for _step in range(40):
        model(torch.randn(8, 128, 256, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
    before = torch.cuda.memory_allocated()
    for _step in range(5):
        batch = torch.randn(8, 128, 256, device="cuda")
        score = model(batch)
        scores.append(score)
    print("validation kept", torch.cuda.memory_allocated() - before)
