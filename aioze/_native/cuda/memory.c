/* Device, pinned and managed memory. */
#include <search.h>

#include "bridge.h"

enum { HOST_PORTABLE = 1, HOST_MAPPED = 2, ATTACH_GLOBAL = 1, CUDA_ALIGNMENT = 256 };

struct allocation {
    void *address;
    struct gpu *gpu;
    enum memory_kind kind;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *tree;

static int compare(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const struct allocation *)left)->address;
    uintptr_t b = (uintptr_t)((const struct allocation *)right)->address;
    return (a > b) - (a < b);
}

static bool remember(struct allocation allocation) {
    struct allocation *copy = malloc(sizeof *copy);
    if (!copy) return false;
    *copy = allocation;
    LOCKED(&mutex);
    if (tsearch(copy, &tree, compare)) return true;
    free(copy);
    return false;
}

static bool forget(struct allocation *allocation) {
    LOCKED(&mutex);
    struct allocation **found = tfind(allocation, &tree, compare);
    if (!found) return false;
    struct allocation *copy = *found;
    *allocation = *copy;
    tdelete(allocation, &tree, compare);
    free(copy);
    return true;
}

static ze_result_t release(const struct allocation *allocation) {
    struct gpu *gpu = allocation->gpu;
    ON(gpu);
    ze_result_t result = allocation->kind == MEMORY_HOST
                             ? CU(gpu, MemFreeHost, allocation->address)
                             : CU(gpu, MemFree, allocation->address);
    return gpu->lost ? ZE_RESULT_SUCCESS : result;
}

ze_result_t backend_allocate(ze_context_handle_t context, ze_device_handle_t device,
                             enum memory_kind kind, size_t size, size_t alignment, void **out) {
    (void)context;
    REQUIRE(alignment <= CUDA_ALIGNMENT, UNSUPPORTED_ALIGNMENT, "CUDA aligns to 256 bytes");
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    ON(gpu);
    if (kind == MEMORY_DEVICE) TRY(CU(gpu, MemAlloc, out, size));
    if (kind == MEMORY_SHARED) TRY(CU(gpu, MemAllocManaged, out, size, ATTACH_GLOBAL));
    if (kind == MEMORY_HOST) TRY(CU(gpu, MemHostAlloc, out, size, HOST_PORTABLE | HOST_MAPPED));
    struct allocation allocation = {*out, gpu, kind};
    if (remember(allocation)) return ZE_RESULT_SUCCESS;
    release(&allocation);
    return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER(context, CONTEXT);
    struct allocation allocation = {.address = address};
    REQUIRE(forget(&allocation), INVALID_ARGUMENT, "%p is not an allocation", address);
    return release(&allocation);
}
