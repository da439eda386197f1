"""RECORDS small healthy objects, and 64 KiB a step that C leaks, which starts a search of the heap.

    leakscope run big_heap.py 1000000

The last line gives the CPU time of the longest step and of one gc.collect(), and the peak's gain.
"""

import ctypes
import gc
import json
import resource
import sys
import time

import torch

records = [{"id": index, "tokens": [index, index + 1]} for index in range(int(sys.argv[1]))]
model, malloc = torch.nn.Linear(2, 2), ctypes.CDLL(None).malloc
began = time.process_time()
gc.collect()
collection = time.process_time() - began
peak_before, longest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0.0
for _ in range(200):
    began = time.process_time()
    model(torch.ones(2))
    malloc(65536)
    longest = max(longest, time.process_time() - began)
gained = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before
print(json.dumps({"longest_step": longest, "collection": collection, "peak_mib": gained >> 10}))
