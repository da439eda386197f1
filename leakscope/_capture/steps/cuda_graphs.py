"""What a CUDA graph captures is not run then, but at each replay, where none of its hooks fire.

So the signs of a step are put aside during a capture, and given again at each replay.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from leakscope._capture.steps.method_patch import MethodPatch, Tell


def _wrap(event: str, original: Callable[..., Any], tell: Tell) -> Callable[..., Any]:
    def method(graph: object, /, *args: Any, **kwargs: Any) -> Any:
        tell(event, graph)
        try:
            return original(graph, *args, **kwargs)
        except BaseException as error:
            if error.__traceback__ is not None:  # the user's traceback shows no frame of ours
                error.__traceback__ = error.__traceback__.tb_next
            raise

    return method


_PATCHES = [
    MethodPatch(torch.cuda.CUDAGraph, name, functools.partial(_wrap, name))
    for name in ("capture_begin", "replay")
]


@dataclass
class _Signs:
    optimizer: weakref.ref[object] | None = None  # the first of each
    module: weakref.ref[object] | None = None


@dataclass(eq=False)
class CudaGraphs:
    on_optimizer: Callable[[object], None]
    on_forward: Callable[[object], None]  # gets the captured module, or else the graph
    fail: Callable[[Exception], None]
    capture: _Signs | None = None  # the last that began, until it is seen to have ended
    _signs: weakref.WeakKeyDictionary[object, _Signs] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def open(self) -> None:
        for patch in _PATCHES:
            patch.add(self)

    def close(self) -> None:
        for patch in _PATCHES:
            patch.remove(self)

    def puts_aside(self, sign: str, subject: object) -> bool:
        """`sign` is "optimizer" or "module"."""
        if (signs := self.capture) is None:
            return False
        try:
            capturing = torch.cuda.is_current_stream_capturing()
        except RuntimeError:  # the context has died
            capturing = False
        if not capturing:
            self.capture = None
        elif getattr(signs, sign) is None:
            setattr(signs, sign, weakref.ref(subject))
        return capturing

    def capture_begin(self, graph: object) -> None:
        self.capture = self._signs[graph] = _Signs()

    def replay(self, graph: object) -> None:
        signs = self._signs.get(graph, _Signs())
        if signs.optimizer is not None and (optimizer := signs.optimizer()) is not None:
            self.on_optimizer(optimizer)
        else:
            module = None if signs.module is None else signs.module()
            self.on_forward(graph if module is None else module)
