"""Wrappers round a library's methods, shared by all open scopes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from leakscope._capture.base.torch_private import set_eval_frame, uncompiled
from leakscope._platform.forks import last_before, on_fork
from leakscope._platform.threads import RLock

Tell = Callable[[str, object], None]
patch_lock = RLock()


class SharedPatch:
    """It is in place from the first listener's coming to the last one's going."""

    def __init__(self) -> None:
        self._listeners: tuple[Any, ...] = ()
        self._wrappers: dict[tuple[type, str], Any] = {}

    @property
    def heard(self) -> bool:
        return bool(self._listeners)

    def add(self, listener: object) -> None:
        with patch_lock:
            self._listeners += (listener,)
            if len(self._listeners) == 1:
                self._install()

    def remove(self, listener: object) -> None:
        with patch_lock:
            self._listeners = tuple(other for other in self._listeners if other is not listener)
            if not self._listeners:
                self._uninstall()

    @uncompiled
    def tell(self, event: str, *subjects: object) -> None:
        """Call the method of that name of every listener."""
        compiler = set_eval_frame(None)
        try:
            for listener in self._listeners:
                try:
                    getattr(listener, event)(*subjects)
                except Exception as error:
                    listener.fail(error)
        finally:
            set_eval_frame(compiler)

    def _install(self) -> None:
        raise NotImplementedError

    def _replace(self, owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
        if (owner, name) not in self._wrappers:
            original = getattr(owner, name)
            wrapper = self._wrappers[owner, name] = functools.wraps(original)(wrap(original))
            setattr(owner, name, wrapper)

    def _uninstall(self) -> None:
        """A wrapper that someone else has wrapped stays, and serves the next listener."""
        for (owner, name), wrapper in list(self._wrappers.items()):
            if getattr(owner, name) is wrapper:
                setattr(owner, name, wrapper.__wrapped__)
                del self._wrappers[owner, name]


class MethodPatch(SharedPatch):
    def __init__(self, owner: type, name: str, wrap: Callable[[Any, Tell], Any]) -> None:
        """`wrap` gets the method, and `tell`."""
        super().__init__()
        self._owner, self._name, self._wrap = owner, name, wrap

    def _install(self) -> None:
        self._replace(self._owner, self._name, lambda old: uncompiled(self._wrap(old, self.tell)))


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # `attach` may import us in the middle of a fork
        patch_lock.release()


# A child must not inherit the lock from another thread.
last_before.insert(0, patch_lock.acquire)
on_fork(in_parent=_after_fork, in_child=_after_fork)
