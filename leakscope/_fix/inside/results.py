"""What the program computes, each result reduced to a norm and a checksum of its bits."""

from __future__ import annotations

import functools
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from leakscope._capture.base.torch_private import set_eval_frame, uncompiled, undisturbed
from leakscope._fix.inside.events import Events
from leakscope._fix.inside.files import real_path

_BITS = {1: torch.int8, 2: torch.int16}  # wider elements are summed as int32
_DEEPEST = 6
_MOST_NODES = 10_000  # a much longer chain of nodes that were looked at overflows the stack
_is_compiling = torch.compiler.is_compiling


class _Nesting(threading.local):
    depth = 0


class Results:
    def __init__(self, events: Events) -> None:
        self._events, self._nesting = events, _Nesting()
        self._reads_graphs = True
        self._devices: dict[torch.device, bool] = {}
        self._called: weakref.WeakValueDictionary[int, torch.nn.Module]
        self._called = weakref.WeakValueDictionary()  # since the last backward pass

    def install(self) -> None:
        modules.register_module_forward_pre_hook(_eagerly(self._before_forward))
        modules.register_module_forward_hook(_eagerly(self._after_forward), always_call=True)
        register_optimizer_step_post_hook(_eagerly(self._after_step))
        _follow(torch.autograd, "backward", _eagerly(self._after_backward))
        _follow(torch.autograd, "grad", _eagerly(self._after_grad))
        _follow(torch, "save", _eagerly(self._after_save))

    def _before_forward(self, *_: object) -> None:
        self._nesting.depth += 1

    def _after_forward(self, module: torch.nn.Module, _: object, output: object) -> None:
        self._nesting.depth = max(0, self._nesting.depth - 1)
        if not self._nesting.depth:
            if torch.is_grad_enabled():  # else only a leak may keep it until the next backward
                self._called[id(module)] = module
            self._add("outputs", _tensors(output))

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._add("weights", (p for group in optimizer.param_groups for p in group["params"]))

    def _after_backward(self, _: object, tensors: object, *__: object, **___: object) -> None:
        self._add("losses", _tensors(tensors))
        self._add_graph(tensors)
        called, self._called = self._called, weakref.WeakValueDictionary()
        parameters = (p for module in called.values() for p in module.parameters())
        self._add("gradients", (p.grad for p in parameters if p.is_leaf))

    def _after_grad(self, gradients: object, outputs: object, *_: object, **__: object) -> None:
        self._add("gradients", _tensors(gradients))
        self._add_graph(outputs)

    def _after_save(self, _: object, obj: object, f: object, *__: object, **___: object) -> None:
        self._add("saves", _tensors(obj))
        if path := real_path(f) or real_path(getattr(f, "name", None)):
            self._events.add("saved", path, 0)

    def _add(self, channel: str, tensors: Iterable[Any]) -> None:
        capturing = torch.cuda._initialized and torch.cuda.is_current_stream_capturing()
        if capturing or get_worker_info():  # a loader's batches show in what is made of them
            return
        with undisturbed(), torch.no_grad():
            plain = (each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter))
            real = (each for each in plain if not each.is_meta and self._computes(each.device))
            digests = [digest for each in real if (digest := _digest(each))]
        if digests:
            norms, checksums = zip(*digests, strict=True)
            self._events.add("result", channel, math.hypot(*norms), hash(checksums))

    def _add_graph(self, roots: object) -> None:
        """The nodes that a backward pass had beneath it. No rounding can change them."""
        if not self._reads_graphs:
            return
        with undisturbed():
            nodes = [each.grad_fn for each in _tensors(roots) if each.grad_fn is not None]
            seen = set(nodes)
            for node in nodes:
                below = dict.fromkeys(n for n, _ in node.next_functions if n and n not in seen)
                seen.update(below)
                nodes += below
                if len(nodes) > _MOST_NODES:
                    self._reads_graphs = False
                    break
            names = " ".join(type(node).__name__ for node in nodes)
        self._events.add("result", "graphs", len(nodes), zlib.crc32(names.encode()))

    def _computes(self, device: torch.device) -> bool:
        """A device that gets a known sum wrong, as a simulated one does, has no results."""
        if device not in self._devices:
            known = torch.tensor([3.0, 4.0], dtype=torch.float32, device="cpu")
            self._devices[device] = _digest(known.to(device)) == _digest(known)
            if not self._devices[device]:
                self._events.add("unread", str(device))
        return self._devices[device]


def _eagerly(method: Callable[..., None]) -> Callable[..., None]:
    @uncompiled
    def hook(*arguments: object, **keywords: object) -> None:
        if not _is_compiling():
            compiler = set_eval_frame(None)
            try:
                method(*arguments, **keywords)
            finally:
                set_eval_frame(compiler)

    return hook


def _follow(owner: object, name: str, after: Callable[..., None]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def followed(*arguments: object, **keywords: object) -> object:
        result = function(*arguments, **keywords)
        after(result, *arguments, **keywords)
        return result

    setattr(owner, name, followed)


def _tensors(value: object, depth: int = _DEEPEST) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) is float:
        yield torch.tensor(value, dtype=torch.float64, device="cpu")
    elif isinstance(value, torch.nn.Module):
        yield from (*value.parameters(), *value.buffers())
    elif depth and isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part, depth - 1)


def _digest(tensor: Any) -> tuple[float, int] | None:
    """None for what has no values to read, such as a tensor under vmap."""
    try:
        values = tensor.detach()
        values = (values.coalesce().values() if values.is_sparse else values).reshape(-1)
        kind = _BITS.get(values.element_size(), torch.int32)
        checksum = int(values.contiguous().view(kind).sum(dtype=torch.int32))
        exact = values.is_complex() or values.dtype == torch.float64
        norm = float(torch.linalg.vector_norm(values if exact else values.float()))
    except RuntimeError:
        return None
    # Less the sign bits, by which 0.0 and -0.0 differ.
    return norm, checksum % (1 << min(31, max(8, 8 * values.element_size() - 1)))
