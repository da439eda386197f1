"""Device memory that the process takes from the driver, past torch's allocator."""

from leakscope._analysis.growth.gain import Gain
from leakscope._analysis.kinds.figures import finding_of
from leakscope._model.results import Finding

OUTSIDE_ALLOCATOR = "outside-allocator"


def finding(gain: Gain) -> Finding:
    return finding_of(
        gain,
        OUTSIDE_ALLOCATOR,
        name=OUTSIDE_ALLOCATOR,
        summary="the process takes device memory that torch's allocator does not know of",
        keeps="memory from the driver: another library's buffers, handles, plans or loaded kernels",
        basis="this process in NVML, less torch's reserve",
        fix=(
            "Look for what the loop makes anew on the GPU without torch's allocator: a CuPy, "
            "TensorRT or ONNX Runtime object, a process group, a video decoder, a compiled kernel "
            "or cudaMalloc in an extension. Make it once or release it; empty_cache() cannot."
        ),
    )
