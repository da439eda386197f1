"""A FastAPI service that keeps a score, and with it an autograd graph, from every request.

leakscope run uvicorn examples.server:app
"""

import torch
from fastapi import FastAPI
from torch import nn

app = FastAPI()
model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1))
recent_scores = []


@app.get("/score/{user}")
async def score(user: int):
    value = model(torch.full((32, 64), float(user))).mean()
    recent_scores.append(value)
    return value.item()
