"""The training loops that are timed. Each can leak its outputs, to a "list" or to "C"."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


class Training:
    def __init__(self, model, shape, leak, device="cpu"):
        self.model, self.leak, self.outputs = model.to(device), leak, []
        self.inputs = torch.randn(shape).to(device)
        self.targets = torch.randint(10, shape[:-1]).to(device)
        # A rate this low never fits the batch, whose gradients would then be denormal and slow.
        self.optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)

    def step(self):
        self.optimizer.zero_grad()
        output = self.model(self.inputs)
        loss = nn.functional.cross_entropy(output.flatten(0, -2), self.targets.flatten())
        loss.backward()
        if self.leak == "list":
            self.outputs.append(output)
        elif self.leak == "C":  # no search can find this holder, however long it tries
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(output))
        self.optimizer.step()


class BesideALearner(Training):
    """Another thread trains a model of its own, and is at work as each of our steps ends."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.learner, self.pool = transformer(None), ThreadPoolExecutor(1)
        self.learning = self.pool.submit(self.learner.step)

    def step(self):
        self.learning.result()
        self.learning = self.pool.submit(self.learner.step)
        super().step()


def _encoder(layers):
    layer = nn.TransformerEncoderLayer(128, 4, 256, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, layers), nn.Linear(128, 10))


def mlp(leak):
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return Training(nn.Sequential(*layers), (64, 64), leak)


def transformer(leak):
    return Training(_encoder(4), (4, 32, 128), leak)


def threads(leak):
    return BesideALearner(_encoder(2), (4, 32, 128), leak)


def cuda(leak):
    """On the simulator kernels take no time, so launching them is all of the step."""
    return Training(_encoder(24), (4, 32, 128), leak, "cuda")


WORKLOADS = {make.__name__: make for make in (mlp, transformer, threads, cuda)}
