/* Devices, contexts, errors, streams, events and kernel launches. */
#include "sim.h"
#include <time.h>

struct counters counters;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int started, forked, tracing, visible, cards[MAX_DEVICES], has_context[MAX_DEVICES];
static __thread int device, last_error;

/* A device-side assert is PENDING until the host next waits for the device. */
enum { HEALTHY, PENDING, STICKY, STICKY_EVERYWHERE };
static _Atomic int fault;
static char assert_in[256];
static _Atomic long assert_countdown;

int fail(int error) { return error ? last_error = error : OK; }
int current_device(void) { return device; }
int card_of(int d) { return cards[d]; }
static int valid(int d) { return d >= 0 && d < visible ? OK : fail(E_DEVICE); }

/* ---- test controls (see simgpu_ctl.py) ---- */

API void simgpu_counters(struct counters *out) { *out = counters; }

API void simgpu_inject_assert(int level) {
    if (!fault) fputs("simgpu: block: [0,0,0], thread: [0,0,0] Assertion `injected` failed.\n", stderr);
    if (level > fault) fault = level;
}

/* ---- driver start-up and contexts ---- */

/* CUDA_VISIBLE_DEVICES: indices or UUID prefixes, up to the first invalid one. */
static void read_visible_devices(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) {
        for (; visible < card_count(); visible++) cards[visible] = visible;
        return;
    }
    while (*list && visible < MAX_DEVICES) {
        size_t length = strcspn(list, ",");
        int card = *list >= '0' && *list <= '9' ? atoi(list) : -1;
        for (int i = 0; i < card_count() && length > 4; i++) {
            char uuid[41];
            card_uuid(i, uuid);
            if (!strncmp(uuid, list, length)) card = i;
        }
        if (card < 0 || card >= card_count()) return;
        cards[visible++] = card;
        list += length + (list[length] == ',');
    }
}

static int open_context(int d) {
    int error = OK;
    pthread_mutex_lock(&mutex);
    if (!has_context[d] && !(error = card_charge(cards[d], env_number("SIMGPU_CONTEXT", 256 * MiB)))) {
        has_context[d] = 1;
        COUNT(contexts);
    }
    pthread_mutex_unlock(&mutex);
    return fail(error);
}

static void start_driver(void) {
    /* Read here, not at load, so that a forked child can choose its own. */
    const char *pattern = getenv("SIMGPU_ASSERT_IN");
    if (pattern) snprintf(assert_in, sizeof assert_in, "%s", pattern);
    assert_countdown = env_number("SIMGPU_ASSERT_AT", 1);
    read_visible_devices();
    COUNT(driver_inits);
    started = 1;
}

int enter(const char *function, enum need need) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    COUNT(calls);
    if (tracing) fprintf(stderr, "simgpu: %s\n", function);
    if (forked) return fail(E_INIT);
    pthread_once(&once, start_driver);
    if (!visible) return fail(E_NO_DEVICE);
    if (need == SYNC) {
        TRY(forbid_in_capture());
        COUNT(syncs);
        if (fault == PENDING) fault = STICKY;
    }
    if (fault >= (need == DRIVER ? STICKY_EVERYWHERE : STICKY)) return fail(E_ASSERT);
    return need == DRIVER || has_context[device] ? OK : open_context(device);
}

static void after_fork(void) { /* as in CUDA, a started driver does not survive fork() */
    forked = started;
    counters = (struct counters){0};
}

__attribute__((constructor)) static void setup(void) {
    tracing = env_number("SIMGPU_TRACE", 0);
    pthread_atfork(NULL, NULL, after_fork);
}

API int cudaGetDeviceCount(int *n) { *n = 0; ENTER(DRIVER); *n = visible; return OK; }
API int cudaGetDevice(int *d) { ENTER(DRIVER); *d = device; return OK; }
API int cudaSetDevice(int d) { ENTER(DRIVER); TRY(valid(d)); TRY(open_context(d)); device = d; return OK; }
API int cudaDriverGetVersion(int *v) { *v = CUDA_VERSION; return OK; }
API int cudaRuntimeGetVersion(int *v) { *v = CUDA_VERSION; return OK; }
API int cudaDeviceCanAccessPeer(int *can) { ENTER(DRIVER); *can = 0; return OK; }
TRIVIAL(cudaDeviceSynchronize, SYNC)
TRIVIAL(cudaProfilerStart, CONTEXT)
TRIVIAL(cudaProfilerStop, CONTEXT)

