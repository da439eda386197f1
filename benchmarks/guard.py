"""What the index guard costs on CUDA: python -m benchmarks.guard"""

import importlib.util
import statistics
import time

import torch
from torch import nn

import leakscope

STEPS, ROUNDS, WORDS = 50, 5, 8000


def main():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(WORDS, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, WORDS)
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(WORDS, (16, 128)).cuda()

    def train(guard):
        with leakscope.watch(out=None, quiet=True, guard=guard, snapshot_every=10 * STEPS):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(STEPS):
                optimizer.zero_grad()
                nn.functional.cross_entropy(
                    model(tokens).flatten(0, 1), tokens.flatten()
                ).backward()
                optimizer.step()
            torch.cuda.synchronize()
            return (time.perf_counter() - began) / STEPS * 1000

    if importlib.util.find_spec("simgpu_ctl"):  # its times mean nothing, but it counts
        import simgpu_ctl

        counts = [simgpu_ctl.counters().syncs]
        counts += [train(guard) and simgpu_ctl.counters().syncs for guard in (False, True)]
        added = (counts[2] - counts[1]) - (counts[1] - counts[0])
        print(f"{added / STEPS:g} more waits for the device in each step")
        return
    train(True)
    times = [(train(False), train(True)) for _ in range(ROUNDS)]
    plain, guarded = map(statistics.median, zip(*times, strict=True))
    print(f"{plain:.1f} ms a step without it and {guarded:.1f} ms with it")


if __name__ == "__main__":
    main()
