"""What looking inside a worker adds to that worker's memory, and is no growth of the program's."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import struct
from collections.abc import Callable, Iterator

from leakscope._model.records import Worker

# A pid, whether we are at work in it, and private and anonymous bytes: ours so far, or while we
# are at work the worker's own from before.
_LAYOUT = struct.Struct("4q")
_SLOTS = 127


@functools.cache
def shared_page() -> mmap.mmap:
    """Ask for it before the fork."""
    return mmap.mmap(-1, _LAYOUT.size * _SLOTS)


def _offset(pid: int) -> int:
    return _LAYOUT.size * (pid % _SLOTS)


def less_ours(worker: Worker) -> Worker:
    if not shared_page.cache_info().currsize:
        return worker
    pid, at_work, private, anonymous = _LAYOUT.unpack_from(shared_page(), _offset(worker.pid))
    if pid != worker.pid:
        return worker
    if at_work:
        return Worker(pid, private, anonymous)
    return Worker(pid, max(0, worker.private_bytes - private), worker.anonymous_bytes - anonymous)


@contextlib.contextmanager
def as_ours(read: Callable[[int], Worker | None]) -> Iterator[None]:
    """In a worker. `read` gives a process's figures as they are."""
    pid = os.getpid()
    if (before := read(pid)) is None:
        yield
        return
    own, write = (
        less_ours(before),
        functools.partial(_LAYOUT.pack_into, shared_page(), _offset(pid)),
    )
    write(pid, True, own.private_bytes, own.anonymous_bytes)
    try:
        yield
    finally:
        now = read(pid) or before
        private = now.private_bytes - own.private_bytes
        write(pid, False, private, now.anonymous_bytes - own.anonymous_bytes)
