/* Loads NVIDIA's driver, describes its devices, and translates its errors. */
#include "bridge.h"

/* CUdevice_attribute. The limits for Y and Z follow those for X. */
enum {
    MAX_THREADS_PER_BLOCK = 1,
    MAX_BLOCK_DIM_X = 2,
    MAX_GRID_DIM_X = 5,
    CLOCK_RATE = 13,
    MULTIPROCESSOR_COUNT = 16,
    INTEGRATED = 18,
    ECC_ENABLED = 32,
    PCI_BUS_ID = 33,
    PCI_DEVICE_ID = 34, /* the device's number on the bus */
    MEMORY_CLOCK_RATE = 36,
    L2_CACHE_SIZE = 38,
    PCI_DOMAIN_ID = 50,
    COMPUTE_CAPABILITY_MAJOR = 75,
    COMPUTE_CAPABILITY_MINOR = 76,
    STREAM_PRIORITIES_SUPPORTED = 78,
    HOST_NATIVE_ATOMIC_SUPPORTED = 86,
    CONCURRENT_MANAGED_ACCESS = 89,
    REGISTERED_AT_HOST_ADDRESS = 91,
    COOPERATIVE_LAUNCH = 95,
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    CLUSTER_LAUNCH = 120,
};

/* How many compute queues a device reports. Each list is a stream of its own, whatever its index,
 * but CUDA feeds a GPU from at most this many hardware queues. */
enum { COMPUTE_QUEUES = 32 };
enum { NVIDIA_VENDOR_ID = 0x10de };

struct cuda cu;
static struct gpu gpus[MAX_DEVICES];

/* Whether, after this error, every call in the CUDA context fails for the rest of the process. */
static bool is_sticky(CUresult result) {
    return result == CUDA_ERROR_ECC_UNCORRECTABLE || result == CUDA_ERROR_NVLINK_UNCORRECTABLE ||
           result == CUDA_ERROR_CONTAINED || result == CUDA_ERROR_ILLEGAL_ADDRESS ||
           result == CUDA_ERROR_LAUNCH_TIMEOUT || result == CUDA_ERROR_CONTEXT_IS_DESTROYED ||
           result == CUDA_ERROR_ASSERT ||
           (result >= CUDA_ERROR_HARDWARE_STACK_ERROR && result <= CUDA_ERROR_LAUNCH_FAILED) ||
           result == CUDA_ERROR_TENSOR_MEMORY_LEAK || result == CUDA_ERROR_MPS_CLIENT_TERMINATED ||
           result == CUDA_ERROR_EXTERNAL_DEVICE;
}

static ze_result_t level_zero_error(CUresult result) {
    switch (result) {
    case CUDA_ERROR_INVALID_VALUE:
        return ZE_RESULT_ERROR_INVALID_ARGUMENT;
    case CUDA_ERROR_OUT_OF_MEMORY:
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
        return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    case CUDA_ERROR_NOT_INITIALIZED:
    case CUDA_ERROR_DEINITIALIZED:
        return ZE_RESULT_ERROR_UNINITIALIZED;
    case CUDA_ERROR_NOT_SUPPORTED:
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    default:
        return is_sticky(result) ? ZE_RESULT_ERROR_DEVICE_LOST : ZE_RESULT_ERROR_UNKNOWN;
    }
}

ze_result_t translate(struct gpu *gpu, CUresult result, const char *call) {
    if (!result) return ZE_RESULT_SUCCESS;
    if (result == CUDA_ERROR_NOT_READY) return ZE_RESULT_NOT_READY;
    ze_result_t code = level_zero_error(result);
    if (gpu && is_sticky(result)) gpu->lost = true;
    const char *name = NULL;
    cu.GetErrorName(result, &name);
    return refuse(code, "%s: %s (%d)", call, name ? name : "unknown error", result);
}

static uint32_t attribute(const struct gpu *gpu, int which) {
    int value = 0;
    cu.DeviceGetAttribute(&value, which, gpu->ordinal);
    return (uint32_t)value;
}

