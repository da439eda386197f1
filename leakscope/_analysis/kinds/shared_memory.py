"""DataLoader batches that stay in shared memory."""

from leakscope._analysis.growth.kind import Kind

SHARED_MEMORY = Kind(
    name="shared-memory",
    matches=lambda held: 2 * held.shared > held.buffers,
    summary="{container} keeps DataLoader batches in shared memory",
    advice=lambda case: (
        f"Store a copy, with {case.call or '.clone()'}, which frees the batch's shared "
        f"memory and its file descriptor. {case.leaves}"
    ),
    culprit_note="still in shared memory",
    copied=True,
)
