"""Known leaks inside libraries. A match is labelled, never hidden."""

from __future__ import annotations

import functools
import re
from importlib import resources

import msgspec


class KnownLeak(msgspec.Struct, frozen=True):
    library: str
    holder: str  # regular expressions, which must both match
    versions: str
    explanation: str
    workaround: str
    url: str
    type: str = ""

    @property
    def label(self) -> str:
        return f"Known in {self.library}, versions {self.versions}: {self.explanation} {self.url}"


@functools.cache
def _table() -> list[KnownLeak]:
    text = resources.files(__package__).joinpath("known_leaks.json").read_bytes()
    return msgspec.json.decode(text, type=list[KnownLeak])


def match(holder: str, types: list[str]) -> KnownLeak | None:
    for leak in _table():
        if re.search(leak.holder, holder) and re.search(leak.type, " ".join(types)):
            return leak
    return None
