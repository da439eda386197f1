"""What is resident: live tensors by device, role, module and dtype, with the largest ones named.

Modules and optimizers are read through their dictionaries, so that none of the user's code runs.
A storage counts once, for the first role that reaches it. "Inputs" are the tensors without autograd
history that a variable holds directly or in a small tuple or dict: the walk cannot see what is fed
to a model, and a hook that could would change how the model runs.
"""

from __future__ import annotations

import gc
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from leakscope._capture.base.names import is_spelled, meet_class, member
from leakscope._capture.base.racy_reads import grad, is_leaf
from leakscope._capture.base.sensor import LiveObjects, Recording, Sensor
from leakscope._capture.base.torch_private import getter, is_tensor_type
from leakscope._capture.walk.storages import Block, address_of, blocks
from leakscope._model.cuda import Group, Inventory

_MOST_MODULES = 12  # on a device, in one role
_MOST_NAMES = 3
_STALE_AFTER = 4  # times as many steps
_LONGEST_NAME = 120
_LARGEST_BATCH = 4  # tensors at one path, beyond which it is a collection and no input
_MATERIAL_CHANGE = 0.25
_VARIABLE_OR_ITEM = re.compile(r"\w+(\[[^\]]*\])?")
_REST = "(the rest)"

_is_module = type.__subclasscheck__.__get__(torch.nn.Module)
_module_fields = vars(torch.nn.Module)["__dict__"].__get__
_optimizer_fields = vars(torch.optim.Optimizer)["__dict__"].__get__
_requires_grad = getter("requires_grad")


class _Entry(NamedTuple):
    device: str
    role: str
    module: tuple[str, ...]
    dtype: str
    bytes: int
    name: str
    address: int


def _items(mapping: object) -> list[tuple[Any, Any]]:
    # The copy is one call into C, so another thread cannot resize the dict halfway.
    return list(dict.items(mapping)) if issubclass(type(mapping), dict) else []  # type: ignore[arg-type]


def _members(mapping: object) -> list[tuple[str, Any]]:
    return [(member(name, at), value) for at, (name, value) in enumerate(_items(mapping))]


def _elements(value: Any) -> list[Any]:
    return list(value) if type(value) in (list, tuple) else [value]


def own_parameters(module: object) -> list[Any]:
    return [each for _, each in _items(_module_fields(module).get("_parameters"))]


def parameters_of(optimizer: object) -> list[Any]:
    groups = _elements(_optimizer_fields(optimizer).get("param_groups"))
    listed = (each for group in groups for each in _elements(dict(_items(group)).get("params")))
    return [each for each in listed if is_tensor_type(type(each))]


def _blocks(tensor: object) -> list[tuple[object, Block]]:
    if found := blocks(tensor, set()):
        return [(tensor, block) for block in found]
    # A wrapper such as a DTensor keeps its real tensors in slots or attributes.
    held = gc.get_referents(tensor)
    held += [value for mapping in held for _, value in _items(mapping)]
    parts = (part for part in held if is_tensor_type(type(part)))
    return [(part, block) for part in parts for block in blocks(part, set())]


