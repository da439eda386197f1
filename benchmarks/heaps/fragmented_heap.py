"""A malloc heap with HOLES free chunks, which makes mallinfo2 slow, and a leak that only C holds.

    leakscope run fragmented_heap.py 40000

The last line gives the CPU time of the loop and of its longest step.
"""

import ctypes
import json
import random
import sys
import time

import torch

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
texts = [bytes(600) for _ in range(2 * int(sys.argv[1]))]
dropped = list(range(0, len(texts), 2))
random.Random(0).shuffle(dropped)
for index in dropped:
    texts[index] = None

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
began = now = time.process_time()
longest = 0.0
for _ in range(60):
    hidden = torch.ones(8, 64)
    for _ in range(8):
        hidden = model(hidden)
        hidden = hidden.relu()
    hidden.sum().backward()
    ctypes.memset(libc.malloc(500_000), 1, 500_000)
    optimizer.step()
    before, now = now, time.process_time()
    longest = max(longest, now - before)
print(json.dumps({"seconds": now - began, "longest_step": longest}))
