"""Which files belong to installed libraries, and to which release.

torch is left out, like the standard library. Both store on behalf of their callers, so the line
that matters is the one that called them.
"""

from __future__ import annotations

import functools
import os
from types import CodeType

import torch

from leakscope._capture.base.usercode import PACKAGE_FOLDERS, UserCode, is_ours
from leakscope._model.base import LibraryLocation, Location

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")


@functools.cache
def _split(filename: str) -> tuple[str, str] | None:
    """The folder of packages that a file is in, and its path from there."""
    if filename.startswith(_TORCH) or is_ours(filename):
        return None
    parts = filename.split(os.sep)
    for end in range(len(parts) - 1, 0, -1):
        if parts[end - 1] in PACKAGE_FOLDERS:
            return os.sep.join(parts[:end]), "/".join(parts[end:])
    return None


def is_library(user_code: UserCode, filename: str) -> bool:
    return _split(filename) is not None and not user_code.owns(filename)


@functools.cache
def _release(folder: str, path: str) -> tuple[str, str | None]:
    """The distribution that lists a file. Without one, the name that it is imported by."""
    from importlib import metadata

    top = path.partition("/")[0].removesuffix(".py")
    names = [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    for name in sorted(names, key=lambda name: top.lower() not in name.lower()):
        distribution = metadata.Distribution.at(os.path.join(folder, name))
        if f"\n{path}," in f"\n{distribution.read_text('RECORD')}":
            return distribution.metadata["Name"], distribution.version
    return top, None


def locate_in_library(user_code: UserCode, code: CodeType, line: int) -> LibraryLocation:
    return with_release(user_code.locate_code(code, line), code.co_filename)


def with_release(at: Location, filename: str) -> LibraryLocation:
    split = _split(filename)
    assert split is not None
    try:
        package, version = _release(*split)
    except (OSError, ValueError, KeyError):  # a zip file, or a damaged installation
        package, version = split[1].partition("/")[0], None
    return LibraryLocation(at.file, at.line, at.function, at.source, package, version)