/* The driver's view. A context handle is its device's ordinal plus one. */
TRIVIAL(cuInit, DRIVER)
API int cuDriverGetVersion(int *v) { *v = CUDA_VERSION; return OK; }
API int cuDeviceGetCount(int *n) { return cudaGetDeviceCount(n); }
API int cuDeviceGet(int *out, int d) { *out = d; return valid(d); }
API int cuDeviceGetAttribute(int *v, int attribute, int d) { return cudaDeviceGetAttribute(v, attribute, d); }
API int cuCtxGetCurrent(intptr_t *c) { *c = has_context[device] ? device + 1 : 0; return OK; }
API int cuCtxSetCurrent(intptr_t c) { if (c) device = c - 1; return OK; }
API int cuDevicePrimaryCtxRetain(intptr_t *c, int d) { ENTER(DRIVER); TRY(valid(d)); *c = d + 1; return open_context(d); }
API int cuDevicePrimaryCtxGetState(int d, unsigned *flags, int *active) {
    *flags = 0;
    *active = d >= 0 && d < visible && has_context[d];
    return OK;
}

/* ---- device description: compute capability 8.0 ---- */

static const struct { int attribute, offset, value; } limits[] = {
    /* cudaDeviceAttr (0: none), offset in cudaDeviceProp (0: none), value */
    {1, 320, 1024},                                        /* threads per block */
    {2, 324, 1024}, {3, 328, 1024}, {4, 332, 64},          /* block dimensions */
    {5, 336, INT32_MAX}, {6, 340, 65535}, {7, 344, 65535}, /* grid dimensions */
    {8, 296, 49152}, {81, 624, 167936}, {97, 672, 166912}, /* shared memory: block, SM, opt-in */
    {12, 304, 65536}, {82, 632, 65536},                    /* registers: block, SM */
    {10, 308, 32},                                         /* warp size */
    {16, 384, 108}, {39, 604, 2048}, {106, 688, 32},       /* SMs; threads and blocks per SM */
    {75, 360, 8}, {76, 364, 0},                            /* compute capability */
    {13, 0, 1410000}, {36, 0, 1215000},                    /* clocks */
    {14, 368, 512}, {37, 592, 5120}, {38, 596, 40 << 20},  /* texture alignment, bus width, L2 */
    {19, 392, 1}, {41, 588, 1}, {95, 668, 1},              /* mapped host memory, UVA, cooperative launch */
    {102, 0, 1}, {115, 720, 1},                            /* virtual memory API, memory pools */
};

API int cudaDeviceGetAttribute(int *value, int attribute, int d) {
    ENTER(DRIVER);
    TRY(valid(d));
    *value = attribute == 33 ? card_pci_bus(cards[d]) : 0;
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++)
        if (limits[i].attribute == attribute) *value = limits[i].value;
    return OK;
}

API int cudaGetDeviceProperties(char *prop, int d) {
    ENTER(DRIVER);
    TRY(valid(d));
    memset(prop, 0, 1008);
    strcpy(prop, CARD_NAME);
    card_uuid_bytes(cards[d], (unsigned char *)prop + 256);
    *(size_t *)(prop + 288) = card_capacity();
    *(int *)(prop + 568) = card_pci_bus(cards[d]);
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++)
        if (limits[i].offset) *(int *)(prop + limits[i].offset) = limits[i].value;
    return OK;
}

API int cudaDeviceGetPCIBusId(char *out, int size, int d) {
    ENTER(DRIVER);
    TRY(valid(d));
    snprintf(out, size, "0000:%02X:00.0", card_pci_bus(cards[d]));
    return OK;
}

/* ---- errors ---- */

