"""Which child processes are DataLoader workers."""

from __future__ import annotations

import sys
from typing import Any

from leakscope._capture.walk.walker import Walker


def workers_of(walker: Walker) -> tuple[list[int], int | None]:
    """The pids of this process's DataLoader workers, and how many batches they keep in flight."""
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    pids = {
        child._popen.pid
        for child in list(children)
        if getattr(child, "_popen", None) is not None and _is_worker(child)
    }
    prefetched, layouts = 0, walker.layouts
    for loader, _, _ in walker.loaders:
        read = layouts.of(type(loader)).namespace
        state = read(loader) if read else {}
        batches = iter(state.get("_workers", ()))
        pids.update(w._popen.pid for w in batches if getattr(w, "_popen", None) is not None)
        count = state.get("_num_workers") or state.get("num_workers") or 0
        factor = state.get("_prefetch_factor") or state.get("prefetch_factor") or 0
        prefetched = max(prefetched, count * factor)
    return sorted(pids), prefetched or None


def _is_worker(child: Any) -> bool:
    """Its iterator may be out of the walk's sight, on the stack of a `for` loop."""
    from torch.utils.data._utils import signal_handling

    return (
        bool(vars(child).get("_config", {}).get("daemon")) and signal_handling._SIGCHLD_handler_set
    )
