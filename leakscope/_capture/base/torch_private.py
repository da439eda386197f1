"""The way to torch's private API. A name that a release drops costs a feature, never the run.

Each has a fallback. One that has none raises when it is used, and not when we are imported.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

import torch

from leakscope._capture.base.collector import paused

F = TypeVar("F", bound=Callable[..., Any])


class _Lacking(type):
    """Of a class that stands for a missing name. Nothing is its instance, and any use raises."""

    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(f"this torch has no {cls.__name__}")

    def __call__(cls, *_: object, **__: object) -> Any:
        return cls.called


def _private(path: str, fallback: object = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return _Lacking(path, (), {}) if fallback is None else fallback


def _always(value: object) -> Callable[..., Any]:
    return lambda *_: value


class _CudaState:
    _initialized = property(lambda _: torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


# For the parts that the fault barrier can switch off alone: peaks, the guard and CUDA's history.
C: Any = _private("_C")

TensorBase: Any = _private("_C.TensorBase", torch.Tensor)
StorageBase: Any = _private("_C.StorageBase", torch.UntypedStorage)
FunctionBase: Any = _private("_C._FunctionBase", torch.autograd.function.BackwardCFunction)
Graph: Any = _private("_C._CUDAGraph", torch.cuda.CUDAGraph)
Pool: Any = _private("_C._MemPool")
ScriptModule, ScriptType = _private("_C.ScriptModule"), _private("_C.ConcreteModuleType")
Batches: Any = _private("utils.data.dataloader._BaseDataLoaderIter", type("", (), {"__next__": id}))
no_function_modes: Any = _private("_C.DisableTorchFunction", contextlib.nullcontext)
_without_dispatch = _private("_C._DisableTorchDispatch", contextlib.nullcontext)
_jit_trace = _private("_C._get_tracing_state", _always(None))
_graph_task = _private("_C._current_graph_task_id", _always(-1))
_eval_frame = _private("_C._dynamo.eval_frame")
set_eval_frame: Callable[[Any], Any] = _private(
    "_C._dynamo.eval_frame.set_eval_frame", _always(None)
)

NO_SEQUENCE_NR = 2**64 - 1  # what AccumulateGrad reports
_RACY = ("grad", "grad_fn", "is_leaf", "shape", "data", "_base", "output_nr")
SHOWS_PACKED = hasattr(_private("_C._autograd.SavedTensor"), "data")
# The number that this thread's next autograd node will get. Reading it does not advance it.
sequence_nr: Callable[[], int] = _private("_C._autograd._get_sequence_nr", _always(0))

is_tensor_type: Callable[[type], bool] = type.__subclasscheck__.__get__(TensorBase)
storage_users: Callable[[int], int] = _private("_C._storage_Use_Count", _always(0))
tensor_users = _private("_C.TensorBase._use_count", _always(0))
view_base = _private("_C.TensorBase._base.__get__", _always(None))
is_view = _private("_C.TensorBase._is_view", _always(False))
is_zero = _private("_C.TensorBase._is_zerotensor", _always(False))
is_functional = _private("_is_functional_tensor", _always(False))
is_cow = _private("_C._is_cow_tensor", _always(False))
has_storage = _private("_C._has_storage", lambda tensor: tensor.layout is torch.strided)
data_address = _private("_C._data_address", _always(0))

# Its `_initialized` is read at each step, where a call would cost too much.
cuda: Any = torch.cuda if _private("cuda._initialized", "") != "" else _CudaState()
cuda_backend = _private("_C._cuda_getAllocatorBackend", torch.cuda.get_allocator_backend)
cuda_devices = _private("_C._cuda_getDeviceCount", torch.cuda.device_count)
cuda_has_context = _private("_C._cuda_hasPrimaryContext", torch.cuda.memory_reserved)
cuda_statistics = _private("_C._cuda_memoryStats", torch.cuda.memory_stats_as_nested_dict)
cuda_snapshot = _private("cuda.memory._snapshot")
cufft_capacity = _private("_cufft_get_plan_cache_max_size", _always(4096))  # its default
_MAP_STYLE = _private("utils.data._DatasetKind.Map", 0)


def record_cuda_history(*arguments: Any, **keywords: Any) -> None:
    _private("cuda.memory._record_memory_history")(*arguments, **keywords)


def map_style_sampler(batches: object) -> Any:
    """That of a DataLoader's iterator, or None."""
    is_map = getattr(batches, "_dataset_kind", None) == _MAP_STYLE
    return getattr(batches, "_index_sampler", None) if is_map else None


def fetchers() -> list[Any]:
    """The classes whose `fetch` makes each batch in a worker."""
    names = (f"utils.data._utils.fetch._{kind}DatasetFetcher" for kind in ("Map", "Iterable"))
    return [each for each in map(_private, names) if type(each) is not _Lacking]


