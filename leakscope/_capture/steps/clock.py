"""A step for each second, in a program that shows no other sign of one."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable

from leakscope._capture.base.torch_private import undisturbed
from leakscope._platform.threads import Lock, main_ident, start

_TRACED_SECONDS = 0.1  # of each second: a trace slows all Python code
_Task = Callable[[], None]


class Clock:
    """Its thread is unknown to `threading`."""

    def __init__(self, on_second: _Task, end_trace: _Task, may_stop: _Task) -> None:
        """`may_stop` follows each second, and may end the process."""
        self._going = Lock()  # unlike an Event, it is safe to release in a forked child
        self._going.acquire()
        start(self._run, on_second, end_trace, may_stop)

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._going.release()

    def _run(self, on_second: _Task, end_trace: _Task, may_stop: _Task) -> None:
        while not self._going.acquire(timeout=1 - _TRACED_SECONDS):
            if not _is_importing():
                on_second()
            may_stop()
            if self._going.acquire(timeout=_TRACED_SECONDS):
                return
            end_trace()


def _is_importing() -> bool:
    """Imports take seconds and megabytes, and are no loop."""
    with undisturbed():  # on Python 3.11 a collection in `_current_frames` can deadlock
        main = sys._current_frames().get(main_ident())
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(main)) if main else ()
    return any(file.startswith("<frozen importlib") for file in files)
