"""The program's files: edited sources in place of the real ones, and a note of what it writes."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import io
import linecache
import os
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import IO, Any

from leakscope._capture.base.usercode import UserCode
from leakscope._fix.inside.events import Events


class Loading:
    """Has imports and `runpy` compile `sources`, past the files and their cached bytecode."""

    def __init__(self, sources: dict[str, bytes], user_code: UserCode, events: Events) -> None:
        self._sources, self._user_code, self._events = sources, user_code, events
        self._names = {os.path.basename(path) for path in sources}

    def install(self) -> None:
        get_code, open_code = SourceFileLoader.get_code, io.open_code

        def code(loader: SourceFileLoader, name: str) -> CodeType | None:
            source = self._load(loader.path)
            if source is None:
                return get_code(loader, name)
            return loader.source_to_code(source, loader.path)

        def opened(path: str) -> IO[bytes]:
            self.note_script(path)
            source = self._load(path)
            return open_code(path) if source is None else io.BytesIO(source)

        for owner, name, value in ((SourceFileLoader, "get_code", code), (io, "open_code", opened)):
            setattr(owner, name, value)

    def note_script(self, path: str) -> None:
        """Unlike a module, it may have any name."""
        if os.path.isfile(path) and self._user_code.owns(path):
            self._note(path)

    def _note(self, path: str) -> None:
        with contextlib.suppress(OSError):
            self._events.add("loaded", os.path.realpath(path), os.stat(path).st_mtime_ns)

    def _load(self, path: str) -> bytes | None:
        source = self._edited(path)
        if source is not None or self._user_code.owns_module({"__file__": path}):
            self._note(path)
        if source is not None:
            lines = io.StringIO(importlib.util.decode_source(source)).readlines()
            linecache.cache[path] = len(source), None, lines, path
        return source

    def _edited(self, path: str) -> bytes | None:
        if self._sources and (os.path.basename(path) in self._names or os.path.islink(path)):
            return self._sources.get(os.path.realpath(path))
        return None


def note_writes(events: Events, ours: Sequence[Path]) -> None:
    plain_open, skipped = io.open, tuple(map(os.path.realpath, ours))

    @functools.wraps(plain_open)
    def noting_open(file: Any, mode: Any = "r", *arguments: Any, **keywords: Any) -> Any:
        opened = plain_open(file, mode, *arguments, **keywords)
        path = None if set(mode).isdisjoint("wax") else real_path(file)
        if path and not path.startswith(skipped):
            events.add("wrote", path, os.fstat(opened.fileno()).st_size)
        return opened

    # A function would bind as a method where a class keeps `open` as an attribute.
    for module in (builtins, io):
        vars(module)["open"] = staticmethod(noting_open)


def real_path(file: object) -> str | None:
    """None for a descriptor or a buffer."""
    named = isinstance(file, str | bytes | os.PathLike)
    return os.path.realpath(os.fsdecode(file)) if named else None  # type: ignore[arg-type]
