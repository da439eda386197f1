"""The counters of other mallocs, for real, and of other accelerators, by their documentation."""

import ctypes.util
import os
import subprocess
import sys

import pytest

from leakscope._platform import mallocs

KIB, GIB = 1 << 10, 1 << 30
PROGRAM = """\
import collections, ctypes, sys
import torch
import leakscope
from leakscope._platform import mallocs

if sys.argv[1] == "older glibc":
    del mallocs._BY_SYSTEM["linux"][2]
libc = ctypes.CDLL(None)
latest = collections.deque(maxlen=200)

def decode(size):
    libc.malloc(size)

def watch(work):
    with leakscope.watch(out=None, quiet=True) as scope:
        for _ in scope.steps(range(60)):
            work()
    return scope.report

# Its size is just over a class of malloc's, which then takes a quarter more.
watch(lambda: latest.append(torch.ones(66_000))).assert_clean()
(finding,) = watch(lambda: decode(16 << 10)).findings
print(finding.bytes_per_step, finding.stored_at.source)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="preloads a library")
@pytest.mark.parametrize("malloc", ["jemalloc", "tcmalloc_minimal", "older glibc"])
def test_a_native_leak_too_small_for_resident_size(tmp_path, malloc):
    (tmp_path / "train.py").write_text(PROGRAM)
    library = "" if " " in malloc else ctypes.util.find_library(malloc)
    if library is None:
        pytest.skip(f"needs {malloc}")
    command, environment = [sys.executable, "train.py", malloc], {"LD_PRELOAD": library}
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rate, line = done.stdout.strip().split(" ", 1)
    assert (int(rate), line) == (pytest.approx(16 * KIB, rel=0.1), "libc.malloc(size)")


def test_a_count_that_wraps_at_4_gib():
    truth = [(GIB, 0), (11 * GIB, GIB), (11 * GIB + 5, GIB), (3 * GIB, 2 * GIB), (5 * GIB, 3 * GIB)]
    wrapped = ((in_use % (4 * GIB), free % (4 * GIB)) for in_use, free in truth)
    resident = (in_use + free + GIB // 2 for in_use, free in truth)
    count = mallocs.unwrapped(wrapped.__next__, resident.__next__)
    assert [count() for _ in truth] == truth


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.isolated
def test_an_accelerator_is_asked_only_once_a_tensor_was_met_on_it():
    import types

    import pytest
    import torch

    from leakscope._capture.base.sensor import LiveObjects
    from leakscope._capture.counters.accelerators import AcceleratorSensor

    read = {}
    sensor = AcceleratorSensor(types.SimpleNamespace(gauge=read.__setitem__))
    met = LiveObjects(1, live_bytes=dict.fromkeys(("cpu", "cuda:0", "mps:0", "xpu:1"), 1))
    sensor.on_snapshot(met)  # this torch has neither
    assert read == {}

    patch = pytest.MonkeyPatch()
    figures = {"requested": 0, "allocated": 5, "reserved": 8}
    stats = {f"{n}_bytes.all.{kind}": figures[n] for n in figures for kind in ("current", "peak")}
    patch.setattr(torch.accelerator, "memory_stats", {"xpu:1": stats}.__getitem__)
    patch.setattr(torch.mps, "current_allocated_memory", lambda: 3)
    patch.setattr(torch.mps, "driver_allocated_memory", lambda: 4)
    sensor = AcceleratorSensor(sensor.recording)
    sensor.on_reading()
    assert read == {}
    sensor.on_snapshot(met)
    assert read == {
        "mps:0.allocated": 3,
        "mps:0.reserved": 4,
        "xpu:1.allocated": 5,
        "xpu:1.reserved": 8,
    }
