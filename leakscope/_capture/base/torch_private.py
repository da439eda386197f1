"""The private torch API that the walk needs, in one place, each part with a fallback."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
TensorBase: Any = _C.TensorBase
NO_SEQUENCE_NR = 2**64 - 1  # what AccumulateGrad reports

# The number that this thread's next autograd node will get. Reading it does not advance it.
sequence_nr: Callable[[], int] = getattr(_C._autograd, "_get_sequence_nr", lambda: 0)
is_tensor_type: Callable[[type], bool] = type.__subclasscheck__.__get__(TensorBase)
storage_users: Callable[[int], int] = getattr(_C, "_storage_Use_Count", lambda _: 0)

_eval_frame = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)
set_eval_frame: Callable[[Any], Any] = getattr(_eval_frame, "set_eval_frame", lambda _: None)


def uncompiled(function: F) -> F:
    """Keep `torch.compile` off a function that torch or CPython calls back into.

    Older torch spares only the function itself, so it must call `set_eval_frame(None)` before it
    calls anything else. The public `torch.compiler.disable` would spend seconds importing Dynamo.
    """
    frames: Any = _eval_frame
    with contextlib.suppress(AttributeError, TypeError):
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)
    return function


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """No collection, which would hide cycles and run finalisers, and none of the host's modes."""
    collecting, jit_trace = gc.isenabled(), _C._get_tracing_state()
    try:
        if collecting:  # else another scope's thread may be about to turn it back on
            gc.disable()
        if jit_trace is not None:  # it would record our calls into the user's graph
            _C._set_tracing_state(None)
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            yield
    finally:
        if jit_trace is not None:
            _C._set_tracing_state(jit_trace)
        if collecting:
            gc.enable()


def getter(name: str) -> Callable[[Any], Any]:
    """Read a tensor's attribute past any property that a subclass puts over it."""
    read: Callable[[Any], Any] = getattr(TensorBase, name).__get__
    return read


class _Hooked(BaseException):
    pass


def _trip(*_: object) -> Any:
    raise _Hooked


_slots: dict[type, tuple[str, ...]] = {}
_RAW = "_raw_saved_"
_SHOWS_PACKED = hasattr(_C._autograd.SavedTensor, "data")
HIDDEN = object()  # stands for a saved value that cannot be read without running its hook


def saved_values(node: Any) -> list[object]:
    """What an autograd node still saves, as packed, along with the hooks that would unpack it.

    Reading `node._saved_*` would run those hooks, and so recompute a checkpoint.
    """
    names = _slots.get(type(node))
    if names is None:
        names = _slots[type(node)] = tuple(n for n in dir(type(node)) if n.startswith(_RAW))
    found: list[object] = []
    for name in names:
        try:
            if not _SHOWS_PACKED:
                found += _unpack_without_hooks(node, name)
                continue
            raw = getattr(node, name)
            for saved in raw if type(raw) is tuple else (raw,):
                if saved is not None and (value := saved.data) is not None:
                    found.append(value)
                    if (hook := saved.unpack_hook) is not None:
                        found.append(hook)
        except RuntimeError:  # freed by a backward pass, or changed in place
            continue
    return found


def _unpack_without_hooks(node: Any, raw_name: str) -> list[object]:
    """For torch before 2.10: a trace function aborts a Python hook before its first line."""
    custom = isinstance(node, _C._FunctionBase)
    name = "saved_tensors" if custom else raw_name.removeprefix("_raw")
    tracer = sys.gettrace()
    sys.settrace(_trip)
    try:
        value = getattr(node, name)
    except _Hooked:
        value = HIDDEN
    finally:
        sys.settrace(tracer)
    return [item for item in (value if type(value) is tuple else (value,)) if item is not None]
