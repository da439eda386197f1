"""A step for each second, in a program that shows no other sign of one."""

from __future__ import annotations

import _thread
import sys
import threading
import traceback
from collections.abc import Callable

_TRACED_SECONDS = 0.1  # of each second: a trace slows all Python code


class Clock:
    """Its thread is unknown to `threading`, and ends with the first better sign."""

    def __init__(self, on_second: Callable[[], None], end_trace: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        _thread.start_new_thread(self._run, (on_second, end_trace))

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, on_second: Callable[[], None], end_trace: Callable[[], None]) -> None:
        while not self._stopped.wait(1 - _TRACED_SECONDS):
            if not _is_importing():
                on_second()
            if not self._stopped.wait(_TRACED_SECONDS):
                end_trace()


def _is_importing() -> bool:
    """Imports take seconds and megabytes, and are no loop."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(main)) if main else ()
    return any(file.startswith("<frozen importlib") for file in files)
