"""What nvidia-smi would show, through NVML, which needs no CUDA context.

NVML numbers its cards in its own order and ignores CUDA_VISIBLE_DEVICES, so they are found by UUID.
Whatever it cannot tell is None, with a notice that says why.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

_ATTEMPTS = 8  # failures in a row after which a query is given up
_HINTS = {
    "NVMLError_LibraryNotFound": "its library was not found",
    "NVMLError_DriverNotLoaded": "the NVIDIA driver is not loaded",
    "NVMLError_LibRmVersionMismatch": "its library does not match the driver",
    "NVMLError_NoPermission": "permission was denied, as it is on a MIG slice",
    "NVMLError_NotSupported": "this platform does not support the query",
    "NVMLError_FunctionNotFound": "the driver is too old for the query",
    "NVMLError_NotFound": "it lists no card with this device's UUID",
}


class Usage(NamedTuple):
    process: int | None = None
    used: int | None = None
    free: int | None = None


class _UnknownError(Exception):
    """NVML answered, but not with what was asked."""


def _reason(error: Exception) -> str:
    # str() of an NVMLError may call into the library that has just failed.
    name = type(error).__name__
    return str(error) if isinstance(error, _UnknownError) else _HINTS.get(name, name)


def _our_entries(api: Any, handle: Any) -> list[int | None]:
    """A client of the Multi-Process Service is in a list of its own."""

    def among(listed: list[Any]) -> list[int | None]:
        return [process.usedGpuMemory for process in listed if process.pid == os.getpid()]

    if ours := among(api.nvmlDeviceGetComputeRunningProcesses(handle)):
        return ours
    with contextlib.suppress(api.NVMLError):
        return among(api.nvmlDeviceGetMPSComputeRunningProcesses(handle))
    return []


class Card:
    def __init__(self, api: Any, handle: Any, device: str, notice: Callable[[str], None]) -> None:
        self._api = api
        self._handle = handle
        self._device = device
        self._notice = notice
        self._version = getattr(api, "nvmlMemory_v2", None)
        self._failures: dict[str, int] = {}

    def usage(self, reserved: int) -> Usage:
        process = self._ask(
            lambda: self._process_bytes(reserved),
            "this process's memory",
            "Growth outside torch's allocator cannot be seen there.",
        )
        memory = self._ask(
            self._memory, "the memory in use", "Other processes' share of it is unknown."
        )
        return Usage(process, memory.used, memory.free) if memory else Usage(process)

    def _ask(self, query: Callable[[], Any], subject: str, consequence: str) -> Any:
        failures = self._failures.get(subject)
        if failures == _ATTEMPTS:
            return None
        try:
            answer = query()
        except (self._api.NVMLError, _UnknownError) as error:
            self._failures[subject] = (failures or 0) + 1
            # One miss after good answers is only a gap in the series.
            if failures is None or failures + 1 == _ATTEMPTS:
                self._notice(
                    f"NVML cannot tell {subject} on {self._device}: {_reason(error)}. {consequence}"
                )
            return None
        self._failures[subject] = 0
        return answer

    def _process_bytes(self, reserved: int) -> int:
        ours = _our_entries(self._api, self._handle)
        if not ours:
            raise _UnknownError("it does not list this PID, as happens in a container")
        if not ours[0]:
            raise _UnknownError("it gives no size, as on Windows, WSL and in some containers")
        if ours[0] < reserved:  # a host process with the same number as ours in its container
            raise _UnknownError("it gives less for this PID than torch has reserved")
        return int(ours[0])

    def _memory(self) -> Any:
        if self._version:  # as nvidia-smi does, this leaves the driver's own reserve out
            with contextlib.suppress(self._api.NVMLError):
                return self._api.nvmlDeviceGetMemoryInfo(self._handle, self._version)
        memory = self._api.nvmlDeviceGetMemoryInfo(self._handle)
        self._version = None
        return memory


class Nvml:
    """One use of the library. NVML counts its users, so closing ours leaves the program's open."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._api: Any = None
        try:
            api = importlib.import_module("pynvml")
            api.nvmlInit()
        except Exception as error:  # the import can fail too, if only by a warning made an error
            notice(
                f"NVML is not available: {_reason(error)}. Memory outside torch's allocator, "
                "and other processes' memory, are not measured."
            )
        else:
            self._api = api

    def card(self, device: str, uuid: str | None) -> Card | None:
        if self._api is None:
            return None
        try:
            return Card(self._api, self._our_slice(self._find(uuid)), device, self._notice)
        except (self._api.NVMLError, _UnknownError) as error:
            self._notice(
                f"NVML cannot find {device}: {_reason(error)}. Memory outside torch's allocator, "
                "and other processes' memory, are not measured there."
            )
            return None

    def _find(self, uuid: str | None) -> Any:
        if uuid is None:
            if self._api.nvmlDeviceGetCount() != 1:
                raise _UnknownError("this version of torch does not give a device's UUID")
            return self._api.nvmlDeviceGetHandleByIndex(0)
        try:
            return self._api.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except self._api.NVMLError:
            return self._api.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")

    def _our_slice(self, handle: Any) -> Any:
        """Under MIG, CUDA may give the whole card's UUID, whose figures sum all its slices."""
        api, slices = self._api, []
        try:
            if api.nvmlDeviceIsMigDeviceHandle(handle) or not api.nvmlDeviceGetMigMode(handle)[0]:
                return handle
        except api.NVMLError:  # the card has no MIG
            return handle
        for index in range(api.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(api.NVMLError):  # an empty place, or a slice that is not ours
                slices.append(api.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
        if len(slices) == 1:
            return slices[0]
        for each in slices:
            with contextlib.suppress(api.NVMLError):
                if _our_entries(api, each):
                    return each
        raise _UnknownError("it does not show which MIG slice this process is on")

    def close(self) -> None:
        if self._api is not None:
            with contextlib.suppress(self._api.NVMLError):
                self._api.nvmlShutdown()
            self._api = None
