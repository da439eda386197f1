"""The lines that hand a callback to C, which then keeps it where no walk can see."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import signal
import weakref
from collections import Counter, defaultdict
from typing import Any

from torch.utils.hooks import RemovableHandle

from leakscope._capture.trace.positions import NOWHERE, Position

EXIT, SIGNAL = "atexit", "signal"
_MOST_TABLES = 4096
_SIGNALS = [
    int(getattr(signal, name))
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGCHLD")
    if hasattr(signal, name)
]


def signal_handlers() -> list[Any]:
    return list(map(_signal.getsignal, _SIGNALS))


def _registries() -> dict[str, object]:
    return {EXIT: atexit._ncallbacks(), SIGNAL: list(map(id, signal_handlers()))}


class Registrations:
    def __init__(self) -> None:
        self._tables: dict[int, tuple[weakref.ref[Any], Position]] = {}
        self._lines: defaultdict[str, Counter[Position]] = defaultdict(Counter)
        self._last: dict[str, object] = {}

    def note_returned(self, value: object, position: Position) -> None:
        """torch gives a hook's handle alone for a tensor, and after its table for a graph node."""
        handle = value[1] if type(value) is tuple and len(value) == 2 else value
        if type(handle) is RemovableHandle and (table := handle.hooks_dict_ref()) is not None:
            if len(self._tables) >= _MOST_TABLES:
                alive = [item for item in self._tables.items() if item[1][0]() is not None]
                self._tables = dict(alive[: _MOST_TABLES // 2])
            if self.of_table(table) is None:
                self._tables[id(table)] = handle.hooks_dict_ref, position

    def poll(self, position: Position) -> None:
        before, self._last = self._last, _registries()
        if before != self._last and position != NOWHERE:
            for name, state in before.items():
                self._lines[name][position] += state != self._last[name]

    def of_table(self, table: object) -> Position | None:
        alive, position = self._tables.get(id(table), (lambda: None, None))
        return position if alive() is table else None

    def of_registry(self, name: str) -> Position | None:
        return next((line for line, count in self._lines[name].most_common(1) if count), None)
