"""Which threads are in the middle of our work. A fork in another thread waits until it is done.

Or the child would inherit whatever that work held: a module half imported, the lock of a
`cached_property`. Its first use of the same thing would then hang. No lock is used here, as the
program may hold one of its own around a fork, and each side stops waiting in the end.
"""

from __future__ import annotations

import logging  # noqa: F401 (our wait must come before its hook, which takes a lock that we need)
import weakref
from time import monotonic

from leakscope._platform.forks import on_fork
from leakscope._platform.threads import get_ident, sleep

_Threads = dict[object, int]
_working: _Threads = {}
_forking: _Threads = {}
_LONGEST_WORK_SECONDS, _LONGEST_FORK_SECONDS, _POLL_SECONDS = 10, 0.5, 0.001


class OwnWork:
    """A context for a piece of our work."""

    def __enter__(self) -> None:
        # An interrupt may skip the exit.
        key = weakref.ref(self, lambda key: _working.pop(key, None))
        _take_turn(key, _working, _forking, _LONGEST_FORK_SECONDS)

    def __exit__(self, *_: object) -> None:
        _working.pop(weakref.ref(self), None)


def in_own_work() -> bool:
    """Of this thread."""
    return get_ident() in _working.values()


def _take_turn(key: object, own: _Threads, others: _Threads, patience: float) -> None:
    own[key] = thread = get_ident()
    deadline = monotonic() + patience
    while others and {*others.values()} - {thread}:
        if monotonic() > deadline:  # they may be waiting for us
            others.clear()
            return
        own.pop(key, None)
        sleep(_POLL_SECONDS)
        own[key] = thread


def _in_child() -> None:
    _working.clear()
    _forking.clear()


on_fork(
    before=lambda: _take_turn(get_ident(), _forking, _working, _LONGEST_WORK_SECONDS),
    in_parent=lambda: _forking.pop(get_ident(), None),
    in_child=_in_child,
)
