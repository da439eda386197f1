"""A thread writes statistics of reconstructions. The end-of-epoch flush also ends the thread, so
for the other five epochs nothing drains its queue, which gains 256 KiB in each of 200 steps. With
`fixed`, the flush starts a new thread."""

import queue
import sys
import tempfile
import threading

import torch
from torch import nn
from torch.nn import functional as F

FIXED = "fixed" in sys.argv


class SampleLogger:
    def __init__(self, file):
        self.file = file
        self.pending = queue.Queue()
        self.written = 0
        self.start()

    def start(self):
        self.thread = threading.Thread(target=self.drain, daemon=True)
        self.thread.start()

    def drain(self):
        while (item := self.pending.get()) is not None:
            step, images = item
            self.file.write(f"{step},{images.mean():.4f},{images.std():.4f}\n")
            self.written += 1

    def log(self, step, images):
        self.pending.put((step, images.detach().cpu()))

    def flush(self):
        self.pending.put(None)
        self.thread.join()
        self.file.flush()
        if FIXED:
            self.start()


def main():
    torch.manual_seed(0)
    images = torch.rand(2560, 1024)
    model = nn.Sequential(nn.Linear(1024, 16), nn.ReLU(), nn.Linear(16, 1024), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    step = 0
    with tempfile.TemporaryFile("w") as file:
        logger = SampleLogger(file)
        for epoch in range(6):
            for batch in images.split(64):
                reconstruction = model(batch + 0.1 * torch.randn_like(batch))
                loss = F.mse_loss(reconstruction, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                logger.log(step, reconstruction)
                step += 1
            logger.flush()
            print(f"epoch {epoch}: loss {loss.item():.4f}, {logger.written} samples written")


if __name__ == "__main__":
    main()
