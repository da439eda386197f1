"""Healthy. In each epoch a new thread prefetches up to 12 batches of 256 KiB, and a pool saves a
copy of the weights while training goes on. Every reader ends, and the list of futures that grows
holds only file names."""

import queue
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def read_batches(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        inputs = torch.from_numpy(rng.random((64, 1024), dtype=np.float32) - 0.5)
        yield inputs, inputs[:, :8].argmax(1)


def prefetch(batches, depth):
    ready = queue.Queue(maxsize=depth)

    def produce():
        for batch in batches:
            ready.put(batch)
        ready.put(None)

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    while (batch := ready.get()) is not None:
        yield batch
    thread.join()


def save(state, path):
    torch.save(state, path)
    return path.name


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    saves = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max_workers=1) as pool:
        for epoch in range(10):
            for inputs, labels in prefetch(read_batches(epoch, 30), depth=12):
                loss = F.cross_entropy(model(inputs), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            state = {name: value.clone() for name, value in model.state_dict().items()}
            saves.append(pool.submit(save, state, Path(folder) / f"epoch_{epoch}.pt"))
        names = [future.result() for future in saves]
        model.load_state_dict(torch.load(Path(folder) / names[-1]))
    print(f"loss {loss.item():.3f}, {len(names)} checkpoints")


if __name__ == "__main__":
    main()
