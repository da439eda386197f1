"""Finds installed fonts for the scripts that matplotlib's own DejaVu lacks."""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib import font_manager

from leakscope._render.escapes import printable

_PROSE, _CODE = "DejaVu Sans", "DejaVu Sans Mono"


class Faces(NamedTuple):
    prose: list[str]
    code: list[str]
    missing: frozenset[str]

    def drawable(self, text: str) -> str:
        """A character that no font has is spelled as an escape, which says more than a box."""
        return "".join(ascii(one)[1:-1] if one in self.missing else one for one in printable(text))


def _lacking(family: str, characters: set[str]) -> set[str]:
    try:
        wanted = font_manager.FontProperties(family=[family])
        font = font_manager.get_font(font_manager.findfont(wanted, fallback_to_default=False))
    except (OSError, RuntimeError, ValueError):  # removed since matplotlib listed it, or a bitmap
        return characters
    return {one for one in characters if not font.get_char_index(ord(one))}


@contextlib.contextmanager
def quiet_substitutes() -> Iterator[None]:
    """Where a font has no bold face, matplotlib takes the regular one, and logs that each time."""

    def passes(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("findfont")

    logger = logging.getLogger(font_manager.__name__)
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


def faces_for(text: str, embedded: bool) -> Faces:
    """Unless glyphs are `embedded`, the viewer's fonts will draw what ours cannot."""
    missing = _lacking(_PROSE, {one for one in text if not one.isascii()})
    installed = {
        font.name
        for font in font_manager.fontManager.ttflist
        # "Last Resort" claims every character, and draws a box for each.
        if font.weight == 400 and font.style == "normal" and "LastResort" not in font.fname
    }
    extra = []
    for family in sorted(installed, key=lambda name: ("Sans" not in name, name)):
        if missing and (rest := _lacking(family, missing)) != missing:
            extra.append(family)
            missing = rest
    return Faces(
        [_PROSE, *extra, "sans-serif"],
        [_CODE, _PROSE, *extra] if embedded else [_CODE, "monospace"],
        frozenset(missing if embedded else ()),
    )
