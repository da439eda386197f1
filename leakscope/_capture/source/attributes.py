"""The line of a class, the user's or a library's, that fills one of its instances' attributes."""

from __future__ import annotations

import sys
from types import ModuleType

from leakscope._capture.source.assignments import storings_into
from leakscope._capture.source.syntax import Sources, Statement


def filling(owner: type, attribute: str, rebinds: bool, sources: Sources) -> Statement | None:
    """The first that was seen to run. `rebinds` asks for an assignment, as against an addition."""
    for base in type.mro(owner):
        module = sys.modules.get(str(vars(base).get("__module__")))
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if type(file) is str and sources.ran_with(file, attribute):
            ran = filter(sources.ran, sources.of(file))
            for storing in storings_into(ran, attribute, rebinds):
                if len(storing.names) > 1:
                    return storing.statement
    return None