static const struct error { int code; const char *name, *text; } *describe(int code) {
    static const struct error errors[] = {
        {OK, "cudaSuccess", "no error"},
        {E_VALUE, "cudaErrorInvalidValue", "invalid argument"},
        {E_MEMORY, "cudaErrorMemoryAllocation", "out of memory"},
        {E_INIT, "cudaErrorInitializationError", "initialization error"},
        {E_NO_DEVICE, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
        {E_DEVICE, "cudaErrorInvalidDevice", "invalid device ordinal"},
        {E_ASSERT, "cudaErrorAssert", "device-side assert triggered"},
        {E_IN_CAPTURE, "cudaErrorStreamCaptureUnsupported", "operation not permitted when stream is capturing"},
        {E_INVALIDATED, "cudaErrorStreamCaptureInvalidated", "operation failed due to a previous error during capture"},
        {-1, "cudaErrorNotSupported", "operation not supported (by simgpu)"},
    };
    const struct error *e = errors;
    while (e->code != code && e->code != -1) e++;
    return e;
}

API const char *cudaGetErrorName(int error) { return describe(error)->name; }
API const char *cudaGetErrorString(int error) { return describe(error)->text; }
API int cuGetErrorString(int error, const char **text) { *text = describe(error)->text; return OK; }
API int cudaPeekAtLastError(void) { return fault >= STICKY ? E_ASSERT : last_error; }
API int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    last_error = OK;
    return error;
}

/* ---- streams and events: all work is finished as soon as it is queued ---- */

