"""What to say about each kind of leak. A kind is one file."""

from leakscope._analysis.growth import gain
from leakscope._analysis.kinds import (
    exceptions,
    fragmentation,
    graphs,
    hooks,
    objects,
    outside_allocator,
    pools,
    shared_memory,
    tensors,
    unattributed,
    views,
    workers,
)

# A path's kind is the first of these that matches what it holds.
KINDS = (
    hooks.HOOK_PILEUP,
    exceptions.HELD_EXCEPTION,
    graphs.GROWING_GRAPH,
    graphs.RETAINED_GRAPH,
    pools.KEPT_POOLS,
    outside_allocator.FOREIGN_ARRAYS,
    shared_memory.SHARED_MEMORY,
    views.NUMPY_ALIAS,
    views.VIEW_KEEPS_BASE,
    tensors.ACCUMULATED_TENSORS,
    objects.HOST_OBJECTS,
)
# Growth with no path is worded by what showed it.
PATHLESS = {
    gain.UNATTRIBUTED: unattributed.in_heap,
    gain.MAPPED: unattributed.mapped,
    gain.UNTOUCHED: unattributed.mapped,
    gain.MALLOC_FREE: fragmentation.in_malloc,
    gain.RESERVE: fragmentation.in_reserve,
    gain.LARGER_STEPS: fragmentation.in_reserve,
    gain.OUTSIDE: outside_allocator.finding,
    gain.WORKER_OWN: workers.finding,
    gain.WORKER_COPIED: workers.finding,
}
