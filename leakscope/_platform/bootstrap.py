"""The first code that `attach` runs in a target. Sent as text, it needs only the standard library.

Caller and target talk through files in a private folder. Whoever first renames or removes CONFIG
has it, so a call that comes after the caller gave up does nothing.
"""

import _thread
import contextlib
import ctypes
import importlib
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse, repeat
from types import FrameType
from typing import Any

CONFIG, TAKEN, ANSWER, SCRIPT = "config", "taken", "answer", "call.py"
NOT_INSTALLED = "not installed"
_RETRY_SECONDS = 0.1


class _Call(partial[bool]):
    __bool__ = partial.__call__


def run(work: Callable[[], object], hushed: object) -> bool:
    try:
        work()
    finally:
        if hushed:
            _unhush(hushed)
    return True


def _hushings() -> Iterator[object]:
    """Python 3.11 spins for ever at the start of a traced function, if a call has come while
    another was running. So there each item suspends tracing, with no Python run to get it.
    """
    if sys.version_info[:2] != (3, 11):
        return repeat(None)
    get, hush = (ctypes.pythonapi[f"PyThreadState_{name}"] for name in ("Get", "EnterTracing"))
    get.restype, hush.restype = ctypes.POINTER(ctypes.c_char), None
    return filterfalse(hush, iter(get, None))


_unhush: Any = getattr(ctypes.pythonapi, "PyThreadState_LeaveTracing", None)
_due: deque[Callable[[], object]] = deque()
# One object serves all calls, since a call cannot free its own.
_call = ctypes.py_object(_Call(next, map(run, iter(_due.popleft, None), _hushings())))


def in_main_thread(work: Callable[[], object]) -> None:
    """It runs between two instructions, as a signal's handler does, and may raise like one."""
    api = ctypes.pythonapi
    _due.append(work)
    api["Py_IncRef"](_call)
    api["Py_AddPendingCall"](api["PyObject_Not"], _call)


def enter(module: str, folder: str, pid: int) -> None:
    """Call the module's `begin` as soon as that is safe, and leave its answer in the folder."""
    in_main_thread(lambda: _uncompiled(module, folder, pid))


def _uncompiled(module: str, folder: str, pid: int) -> None:
    if os.getpid() != pid:  # a fork inherits the calls that are pending
        return
    dynamo = sys.modules.get("torch._C._dynamo.eval_frame")  # absent while torch is imported
    set_eval_frame = getattr(dynamo, "set_eval_frame", id)
    compiler = set_eval_frame(None)
    try:
        _take_config(module, folder)
    finally:
        set_eval_frame(compiler)


def _take_config(module: str, folder: str) -> None:
    config = os.path.join(folder, CONFIG)
    if os.path.exists(config) and any(_is_loading(f) for f, _ in traceback.walk_stack(None)):
        _thread.start_new_thread(_enter_later, (module, folder))
        return
    try:
        os.rename(config, os.path.join(folder, TAKEN))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, SCRIPT))
            os.rmdir(folder)
        return
    answer = "it was interrupted"
    try:
        answer = _begin(module, folder)
    finally:
        draft = os.path.join(folder, f"{ANSWER}.new")
        with contextlib.suppress(OSError):
            with open(draft, "w", encoding="utf-8", errors="replace") as file:
                file.write(answer)
            os.rename(draft, os.path.join(folder, ANSWER))


def _enter_later(module: str, folder: str) -> None:
    time.sleep(_RETRY_SECONDS)
    enter(module, folder, os.getpid())


def _is_loading(frame: FrameType) -> bool:
    """We might import a module that is half made, or add a hook to code that is being compiled."""
    code, name = frame.f_code, str(frame.f_globals.get("__name__"))
    installed = code.co_filename.startswith((sys.prefix, sys.base_prefix))
    if code.co_name == "<module>":
        return name != "__main__" and (installed or "site-packages" in code.co_filename)
    locking = "importlib" in code.co_filename and code.co_name in ("acquire", "release", "cb")
    return locking or name == "torch._dynamo.convert_frame"


def _begin(module: str, folder: str) -> str:
    """Why not, or nothing."""
    try:
        importlib.import_module(module).begin(os.path.join(folder, TAKEN), in_main_thread)
    except Exception as error:
        handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        ours = isinstance(error, ImportError) and (error.name or "").startswith("leakscope")
        return NOT_INSTALLED if ours else str(error) or type(error).__name__
    return ""
