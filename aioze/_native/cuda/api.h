/* The part of NVIDIA's driver API that aioze uses, declared here so that building needs no CUDA
 * toolkit. The functions are looked up at run time.
 *
 * All result codes and structures are here, and so are the other constants that several files need.
 * A constant that only one file needs stands at the top of that file. */
#pragma once
#include <dlfcn.h>
#include <stddef.h>

typedef int CUresult;

enum {
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_INITIALIZED = 3,
    CUDA_ERROR_DEINITIALIZED = 4,
    CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
    CUDA_ERROR_ECC_UNCORRECTABLE = 214,
    CUDA_ERROR_NVLINK_UNCORRECTABLE = 220,
    CUDA_ERROR_CONTAINED = 226,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_ILLEGAL_ADDRESS = 700,
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701,
    CUDA_ERROR_LAUNCH_TIMEOUT = 702,
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
    CUDA_ERROR_CONTEXT_IS_DESTROYED = 709,
    CUDA_ERROR_ASSERT = 710,
    CUDA_ERROR_TOO_MANY_PEERS = 711,
    CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
    CUDA_ERROR_HARDWARE_STACK_ERROR = 714, /* the first of a kernel's faults, which end at 719 */
    CUDA_ERROR_LAUNCH_FAILED = 719,
    CUDA_ERROR_TENSOR_MEMORY_LEAK = 721,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CUDA_ERROR_MPS_CLIENT_TERMINATED = 810,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906,
    CUDA_ERROR_CAPTURED_EVENT = 907,
    CUDA_ERROR_EXTERNAL_DEVICE = 911,
};

enum { CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_ARRAY, CU_MEMORYTYPE_UNIFIED };
enum { CU_MEM_LOCATION_TYPE_DEVICE = 1, CU_MEM_LOCATION_TYPE_HOST, CU_MEM_LOCATION_TYPE_HOST_NUMA };
enum { CU_MEM_ALLOCATION_TYPE_PINNED = 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3 };
enum { CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DISABLE_TIMING = 2 };
enum { CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1, CU_STREAM_CAPTURE_MODE_RELAXED = 2 };

/* One side of a CUDA_MEMCPY2D. */
typedef struct {
    size_t x, y;
    int memory_type;
    const void *host, *address, *array;
    size_t pitch;
} cuda_plane;

typedef struct {
    cuda_plane src, dst;
    size_t width, height;
} cuda_copy_2d; /* CUDA_MEMCPY2D */

/* One side of a CUDA_MEMCPY3D. */
typedef struct {
    size_t x_bytes, y, z, level;
    int memory_type;
    const void *host, *address, *array, *reserved;
    size_t pitch, height;
} cuda_volume;

typedef struct {
    cuda_volume src, dst;
    size_t width_bytes, height, depth;
} cuda_copy_3d; /* CUDA_MEMCPY3D */

typedef struct {
    size_t width, height, depth;
    unsigned format, channels, flags;
} cuda_array_desc; /* CUDA_ARRAY3D_DESCRIPTOR */

typedef struct {
    int type;
    union {
        void *array;
        int reserved[32];
    };
    unsigned flags;
} cuda_resource; /* CUDA_RESOURCE_DESC */

typedef struct {
    int address_modes[3], filter;
    unsigned flags, max_anisotropy;
    int mipmap_filter;
    float mipmap_levels[3], border[4];
    int reserved[12];
} cuda_texture_desc; /* CUDA_TEXTURE_DESC */

typedef struct {
    int type, id;
} cuda_location; /* CUmemLocation */

typedef struct {
    int type, handle_types;
    cuda_location location;
    void *unused[2];
} cuda_allocation; /* CUmemAllocationProp */

typedef struct {
    cuda_location location;
    int flags;
} cuda_access; /* CUmemAccessDesc */

typedef struct {
    int type;
    union {
        int fd;
        void *unused[2];
    } handle;
    unsigned long long size;
    unsigned flags, reserved[16];
} cuda_external_memory; /* CUDA_EXTERNAL_MEMORY_HANDLE_DESC */

typedef struct {
    unsigned long long offset, size;
    unsigned flags, reserved[16];
} cuda_external_range; /* CUDA_EXTERNAL_MEMORY_BUFFER_DESC */

