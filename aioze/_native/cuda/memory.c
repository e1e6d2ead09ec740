/* Device, pinned and managed memory. */
#include <search.h>

#include "bridge.h"

enum { HOST_PORTABLE = 1, HOST_MAPPED = 2, ATTACH_GLOBAL = 1, CUDA_ALIGNMENT = 256 };
enum { PINNED = 1, ON_DEVICE = 1, ON_NUMA_NODE = 3, READ_WRITE = 3, HOST_NUMA_ID = 134 };
enum { GRANULE = 2 << 20, PIECE = 32 << 20 };

struct allocation {
    void *address;
    struct gpu *gpu;
    enum memory_kind kind;
    size_t mapped; /* not zero if it came from map_pinned() */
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

static size_t piece_at(size_t offset, size_t size) {
    return size - offset < PIECE ? size - offset : PIECE;
}

/* Unmaps the first `mapped` bytes, and gives up the range. */
static CUresult unmap_pinned(char *base, size_t mapped, size_t size) {
    CUresult result = 0;
    for (size_t at = 0; at < mapped && !result; at += PIECE)
        result = cu.MemUnmap(base + at, piece_at(at, size));
    return result ? result : cu.MemAddressFree(base, size);
}

/* cuMemHostAlloc stops every launch and query of the process while it works, for 0.4 s a gibibyte.
 * The calls for virtual memory stop nothing. Not every system has them for host memory. */
static void *map_pinned(const struct gpu *gpu, size_t size) {
    int node = 0;
    cu.DeviceGetAttribute(&node, HOST_NUMA_ID, gpu->ordinal);
    cuda_allocation where = {.type = PINNED, .location = {ON_NUMA_NODE, node < 0 ? 0 : node}};
    cuda_access access[MAX_DEVICES + 1] = {{where.location, READ_WRITE}};
    for (uint32_t i = 0; i < the_driver.device_count; i++)
        access[i + 1] = (cuda_access){{ON_DEVICE, (int)i}, READ_WRITE};
    void *base, *memory;
    if (cu.MemAddressReserve(&base, size, GRANULE, NULL, 0)) return NULL;
    size_t mapped = 0;
    CUresult failed = 0;
    while (mapped < size && !failed) {
        char *at = (char *)base + mapped;
        size_t piece = piece_at(mapped, size);
        if ((failed = cu.MemCreate(&memory, piece, &where, 0))) break;
        failed = cu.MemMap(at, piece, 0, memory, 0);
        cu.MemRelease(memory); /* The mapping keeps it. */
        if (failed) break;
        mapped += piece;
        failed = cu.MemSetAccess(at, piece, access, the_driver.device_count + 1);
    }
    if (!failed) return base;
    unmap_pinned(base, mapped, size);
    return NULL;
}

static ze_result_t release(const struct allocation *allocation) {
    struct gpu *gpu = allocation->gpu;
    void *address = allocation->address;
    size_t mapped = allocation->mapped;
    ON(gpu);
    ze_result_t result =
        mapped ? translate(gpu, unmap_pinned(address, mapped, mapped), "cuMemUnmap")
        : allocation->kind == MEMORY_HOST ? CU(gpu, MemFreeHost, address)
                                          : CU(gpu, MemFree, address);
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
    size_t mapped = 0;
    if (kind == MEMORY_HOST) {
        size_t whole = (size + GRANULE - 1) / GRANULE * GRANULE;
        if (size >= GRANULE && (*out = map_pinned(gpu, whole))) mapped = whole;
        else TRY(CU(gpu, MemHostAlloc, out, size, HOST_PORTABLE | HOST_MAPPED));
    }
    struct allocation allocation = {*out, gpu, kind, mapped};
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
