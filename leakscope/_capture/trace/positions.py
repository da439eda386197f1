"""Where a thread stands: a line of the user's, and the library's line that it has led to.

In a task that runs none of the user's code, the line is the one that created the task. The line
that runs the event loop has no part in what its tasks do.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator
from inspect import CO_COROUTINE
from types import CodeType, FrameType
from typing import Any, NamedTuple

from leakscope._capture.base.installed import is_library, locate_in_library
from leakscope._capture.base.sensor import Recording
from leakscope._capture.base.usercode import UserCode
from leakscope._model.records import Allocation

Line = tuple[CodeType, int]
_ASYNCIO = os.path.join(os.path.dirname(asyncio.__file__), "")
_RUNS_TASKS = ("_run", "_run_once", "run")


class Position(NamedTuple):
    line: Line | None = None
    library: Line | None = None
    caller: Line | None = None  # set if `line`'s function was called during the trace


NOWHERE = Position()


class Positions:
    def __init__(self, user_code: UserCode, wide: bool) -> None:
        self._user_code, self._wide = user_code, wide
        self.outer: set[CodeType] = set()  # functions that were running when the trace began
        self._tasks: dict[int, Position] = {}  # by id: where each was created

    def of(self, frame: FrameType | None) -> Position:
        library, in_task = None, False
        while frame is not None:
            code = frame.f_code
            if self._user_code.owns(code.co_filename):
                caller = None if code in self.outer else self._user_line(frame.f_back)
                return Position(_line_of(frame), library, caller)
            if self._wide:
                if library is None and is_library(self._user_code, code.co_filename):
                    library = _line_of(frame)
                if code.co_name in _RUNS_TASKS and code.co_filename.startswith(_ASYNCIO):
                    return self._of_task(library) if in_task else Position(None, library)
                in_task |= bool(code.co_flags & CO_COROUTINE)
            frame = frame.f_back
        return Position(None, library)

    def note_returned(self, value: object, position: Position) -> None:
        if type(value) is asyncio.Task:
            self._tasks[id(value)] = position

    def _of_task(self, library: Line | None) -> Position:
        created = self._tasks.get(id(asyncio.current_task()), NOWHERE)
        return created._replace(library=library or created.library)

    def _user_line(self, frame: FrameType | None) -> Line | None:
        while frame is not None and not self._user_code.owns(frame.f_code.co_filename):
            frame = frame.f_back
        return frame and _line_of(frame)


def allocation_at(
    recording: Recording, position: Position, device: str, size: int, **details: Any
) -> Iterator[Allocation]:
    """The record, if the position has a line at all."""
    user_code, (line, inner, _) = recording.user_code, position
    library = inner and locate_in_library(user_code, *inner)
    if at := user_code.locate_code(*line) if line else library:
        yield Allocation(
            recording.step, device, at, size, library=library, unasked=not line, **details
        )


def in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def _line_of(frame: FrameType) -> Line:
    return frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
