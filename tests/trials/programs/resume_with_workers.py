"""Train from shuffling loader workers, accumulating gradients and resuming from checkpoints."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class ShuffledStream(IterableDataset):
    def __iter__(self):
        waiting = []
        while True:
            signal = torch.randn(4096)
            waiting.append((signal, signal[:4].argmax()))
            if len(waiting) < 1500:
                signal = torch.randn(4096)
                yield signal, signal[:4].argmax()
            else:
                yield waiting.pop(random.randrange(len(waiting)))


def session(path, batches, writer):
    model = nn.Sequential(nn.Linear(4096, 64), nn.ReLU(), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    first = 0
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    writes = []
    for step in range(first + 1, first + 31):
        for _ in range(3):
            x, y = next(batches)
            loss = F.cross_entropy(model(x), y)
            (loss / 3).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            writes.append(writer.submit(torch.save, deepcopy(state), path))
    for write in writes:
        write.result()
    print(f"stopped at step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    batches = iter(DataLoader(ShuffledStream(), batch_size=16, num_workers=1))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as writer:
        for _ in range(4):
            session(Path(folder) / "last.pt", batches, writer)
