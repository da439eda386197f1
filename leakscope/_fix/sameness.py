"""Whether an edited program computed what the unedited one did.

Results must match bit for bit, unless a second unedited run shows that they never do. Each may then
be off by some multiple of the most that the two unedited runs had differed by up to that point. A
small change could hide in that, so the graphs that backward went through must then match as well.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from itertools import accumulate

from leakscope._analysis.series.units import SECOND
from leakscope._fix import printed, written
from leakscope._fix.outcome import Outcome, Result

_CHANNELS = {
    "losses": "losses",
    "gradients": "sets of gradients",
    "weights": "sets of weights",
    "outputs": "model outputs",
    "saves": "saved values",
}
_GRAPHS = "graphs"
_MARGIN = 10
_ROUNDING = 1e-6
_MOST_VARIATION = 1e-3  # beyond it, a changed result could hide in the margin
_SHRINKAGE, _FEW_BYTES = 0.01, 64


@dataclass
class Variation:
    """How the unedited program differs from itself. The default is not at all."""

    tolerances: dict[str, list[float]] = field(default_factory=dict)  # relative, for each result
    words: dict[str, set[printed.Place]] = field(default_factory=dict)  # by stream or file
    skipped: set[str] = field(default_factory=set)  # streams and files that cannot be compared
    too_much: str = ""  # why nothing can be proved


def variation(first: Outcome, second: Outcome) -> Variation:
    if (first.status, _steps(first)) != (second.status, _steps(second)):
        steps = second.diagnosis.steps
        return Variation(too_much=f"run again, it {second.ending} after {steps:,} steps")
    found = Variation()
    gaps: dict[str, list[float]] = {}
    for channel, name in _CHANNELS.items():
        old, new = first.results[channel], second.results[channel]
        if len(old) != len(new):
            return Variation(too_much=f"it has {len(old):,} {name}, then {len(new):,}")
        gaps[channel] = list(accumulate(map(_gap, old, new), max))
        if (widest := max(gaps[channel], default=0)) > _MOST_VARIATION:
            return Variation(too_much=f"its {name} vary by {min(widest, 1):.1%} between runs")
    if any(_unequal(first.results[each], second.results[each]) for each in _CHANNELS):
        found.tolerances = {c: [_MARGIN * max(g, _ROUNDING) for g in gaps[c]] for c in _CHANNELS}
    if _needs_graphs(first, found) and first.results[_GRAPHS] != second.results[_GRAPHS]:
        return Variation(too_much="it trains through other operations each time")
    for stream in first.text:
        places = printed.varying(_lines(first, stream), _lines(second, stream))
        if places is not None:
            found.words[stream] = places
        elif stream == "stdout":
            return Variation(too_much="it prints other lines each time")
        else:
            found.skipped.add(stream)
    if any(found.words.values()) and not any(first.results[each] for each in _CHANNELS):
        return Variation(too_much="its output varies, and there is nothing else to compare")
    return found


def difference(before: Outcome, after: Outcome, allowed: Variation, lossy: bool) -> str | None:
    """In a few words. A `lossy` edit drops data, so it must not shorten any file either."""
    if _steps(before) != _steps(after):
        return f"it ran {after.diagnosis.steps:,} steps and not {before.diagnosis.steps:,}"
    for channel, name in _CHANNELS.items():
        old, new = before.results[channel], after.results[channel]
        if len(old) != len(new):
            return f"it computed {len(new):,} {name} and not {len(old):,}"
        tolerances = allowed.tolerances.get(channel)
        for at, (a, b) in enumerate(zip(old, new, strict=True)):
            if _gap(a, b) > tolerances[at] if tolerances else _unequal([a], [b]):
                return f"its {name} change, from number {at + 1:,} of {len(old):,} on"
    if _needs_graphs(before, allowed) and before.results[_GRAPHS] != after.results[_GRAPHS]:
        return "backward then goes through other operations"
    for stream in _streams(before, allowed):
        was, now = _lines(before, stream), _lines(after, stream)
        if change := printed.first_difference(was, now, allowed.words.get(stream, set())):
            is_file = stream.startswith(written.PREFIX)
            return f"{os.path.basename(stream) if is_file else 'its output'} changes: {change}"
    size = sum(n for path, n in before.written.items() if written.name(path) not in allowed.skipped)
    lost = size - sum(after.written.values())
    if lossy and lost > max(_FEW_BYTES, _SHRINKAGE * size):
        return f"the files that it writes are {lost:,} bytes shorter"
    return None


def compared(outcome: Outcome, allowed: Variation) -> list[str]:
    """What a proof rests on."""
    counts = {name: len(outcome.results[channel]) for channel, name in _CHANNELS.items()}
    if _needs_graphs(outcome, allowed):
        counts["graphs of backward passes"] = len(outcome.results[_GRAPHS])
    streams = _streams(outcome, allowed)
    shown = [each for each in streams if not each.startswith(written.PREFIX)]
    counts["printed lines"] = sum(len(_lines(outcome, each)) for each in shown)
    counts["written files"] = sum(written.name(path) in streams for path in outcome.written)
    return [f"{name} ({count:,})" for name, count in counts.items() if count]


def _steps(outcome: Outcome) -> int | None:
    return None if outcome.diagnosis.unit == SECOND else outcome.diagnosis.steps


def _needs_graphs(outcome: Outcome, allowed: Variation) -> bool:
    return bool(allowed.tolerances or outcome.unread_devices)


def _streams(outcome: Outcome, allowed: Variation) -> list[str]:
    return [each for each in outcome.text if each not in allowed.skipped]


def _lines(outcome: Outcome, stream: str) -> list[printed.Line]:
    lines = printed.lines_of(outcome.text.get(stream, ""))
    return sorted(lines) if outcome.computing > 1 else lines  # processes write in no fixed order


def _unequal(old: list[Result], new: list[Result]) -> bool:
    return any(a[1] != b[1] or _gap(a, b) > 0 for a, b in zip(old, new, strict=True))


def _gap(old: Result, new: Result) -> float:
    a, b = old[0], new[0]
    if not (math.isfinite(a) and math.isfinite(b)):
        return 0.0 if repr(a) == repr(b) else math.inf
    return abs(a - b) / max(a, b) if a != b else 0.0
