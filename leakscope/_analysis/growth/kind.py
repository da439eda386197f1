"""What a kind of leak consists of. The kinds themselves are in `kinds/`, one to a file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from leakscope._analysis.growth.contents import Held


@dataclass(frozen=True)
class Case:
    """What advice may draw on."""

    holder: str
    holder_type: str
    device: str
    unit: str
    single: bool  # one object grows, as against a container of entries
    has_graph: bool
    call: str  # on the stored value, such as ".detach()", or "" where none would help
    leaves: str  # a sentence on the growth that would remain after that call
    needs_gradient: bool


@dataclass(frozen=True)
class Kind:
    name: str
    matches: Callable[[Held], bool]
    summary: str  # may name {container} and {unit}
    advice: Callable[[Case], str]
    culprit_note: str = ""  # under the stored value
    graphs: bool = False  # its bytes are in autograd graphs
    copied: bool = False  # a copy of the value would free them
    pins: bool = False  # small values keep large ones
    stops_at_entry: bool = False  # what lies inside an entry adds nothing to the holder's name
    by_design: bool = False  # programs gather such values on purpose, for an epoch or a result
