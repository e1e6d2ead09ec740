/* The part of NVIDIA's driver API that aioze calls. It is looked up at run time. */
#pragma once
#include <dlfcn.h>
#include <stddef.h>

typedef int CUresult;

typedef struct {
    size_t x, y;
    int memory_type;
    const void *host, *address, *array;
    size_t pitch;
} cuda_plane;

typedef struct {
    cuda_plane src, dst;
    size_t width, height;
} cuda_copy_2d;

enum { CUDA_PINNED = 1, CUDA_ON_DEVICE = 1, CUDA_READ_WRITE = 3, CUDA_GRANULE = 2 << 20 };

typedef struct {
    int type, id;
} cuda_location;

typedef struct {
    int type, handle_types;
    cuda_location location;
    void *unused[2];
} cuda_allocation;

typedef struct {
    cuda_location location;
    int flags;
} cuda_access;

typedef struct {
    int type;
    union {
        int fd;
        void *unused[2];
    } handle;
    unsigned long long size;
    unsigned flags, reserved[16];
} cuda_external_memory;

typedef struct {
    unsigned long long offset, size;
    unsigned flags, reserved[16];
} cuda_external_range;

typedef struct {
    int id;
    _Alignas(8) unsigned value[16];
} cuda_launch_attribute;

typedef struct {
    unsigned groups[3], group[3], shared;
    void *stream;
    cuda_launch_attribute *attributes;
    unsigned attribute_count;
} cuda_launch;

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
    X(Memcpy3DAsync, "_v2", (const void *, void *))                                                \
    X(Array3DCreate, "_v2", (void **, const void *))                                               \
    X(ArrayDestroy, "", (void *))                                                                  \
    X(TexObjectCreate, "", (unsigned long long *, const void *, const void *, const void *))       \
    X(TexObjectDestroy, "", (unsigned long long))                                                  \
    X(SurfObjectCreate, "", (unsigned long long *, const void *))                                  \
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

/* Returns the name of a function that the library lacks, or null. */
static inline const char *load_cuda(struct cuda *cu, void *library) {
#define X(name, suffix, parameters)                                                                \
    if (!(cu->name = dlsym(library, "cu" #name suffix))) return "cu" #name;
    CUDA_FUNCTIONS(X)
#undef X
    return NULL;
}
