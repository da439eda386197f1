"""Noticing that the shapes of a program's tensors vary."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

_MOST_SHAPES = 4096


class NewShapes:
    """Whether looks at a program keep meeting shapes that no earlier look met."""

    def __init__(self) -> None:
        self._known: set[object] = set()
        self._recent: deque[bool] = deque(maxlen=4)

    def look(self, shapes: Iterable[object]) -> None:
        count = len(self._known)
        self._known.update(shapes)
        self._recent.append(len(self._known) > count > 0)
        if count > _MOST_SHAPES:
            self._known.clear()

    @property
    def keep_coming(self) -> bool:
        return sum(self._recent) > 1
