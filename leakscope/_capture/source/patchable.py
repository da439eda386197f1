"""A source file as `patch` would meet it: its real name and its exact lines."""

from __future__ import annotations

import io
import os
import tokenize

from leakscope._capture.base.usercode import UserCode


def real_name(user_code: UserCode, filename: str) -> str:
    """Past symbolic links, which `patch` refuses; relative if inside the start folder."""
    name = user_code.shorten(filename)
    if not os.path.isfile(path := os.path.join(user_code.folder, filename)):
        return name
    inside = os.path.join(os.path.realpath(user_code.folder), "")
    return os.path.realpath(path).removeprefix(inside)


def exact_lines(user_code: UserCode, filename: str) -> list[str] | None:
    """With the byte order mark and line ends. None unless the file still says what ran.

    A patch is UTF-8 text, so a line whose bytes are something else is given as "".
    """
    try:
        with open(os.path.join(user_code.folder, filename), "rb") as stream:
            content = stream.read()
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        raw = io.BytesIO(content).readlines()
        texts = [line.decode(encoding) for line in raw]
    except (OSError, SyntaxError, UnicodeError):
        return None
    if [t.rstrip("\r\n") for t in texts] != [t.rstrip("\n") for t in user_code.lines(filename)]:
        return None
    utf8 = encoding.startswith("utf-8")
    return [line.decode() if utf8 or line.isascii() else "" for line in raw]
