"""Label the least certain examples of a pool in rounds, training a new model for each round."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
pool = torch.randn(8000, 1024)
oracle = pool[:, :5].argmax(1)
labelled = np.zeros(len(pool), dtype=bool)
labelled[:400] = True


def fit(x, y):
    model = nn.Sequential(nn.Linear(1024, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 5))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(25):
        rows = torch.randint(len(x), (128,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


history = []
for _ in range(12):
    chosen = torch.from_numpy(np.flatnonzero(labelled))
    model = fit(pool[chosen], oracle[chosen])
    with torch.no_grad():
        probs = torch.cat([model(chunk).softmax(1) for chunk in pool.split(2000)])
    entropy = torch.special.entr(probs).sum(1).numpy()
    entropy[labelled] = -1
    labelled[np.argsort(entropy)[-500:]] = True
    history.append((len(chosen), (probs.argmax(1) == oracle).float().mean().item()))

for count, accuracy in history[::3]:
    print(f"{count} labels: accuracy {accuracy:.2f}")
