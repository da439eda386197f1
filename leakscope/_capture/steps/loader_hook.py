"""Hearing of each batch that a DataLoader hands out, for which torch has no hook."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

from torch.utils.data.dataloader import _BaseDataLoaderIter

from leakscope._capture.base.torch_private import set_eval_frame, uncompiled


class BatchListener(Protocol):
    def before_batch(self, batches: Any) -> None: ...
    def after_batch(self, batches: Any) -> None: ...
    def after_last_batch(self, batches: Any) -> None: ...
    def fail(self, error: Exception) -> None: ...


class _Patch:
    """One wrapper round the loaders' `__next__`, shared by all open scopes."""

    def __init__(self) -> None:
        self._listeners: tuple[BatchListener, ...] = ()
        self._installed: Any = None
        self._lock = lock = threading.RLock()
        if hasattr(os, "register_at_fork"):  # a child must not inherit it from another thread
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )

    def add(self, listener: BatchListener) -> None:
        loaders: Any = _BaseDataLoaderIter
        with self._lock:
            self._listeners += (listener,)
            if self._installed is None:
                loaders.__next__ = self._installed = self._wrap(loaders.__next__)

    def remove(self, listener: BatchListener) -> None:
        loaders: Any = _BaseDataLoaderIter
        with self._lock:
            self._listeners = tuple(other for other in self._listeners if other is not listener)
            if not self._listeners and loaders.__next__ is self._installed:
                loaders.__next__ = self._installed.__wrapped__
                self._installed = None

    @uncompiled
    def _tell(self, event: str, batches: object) -> None:
        compiler = set_eval_frame(None)
        try:
            for listener in self._listeners:
                try:
                    getattr(listener, event)(batches)
                except Exception as error:
                    listener.fail(error)
        finally:
            set_eval_frame(compiler)

    def _wrap(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(original)
        @uncompiled
        def next_batch(batches: Any) -> Any:
            self._tell("before_batch", batches)
            try:
                batch = original(batches)
            except BaseException as error:
                if isinstance(error, StopIteration):
                    self._tell("after_last_batch", batches)
                if error.__traceback__ is not None:  # the user's traceback shows no frame of ours
                    error.__traceback__ = error.__traceback__.tb_next
                raise
            self._tell("after_batch", batches)
            return batch

        return next_batch


loader_patch = _Patch()
