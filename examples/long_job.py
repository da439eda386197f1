"""A job that leaks until it is stopped: something to attach to.

python examples/long_job.py &
leakscope attach $!
"""

import time

import torch
from torch import nn


def main():
    model = nn.Linear(64, 256)
    outputs = []
    while True:
        with torch.no_grad():
            outputs.append(model(torch.randn(64, 64)))
        time.sleep(0.05)


if __name__ == "__main__":
    main()