def may_have_workers() -> bool | None:
    """Whether a loader has had any. None where torch keeps no sign of that, as on Windows."""
    handlers = sys.modules.get("torch.utils.data._utils.signal_handling")
    if getattr(handlers, "IS_WINDOWS", True):
        return None
    return getattr(handlers, "_SIGCHLD_handler_set", None)


def uncompiled(function: F) -> F:
    """Keep `torch.compile` off a function that torch or CPython calls back into.

    Older torch spares only the function itself, so it must call `set_eval_frame(None)` before it
    calls anything else. The public `torch.compiler.disable` would spend seconds importing Dynamo.
    """
    frames: Any = _eval_frame
    with contextlib.suppress(AttributeError, TypeError):
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)
    return function


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def anything_compiled() -> bool:
    """If so, it may guard on our hooks, and would be compiled again if one came or went."""
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return compiler is not None and bool(getattr(compiler, "FRAME_COUNTER", True))


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """No collection, which would hide cycles and run finalisers, and none of the host's modes."""
    jit_trace = _jit_trace()
    try:
        if jit_trace is not None:  # it would record our calls into the user's graph
            C._set_tracing_state(None)
        with paused(), no_function_modes(), _without_dispatch():
            yield
    finally:
        if jit_trace is not None:
            C._set_tracing_state(jit_trace)


def getter(name: str) -> Callable[[Any], Any]:
    """Read a tensor's attribute past any property that a subclass puts over it."""
    if name in _RACY:
        raise ValueError(f"{name} races with other threads: read it through racy_reads")
    read: Callable[[Any], Any] = getattr(getattr(TensorBase, name, None), "__get__", _always(None))
    return read


# For the card on which `fit` predicts.

parse_to: Callable[..., Any] = _private("_C._nn._parse_to")
_COMPOSITE = _private("_C.DispatchKey.CompositeImplicitAutograd")


class DispatchMode(_private("utils._python_dispatch.TorchDispatchMode")):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import it


def storage_id(tensor: Any) -> int:
    return int(C._storage_address(tensor)) if C._has_storage(tensor) else 0


def storage_at(address: int, count: int) -> Any:
    return C._construct_storage_from_data_pointer(address, torch.device("cpu"), count)


def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The place and the name of each."""
    each = enumerate(operator._schema.arguments)
    return tuple((at, one.name) for at, one in each if one.alias_info and one.alias_info.is_write)


def is_composite(operator: Any) -> bool:
    """Whether the CPU runs it as other operators."""
    has = functools.partial(C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return C._dispatch_has_kernel(operator.name()) and has(_COMPOSITE) and not has("CPU")


def run_composite(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    return operator._op_dk(_COMPOSITE, *arguments, **keywords)


def operators_with(key: str) -> set[str]:
    return set(C._dispatch_get_registrations_for_dispatch_key(key))


def no_cpu_autocast() -> Any:
    return C._ExcludeDispatchKeyGuard(C.DispatchKeySet(C.DispatchKey.AutocastCPU))


def fused(kind: str) -> Any:
    """CUDA's operator for "flash" or "efficient" attention, or a "gru" or "lstm" cell."""
    is_cell = kind in ("gru", "lstm")
    name = f"_thnn_fused_{kind}_cell" if is_cell else f"_scaled_dot_product_{kind}_attention"
    return getattr(torch.ops.aten, name)


def default_device_for(function: object) -> torch.device | None:
    """The one that `set_default_device` has chosen, if that function heeds it."""
    devices: Any = sys.modules.get("torch.utils._device")
    chosen: torch.device | None = devices and devices.CURRENT_DEVICE
    return chosen if chosen is not None and function in devices._device_constructors() else None


def never_start_cuda() -> None:
    """Nor is it passed on as the default device, by a mode that lies beneath all others."""
    context: Any = importlib.import_module("torch.utils._device").DeviceContext
    choose = context.__torch_function__

    def unless_cuda(self: Any, function: Any, types: Any, args: Any = (), kw: Any = None) -> Any:
        if self.device.type == "cuda" and not C._len_torch_function_stack():
            return function(*args, **(kw or {}))
        return choose(self, function, types, args, kw)

    context.__torch_function__ = unless_cuda
    vars(torch.cuda)["_lazy_init"] = lambda: None


def ignore_devices_in_checkpoints() -> None:
    """A checkpoint compares what was saved with what it recomputes."""
    checks = importlib.import_module("torch.utils.checkpoint")._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}


def wrap_backward(wrap: Callable[[Any], Any]) -> None:
    """The one function that starts each backward pass."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = wrap(autograd._engine_run_backward)


def wrap_module_calls(wrap: Callable[[Any], Any]) -> None:
    module: Any = torch.nn.Module
    module._call_impl = wrap(module._call_impl)
