/* Stands in for libcuda.so.1, with two GPUs whose work ends at once and whose kernels do nothing.
 * It keeps what CUDA keeps for each thread, and CUDA's rule on calls during a capture.
 * test_two_gpus.py adds the calls that need no effect here. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, UNAVAILABLE = 46, INVALID_CONTEXT = 201, CAPTURE_UNSUPPORTED = 900 };
enum { NOT_READY = 600, RELAXED = 2, KERNEL_STACK = 4096 };
/* The attributes of a device, of a pointer and of a function. */
enum { LAST_GRID_LIMIT = 7, MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75 };
enum { CONCURRENT_MANAGED = 89, REGISTERED_AT_HOST_ADDRESS = 91, MAX_SHARED_MEMORY = 97 };
enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, MEMORY_TYPE_DEVICE = 2 };
enum { MAX_THREADS = 0, LOCAL_SIZE = 3 };

/* The tests set and read these. */
int unavailable_gpu = -1; /* the GPU that another process has to itself */
int like_wsl, capturing, spoiled, managed_allocations, resizes_in_launches;
_Atomic int busy, waiters; /* No work ends while `busy` is set. `waiters` are blocked by that. */
_Atomic int slow_frees, freeing; /* While `slow_frees` is set, a free stalls other calls. */
_Atomic int stalled;             /* the latest thread that such a free has stalled */

static struct context {
    int ordinal;
    size_t stack;
} contexts[] = {{0, 1024}, {1, 1024}};

static _Thread_local struct context *current;
static _Thread_local int capture_mode;
static struct context *last_allocator;

/* What cudaGetDevice would answer. */
int current_gpu(void) { return current ? current->ordinal : 0; }
int current_mode(void) { return capture_mode; }

/* Answers a call that CUDA forbids during another thread's capture, unless the mode is relaxed. */
static int check_capture(void) {
    if (!current) return INVALID_CONTEXT;
    if (!capturing || capture_mode == RELAXED) return 0;
    spoiled = 1;
    return CAPTURE_UNSUPPORTED;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int wanted = *mode;
    *mode = capture_mode;
    capture_mode = wanted;
    return 0;
}

int cuDriverGetVersion(int *out) { return *out = 12040, 0; }
int cuDeviceGetCount(int *out) { return *out = 2, 0; }
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, 0; }
int cuDeviceGetName(char *out) { return strcpy(out, "stand-in"), 0; }
int cuDeviceGetUuid_v2(void *out, int ordinal) { return memset(out, ordinal + 1, 16), 0; }
int cuDeviceTotalMem_v2(size_t *out) { return *out = 1 << 30, 0; }

int cuDeviceGetAttribute(int *out, int which) {
    *out = 0;
    if (which <= LAST_GRID_LIMIT || which == MAX_SHARED_MEMORY) *out = 1024;
    if (which == CONCURRENT_MANAGED || which == REGISTERED_AT_HOST_ADDRESS) *out = !like_wsl;
    if (which == CAPABILITY_MAJOR) *out = 9;
    if (which == MULTIPROCESSOR_COUNT) *out = 1;
    return 0;
}

int cuDevicePrimaryCtxRetain(struct context **out, int ordinal) {
    return ordinal == unavailable_gpu ? UNAVAILABLE : (*out = &contexts[ordinal], 0);
}

int cuCtxGetCurrent(struct context **out) { return *out = current, 0; }
int cuCtxSetCurrent(struct context *context) { return current = context, 0; }
int cuCtxGetLimit(size_t *out) { return *out = current->stack, 0; }
int cuCtxSetLimit(int which, size_t bytes) {
    return which ? INVALID_VALUE : (current->stack = bytes, check_capture());
}

/* Stalls the caller during a slow free. It gives up after ten seconds, so that a test whose loop it
 * stalls fails and does not hang. */
static void wait_for_free(void) {
    if (freeing) stalled = gettid();
    for (int i = 0; i < 10000 && freeing && slow_frees; i++) usleep(1000);
}

/* A stream or an event is the context that it was made in, and works in no other. */
static int create(struct context **out) { return *out = current, current ? 0 : INVALID_CONTEXT; }
static int query(struct context *owner) {
    wait_for_free();
    return owner != current ? INVALID_CONTEXT : busy ? NOT_READY : check_capture();
}
static int synchronize(struct context *owner) {
    waiters++;
    while (busy) usleep(100);
    waiters--;
    return owner == current ? check_capture() : INVALID_CONTEXT;
}
int cuStreamCreate(struct context **out) { return create(out); }
int cuEventCreate(struct context **out) { return create(out); }
int cuStreamQuery(struct context *stream) { return query(stream); }
int cuStreamSynchronize(struct context *stream) { return synchronize(stream); }
int cuEventQuery(struct context *event) { return query(event); }
int cuEventSynchronize(struct context *event) { return synchronize(event); }
int cuEventRecord(struct context *event) {
    wait_for_free();
    return event == current ? 0 : INVALID_CONTEXT;
}

static int allocate(void **out, size_t size) {
    last_allocator = current;
    return check_capture() ? CAPTURE_UNSUPPORTED : posix_memalign(out, 256, size);
}

int cuMemAlloc_v2(void **out, size_t size) { return allocate(out, size); }
int cuMemHostAlloc(void **out, size_t size) { return allocate(out, size); }
int cuMemAllocManaged(void **out, size_t size) {
    managed_allocations++;
    return allocate(out, size);
}
int cuMemFree_v2(void *address) {
    for (freeing = slow_frees; slow_frees;) usleep(100);
    freeing = 0;
    return free(address), check_capture();
}
int cuMemFreeHost(void *address) { return free(address), check_capture(); }
int cuMemAddressReserve(void) { return INVALID_VALUE; }
int cuMemcpyAsync(void *dst, const void *src, size_t size) { return memcpy(dst, src, size), 0; }

/* Every pointer is device memory of the GPU that allocated last. */
int cuPointerGetAttributes(unsigned count, int *which, int **out) {
    for (unsigned i = 0; i < count; i++) {
        *out[i] = 0;
        if (which[i] == MEMORY_TYPE) *out[i] = MEMORY_TYPE_DEVICE;
        if (which[i] == DEVICE_ORDINAL) *out[i] = last_allocator->ordinal;
    }
    return 0;
}

/* Every module has one kernel, `k`, with no parameters and a large stack. */
int cuLinkComplete(void *link, const char **out, size_t *size) {
    return (void)link, *out = "\177ELF", *size = 4, 0;
}
int cuModuleGetFunctionCount(unsigned *out) { return *out = 1, 0; }
int cuFuncGetName(const char **out) { return *out = "k", 0; }
int cuFuncGetParamInfo(void) { return INVALID_VALUE; }
int cuFuncGetAttribute(int *out, int which) {
    return *out = which == MAX_THREADS ? 1024 : which == LOCAL_SIZE ? KERNEL_STACK : 0, 0;
}

int cuLaunchKernel(void) { return resizes_in_launches += current->stack < KERNEL_STACK, 0; }
