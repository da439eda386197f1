"""Hearing of each request that an ASGI or WSGI application finishes.

A server's own method is wrapped where it is known, since the answer has then been sent before any
work of ours begins. Under other servers the framework's stands in.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol

from leakscope._imports import ImportWatcher

_SERVERS = {
    "uvicorn.protocols.http.h11_impl": "RequestResponseCycle.run_asgi",
    "uvicorn.protocols.http.httptools_impl": "RequestResponseCycle.run_asgi",
    "gunicorn.workers.sync": "SyncWorker.handle_request",
    "gunicorn.workers.gthread": "ThreadWorker.handle_request",
    "werkzeug.serving": "WSGIRequestHandler.run_wsgi",
}
_FRAMEWORKS = {
    "starlette.applications": "Starlette.__call__",
    "flask.app": "Flask.wsgi_app",
}
_current: ContextVar[_Request | None] = ContextVar("leakscope_request", default=None)


class RequestListener(Protocol):
    def before_request(self) -> None: ...
    def after_request(self) -> None: ...
    def fail(self, error: Exception) -> None: ...


class _Request:
    def __init__(self, patch: _Patch, in_server: bool, arguments: tuple[Any, ...]) -> None:
        # A task inherits the request that it was started in, and may outlive it.
        outer, first = _current.get(), arguments[1] if len(arguments) > 1 else None
        endless = type(first) is dict and first.get("type") in ("lifespan", "websocket")
        self._patch = patch
        self.counts: bool = in_server or not (endless or (outer is not None and outer.counts))

    def __enter__(self) -> None:
        if self.counts:
            _current.set(self)
            self._patch.in_flight.add(self)
            self._patch.tell("before_request")

    def __exit__(self, *_: object) -> None:
        if self.counts:
            self.counts = False
            self._patch.in_flight.discard(self)
            self._patch.tell("after_request")


class _Patch:
    """The wrappers, shared by all open scopes."""

    def __init__(self) -> None:
        self.in_flight: set[_Request] = set()
        self._listeners: tuple[RequestListener, ...] = ()
        self._imports: ImportWatcher | None = None
        self._installed: list[tuple[type, str, Any]] = []

    def add(self, listener: RequestListener) -> None:
        self._listeners += (listener,)
        if self._imports is None:
            self._imports = ImportWatcher(dict.fromkeys([*_SERVERS, *_FRAMEWORKS], self._install))
            self._imports.install()

    def remove(self, listener: RequestListener) -> None:
        self._listeners = tuple(other for other in self._listeners if other is not listener)
        if not self._listeners and (imports := self._imports) is not None:
            self._imports = None
            imports.remove()
            while self._installed:
                owner, name, wrapper = self._installed.pop()
                if id(vars(owner).get(name)) == id(wrapper):
                    setattr(owner, name, wrapper.__wrapped__)

    def is_serving(self) -> bool:
        """Whether this thread or task is inside a request."""
        return _current.get() in self.in_flight

    def tell(self, event: str) -> None:
        for listener in self._listeners:
            try:
                getattr(listener, event)()
            except Exception as error:
                listener.fail(error)

    def _install(self, module: ModuleType) -> None:
        in_server = module.__name__ in _SERVERS
        class_name, name = (_SERVERS | _FRAMEWORKS)[module.__name__].split(".")
        owner: Any = getattr(module, class_name, None)
        if inspect.isfunction(original := getattr(owner, name, None)):
            wrapper = functools.wraps(original)(self._wrap(original, in_server))
            setattr(owner, name, wrapper)
            self._installed.append((owner, name, wrapper))

    def _wrap(self, original: Callable[..., Any], in_server: bool) -> Callable[..., Any]:
        def handle(*args: Any, **kwargs: Any) -> Any:
            with _Request(self, in_server, args):
                return original(*args, **kwargs)

        async def handle_async(*args: Any, **kwargs: Any) -> Any:
            with _Request(self, in_server, args):
                return await original(*args, **kwargs)

        return handle_async if inspect.iscoroutinefunction(original) else handle


request_patch = _Patch()
