"""Cheap ways to notice, between two lines, that a suspect has just grown."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from leakscope._capture.base.racy_reads import UNREAD, grad
from leakscope._capture.base.torch_private import getter, is_tensor_type, undisturbed
from leakscope._capture.walk.path_tree import PathNode, Tally
from leakscope._capture.walk.references import Form, Layouts, length

_MOST_TARGETS = 16
_MOST_KEYS = 512
_version = getter("_version")


@dataclass(slots=True)
class Probe:
    suspect: PathNode
    edge: PathNode  # the place whose container lengthens, or whose value is replaced
    target: Any
    read: Callable[[Any], Any]
    lengthens: bool
    value: Any = None
    is_container: bool = False  # the target itself, as against the object that refers to it


def _identity(value: object) -> tuple[int, int]:
    try:
        return id(value), _version(value) if is_tensor_type(type(value)) else 0
    except RuntimeError:  # an inference tensor has no version
        return id(value), 0


def probes_for(
    suspect: PathNode, tallies: dict[PathNode, Tally], layouts: Layouts
) -> Iterator[Probe]:
    """A container is asked its length. Anything else is watched at each edge that leads to it."""

    def length_of(obj: object) -> int:
        return length(obj, layouts.of(type(obj)))

    container = tallies[suspect].items is not None and not suspect.linked
    if container:
        for target in tallies[suspect].objects[:_MOST_TARGETS]:
            yield Probe(suspect, suspect, target, length_of, True, is_container=True)
    digest = length_of if container else _identity  # a container may be replaced by a longer one
    for edge in [suspect] if container else suspect.lineage():
        if edge.parent in tallies and edge in tallies:
            wanted = set(map(id, tallies[edge].objects))
            for parent in tallies[edge.parent].objects[:_MOST_TARGETS]:
                for target, read in _readers(parent, wanted, edge.label, layouts, digest):
                    yield Probe(suspect, edge, target, read, container)


def _grad_reader(digest: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """While another thread keeps it from being read, the gradient is taken to be unchanged."""
    last = digest(None)

    def read(tensor: Any) -> Any:
        nonlocal last
        with undisturbed():
            if (found := grad(tensor)) is not UNREAD:
                last = digest(found)
        return last

    return read


def _readers(
    parent: Any, wanted: set[int], label: str, layouts: Layouts, digest: Callable[[Any], Any]
) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
    layout = layouts.of(type(parent))
    if layout.form is Form.TENSOR and label == ".grad":
        yield parent, _grad_reader(digest)
    if layout.form is Form.FUNCTION:
        for cell in parent.__closure__ or ():
            if wanted.intersection(map(id, gc.get_referents(cell))):
                yield cell, lambda cell: list(map(digest, gc.get_referents(cell)))
    if type(parent) is list:
        yield parent, lambda items: list(map(digest, items[:_MOST_TARGETS]))
    for name, read in layout.slots:
        if label == "." + name:
            yield parent, lambda obj, read=read: digest(read(obj))  # type: ignore[misc]
    tables = [parent] if layout.form is Form.MAPPING else []
    if layout.namespace is not None and layout.form is not Form.TENSOR:
        tables.append(namespace := layout.namespace(parent))
        if layout.form is Form.MODULE:
            tables += [dict.get(namespace, name) for name in ("_buffers", "_parameters")]
    for table in tables:
        if issubclass(type(table), dict) and dict.__len__(table) <= _MOST_KEYS:
            for key, value in list(dict.items(table)):
                if id(value) in wanted and type(key) in (str, int):
                    yield table, lambda table, key=key: digest(dict.get(table, key))  # type: ignore[misc]