typedef struct {
    int id;
    _Alignas(8) unsigned value[16];
} cuda_launch_attribute; /* CUlaunchAttribute */

typedef struct {
    unsigned groups[3], group[3], shared;
    void *stream;
    cuda_launch_attribute *attributes;
    unsigned attribute_count;
} cuda_launch; /* CUlaunchConfig */

/* X(name after "cu", suffix of the symbol, parameters) */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(Init, "", (unsigned))                                                                        \
    X(GetErrorName, "", (CUresult, const char **))                                                 \
    X(DriverGetVersion, "", (int *))                                                               \
    X(DeviceGetCount, "", (int *))                                                                 \
    X(DeviceGet, "", (int *, int))                                                                 \
    X(DeviceGetName, "", (char *, int, int))                                                       \
    X(DeviceGetUuid, "_v2", (void *, int))                                                         \
    X(DeviceTotalMem, "_v2", (size_t *, int))                                                      \
    X(DeviceGetAttribute, "", (int *, int, int))                                                   \
    X(DevicePrimaryCtxRetain, "", (void **, int))                                                  \
    X(DeviceCanAccessPeer, "", (int *, int, int))                                                  \
    X(CtxEnablePeerAccess, "", (void *, unsigned))                                                 \
    X(CtxGetCurrent, "", (void **))                                                                \
    X(CtxSetCurrent, "", (void *))                                                                 \
    X(CtxGetLimit, "", (size_t *, int))                                                            \
    X(CtxSetLimit, "", (int, size_t))                                                              \
    X(ThreadExchangeStreamCaptureMode, "", (int *))                                                \
    X(CtxGetStreamPriorityRange, "", (int *, int *))                                               \
    X(StreamCreateWithPriority, "", (void **, unsigned, int))                                      \
    X(StreamCreate, "", (void **, unsigned))                                                       \
    X(StreamDestroy, "_v2", (void *))                                                              \
    X(StreamQuery, "", (void *))                                                                   \
    X(StreamSynchronize, "", (void *))                                                             \
    X(StreamWaitEvent, "", (void *, void *, unsigned))                                             \
    X(StreamBeginCapture, "_v2", (void *, int))                                                    \
    X(StreamIsCapturing, "", (void *, int *))                                                      \
    X(StreamEndCapture, "", (void *, void **))                                                     \
    X(GraphInstantiateWithFlags, "", (void **, void *, unsigned long long))                        \
    X(GraphUpload, "", (void *, void *))                                                           \
    X(GraphLaunch, "", (void *, void *))                                                           \
    X(GraphDestroy, "", (void *))                                                                  \
    X(GraphExecDestroy, "", (void *))                                                              \
    X(EventCreate, "", (void **, unsigned))                                                        \
    X(EventDestroy, "_v2", (void *))                                                               \
    X(EventRecord, "", (void *, void *))                                                           \
    X(EventQuery, "", (void *))                                                                    \
    X(EventSynchronize, "", (void *))                                                              \
    X(EventElapsedTime, "", (float *, void *, void *))                                             \
    X(MemAlloc, "_v2", (void **, size_t))                                                          \
    X(MemAllocManaged, "", (void **, size_t, unsigned))                                            \
    X(MemHostAlloc, "", (void **, size_t, unsigned))                                               \
    X(MemFree, "_v2", (void *))                                                                    \
    X(MemFreeHost, "", (void *))                                                                   \
    X(MemHostRegister, "_v2", (void *, size_t, unsigned))                                          \
    X(MemHostUnregister, "", (void *))                                                             \
    X(MemPrefetchAsync, "_v2", (const void *, size_t, cuda_location, unsigned, void *))            \
    X(MemAdvise, "_v2", (const void *, size_t, int, cuda_location))                                \
    X(MemAddressReserve, "", (void **, size_t, size_t, void *, unsigned long long))                \
    X(MemAddressFree, "", (void *, size_t))                                                        \
    X(MemCreate, "", (void **, size_t, const cuda_allocation *, unsigned long long))               \
    X(MemRelease, "", (void *))                                                                    \
    X(MemMap, "", (void *, size_t, size_t, void *, unsigned long long))                            \
    X(MemUnmap, "", (void *, size_t))                                                              \
    X(MemSetAccess, "", (void *, size_t, const cuda_access *, size_t))                             \
    X(MemGetAllocationGranularity, "", (size_t *, const cuda_allocation *, int))                   \
    X(MemExportToShareableHandle, "", (void *, void *, int, unsigned long long))                   \
    X(MemImportFromShareableHandle, "", (void **, void *, int))                                    \
    X(MemGetAllocationPropertiesFromHandle, "", (cuda_allocation *, void *))                       \
    X(ImportExternalMemory, "", (void **, const cuda_external_memory *))                           \
    X(ExternalMemoryGetMappedBuffer, "", (void **, void *, const cuda_external_range *))           \
    X(DestroyExternalMemory, "", (void *))                                                         \
    X(PointerGetAttributes, "", (unsigned, int *, void **, unsigned long long))                    \
    X(MemcpyAsync, "", (void *, const void *, size_t, void *))                                     \
    X(Memcpy2DAsync, "_v2", (const cuda_copy_2d *, void *))                                        \
    X(MemsetD8Async, "", (void *, unsigned char, size_t, void *))                                  \
    X(MemsetD16Async, "", (void *, unsigned short, size_t, void *))                                \
    X(MemsetD32Async, "", (void *, unsigned, size_t, void *))                                      \
    X(Memcpy3DAsync, "_v2", (const cuda_copy_3d *, void *))                                        \
    X(Array3DCreate, "_v2", (void **, const cuda_array_desc *))                                    \
    X(ArrayDestroy, "", (void *))                                                                  \
    X(TexObjectCreate, "",                                                                         \
      (unsigned long long *, const cuda_resource *, const cuda_texture_desc *, const void *))      \
    X(TexObjectDestroy, "", (unsigned long long))                                                  \
    X(SurfObjectCreate, "", (unsigned long long *, const cuda_resource *))                         \
    X(SurfObjectDestroy, "", (unsigned long long))                                                 \
    X(LinkCreate, "_v2", (unsigned, int *, void **, void **))                                      \
    X(LinkAddData, "_v2", (void *, int, void *, size_t, const char *, unsigned, int *, void **))   \
    X(LinkComplete, "", (void *, void **, size_t *))                                               \
    X(LinkDestroy, "", (void *))                                                                   \
    X(ModuleLoadDataEx, "", (void **, const void *, unsigned, int *, void **))                     \
    X(ModuleUnload, "", (void *))                                                                  \
    X(ModuleGetFunction, "", (void **, void *, const char *))                                      \
    X(ModuleGetFunctionCount, "", (unsigned *, void *))                                            \
    X(ModuleEnumerateFunctions, "", (void **, unsigned, void *))                                   \
    X(FuncGetName, "", (const char **, void *))                                                    \
    X(FuncLoad, "", (void *))                                                                      \
    X(FuncGetParamInfo, "", (void *, size_t, size_t *, size_t *))                                  \
    X(FuncGetAttribute, "", (int *, int, void *))                                                  \
    X(FuncSetAttribute, "", (void *, int, int))                                                    \
    X(FuncSetCacheConfig, "", (void *, int))                                                       \
    X(ModuleGetGlobal, "_v2", (void **, size_t *, void *, const char *))                           \
    X(OccupancyMaxActiveBlocksPerMultiprocessor, "", (int *, void *, int, size_t))                 \
    X(OccupancyMaxPotentialClusterSize, "", (int *, void *, const cuda_launch *))                  \
    X(LaunchKernelEx, "", (const cuda_launch *, void *, void **, void **))                         \
    X(LaunchCooperativeKernel, "",                                                                 \
      (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,       \
       void **))                                                                                   \
    X(LaunchKernel, "",                                                                            \
      (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,       \
       void **, void **))

struct cuda {
#define X(name, suffix, parameters) CUresult(*name) parameters;
    CUDA_FUNCTIONS(X)
#undef X
};

/* Looks up every function in the library. Returns the name of one that it lacks, or null. */
static inline const char *load_cuda(struct cuda *cu, void *library) {
#define X(name, suffix, parameters)                                                                \
    if (!(cu->name = dlsym(library, "cu" #name suffix))) return "cu" #name;
    CUDA_FUNCTIONS(X)
#undef X
    return NULL;
}