API int cudaStreamCreateWithPriority(int **stream, unsigned flags, int priority) {
    ENTER(CONTEXT);
    *stream = malloc(sizeof **stream);
    **stream = priority;
    return OK;
}
API int cudaStreamCreate(int **stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
API int cudaStreamCreateWithFlags(int **stream) { return cudaStreamCreate(stream); }
API int cudaStreamDestroy(int *stream) { ENTER(CONTEXT); free(stream); return OK; }
API int cudaStreamGetPriority(int *stream, int *p) { ENTER(CONTEXT); *p = (uintptr_t)stream > 2 ? *stream : 0; return OK; }
API int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { ENTER(CONTEXT); *least = 0; *greatest = -5; return OK; }
API int cudaLaunchHostFunc(void *stream, void (*run)(void *), void *data) { ENTER(CONTEXT); run(data); return OK; }
API int cudaThreadExchangeStreamCaptureMode() { return OK; }
TRIVIAL(cudaStreamSynchronize, SYNC)
TRIVIAL(cudaStreamQuery, CONTEXT)
TRIVIAL(cudaStreamWaitEvent, CONTEXT)

/* An event is the host time, in milliseconds, at which it was recorded. */
API int cudaEventCreate(double **event) { ENTER(CONTEXT); *event = calloc(1, sizeof **event); return OK; }
API int cudaEventCreateWithFlags(double **event) { return cudaEventCreate(event); }
API int cudaEventDestroy(double *event) { ENTER(CONTEXT); free(event); return OK; }
API int cudaEventRecord(double *event) {
    struct timespec now;
    ENTER(CONTEXT);
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return OK;
}
API int cudaEventRecordWithFlags(double *event) { return cudaEventRecord(event); }
API int cudaEventElapsedTime(float *ms, double *start, double *end) { ENTER(CONTEXT); *ms = *end - *start; return OK; }
TRIVIAL(cudaEventSynchronize, SYNC)
TRIVIAL(cudaEventQuery, CONTEXT)

/* ---- kernels: named, counted, and (with two small exceptions) never run ---- */

enum { KERNEL_SLOTS = 1 << 18 };
static struct kernel { const void *address; const char *name; } kernels[KERNEL_SLOTS];

static struct kernel *find_kernel(const void *address) {
    size_t i = (uintptr_t)address * 0x9e3779b97f4a7c15u >> 46;
    while (kernels[i].address && kernels[i].address != address) i = (i + 1) % KERNEL_SLOTS;
    return &kernels[i];
}

API void __cudaRegisterFunction(void *module, const void *address, char *symbol, const char *name) {
    static int registered;
    if (++registered < KERNEL_SLOTS) *find_kernel(address) = (struct kernel){address, name};
}
API void *__cudaRegisterFatBinary(void) { static void *module; return &module; }
API void __cudaRegisterFatBinaryEnd() {}
API void __cudaUnregisterFatBinary() {}
API void __cudaRegisterVar() {}
API char __cudaInitModule() { return 1; }
API int __cudaPushCallConfiguration() { return OK; }
API int __cudaPopCallConfiguration() { return OK; }
API int __cudaGetKernel(const void **kernel, const void *address) { *kernel = address; return OK; }

/* Contiguous fills are carried out, because library code (GradScaler, masks) branches
 * on such values: zeros at any size, other values up to 1 MiB, to spare host RAM.
 * The kernel's arguments are (element count, value, destination). */
static void run_if_fill(const char *name, void **args) {
    const char *type = strstr(name, "FillFunctorI");
    if (!type || !(strstr(name, "vectorized_elementwise") || strstr(name, "unrolled_elementwise"))) return;
    type += strlen("FillFunctorI"); /* now at the C++-mangled element type */
    size_t width = strchr("bah", *type) ? 1 : strchr("fi", *type) ? 4 : strchr("dl", *type) ? 8
                 : *type == 's' || !strncmp(type, "N3c104Half", 10) || !strncmp(type, "N3c108BFloat16", 14) ? 2 : 0;
    size_t bytes = *(int *)args[0] * width;
    char *to = *(char **)args[2];
    if (!memcmp(args[1], &(uint64_t){0}, width)) set_bytes(to, 0, bytes);
    else if (bytes <= MiB) for (size_t at = 0; at < bytes; at += width) memcpy(to + at, args[1], width);
}

/* nonzero() sizes its result from a CUB sum into an int (the second argument). Left
 * stale, that count makes masks and print(tensor) ask for gigabytes; make it zero. */
static void run_if_count(const char *name, void **args) {
    if (strstr(name, "DeviceReduceSingleTileKernelINS2_10policy_hubIi") && on_device(*(void **)args[1])) **(int **)args[1] = 0;
}

int launch(const char *function, const void *kernel, void **args) {
    const char *name = kernel && find_kernel(kernel)->name ? find_kernel(kernel)->name : function;
    TRY(enter(name, CONTEXT));
    COUNT(launches);
    if (args) run_if_fill(name, args), run_if_count(name, args);
    if (*assert_in && strstr(name, assert_in) && --assert_countdown == 0)
        simgpu_inject_assert(env_number("CUDA_LAUNCH_BLOCKING", 0) ? STICKY : PENDING);
    return OK;
}

typedef struct { unsigned x, y, z; } dim3;
API int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **args) { return launch(__func__, kernel, args); }
API int __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **args) { return launch(__func__, kernel, args); }
API int cudaLaunchKernelExC(void *config, const void *kernel, void **args) { return launch(__func__, kernel, args); }
KERNEL(cudaLaunchCooperativeKernel)
TRIVIAL(cudaFuncSetAttribute, CONTEXT)

API int cudaFuncGetAttributes(int *attributes) {
    ENTER(CONTEXT);
    memset(attributes, 0, 144);
    attributes[6] = 1024;               /* threads per block */
    attributes[7] = 32;                 /* registers */
    attributes[8] = attributes[9] = 80; /* PTX and binary version */
    attributes[11] = 49152;             /* dynamic shared memory */
    return OK;
}
API int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *n) { ENTER(CONTEXT); *n = 2; return OK; }
API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n) { ENTER(CONTEXT); *n = 2; return OK; }

/* Kernels that torch compiles at run time with NVRTC load, and do nothing. */
API int cuModuleLoadData(void **module) { ENTER(CONTEXT); *module = kernels; return OK; }
API int cuModuleGetFunction(void **function) { ENTER(CONTEXT); *function = kernels; return OK; }
KERNEL(cuLaunchKernel)
API int cuGetExportTable() { return E_UNSUPPORTED; } /* NVRTC crashes if this is absent */
