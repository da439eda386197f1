"""Reading a running frame's variables without keeping them alive or changing what it sees.

Up to Python 3.12, `f_locals` refills a dict that stays on the frame. That dict pins variables after
the program has let go of them, and it is the very one that `locals()` gave the program.
"""

from __future__ import annotations

import ctypes
import dis
import gc
import sys
from inspect import CO_OPTIMIZED
from itertools import chain
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

from leakscope._capture.base.torch_private import uncompiled

Named = list[tuple[str, object]]
_WORD = ctypes.sizeof(ctypes.c_void_p)
_VERSION = sys.version_info[:2]
_RECORD_FIELDS = 9
# All memory, from its second word on. Unlike `from_address`, indexing runs no audit hook.
_WORDS: Any = ctypes.cast(_WORD, ctypes.POINTER(ctypes.c_size_t))
_OBJECTS: Any = ctypes.cast(_WORD, ctypes.POINTER(ctypes.py_object))
if _VERSION == (3, 11):
    _locals_to_fast = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )
elif _VERSION >= (3, 12):
    _get_variable = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object)(
        ("PyFrame_GetVar", ctypes.pythonapi)
    )


class FrameMark:
    """Stands in a frame's `f_trace`, to know the frame by. It passes any events on to `trace`."""

    trace: Any = None

    @uncompiled
    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if self.trace is not None:
            self.trace(frame, event, argument)


def local_trace(frame: FrameType) -> Any:
    return frame.f_trace.trace if isinstance(frame.f_trace, FrameMark) else frame.f_trace


def set_local_trace(frame: FrameType, trace: Any) -> None:
    if isinstance(frame.f_trace, FrameMark):
        frame.f_trace.trace = trace
    else:
        frame.f_trace = trace


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & CO_OPTIMIZED)


def asks_for_locals(frame: FrameType) -> bool:
    code = frame.f_code
    if not is_function(frame) or "locals" not in code.co_names:
        return False
    # Not as an attribute: pytest's rewritten asserts ask that way, and keep nothing.
    loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return any(load.argval == "locals" for load in loads)


def read_locals(frame: FrameType, own_thread: bool = True) -> Named:
    """A function frame's variables. Never call this from a trace callback for that frame."""
    # Python 3.13.0's `f_locals` crashes inside a comprehension whose variable is also a cell.
    if _VERSION >= (3, 12):
        return _one_by_one(frame)
    if not asks_for_locals(frame):
        return _through_the_dict(frame, own_thread, None)
    # Another thread could be using its dict at this moment.
    return _through_the_dict(frame, own_thread, _held_dict(frame)) if own_thread else []


def _names(code: CodeType) -> dict[str, None]:
    return dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars))


def _one_by_one(frame: FrameType) -> Named:
    found = []
    for name in _names(frame.f_code):
        try:
            # Wrapped by hand, or ctypes would ask each argument for its `_as_parameter_`.
            found.append((name, _get_variable(ctypes.py_object(frame), ctypes.py_object(name))))
        except NameError:  # unbound
            continue
    return found


def _through_the_dict(frame: FrameType, own_thread: bool, held: Any) -> Named:
    before = None if held is None else dict(held)
    variables = frame.f_locals if own_thread or _VERSION != (3, 11) else _refilled(frame)
    found = list(variables.items())
    debugged = local_trace(frame) is not None and (_VERSION == (3, 10) or not own_thread)
    if debugged or (variables is not held and sys.getrefcount(variables) > 3):
        return found  # a debugger is about to write it back, or someone is reading it
    for name in _names(frame.f_code):
        variables.pop(name, None)
    if _VERSION == (3, 11):
        # With nothing to write, this only clears the flag that has the next trace event refill
        # the dict and write it back over other threads' closure cells.
        _locals_to_fast(frame, 0)
    if variables is held and before is not None:
        held.clear()
        held.update(before)
    return found


def _refilled(frame: FrameType) -> Any:
    """`f_locals` in Python 3.11, during which nothing may be freed.

    Freeing a stale tensor lets the frame's thread end, and Python reads on in its freed stack.
    So the stale values are held first, in the same call into C.
    """
    record = map(_WORDS.__getitem__, [(id(frame) + object.__basicsize__) // _WORD])
    slot = map((2).__add__, map(_WORD.__rfloordiv__, record))
    stale = map(dict.copy, map(_OBJECTS.__getitem__, slot))
    try:
        return list(chain(stale, map(attrgetter("f_locals"), [frame])))[-1]
    except (ValueError, TypeError):  # it has no dict yet
        return frame.f_locals


def _held_dict(frame: FrameType) -> Any:
    """The dict of a frame that cannot move on, as it stands, if the program still holds it."""
    if _VERSION == (3, 10):
        parts = gc.get_referents(frame)
        after_globals = next(n for n, part in enumerate(parts) if part is frame.f_globals) + 1
        found = parts[after_globals] if after_globals < len(parts) else None
        del parts
    else:
        record = record_of(frame)  # no API shows the dict without refilling it
        fields = (ctypes.c_void_p * 5).from_address(record)
        laid_out = (fields[1], fields[4]) == (id(frame.f_globals), id(frame.f_code)) and fields[3]
        found = ctypes.py_object.from_address(record + 3 * _WORD).value if laid_out else None
    return found if type(found) is dict and sys.getrefcount(found) > 3 else None


def record_of(frame: FrameType) -> int:
    """In Python 3.11 a frame object's second field points to a record on the interpreter's stack.

    It begins with the function, globals, builtins, locals, code and frame object. The variables
    follow its fields.
    """
    return _record_at(id(frame))


def _record_at(frame_address: int) -> int:
    return ctypes.c_void_p.from_address(frame_address + object.__basicsize__ + _WORD).value or 0


def read_returning(code: CodeType, frame_address: int, record: int, above: int) -> Named | None:
    """In Python 3.11, the variables of a call that is freeing its frame object and has yet to free
    them. None unless that is so: `above`, a finaliser's record, must lie right on top of its own.
    """
    names = _names(code)
    if above != record + _WORD * (_RECORD_FIELDS + len(names) + code.co_stacksize):
        return None
    words = (ctypes.c_void_p * (_RECORD_FIELDS + len(names))).from_address(record)
    if words[4] != id(code) or words[5] or _record_at(frame_address) != record:
        return None
    cells, found = {*code.co_cellvars, *code.co_freevars}, []
    for slot, name in enumerate(names, _RECORD_FIELDS):
        if words[slot]:
            value = ctypes.py_object.from_address(record + _WORD * slot).value
            found += [(name, v) for v in (gc.get_referents(value) if name in cells else [value])]
    return found
