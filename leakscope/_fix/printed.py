"""Comparing what two runs printed, leaving out what no two runs share."""

from __future__ import annotations

import re

_NUMBER = r"\d+(?:[.,]\d+)*"
_SET_ASIDE = re.compile(
    r", (?:grad_fn=<\w+>|requires_grad=True)"  # how torch shows the very graph that is cut
    r"|\d{4}[-/]\d\d[-/]\d\d|\b\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
    rf"|{_NUMBER} ?(?:[mnuµ]?s|secs?|seconds|\w+/s(?:ec)?|s/\w+|[KMGk]i?B|bytes)\b"
    r"|0x[0-9a-f]{6,}"
    r'|(?<=\.py):\d+|(?<=\.py", line )\d+|(?<=[a-z_>]):\d+(?= - )'  # an edit moves a log's lines
)
_WORD = re.compile(r"[\w.+-]+|\S")

Line = list[str]
Place = tuple[tuple[str, ...], int]  # a line without its numbers, and a word's position in it


def lines_of(text: str) -> list[Line]:
    """As a terminal would leave them: a progress bar counts in its last state."""
    shown = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return [words for line in shown if (words := _WORD.findall(_SET_ASIDE.sub("", line)))]


def varying(first: list[Line], second: list[Line]) -> set[Place] | None:
    """Where two runs of one program differ. None if their lines do not even pair up."""
    if list(map(len, first)) != list(map(len, second)):
        return None
    return {place for a, b in zip(first, second, strict=True) for place in _differences(a, b)}


def first_difference(before: list[Line], after: list[Line], allowed: set[Place]) -> str | None:
    for old, new in zip(before, after, strict=False):
        if len(old) != len(new) or not _differences(old, new) <= allowed:
            return f"`{' '.join(old)[:60]}` became `{' '.join(new)[:60]}`"
    return f"{len(before):,} lines became {len(after):,}" if len(before) != len(after) else None


def _differences(old: Line, new: Line) -> set[Place]:
    places = [at for at, (a, b) in enumerate(zip(old, new, strict=True)) if a != b]
    form = tuple(re.sub(r"[\d.+-]+", "0", word) for word in old) if places else ()
    return {(form, at) for at in places}
