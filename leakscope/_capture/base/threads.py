"""Whether the program's other threads are at work, and acting before any of them sets to work.

Holding the GIL stops nothing that a thread has begun inside torch. A thread that waits for the GIL
may be halfway through a write there, and nothing in its code tells. So the kernel is asked. If all
the others slept while the GIL was free, none wanted it, for letting go of it wakes one that does.
The action then follows in one call into C with a check that none has run since.

A fork freezes other threads where they stand. In the child, one that was at work stays so for good.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Set
from itertools import chain, compress, filterfalse, repeat, starmap
from operator import attrgetter
from pathlib import Path
from time import perf_counter
from types import FrameType, SimpleNamespace
from typing import Any

from leakscope._capture.base.collector import paused
from leakscope._platform import forks, thread_states
from leakscope._platform.threads import count, get_ident, main_ident, ours, sleep

REFUSED: Any = object()
# They work while their caller sleeps: in backward on a GPU, and in `torch.jit.fork`.
_TORCHS_THREADS = (b"pt_autograd", b"pt_thread_pool", b"PTThreadPool")
# What Python runs for torch in the middle of a write. A thread that sleeps there is still at work.
_MID_WRITE = ("__del__", "__torch_dispatch__")
_FINALISING = weakref.finalize.__call__.__code__
_NO_PROGRAM = {*sys.stdlib_module_names, "leakscope"}
_OURS = os.path.join(Path(__file__).parents[2], "")
_WAITING = threading.Condition.wait.__code__
_NOWHERE = SimpleNamespace(f_code=None)
_GIL_FREE_SECONDS, _PATIENCE_SECONDS, _OURS_SECONDS = 0.00005, 0.002, 0.05
_REST = 10  # times as long as it took to find a thread at work, before looking again
_has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)

# The clocks of torch's own threads, and what `_progress` gave when all were last seen asleep.
_asleep: tuple[list[int], list[Any]] | None = None
_next_look = 0.0
_may_freeze = False  # a thread at work, by the fork that is under way


def hidden() -> bool:
    """Without a GIL, reading a frame that another thread is running can crash."""
    return not _has_gil() and (threading.active_count() > 1 or get_ident() != main_ident())


def frozen() -> bool:
    """Whether a fork has left a thread halfway through its work, with any locks that it held."""
    return _frozen


def other_stacks() -> dict[int, FrameType]:
    """The innermost frame of each other thread, by its ident, unless they are `hidden`."""
    if not _has_gil():
        return {}
    with paused():  # on Python 3.11 a collection in there can deadlock
        stacks = sys._current_frames()
    del stacks[get_ident()]  # this frame would hold itself, and with it the program's variables
    return stacks


def stack(innermost: FrameType | None) -> Iterator[FrameType]:
    while innermost is not None:
        yield innermost
        innermost = innermost.f_back


def in_program() -> bool:
    """Whether another thread is inside the program, though it may be waiting at this moment."""
    return hidden() or not {_package(frame.f_globals) for frame in _other_frames()} <= _NO_PROGRAM


def settle() -> bool:
    """Gives the other threads a moment to fall asleep. Returns whether they have."""
    if not _has_gil():
        return not hidden()
    with paused():
        began, before = perf_counter(), next(_progress([]))
        while not _look():
            # If none of theirs has run, one of ours may be waiting for a core.
            patience = _OURS_SECONDS if next(_progress([])) == before else _PATIENCE_SECONDS
            if not thread_states.known() or perf_counter() - began > patience:
                return False
    return True


def unless_at_work(action: Callable[[Any], Any], subject: object) -> Any:
    """`action(subject)`, or REFUSED. `action` must be written in C, and the collector paused."""
    if _frozen:
        return REFUSED
    result = _while_asleep(action, subject)
    if result is REFUSED and _has_gil() and perf_counter() >= _next_look and _look():
        return _while_asleep(action, subject)
    return result


def _while_asleep(action: Callable[[Any], Any], subject: object) -> Any:
    if not _has_gil():
        return REFUSED if hidden() else action(subject)
    if (asleep := _asleep) is not None:
        torchs, progress = asleep
        try:
            for result in map(action, compress([subject], map(progress.__eq__, _progress(torchs)))):
                return result
        except OSError:  # one of torch's threads has ended
            pass
    return REFUSED


ACTING = _while_asleep.__code__  # what calls the action


def _clocks(skipped: Set[int]) -> Iterator[int]:
    idents = chain.from_iterable(starmap(sys._current_frames, [()]))
    return thread_states.clocks_of(filterfalse({get_ident(), *skipped}.__contains__, idents))


def _progress(torchs: list[int], skipped: Set[int] = ours) -> Iterator[list[Any]]:
    """Yields once, running no Python: something of each other thread that changes as it runs.

    Our own threads write to nothing of torch's.
    """
    if thread_states.known():
        return map(list, [thread_states.times_of(chain(_clocks(skipped), torchs))])
    stacks = starmap(sys._current_frames, [()])
    others = map(dict.values, map(dict.__or__, stacks, repeat({get_ident(): _NOWHERE})))
    return map(list, [map(attrgetter("f_code"), chain.from_iterable(others))])


def _look() -> bool:
    global _asleep, _next_look
    began = perf_counter()
    try:
        _asleep = _ask_kernel() if thread_states.known() else _ask_code()
    except OSError:  # a thread has ended meanwhile
        _asleep = None
    if _asleep is None:
        _next_look = began + _REST * (perf_counter() - began)
    return _asleep is not None


def _ask_kernel() -> tuple[list[int], list[Any]] | None:
    before, clocks = next(_progress([])), []
    if before:  # ours must sleep too, or the free GIL may have woken one of them instead
        clocks, times = list(_clocks(set())), next(_progress([], set()))
        sleep(_GIL_FREE_SECONDS)
        if next(_progress([], set())) != times:  # the usual answer beside a busy thread, and cheap
            return None
    torchs = thread_states.clocks_named(_TORCHS_THREADS)
    before += thread_states.times_of(torchs)
    if not all(map(thread_states.is_asleep, clocks + torchs)) or _any_in_mid_write():
        return None
    return (torchs, before) if next(_progress(torchs)) == before else None


def _ask_code() -> tuple[list[int], list[Any]] | None:
    """Where the kernel does not tell, only `Condition.wait` and our own code are known idle."""
    codes = next(_progress([]))
    waiting = all(code in (_WAITING, None) or code.co_filename.startswith(_OURS) for code in codes)
    return ([], codes) if waiting and not _any_in_mid_write() else None


def _any_in_mid_write() -> bool:
    codes = (frame.f_code for frame in _other_frames())
    return any(code.co_name in _MID_WRITE or code is _FINALISING for code in codes)


def _other_frames() -> Iterator[FrameType]:
    return chain.from_iterable(map(stack, other_stacks().values()))


def _package(namespace: dict[str, Any]) -> str:
    name = namespace.get("__name__")
    return name.partition(".")[0] if type(name) is str else ""


def _before_fork() -> None:
    global _may_freeze
    _may_freeze = True  # it stands if a signal's handler raises
    _may_freeze = not settle()


def _in_child() -> None:
    global _frozen
    _frozen |= _may_freeze


# A fork may have come before this import. Python goes on counting the threads that it froze.
_frozen = _has_gil() and count() + len(ours) > len(other_stacks())
forks.last_before.append(_before_fork)
forks.on_fork(in_child=_in_child)
