/* Device, pinned and managed memory. */
#include <search.h>

#include "../common/external.h"
#include "external.h"

enum { HOST_PORTABLE = 1, HOST_MAPPED = 2 }; /* flags of cuMemHostAlloc and cuMemHostRegister */
enum { ATTACH_GLOBAL = 1 };                  /* a flag of cuMemAllocManaged */
enum { HOST_NUMA_ID = 134 };                 /* CUdevice_attribute */
enum { CUDA_ALIGNMENT = 256 };               /* what every allocation of CUDA's has by itself */
enum { PORTION = 32 << 20 };                 /* map_pinned() pins this many bytes at a time */

/* An allocation, or a module's global. All of them are in `tree`, and no two overlap. */
struct allocation {
    char *address; /* as the client knows it: `base`, rounded up to the alignment */
    size_t size;
    void *base;
    struct gpu *gpu;
    enum memory_kind kind;
    size_t mapped; /* the length of the mapping if it came from map_pinned(), or else zero */
    bool imported; /* the pages are the client's, and only registered with CUDA */
    struct external external;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *tree;

/* Ranges that overlap compare equal, so a one-byte key finds the allocation around it. */
static int compare_ranges(const void *left, const void *right) {
    const struct allocation *a = left, *b = right;
    uintptr_t x = (uintptr_t)a->address, y = (uintptr_t)b->address;
    return x + a->size <= y ? -1 : y + b->size <= x;
}

ze_result_t find_range(const void *address, size_t size, enum memory_kind *kind) {
    struct allocation key = {.address = (char *)address, .size = 1};
    LOCKED(&mutex);
    struct allocation **found = tfind(&key, &tree, compare_ranges);
    REQUIRE(found && size && size <= (*found)->size - (size_t)(key.address - (*found)->address),
            INVALID_ARGUMENT, "the range is empty, or not inside one allocation");
    *kind = (*found)->kind;
    return ZE_RESULT_SUCCESS;
}

static bool add_to_tree(struct allocation allocation) {
    struct allocation *copy = malloc(sizeof *copy);
    if (!copy) return false;
    *copy = allocation;
    LOCKED(&mutex);
    struct allocation **entry = tsearch(copy, &tree, compare_ranges);
    if (entry && *entry == copy) return true;
    free(copy);
    return false;
}

/* Removes the allocation that begins at `allocation->address`, and copies it to `allocation`. */
static bool take_from_tree(struct allocation *allocation) {
    LOCKED(&mutex);
    struct allocation **found = tfind(allocation, &tree, compare_ranges);
    if (!found || (*found)->address != allocation->address) return false;
    struct allocation *copy = *found;
    *allocation = *copy;
    tdelete(allocation, &tree, compare_ranges);
    free(copy);
    return true;
}

bool add_variable(struct gpu *gpu, void *address, size_t size) {
    return add_to_tree((struct allocation){.address = address, .size = size, .gpu = gpu});
}

void remove_variable(void *address) {
    take_from_tree(&(struct allocation){.address = address, .size = 1});
}

static size_t portion_at(size_t offset, size_t size) {
    return size - offset < PORTION ? size - offset : PORTION;
}

/* Unmaps the first `mapped` bytes, and frees the whole range of `size` addresses. */
static CUresult unmap_pinned(char *base, size_t mapped, size_t size) {
    CUresult result = 0;
    for (size_t at = 0; at < mapped && !result; at += PORTION)
        result = cu.MemUnmap(base + at, portion_at(at, size));
    return result ? result : cu.MemAddressFree(base, size);
}

cuda_location nearest_host_location(const struct gpu *gpu) {
    int node = 0;
    cu.DeviceGetAttribute(&node, HOST_NUMA_ID, gpu->ordinal);
    return (cuda_location){CU_MEM_LOCATION_TYPE_HOST_NUMA, node < 0 ? 0 : node};
}

CUresult grant_access_to_all(void *base, size_t size, cuda_location host) {
    cuda_access access[MAX_DEVICES + 1] = {{host, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
    for (uint32_t i = 0; i < the_driver.device_count; i++) {
        cuda_location gpu = {CU_MEM_LOCATION_TYPE_DEVICE, (int)i};
        access[i + 1] = (cuda_access){gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    }
    return cu.MemSetAccess(base, size, access, the_driver.device_count + 1);
}

/* Allocates pinned memory through the calls for virtual memory, which stop nothing. cuMemHostAlloc
 * stops every launch and query of the process while it works, for 0.4 s a gibibyte. Returns null on
 * failure: not every system has those calls for host memory. */
static void *map_pinned(const struct gpu *gpu, size_t size) {
    cuda_allocation properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = nearest_host_location(gpu)};
    void *base, *memory;
    if (cu.MemAddressReserve(&base, size, GRANULE, NULL, 0)) return NULL;
    size_t mapped = 0;
    CUresult failed = 0;
    while (mapped < size && !failed) {
        char *at = (char *)base + mapped;
        size_t portion = portion_at(mapped, size);
        if ((failed = cu.MemCreate(&memory, portion, &properties, 0))) break;
        failed = cu.MemMap(at, portion, 0, memory, 0);
        cu.MemRelease(memory); /* The mapping keeps the memory alive. */
        if (failed) break;
        mapped += portion;
        failed = grant_access_to_all(at, portion, properties.location);
    }
    if (!failed) return base;
    unmap_pinned(base, mapped, size);
    return NULL;
}

static ze_result_t release_memory(const struct allocation *allocation) {
    struct gpu *gpu = allocation->gpu;
    void *base = allocation->base;
    size_t mapped = allocation->mapped;
    ON_GPU(gpu);
    ze_result_t result =
        allocation->external.base ? close_external(gpu, &allocation->external)
        : mapped                  ? translate(gpu, unmap_pinned(base, mapped, mapped), "cuMemUnmap")
        : allocation->imported    ? CU(gpu, MemHostUnregister, base)
        : allocation->kind == MEMORY_HOST ? CU(gpu, MemFreeHost, base)
                                          : CU(gpu, MemFree, base);
    return gpu->lost ? ZE_RESULT_SUCCESS : result;
}

/* Adds new memory to the tree, or releases it if that fails. */
static ze_result_t adopt(struct allocation allocation) {
    if (add_to_tree(allocation)) return ZE_RESULT_SUCCESS;
    release_memory(&allocation);
    return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
}

ze_result_t backend_allocate(ze_context_handle_t context, ze_device_handle_t device,
                             enum memory_kind kind, size_t size, size_t alignment, void **out) {
    struct gpu *gpu;
    TRY(start_gpu(device ? device : context->device, &gpu));
    ON_GPU(gpu);
    size_t padded = size + (alignment > CUDA_ALIGNMENT ? alignment : 0), mapped = 0;
    void *base = NULL;
    /* Without page faults, as under WSL2, the host crashes if it touches any managed memory while
     * any kernel runs. Both sides can touch pinned memory at all times. */
    if (kind == MEMORY_SHARED && !gpu->has_page_faults) kind = MEMORY_HOST;
    if (kind == MEMORY_DEVICE) TRY(CU(gpu, MemAlloc, &base, padded));
    if (kind == MEMORY_SHARED) TRY(CU(gpu, MemAllocManaged, &base, padded, ATTACH_GLOBAL));
    if (kind == MEMORY_HOST) {
        size_t whole = (padded + GRANULE - 1) / GRANULE * GRANULE;
        if (padded >= GRANULE && (base = map_pinned(gpu, whole))) mapped = whole;
        else TRY(CU(gpu, MemHostAlloc, &base, padded, HOST_PORTABLE | HOST_MAPPED));
    }
    *out = (char *)base + (padded > size ? -(uintptr_t)base % alignment : 0);
    return adopt((struct allocation){*out, size, base, gpu, kind, mapped, .imported = false});
}

ze_result_t backend_import(ze_context_handle_t context, void *address, size_t size) {
    struct gpu *gpu;
    TRY(start_gpu(context->device, &gpu));
    ON_GPU(gpu);
    if (!gpu->can_register_memory)
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
                      "this GPU cannot reach registered memory at its host address");
    CUresult result = cu.MemHostRegister(address, size, HOST_PORTABLE | HOST_MAPPED);
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return refuse(ZE_RESULT_ERROR_INVALID_ARGUMENT, "some of the pages are pinned already");
    TRY(translate(gpu, result, "cuMemHostRegister"));
    return adopt((struct allocation){address, size, address, gpu, MEMORY_HOST, .imported = true});
}

static ze_result_t adopt_external(struct gpu *gpu, enum memory_kind kind, size_t size,
                                  struct external external, void **out) {
    *out = external.base;
    return adopt((struct allocation){*out, size, *out, gpu, kind, .external = external});
}

ze_result_t backend_allocate_exported(ze_context_handle_t context, ze_device_handle_t device,
                                      enum memory_kind kind, size_t size, size_t alignment,
                                      void **out) {
    struct gpu *gpu;
    struct external external;
    TRY(start_gpu(device ? device : context->device, &gpu));
    ON_GPU(gpu);
    TRY(create_external(gpu, kind, size, alignment, &external));
    return adopt_external(gpu, kind, size, external, out);
}

ze_result_t backend_open(ze_context_handle_t context, ze_device_handle_t device,
                         enum memory_kind kind, int descriptor, size_t size, void **out) {
    struct gpu *gpu;
    struct external external;
    TRY(start_gpu(device ? device : context->device, &gpu));
    ON_GPU(gpu);
    TRY(open_external(gpu, kind, descriptor, size, &external));
    return adopt_external(gpu, kind, size, external, out);
}

static ze_device_handle_t device_of(const struct gpu *gpu) {
    ze_device_handle_t device = the_driver.devices;
    while (gpu_of(device) != gpu) device++;
    return device;
}

/* Every context is the GPU's primary one, so each knows all allocations. */
bool backend_describe(ze_context_handle_t context, const void *address,
                      struct allocation_facts *out) {
    (void)context;
    struct allocation key = {.address = (char *)address, .size = 1};
    LOCKED(&mutex);
    struct allocation **entry = tfind(&key, &tree, compare_ranges);
    if (!entry) return false;
    const struct allocation *found = *entry;
    *out = (struct allocation_facts){
        .kind = found->kind,
        .device = found->kind == MEMORY_HOST ? NULL : device_of(found->gpu),
        .id = (uintptr_t)found->address,
        .descriptor = found->external.base ? found->external.descriptor : -1,
    };
    return true;
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER(context, CONTEXT);
    struct allocation allocation = {.address = address, .size = 1};
    REQUIRE(take_from_tree(&allocation), INVALID_ARGUMENT, "%p is not an allocation", address);
    STALLING(allocation.gpu);
    return release_memory(&allocation);
}