static ze_result_t describe_device(ze_device_handle_t device, struct gpu *gpu) {
    size_t memory;
    TRY(CU(NULL, DeviceTotalMem, &memory, gpu->ordinal));
    device->memory = memory;
    device->concurrent_shared = gpu->has_page_faults = attribute(gpu, CONCURRENT_MANAGED_ACCESS);
    gpu->can_register_memory = attribute(gpu, REGISTERED_AT_HOST_ADDRESS);
    device->host_atomics = attribute(gpu, HOST_NATIVE_ATOMIC_SUPPORTED);
    device->memory_clock = attribute(gpu, MEMORY_CLOCK_RATE) / 1000;
    device->ticks_per_second = SECOND;
    device->pci = (ze_pci_address_ext_t){
        .domain = attribute(gpu, PCI_DOMAIN_ID),
        .bus = attribute(gpu, PCI_BUS_ID),
        .device = attribute(gpu, PCI_DEVICE_ID),
    };
    add_cache(device, attribute(gpu, L2_CACHE_SIZE));
    device->properties = (ze_device_properties_t){
        .type = ZE_DEVICE_TYPE_GPU,
        .vendorId = NVIDIA_VENDOR_ID,
        /* This carries the compute capability, which compilers need. CUDA does not tell the PCI id
         * that belongs here. */
        .deviceId = attribute(gpu, COMPUTE_CAPABILITY_MAJOR) * 10 +
                    attribute(gpu, COMPUTE_CAPABILITY_MINOR),
        .flags = (attribute(gpu, INTEGRATED) ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0) |
                 (attribute(gpu, ECC_ENABLED) ? ZE_DEVICE_PROPERTY_FLAG_ECC : 0),
        .coreClockRate = attribute(gpu, CLOCK_RATE) / 1000,
        .maxMemAllocSize = memory,
        .maxCommandQueuePriority = attribute(gpu, STREAM_PRIORITIES_SUPPORTED) ? 2 : 0,
        .physicalEUSimdWidth = WARP_SIZE,
        .numThreadsPerEU = 1,
        .numEUsPerSubslice = 1,
        .numSubslicesPerSlice = attribute(gpu, MULTIPROCESSOR_COUNT),
        .numSlices = 1,
        .timestampValidBits = 64,
        .kernelTimestampValidBits = 64,
    };
    TRY(CU(NULL, DeviceGetName, device->properties.name, sizeof device->properties.name,
           gpu->ordinal));
    TRY(CU(NULL, DeviceGetUuid, device->properties.uuid, gpu->ordinal));
    device->compute = (ze_device_compute_properties_t){
        .maxTotalGroupSize = attribute(gpu, MAX_THREADS_PER_BLOCK),
        .maxGroupSizeX = attribute(gpu, MAX_BLOCK_DIM_X),
        .maxGroupSizeY = attribute(gpu, MAX_BLOCK_DIM_X + 1),
        .maxGroupSizeZ = attribute(gpu, MAX_BLOCK_DIM_X + 2),
        .maxGroupCountX = attribute(gpu, MAX_GRID_DIM_X),
        .maxGroupCountY = attribute(gpu, MAX_GRID_DIM_X + 1),
        .maxGroupCountZ = attribute(gpu, MAX_GRID_DIM_X + 2),
        .maxSharedLocalMemory = attribute(gpu, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .numSubGroupSizes = 1,
        .subGroupSizes = {WARP_SIZE},
    };
    device->modules = (ze_device_module_properties_t){
        .flags = ZE_DEVICE_MODULE_FLAG_FP64 | ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS,
        .maxArgumentsSize = 4096,
        .printfBufferSize = 1 << 20,
    };
    add_queue_group(device, true, COMPUTE_QUEUES, MAX_PATTERN);
    if (attribute(gpu, COOPERATIVE_LAUNCH))
        device->groups[0].flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS;
    add_queue_group(device, false, 1, MAX_PATTERN);
    add_queue_group(device, false, 2, MAX_PATTERN);
    return ZE_RESULT_SUCCESS;
}

ze_result_t backend_start(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return refuse(ZE_RESULT_ERROR_UNINITIALIZED, "NVIDIA's driver is not installed (%s)",
                      dlerror());
    const char *missing = load_cuda(&cu, library);
    if (missing)
        return refuse(ZE_RESULT_ERROR_UNINITIALIZED,
                      "NVIDIA's driver lacks %s: release 550 or later is needed", missing);
    int count, release;
    if (CU(NULL, Init, 0) || CU(NULL, DeviceGetCount, &count)) return ZE_RESULT_ERROR_UNINITIALIZED;
    TRY(CU(NULL, DriverGetVersion, &release)); /* 12040 for CUDA 12.4 */
    the_driver.release = (uint32_t)(release / 1000 << 24 | release % 1000 / 10 << 16);
    the_driver.version = API(14);
    add_extension("AIOZE_driver_cuda");
    add_extension("AIOZE_native_ptx");
    add_extension(GLOBAL_OFFSET_EXTENSION);
    add_extension(IMMEDIATE_APPEND_EXTENSION);
    add_extension(MODULE_PROGRAM_EXTENSION);
    add_extension(PCI_EXTENSION);
    the_driver.device_count = count < MAX_DEVICES ? (uint32_t)count : MAX_DEVICES;
    for (uint32_t i = 0; i < the_driver.device_count; i++) {
        TRY(CU(NULL, DeviceGet, &gpus[i].ordinal, (int)i));
        TRY(describe_device(&the_driver.devices[i], &gpus[i]));
        if (gpus[i].can_register_memory && !has_extension(SYSMEM_EXTENSION))
            add_extension(SYSMEM_EXTENSION);
        if (attribute(&gpus[i], CLUSTER_LAUNCH) && !has_extension("AIOZE_clusters"))
            add_extension("AIOZE_clusters");
    }
    return ZE_RESULT_SUCCESS;
}

struct gpu *gpu_of(ze_device_handle_t device) { return &gpus[device->index]; }

static ze_result_t retain_context(struct gpu *gpu) {
    CUresult result = cu.DevicePrimaryCtxRetain(&gpu->context, gpu->ordinal);
    if (result != CUDA_ERROR_DEVICE_UNAVAILABLE)
        return translate(gpu, result, "cuDevicePrimaryCtxRetain");
    return refuse(ZE_RESULT_ERROR_NOT_AVAILABLE,
                  "CUDA device %d is unavailable: its compute mode lets one process use it and "
                  "another one does, or lets none; see `nvidia-smi --query --display=COMPUTE`",
                  gpu->ordinal);
}

ze_result_t start_gpu(ze_device_handle_t device, struct gpu **out) {
    uint32_t index = device ? device->index : 0;
    for (uint32_t i = 0; !device && i < the_driver.device_count; i++)
        if (gpus[i].started && !gpus[i].lost) index = i;
    struct gpu *gpu = *out = &gpus[index];
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    LOCKED(&mutex);
    if (gpu->started) return ZE_RESULT_SUCCESS;
    if (!gpu->context) TRY(retain_context(gpu));
    ON_GPU(gpu);
    TRY(load_builtins(gpu));
    gpu->started = true;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetStatus(ze_device_handle_t device) {
    ENTER(device, DEVICE);
    if (!gpus[device->index].lost) return ZE_RESULT_SUCCESS;
    return refuse(ZE_RESULT_ERROR_DEVICE_LOST,
                  "a fault has ended this process's CUDA context; restart the process");
}

ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *desc,
                            ze_context_handle_t *out) {
    ENTER(driver, DRIVER);
    STRUCTURE(desc, CONTEXT_DESC);
    POINTER(out);
    ALLOCATED(*out = handle_new(sizeof **out, HANDLE_CONTEXT, NULL));
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextDestroy(ze_context_handle_t context) {
    ENTER(context, CONTEXT);
    CHILDLESS(context);
    handle_delete(context);
    return ZE_RESULT_SUCCESS;
}
