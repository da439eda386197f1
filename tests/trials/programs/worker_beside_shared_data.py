"""Workers cache decoded items beside a large tensor that they share. The first argument is the
start method. With `fixed`, they cache nothing."""

import sys
import time

import torch


class Clips(torch.utils.data.Dataset):
    def __init__(self, caching):
        self.frames = torch.ones(600, 384 * 1024)
        self.caching = caching
        self.decoded = {}

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, index):
        raw = bytes([index % 256]) * (300 * 1024)
        if self.caching:
            self.decoded[index] = raw
        return self.frames[index].mean().reshape(1)


if __name__ == "__main__":
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    clips = Clips(caching="fixed" not in sys.argv)
    for batch in torch.utils.data.DataLoader(
        clips, batch_size=2, num_workers=2, multiprocessing_context=sys.argv[1]
    ):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.02)
