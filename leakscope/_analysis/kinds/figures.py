"""A finding's figures, to which each kind adds its words."""

from __future__ import annotations

from typing import Any

from leakscope._analysis.growth.gain import Gain
from leakscope._analysis.growth.grouping import fingerprint
from leakscope._model.results import Finding

_IN_TAIL = "It grew after the last step, so its rate is for each batch."


def finding_of(
    gain: Gain, kind: str, *, name: str, caveats: tuple[str, ...] = (), **words: Any
) -> Finding:
    """`name` gives the fingerprint. It leaves out the device, so that a job's ranks share it."""
    last = gain.history.run.steps
    steps = sorted({0, *(step for step in gain.steps if step < last), last})
    words = {"holder": gain.holder, "curve": tuple((s, gain.by(s)) for s in steps), **words}
    return Finding(
        kind=kind,
        device=gain.device,
        bytes_per_step=round(gain.rate),
        bytes_held=gain.bytes,
        fingerprint=fingerprint(name),
        caveats=(_IN_TAIL, *caveats) if gain.in_tail else caveats,
        first_step=min(gain.first_step, last),
        last_step=last,
        **words,
    )
