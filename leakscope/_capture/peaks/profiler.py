"""The main thread's allocations of CPU tensors, from torch's profiler with all else in it off.

A thread can have one profiler, so ours makes way for the program's. Only its own thread can stop
it, and it keeps every event until then. So a timer has that thread empty it now and then.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler_legacy

from leakscope._capture.base.threads import frozen
from leakscope._capture.base.torch_private import C, in_backward, set_eval_frame, uncompiled
from leakscope._capture.steps.method_patch import SharedPatch, patch_lock
from leakscope._platform import bootstrap, threads
from leakscope._platform.forks import on_fork
from leakscope._platform.own_work import OwnWork, in_own_work
from leakscope._platform.profiler_library import ProfilerLibrary

Event = tuple[int, int, int]  # nanoseconds, an address, and bytes, which are negative for a free
_TIMER_SECONDS = 0.25
_theirs: Any = torch.autograd.profiler
uncompiled(bootstrap.run)


class _Profiler(SharedPatch):
    """Its listener has `on_timer`, `before_their_profiler`, and a list `events` to extend."""

    def __init__(self) -> None:
        super().__init__()
        self.on, self._thread = False, 0
        self._library: ProfilerLibrary | None = None
        self._session: tuple[Any, ...] = ()
        self._scopes: set[Any] = set()  # whose operators are recorded
        self._timing = self._asked = self._forking = False
        # The process has one session. The program may take it where ours cannot be stopped.
        self._displaced = self._theirs_runs = False
        self._spoilt = False  # we have ended any session that they had prepared for a warm-up

    def obstacle(self) -> str:
        if self._listeners:
            return "another scope was recording it"
        # That thread may hold the allocator's lock for profiling, the timer's call, or the session.
        if frozen() or self._asked or (self.on and not self._thread):
            return "this process was forked while another thread was at work"
        try:
            used = C._autograd._profiler_enabled() or _theirs._is_profiler_enabled
            if used or self._theirs_runs or "KINETO_USE_DAEMON" in os.environ:
                return "the program uses torch's profiler itself"
            if self._library is None:
                config = _theirs.profile(profile_memory=True, use_kineto=True).config()
                self._session = config, {C._profiler.ProfilerActivity.CPU}
                self._scopes = {C._profiler.RecordScope.LITE_INTERPRETER}  # it runs only on phones
                self._library = ProfilerLibrary(Path(torch.__file__).with_name("lib"))
        except (OSError, AttributeError, ValueError, AssertionError):
            return "this build of torch has no profiler that can run unnoticed"
        return ""

    def start(self) -> None:
        with OwnWork(), patch_lock:
            if self._library is None or self.on or not self._listeners:
                return
            try:
                self._library.prepare(lambda: C._autograd._prepare_profiler(*self._session))
            except RuntimeError:  # older torch will not end a session that they are warming up
                self._library.restore()
                self.tell("before_their_profiler")
                return
            self._thread = threads.get_ident()  # not the main one of a child that another forks
            self.on, self._displaced, self._spoilt = True, False, True
            C._autograd._enable_profiler(*self._session, self._scopes)
        if not self._timing:
            self._timing = True
            threads.start(self._time)

    def _disable(self, library: ProfilerLibrary) -> Any:
        library.hush()
        try:
            if self._displaced:  # to stop with no session would crash
                C._autograd._prepare_profiler(*self._session)
            return C._autograd._disable_profiler()
        finally:
            library.restore()

    def stop(self) -> None:
        """Not in a backward pass, which would put it back. The timer stops one with no listener."""
        own = self.on and self._thread == threads.get_ident()
        if not own or self._library is None or in_backward():
            return
        with OwnWork(), patch_lock:
            if self._displaced and self._theirs_runs:
                return
            try:
                result = self._disable(self._library)
            finally:  # a signal's handler may raise on either side of that
                self.on = C._autograd._profiler_enabled()
        for listener in self._listeners:
            for event in result.experimental_event_tree():
                fields = event.extra_fields
                if type(fields) is C._profiler._ExtraFields_Allocation:
                    listener.events.append((event.start_time_ns, fields.ptr, fields.alloc_size))

    def _time(self) -> None:
        while self.on or self._listeners:
            threads.sleep(_TIMER_SECONDS)
            if self.on and not self._asked:
                self._asked = True
                bootstrap.in_main_thread(self._on_timer)
        self._timing = False

    @uncompiled
    def _on_timer(self) -> None:
        compiler = set_eval_frame(None)
        try:
            if self.on and not (in_backward() or in_own_work()):
                self.tell("on_timer")
                if not self._listeners:
                    self._uninstall()
        finally:
            self._asked = False
            set_eval_frame(compiler)

    def _install(self) -> None:
        self._replace(_theirs, "_prepare_profiler", self._make_way)
        self._replace(_theirs, "_enable_profiler", self._make_way)
        self._replace(_theirs, "_disable_profiler", self._note_end)
        self._replace(profiler_legacy, "_enable_profiler_legacy", self._make_way)  # type: ignore[arg-type]

    def _uninstall(self) -> None:
        """The wrappers stay: their profiler would crash if it began in a session that we ended."""
        self.stop()

    def _make_way(self, begin: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with OwnWork(), patch_lock:
                self.tell("before_their_profiler")
                self.stop()
                if self.on and self._library is not None:
                    if threads.in_main() and C._autograd._profiler_enabled():
                        self._disable(self._library)  # until this backward pass puts it back
                    elif not (self._displaced or C._autograd._profiler_enabled()):
                        # Older torch ends a session only in a thread that is in it.
                        C._autograd._enable_profiler(*self._session, self._scopes)
                        self._disable(self._library)
                    self._library.restore()
                    self._displaced = True
                if self._spoilt and begin is C._autograd._enable_profiler:
                    C._autograd._prepare_profiler(*args[:2])
                self._spoilt, self._theirs_runs = False, True
                return begin(*args, **kwargs)

        return wrapper

    def _note_end(self, end: Callable[..., Any]) -> Callable[..., Any]:
        @uncompiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return end(*args, **kwargs)
            finally:
                self._theirs_runs = False

        return wrapper

    def before_fork(self) -> None:
        self._forking = self.on
        self.stop()

    def after_fork(self) -> None:
        if self._forking and threads.in_main():
            self.start()

    def in_child(self) -> None:
        self._timing = False
        if self._library is not None and self._thread != threads.get_ident():
            self._thread = 0
            self._library.restore()
        for listener in self._listeners:
            self.remove(listener)


profiler = _Profiler()
on_fork(before=profiler.before_fork, in_parent=profiler.after_fork, in_child=profiler.in_child)