class Listing:
    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.modules: dict[int, str] = {}  # names by id
        self._storages: set[int] = set()
        self._parameters: dict[int, tuple[tuple[str, ...], str]] = {}

    def add(self, tensor: object, role: str, module: tuple[str, ...], name: str) -> None:
        if not is_tensor_type(type(tensor)):
            return
        for part, block in _blocks(tensor):
            if block.bytes and block.key not in self._storages:
                self._storages.add(block.key)
                look, size = block.look, block.bytes
                entry = _Entry(look.device, role, module, look.dtype, size, name, address_of(part))
                self.entries.append(entry)

    def add_parameter(self, parameter: object, module: tuple[str, ...], name: str) -> None:
        if not is_tensor_type(type(parameter)) or id(parameter) in self._parameters:
            return
        self._parameters[id(parameter)] = (module, name)
        role = "parameters" if _requires_grad(parameter) else "frozen parameters"
        self.add(parameter, role, module, name)
        self.add(grad(parameter), "gradients", module, f"{name}.grad")

    def add_module(self, path: str, root: torch.nn.Module) -> None:
        pending: list[tuple[tuple[str, ...], str, Any]] = [((path,), path, root)]
        while pending:
            place, prefix, module = pending.pop()
            if not _is_module(type(module)) or id(module) in self.modules:
                continue
            self.modules[id(module)] = prefix
            meet_class(type(module))
            fields = _module_fields(module)
            for name, parameter in _members(fields.get("_parameters")):
                self.add_parameter(parameter, place, f"{prefix}.{name}")
            for name, buffer in _members(fields.get("_buffers")):
                self.add(buffer, "buffers", place, f"{prefix}.{name}")
            children = _members(fields.get("_modules"))
            # The layers of a deep stack are summed, so that its parts can show: layers.*.attention
            stack = len(children) > _MOST_MODULES and all(name.isdigit() for name, _ in children)
            for name, child in reversed(children):
                pending.append(((*place, "*" if stack else name), f"{prefix}.{name}", child))

    def add_optimizer(
        self, path: str, optimizer: torch.optim.Optimizer, known: dict[int, str]
    ) -> None:
        meet_class(type(optimizer))
        fields = _optimizer_fields(optimizer)
        for number, group in enumerate(_elements(fields.get("param_groups"))):
            for position, parameter in enumerate(_elements(dict(_items(group)).get("params"))):
                name = f"{path}.param_groups[{number}]['params'][{position}]"
                self.add_parameter(parameter, (), known.get(id(parameter), name))
        for parameter, state in _items(fields.get("state")):
            module, name = self._parameters.get(id(parameter), ((), f"{path}.state[*]"))
            for key, value in _items(state):
                label = f"{name}.{key}" if is_spelled(key) else name
                for tensor in _elements(value):
                    self.add(tensor, "optimizer state", module, label)

    def add_loose(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        counts = Counter(path for path, _ in tensors)
        for path, tensor in tensors:
            if type(tensor) is torch.nn.Parameter:
                self.add_parameter(tensor, (), path)
                continue
            near = counts[path] <= _LARGEST_BATCH and _VARIABLE_OR_ITEM.fullmatch(path)
            self.add(tensor, "inputs" if near and is_leaf(tensor) else "other", (), path)


def _labels(entries: list[_Entry]) -> dict[tuple[str, ...], str]:
    """A few labels for many modules: the largest is split into its children while they fit."""
    sizes: Counter[tuple[str, ...]] = Counter()
    for entry in entries:
        sizes[entry.module] += entry.bytes
    members: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for module in sizes:
        members[module[:1]].append(module)

    def weight(prefix: tuple[str, ...]) -> int:
        return sum(sizes[module] for module in members[prefix])

    undecided = {prefix: weight(prefix) for prefix in members}
    while undecided:
        prefix = max(undecided, key=undecided.__getitem__)
        del undecided[prefix]
        children = defaultdict(list)
        for module in members[prefix]:
            children[module[: len(prefix) + 1]].append(module)
        # A whole model is split in any case: its largest parts say more than its total.
        if len(members) + len(children) - 1 <= _MOST_MODULES or len(prefix) == 1:
            del members[prefix]
            members.update(children)
            undecided.update({child: weight(child) for child in children if child != prefix})
    ranked = sorted(members, key=weight, reverse=True)
    return {
        module: ".".join(prefix) if rank < _MOST_MODULES else _REST
        for rank, prefix in enumerate(ranked)
        for module in members[prefix]
    }


def _groups(entries: list[_Entry]) -> Iterator[Group]:
    for device in dict.fromkeys(entry.device for entry in entries):
        here = [entry for entry in entries if entry.device == device and entry.bytes > 0]
        labels = _labels([entry for entry in here if entry.module])
        gathered: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        for entry in here:
            gathered[entry.role, labels.get(entry.module, ""), entry.dtype][entry.name] += (
                entry.bytes
            )
        for (role, module, dtype), sizes in gathered.items():
            names = tuple(name[:_LONGEST_NAME] for name, _ in sizes.most_common(_MOST_NAMES))
            yield Group(device, role, module[:_LONGEST_NAME], dtype, sizes.total(), names)


def _named_groups(objects: LiveObjects) -> tuple[Group, ...]:
    listing = Listing()
    for path, module in objects.modules:
        listing.add_module(path, module)
    known = {id(tensor): path for path, tensor in reversed(objects.tensors)}
    for path, optimizer in objects.optimizers:
        listing.add_optimizer(path, optimizer, known)
    listing.add_loose(objects.tensors)
    return tuple(_groups(listing.entries))


def _with_totals(named: tuple[Group, ...], objects: LiveObjects) -> Inventory:
    """Adds what the walk gives only as sums: what graphs save, and what it did not sample."""
    groups = {(g.device, g.role, g.module, g.dtype): g for g in named}

    def add(device: str, role: str, dtype: str, size: int) -> None:
        if size > 0:
            key = (device, role, "", dtype)
            group = groups.get(key) or Group(*key, 0)
            groups[key] = replace(group, bytes=group.bytes + size)

    for device, live in objects.live_bytes.items():
        here = [group for group in named if group.device == device]
        rest = live - sum(group.bytes for group in here)
        for (saved_on, dtype), size in objects.saved_bytes.items():
            if saved_on == device:
                # A graph may save what is counted already.
                add(device, "saved activations", dtype, min(size, rest))
                rest -= size
        sampled = {g.dtype for g in here if g.role == "other" and "[*]" in "".join(g.names)}
        add(device, "other", sampled.pop() if len(sampled) == 1 else "mixed", rest)
    return Inventory(objects.step, tuple(groups.values()))


def take_inventory(objects: LiveObjects) -> Inventory:
    return _with_totals(_named_groups(objects), objects)


def _differs(old: Inventory, new: Inventory) -> bool:
    if {group.role for group in new.groups} - {group.role for group in old.groups}:
        return True
    change: Counter[tuple[str, str]] = Counter()
    for sign, inventory in ((-1, old), (1, new)):
        for group in inventory.groups:
            change[group.device, group.role] += sign * group.bytes
    return sum(map(abs, change.values())) > _MATERIAL_CHANGE * sum(g.bytes for g in old.groups)


class InventorySensor(Sensor):
    """Writes the first inventory, the last, and between them a few that differ widely."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._written = self._latest = Inventory(0)
        self._named: tuple[Group, ...] = ()
        self._named_at = 0

    def on_snapshot(self, objects: LiveObjects) -> None:
        # Naming every tensor is dear, but a run must not end with the names of its start.
        due = not self._named_at <= objects.step < _STALE_AFTER * self._named_at
        # What has come since is added as a sum, but what has gone cannot be taken off.
        named, live = sum(each.bytes for each in self._named), sum(objects.live_bytes.values())
        due |= named - live > _MATERIAL_CHANGE * named
        wanted = due or objects.off_beat or self.recording.options.snapshot_every
        if wanted or self.recording.budget.affords():
            self._named, self._named_at = _named_groups(objects), objects.step
        inventory = _with_totals(self._named, objects)
        if inventory.groups:  # once the loop's function has returned there may be nothing left
            self._latest = inventory
            overdue = inventory.step >= 2 * self._written.step
            if objects.off_beat or (overdue and _differs(self._written, inventory)):
                self._write()

    def close(self, error: BaseException | None) -> None:
        self._write()

    def _write(self) -> None:
        if self._latest.groups != self._written.groups:
            self._written = self._latest
            self.recording.emit(self._latest)
