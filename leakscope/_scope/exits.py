"""What becomes of scopes that are still open when the process exits, is terminated or forks."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from typing import Protocol

from leakscope._platform import signals, termination
from leakscope._platform.forks import on_fork
from leakscope._platform.own_work import OwnWork
from leakscope._platform.shadows import shield
from leakscope._platform.threads import get_ident, main_ident, sleep


class _Open(Protocol):
    def _finish(self, error: BaseException | None) -> None: ...
    def _abandon(self) -> None: ...


open_scopes: list[_Open] = []
_closing: list[int] = []  # the threads that are writing a scope's reports
_terminating = False
_LONGEST_WAIT_SECONDS = 10
_TORCH_HANDLERS = "torch.utils.data._utils.signal_handling"


def opened(scope: _Open) -> None:
    open_scopes.append(scope)
    _close_with(os.getpid())
    termination.intercept(_on_sigterm)


@contextlib.contextmanager
def closing(scope: _Open) -> Iterator[None]:
    """A SIGTERM waits for the reports that are being written."""
    _closing.append(thread := get_ident())
    try:
        if scope in open_scopes:
            open_scopes.remove(scope)
        # torch raises from a handler when a worker has died, often just after the loop has failed.
        with signals.child_exits_deferred(_TORCH_HANDLERS), OwnWork(), shield:
            yield
    finally:
        _closing.remove(thread)
        if _terminating:
            if thread == main_ident():
                _on_sigterm()
        elif not open_scopes and not _closing:
            termination.release()


def _on_sigterm() -> None:
    global _terminating
    _terminating = True
    if get_ident() in _closing:
        return
    try:
        for scope in open_scopes[::-1]:
            scope._finish(KeyboardInterrupt())  # like Ctrl-C, it cuts into a step and is no failure
        wait_for_closing()
    finally:
        termination.terminate()


def wait_for_closing() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _closing and time.monotonic() < deadline:
        sleep(0.01)


def _close_all() -> None:
    ending = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for scope in open_scopes[::-1]:
        scope._finish(ending)
    if type(ending) is KeyboardInterrupt:
        # Python exits by SIGINT only if the last string of code that it ran was interrupted, and
        # writing a report has run others. Without this, a shell's loop would go on after Ctrl-C.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


@functools.cache
def _close_with(pid: int) -> None:
    """Once in each process. The children of `multiprocessing` skip `atexit`."""
    atexit.register(_close_all)
    if (multiprocessing := sys.modules.get("multiprocessing.util")) is not None:
        multiprocessing.Finalize(None, _close_all, exitpriority=0)


def _forget_in_child() -> None:
    _closing[:] = [thread for thread in _closing if thread == get_ident()]
    while open_scopes:
        open_scopes.pop()._abandon()


on_fork(in_child=_forget_in_child)
