"""A wrapper round one of torch's methods, shared by all open scopes."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from leakscope._capture.base.torch_private import set_eval_frame, uncompiled

Tell = Callable[[str, object], None]


class MethodPatch:
    def __init__(self, owner: type, name: str, wrap: Callable[[Any, Tell], Any]) -> None:
        """`wrap` gets the method, and a function that calls a method of every listener."""
        self._owner, self._name, self._wrap = owner, name, wrap
        self._listeners: tuple[Any, ...] = ()
        self._installed: Any = None
        self._lock = lock = threading.RLock()
        if hasattr(os, "register_at_fork"):  # a child must not inherit it from another thread
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )

    def add(self, listener: object) -> None:
        with self._lock:
            self._listeners += (listener,)
            if self._installed is None:
                original = getattr(self._owner, self._name)
                wrapper = uncompiled(self._wrap(original, self._tell))
                self._installed = functools.wraps(original)(wrapper)
                setattr(self._owner, self._name, self._installed)

    def remove(self, listener: object) -> None:
        with self._lock:
            self._listeners = tuple(other for other in self._listeners if other is not listener)
            if not self._listeners and getattr(self._owner, self._name) is self._installed:
                setattr(self._owner, self._name, self._installed.__wrapped__)
                self._installed = None

    @uncompiled
    def _tell(self, event: str, subject: object) -> None:
        compiler = set_eval_frame(None)
        try:
            for listener in self._listeners:
                try:
                    getattr(listener, event)(subject)
                except Exception as error:
                    listener.fail(error)
        finally:
            set_eval_frame(compiler)
