/* Memory that other processes and other APIs reach through a file descriptor. */
#include "external.h"

#include <fcntl.h>
#include <unistd.h>

#include "../common/external.h"

enum { POSIX_DESCRIPTOR = 1 };                 /* CUmemAllocationHandleType */
enum { POSIX_DESCRIPTOR_SUPPORTED = 103 };     /* CUdevice_attribute */
enum { OPAQUE_DESCRIPTOR = 1, DEDICATED = 1 }; /* a type and a flag of cuda_external_memory */

uint32_t backend_external_types(ze_device_handle_t device) {
    int supported = 0;
    cu.DeviceGetAttribute(&supported, POSIX_DESCRIPTOR_SUPPORTED, gpu_of(device)->ordinal);
    return supported ? ZE_EXTERNAL_MEMORY_TYPE_FLAG_OPAQUE_FD : 0;
}

static CUresult round_to_granules(const cuda_allocation *properties, size_t *size) {
    size_t granule = 0;
    CUresult result = cu.MemGetAllocationGranularity(&granule, properties, 0);
    if (!result && granule) *size += -*size % granule;
    return result;
}

/* Gives access to every GPU that can reach this one. That must happen now: unlike cuMemAlloc's
 * memory, a mapping gains nothing when peer access is enabled later. */
