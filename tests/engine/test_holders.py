"""Every way to hold a tensor: each is named, sized and traced, and is clean once it lets go."""

import collections
import dataclasses
import functools
import heapq
import inspect
import queue
import sys
import threading
import types

import numpy as np
import pytest
import torch

import leakscope

pytestmark = pytest.mark.isolated
ELEMENTS = 16_384
BYTES = 4 * ELEMENTS
STEPS = 30


def of_list():
    items = []
    return items, lambda value: items.append(value)


def of_deque():
    items = collections.deque()
    return items, lambda value: items.appendleft(value)


def of_set():
    items = set()
    return items, lambda value: items.add(value)


def of_dict_keys():
    items = {}
    return items, lambda value: items.setdefault(value, 1)


def of_words():
    items = collections.OrderedDict()
    return items, lambda value: items.setdefault("a" * len(items), value)


def of_defaultdict():
    items = collections.defaultdict(list)
    return items, lambda value: items["loss"].append(value)


def of_chain_map():
    items = collections.ChainMap()
    return items, lambda value: items.setdefault(len(items), value)


def of_user_list():
    items = collections.UserList()
    return items, lambda value: items.append(value)


def of_heap():
    items = []
    return items, lambda value: heapq.heappush(items, (len(items), value))


def of_simple_queue():
    items = queue.SimpleQueue()
    return items, lambda value: items.put(value)


def of_slots():
    class Slotted:
        __slots__ = ("kept",)

    box = Slotted()
    box.kept = []
    return box, lambda value: box.kept.append(value)


def of_dataclass():
    @dataclasses.dataclass(slots=True)
    class Entry:
        output: object

    items = []
    return items, lambda value: items.append(Entry(value))


def of_attributes():
    box = types.SimpleNamespace()
    return box, lambda value: setattr(box, f"step_{len(vars(box))}", value)


def of_growing_tuple():
    box = types.SimpleNamespace(kept=())
    return box, lambda value: setattr(box, "kept", (*box.kept, value))


def of_links():
    @dataclasses.dataclass
    class Link:
        value: object
        rest: object

    box = types.SimpleNamespace(head=None)
    return box, lambda value: setattr(box, "head", Link(value, box.head))


def of_closure():
    kept = []
    return (lambda: kept), lambda value: kept.append(value)


def of_partial():
    call = functools.partial(print, [])
    return call, lambda value: call.args[0].append(value)


def of_cache():
    cached = functools.lru_cache(maxsize=None)(id)
    return cached, lambda value: cached(value)


def of_class():
    class Registry:
        entries = []  # noqa: RUF012

    return Registry, lambda value: Registry.entries.append(value)


def of_thread_local():
    box = threading.local()
    box.kept = []
    return box, lambda value: box.kept.append(value)


def of_optimizer_state():
    optimizer = torch.optim.SGD([weight := torch.zeros(1)], lr=1)
    return optimizer, lambda value: optimizer.state[weight].setdefault("past", []).append(value)


def of_tensor_attribute():
    box = torch.zeros(1)
    box.kept = []
    return box, lambda value: box.kept.append(value)


def of_module_buffers():
    box = torch.nn.Module()
    return box, lambda value: box.register_buffer(f"mask_{len(box._buffers)}", value)


def of_object_array():
    box = np.array([[], None], dtype=object)
    return box, lambda value: box[0].append(value)


HOLDERS = {
    of_list: "holder[*]",
    of_deque: "holder[*]",
    of_set: "holder[*]",
    of_dict_keys: "holder.keys()[*]",
    of_words: "holder[*]",
    of_defaultdict: "holder['loss'][*]",
    of_chain_map: "holder.maps[*][*]",
    of_user_list: "holder.data[*]",
    of_heap: "holder[*][1]",
    of_simple_queue: "holder[*]",
    of_slots: "holder.kept[*]",
    of_dataclass: "holder[*].output",
    of_attributes: "holder[*]",
    of_growing_tuple: "holder.kept[*]",
    of_links: "holder.head.rest[*].value",
    of_closure: "holder.kept[*]",
    of_partial: "holder.args[0][*]",
    of_cache: "holder[*][0]",
    of_class: "holder.entries[*]",
    of_thread_local: "holder[*]['kept'][*]",
    of_optimizer_state: "holder.state[*]['past'][*]",
    of_tensor_attribute: "holder.kept[*]",
    of_module_buffers: "holder[*]",
    of_object_array: "holder[*][*]",
}


def watch(name, leaks):
    holder, store = globals()[name]()
    with leakscope.watch(out=None, quiet=True) as scope:
        for step in scope.steps(range(STEPS)):
            if leaks or step < 3:
                store(torch.ones(ELEMENTS))
    assert holder is not None
    return scope.report


@pytest.mark.parametrize("name", [make.__name__ for make in HOLDERS])
def test_the_holder_is_named_sized_and_traced(name):
    make = globals()[name]
    (finding,) = watch(name, leaks=True).findings
    lines, first = inspect.getsourcelines(make)
    assert finding.kind == "accumulated-tensors"
    assert finding.holder == HOLDERS[make]
    assert finding.bytes_per_step == pytest.approx(BYTES, rel=0.03)
    assert finding.bytes_held == pytest.approx(BYTES * STEPS, rel=0.08)
    assert finding.stored_at.line == first + len(lines) - 1


@pytest.mark.parametrize("name", [make.__name__ for make in HOLDERS])
def test_a_holder_that_stops_growing_is_clean(name):
    watch(name, leaks=False).assert_clean()


def test_a_tensor_on_a_custom_functions_ctx_is_part_of_the_graph():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            ctx.mask = torch.ones(ELEMENTS)
            return value * 2

    kept, weight = [], torch.ones(1, requires_grad=True)
    with leakscope.watch(out=None, quiet=True) as scope:
        for _ in scope.steps(range(STEPS)):
            kept.append(Gate.apply(weight))
    (finding,) = scope.report.findings
    assert (finding.kind, finding.holder) == ("retained-graph", "kept[*]")
    assert f"float32[{ELEMENTS}]" in finding.keeps


def test_a_list_in_another_threads_frame():
    inbox, kept_all = queue.Queue(), threading.Event()

    def consume():
        received = []
        while (value := inbox.get()) is not None:
            received.append(value)
            kept_all.set()

    thread = threading.Thread(target=consume)
    thread.start()
    with leakscope.watch(out=None, quiet=True) as scope:
        for _ in scope.steps(range(STEPS)):
            kept_all.clear()
            inbox.put(torch.ones(ELEMENTS))
            kept_all.wait()
    inbox.put(None)
    thread.join()
    (finding,) = scope.report.findings
    assert finding.holder == "received[*]"
    assert finding.stored_at.source == "received.append(value)"
    assert finding.stored_observed or sys.version_info < (3, 11)
