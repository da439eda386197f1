/* CUDA graphs. A capture records nothing, and a replay is one launch. As in CUDA's global capture
 * mode, waiting for the device during a capture fails, and spoils the capture. */
#include "sim.h"

enum { NONE, ACTIVE, INVALIDATED }; /* cudaStreamCaptureStatus */
static struct { void *stream, *graph; uint64_t id; int status; } capture;

int forbid_in_capture(void) {
    if (capture.status == NONE) return OK;
    capture.status = INVALIDATED;
    return fail(E_IN_CAPTURE);
}

API int cudaStreamBeginCapture(void *stream) {
    ENTER(CONTEXT);
    if (capture.status != NONE) return fail(E_UNSUPPORTED); /* one at a time */
    capture.stream = stream, capture.graph = malloc(1), capture.status = ACTIVE;
    capture.id++;
    return OK;
}

API int cudaStreamEndCapture(void *stream, void **graph) {
    ENTER(CONTEXT);
    int status = capture.status;
    capture.status = NONE;
    *graph = status == ACTIVE ? capture.graph : NULL;
    return status == ACTIVE ? OK : fail(status == INVALIDATED ? E_INVALIDATED : E_VALUE);
}

API int cudaStreamIsCapturing(void *stream, int *status) {
    ENTER(CONTEXT);
    *status = stream == capture.stream ? capture.status : NONE;
    return OK;
}

API int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id, void **graph) {
    TRY(cudaStreamIsCapturing(stream, status));
    if (*status && id) *id = capture.id;
    if (*status && graph) *graph = capture.graph;
    return OK;
}

API int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) { *count = 1; return OK; }
API int cudaGraphInstantiate(void **ready) { ENTER(CONTEXT); *ready = malloc(1); return OK; }
API int cudaGraphInstantiateWithFlags(void **ready) { return cudaGraphInstantiate(ready); }
API int cudaGraphDestroy(void *graph) { free(graph); return OK; }
API int cudaGraphExecDestroy(void *ready) { free(ready); return OK; }
KERNEL(cudaGraphLaunch)
