"""Line events from the user's code on one thread, by whichever means this Python has."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from leakscope._capture.base.faults import from_signal_handler
from leakscope._capture.base.frames import asks_for_locals, is_function, read_locals
from leakscope._capture.base.torch_private import set_eval_frame, uncompiled
from leakscope._capture.base.usercode import UserCode

Callback = Callable[[FrameType, bool], None]  # a frame, and whether it is being left
_monitoring: Any = getattr(sys, "monitoring", None)
_SPARE_TOOL_IDS = (4, 3)


class LineEvents:
    """`callback` must not raise, and must never read a frame's `f_locals`."""

    def __init__(self, user_code: UserCode, callback: Callback) -> None:
        self._user_code, self._callback = user_code, callback
        self._thread = threading.get_ident()
        self._tool: int | None = None
        self._trace: Any = None
        self._stopped = False

    def start(self, others_running: bool) -> bool:
        started = self._start(others_running)
        if self._stopped:  # meanwhile, by a signal handler
            self.stop()
        return started

    def _start(self, others_running: bool) -> bool:
        if _monitoring is not None:
            return self._start_monitoring()
        if sys.gettrace() is not None:
            return False
        # At each event Python 3.10 refills the dict that `locals()` gave the frame, and writes its
        # closure cells back over other threads' updates.
        frames = self._user_code.frames(sys._getframe(1))
        if sys.version_info < (3, 11) and (others_running or any(map(asks_for_locals, frames))):
            return False
        self._start_tracing()
        return True

    def stop(self) -> None:
        self._stopped = True
        self._callback = lambda frame, leaving: None  # a paused generator may still call it
        if self._tool is not None:
            _monitoring.set_events(self._tool, 0)
            for event in self._events():
                _monitoring.register_callback(self._tool, event, None)
            _monitoring.free_tool_id(self._tool)
            self._tool = None
        trace = self._trace
        if trace is not None and threading.get_ident() == self._thread:
            if sys.gettrace() is trace:
                sys.settrace(None)
            # A signal handler or a finaliser can stop us from inside our own callback.
            stack = traceback.walk_stack(sys._getframe(1))
            inside = any(frame.f_code is trace.__code__ for frame, _ in stack)
            for frame in self._user_code.frames(sys._getframe(1)):
                if frame.f_trace is trace:
                    frame.f_trace = None
                    if sys.version_info < (3, 11) and is_function(frame) and not inside:
                        read_locals(frame)  # for its clearing of the copy that tracing left
        self._trace = None

    @staticmethod
    def _events() -> tuple[int, ...]:
        events = _monitoring.events
        # A lambda's only line gets no event of its own, so its start stands in.
        return events.PY_START, events.LINE, events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND

    def _start_monitoring(self) -> bool:
        self._tool = next((n for n in _SPARE_TOOL_IDS if _monitoring.get_tool(n) is None), None)
        if self._tool is None:
            return False

        def handler(leaving: bool, otherwise: object) -> Callable[..., object]:
            @uncompiled
            def handle(code: CodeType, *_: object) -> object:
                compiler = set_eval_frame(None)
                try:
                    if not self._user_code.owns(code.co_filename):
                        return otherwise
                    if threading.get_ident() == self._thread:
                        self._callback(sys._getframe(1), leaving)
                    return None
                except Exception as error:  # RecursionError, say, must not reach the user's line
                    if from_signal_handler(error):
                        raise
                    return None
                finally:
                    set_eval_frame(compiler)

            return handle

        _monitoring.use_tool_id(self._tool, "leakscope")
        started, line, returned, yielded, unwound = self._events()
        for event in self._events():
            otherwise = None if event == unwound else _monitoring.DISABLE
            _monitoring.register_callback(
                self._tool, event, handler(event not in (started, line), otherwise)
            )
        _monitoring.set_events(self._tool, started | line | returned | yielded | unwound)
        return True

    def _start_tracing(self) -> None:
        known = self._user_code.known

        @uncompiled
        def trace(frame: FrameType, event: str, _: object) -> Any:
            if known.get(frame.f_code.co_filename) is False and self._trace is not None:
                return None
            compiler = set_eval_frame(None)
            try:
                if self._trace is None:  # stopped from another thread, which could not remove us
                    if sys.gettrace() is trace:
                        sys.settrace(None)
                    return None
                if not self._user_code.owns(frame.f_code.co_filename):
                    return None
                if event in ("line", "return"):
                    self._callback(frame, event == "return")
                return self._trace
            except Exception as error:  # RecursionError, say, must not reach the user's line
                if from_signal_handler(error):
                    raise
                return None
            finally:
                set_eval_frame(compiler)

        self._trace = trace
        for frame in self._user_code.frames(sys._getframe(1)):
            frame.f_trace = trace
        sys.settrace(trace)
