"""Runs a program on the simulator, which has no plan caches: `with_plans.py PROGRAM [ARGS]`.

A stand-in for each function takes about what an H100 was seen to take for a new shape, with malloc
and cudaMalloc. Like compiled code, it shows no lines to a trace.
"""

import runpy
import sys

STAND_IN = """
import ctypes
libc, pointer = ctypes.CDLL(None), ctypes.byref(ctypes.c_void_p())
def with_plans(compute, host, device, wanted=object):
    seen, owed = set(), [0]
    def call(*given, **named):
        shapes = tuple(each.shape for each in given[:2])
        if wanted() and shapes not in seen:
            seen.add(shapes)
            libc.malloc(host)
            owed[0] += device
            if owed[0] >= 2 << 20:  # the driver's unit
                libc.cudaMalloc(pointer, ctypes.c_size_t(2 << 20))
                owed[0] -= 2 << 20
        return compute(*given, **named)
    return call
"""
PATCHES = """
import torch
from torch.nn import functional as F
F.scaled_dot_product_attention = with_plans(
    F.scaled_dot_product_attention, 1500 << 10, 85 << 10, torch.backends.cuda.cudnn_sdp_enabled
)
F.conv2d = with_plans(F.conv2d, 85_000, 0)  # ResNet-18 has 11 shapes for each size of image
torch.fft.rfft = with_plans(torch.neg, 0, 922_000)
"""

if __name__ == "__main__":
    exec(compile(STAND_IN + PATCHES, "<shim>", "exec"), {})
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
