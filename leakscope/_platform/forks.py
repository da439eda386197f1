"""Acting around the program's forks, and turning this process into another program."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn


def on_fork(
    *,
    before: Callable[[], object] = lambda: None,
    in_parent: Callable[[], object] = lambda: None,
    in_child: Callable[[], object] = lambda: None,
) -> None:
    """For the life of the process: Python has no way to take these back."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


# These follow all our other hooks, which may wait for another thread. The first hook runs last.
last_before: list[Callable[[], object]] = []
on_fork(before=lambda: [act() for act in last_before])


def become(words: Sequence[str]) -> NoReturn:
    if sys.platform == "win32":  # where `exec` starts another process, and ends this one at once
        import subprocess

        os._exit(subprocess.call(words))
    os.execv(words[0], list(words))
