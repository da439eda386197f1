"""Each malloc's own count of its bytes. Which one serves the program is for the caller to test."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import psutil

Count = Callable[[], tuple[int, int]]  # bytes in use, and free ones that malloc keeps
_WRAP = 1 << 32


def _mallinfo(name: str, field: Any) -> Count:
    class Info(ctypes.Structure):
        _fields_ = (
            ("before", field * 4),
            ("hblkhd", field),  # bytes in blocks of their own mapping
            ("between", field * 2),
            ("uordblks", field),  # bytes in use in the arenas
            ("fordblks", field),  # bytes free in the arenas
            ("after", field),
        )

    mallinfo = ctypes.PyDLL(None)[name]
    mallinfo.restype = Info

    def count() -> tuple[int, int]:
        info = mallinfo()
        return info.uordblks + info.hblkhd, info.fordblks

    return count


def _glibc() -> Count:
    return _mallinfo("mallinfo2", ctypes.c_size_t)


def _glibc_before_2_33() -> Count:
    process = psutil.Process()
    return unwrapped(_mallinfo("mallinfo", ctypes.c_uint), lambda: process.memory_info().rss)


def unwrapped(count: Count, resident: Callable[[], int]) -> Count:
    """For a count that wraps at 4 GiB. Resident size tells roughly how far it has moved."""
    beyond = free = 0

    def nearest(value: int, guess: int) -> int:
        return value % _WRAP + _WRAP * max(0, round((guess - value % _WRAP) / _WRAP))

    def whole() -> tuple[int, int]:
        nonlocal beyond, free
        (in_use, spare), size = count(), resident()
        free = nearest(spare, free)
        in_use = nearest(in_use, size - beyond - free)
        beyond = size - in_use - free
        return in_use, free

    return whole


def _jemalloc() -> Count:
    control, value = ctypes.PyDLL(None)["mallctl"], ctypes.c_size_t()
    length = ctypes.c_size_t(ctypes.sizeof(value))

    def read(name: bytes) -> int:
        control(name, ctypes.byref(value), ctypes.byref(length), None, ctypes.c_size_t())
        return value.value

    def count() -> tuple[int, int]:
        control(b"thread.tcache.flush", None, None, None, ctypes.c_size_t())  # it counts as in use
        control(b"epoch", None, None, ctypes.byref(value), length)  # which renews the figures
        in_use = read(b"stats.allocated")
        return in_use, read(b"stats.resident") - in_use

    return count


def _tcmalloc() -> Count:
    ask, value = ctypes.PyDLL(None)["MallocExtension_GetNumericProperty"], ctypes.c_size_t()

    def read(name: bytes) -> int:
        ask(name, ctypes.byref(value))
        return value.value

    def count() -> tuple[int, int]:
        in_use = read(b"generic.current_allocated_bytes")
        kept = read(b"generic.heap_size") - read(b"tcmalloc.pageheap_unmapped_bytes")
        return in_use, kept - in_use

    return count


def _macos() -> Count:
    heap_info = psutil.heap_info
    return lambda: (heap_info().heap_used, 0)


# A preloaded malloc comes first, since it may answer to glibc's names too. On Windows, tensors are
# in torch's own mimalloc, which exports no count.
_BY_SYSTEM = {
    "linux": [
        ("jemalloc", _jemalloc),
        ("tcmalloc", _tcmalloc),
        ("glibc", _glibc),
        ("glibc", _glibc_before_2_33),
    ],
    "darwin": [("macOS", _macos)],
}


def candidates() -> Iterator[tuple[str, Count]]:
    """With their names."""
    for name, make in _BY_SYSTEM.get(sys.platform, ()):
        with contextlib.suppress(OSError, AttributeError):
            yield name, make()