static void admit_peers(const struct gpu *gpu, const struct external *external) {
    for (uint32_t i = 0; i < the_driver.device_count; i++) {
        int peer = gpu_of(&the_driver.devices[i])->ordinal, reaches = 0;
        if (peer == gpu->ordinal || cu.DeviceCanAccessPeer(&reaches, peer, gpu->ordinal)) continue;
        cuda_access access = {{CU_MEM_LOCATION_TYPE_DEVICE, peer},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        if (reaches) cu.MemSetAccess(external->base, external->mapped, &access, 1);
    }
}

/* Maps all of the memory, which has `size` bytes. The mapping keeps it alive. */
static CUresult map_whole(const struct gpu *gpu, void *memory, cuda_location location, size_t size,
                          size_t alignment, struct external *out) {
    void *base;
    CUresult result = cu.MemAddressReserve(&base, size, alignment, NULL, 0);
    if (result) return result;
    bool on_host = location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    cuda_access own = {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (!(result = cu.MemMap(base, size, 0, memory, 0))) {
        result = on_host ? grant_access_to_all(base, size, location)
                         : cu.MemSetAccess(base, size, &own, 1);
        if (result) cu.MemUnmap(base, size);
    }
    if (result) {
        cu.MemAddressFree(base, size);
        return result;
    }
    *out = (struct external){.base = base, .mapped = size, .descriptor = -1};
    if (!on_host) admit_peers(gpu, out);
    return 0;
}

static cuda_allocation properties_for(const struct gpu *gpu, enum memory_kind kind) {
    cuda_location location = {CU_MEM_LOCATION_TYPE_DEVICE, gpu->ordinal};
    if (kind == MEMORY_HOST) location = nearest_host_location(gpu);
    return (cuda_allocation){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                             .handle_types = POSIX_DESCRIPTOR,
                             .location = location};
}

ze_result_t create_external(struct gpu *gpu, enum memory_kind kind, size_t size, size_t alignment,
                            struct external *out) {
    cuda_allocation properties = properties_for(gpu, kind);
    void *memory;
    int descriptor = -1;
    TRY(translate(gpu, round_to_granules(&properties, &size), "cuMemGetAllocationGranularity"));
    TRY(CU(gpu, MemCreate, &memory, size, &properties, 0));
    ze_result_t result =
        CU(gpu, MemExportToShareableHandle, &descriptor, memory, POSIX_DESCRIPTOR, 0);
    if (!result) {
        fcntl(descriptor, F_SETFD, FD_CLOEXEC);
        size_t beyond_granule = alignment > GRANULE ? alignment : 0;
        CUresult mapped = map_whole(gpu, memory, properties.location, size, beyond_granule, out);
        result = translate(gpu, mapped, "cuMemMap");
        if (result) close(descriptor);
        else out->descriptor = descriptor;
    }
    cu.MemRelease(memory);
    return result;
}

/* Opens memory that create_external() has made, in this process or another. */
static CUresult open_own(const struct gpu *gpu, enum memory_kind kind, int descriptor, size_t size,
                         struct external *out) {
    void *memory;
    CUresult result =
        cu.MemImportFromShareableHandle(&memory, (void *)(intptr_t)descriptor, POSIX_DESCRIPTOR);
    if (result) return result;
    cuda_allocation properties = properties_for(gpu, kind);
    if (!(result = round_to_granules(&properties, &size)))
        result = map_whole(gpu, memory, properties.location, size, 0, out);
    cu.MemRelease(memory);
    return result;
}

/* Opens memory that another API, such as Vulkan, has exported. */
static CUresult open_foreign(int descriptor, size_t size, unsigned flags, struct external *out) {
    /* CUDA closes the descriptor if the import succeeds, so it gets a copy. */
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return CUDA_ERROR_OUT_OF_MEMORY;
    cuda_external_memory wanted = {
        .type = OPAQUE_DESCRIPTOR, .handle.fd = copy, .size = size, .flags = flags};
    void *foreign, *base;
    CUresult result = cu.ImportExternalMemory(&foreign, &wanted);
    if (result) {
        close(copy);
        return result;
    }
    result = cu.ExternalMemoryGetMappedBuffer(&base, foreign, &(cuda_external_range){.size = size});
    if (result) cu.DestroyExternalMemory(foreign);
    else *out = (struct external){.base = base, .foreign = foreign, .descriptor = -1};
    return result;
}

/* A descriptor does not tell how its memory was allocated, so each way is tried in turn. */
ze_result_t open_external(struct gpu *gpu, enum memory_kind kind, int descriptor, size_t size,
                          struct external *out) {
    CUresult result = open_own(gpu, kind, descriptor, size, out);
    if (result && kind == MEMORY_DEVICE) result = open_foreign(descriptor, size, 0, out);
    if (result && kind == MEMORY_DEVICE) result = open_foreign(descriptor, size, DEDICATED, out);
    ze_result_t code = translate(gpu, result, "importing the descriptor");
    /* CUDA has several codes for a descriptor that it does not know. Level Zero has one. */
    bool is_refusal = code && !gpu->lost && result != CUDA_ERROR_OUT_OF_MEMORY;
    return is_refusal ? ZE_RESULT_ERROR_INVALID_ARGUMENT : code;
}

ze_result_t close_external(struct gpu *gpu, const struct external *external) {
    if (external->descriptor >= 0) close(external->descriptor);
    if (external->foreign) {
        TRY(CU(gpu, MemFree, external->base));
        return CU(gpu, DestroyExternalMemory, external->foreign);
    }
    TRY(CU(gpu, MemUnmap, external->base, external->mapped));
    return CU(gpu, MemAddressFree, external->base, external->mapped);
}

/* Tells whether the descriptor stands for memory on a GPU. Such memory is never a semaphore, since
 * NVIDIA's semaphores are pages of the host's memory. Its Vulkan driver would import it as one all
 * the same. */
EXPORT ze_result_t aiozeCudaIsDeviceMemory(ze_device_handle_t device, int descriptor, int *out) {
    ENTER(device, DEVICE);
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    ON_GPU(gpu);
    void *memory;
    cuda_allocation properties = {0};
    if (!cu.MemImportFromShareableHandle(&memory, (void *)(intptr_t)descriptor, POSIX_DESCRIPTOR)) {
        cu.MemGetAllocationPropertiesFromHandle(&properties, memory);
        cu.MemRelease(memory);
    }
    *out = properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    return ZE_RESULT_SUCCESS;
}
