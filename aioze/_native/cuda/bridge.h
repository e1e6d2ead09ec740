/* The CUDA bridge: Level Zero on NVIDIA's driver, which it loads at run time.
 * A list is a stream, an event is a CUDA event, and every context is the device's primary one. */
#pragma once
#include "../common/driver.h"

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

/* X(name after "cu", suffix of the symbol, parameters) */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(Init, "", (unsigned))                                                                        \
    X(GetErrorName, "", (CUresult, const char **))                                                 \
    X(DeviceGetCount, "", (int *))                                                                 \
    X(DeviceGet, "", (int *, int))                                                                 \
    X(DeviceGetName, "", (char *, int, int))                                                       \
    X(DeviceGetUuid, "_v2", (void *, int))                                                         \
    X(DeviceTotalMem, "_v2", (size_t *, int))                                                      \
    X(DeviceGetAttribute, "", (int *, int, int))                                                   \
    X(DevicePrimaryCtxRetain, "", (void **, int))                                                  \
    X(CtxGetCurrent, "", (void **))                                                                \
    X(CtxSetCurrent, "", (void *))                                                                 \
    X(StreamCreate, "", (void **, unsigned))                                                       \
    X(StreamDestroy, "_v2", (void *))                                                              \
    X(StreamQuery, "", (void *))                                                                   \
    X(StreamSynchronize, "", (void *))                                                             \
    X(StreamWaitEvent, "", (void *, void *, unsigned))                                             \
    X(EventCreate, "", (void **, unsigned))                                                        \
    X(EventDestroy, "_v2", (void *))                                                               \
    X(EventRecord, "", (void *, void *))                                                           \
    X(EventQuery, "", (void *))                                                                    \
    X(EventSynchronize, "", (void *))                                                              \
    X(MemAlloc, "_v2", (void **, size_t))                                                          \
    X(MemAllocManaged, "", (void **, size_t, unsigned))                                            \
    X(MemHostAlloc, "", (void **, size_t, unsigned))                                               \
    X(MemFree, "_v2", (void *))                                                                    \
    X(MemFreeHost, "", (void *))                                                                   \
    X(MemcpyAsync, "", (void *, const void *, size_t, void *))                                     \
    X(Memcpy2DAsync, "_v2", (const cuda_copy_2d *, void *))                                        \
    X(MemsetD8Async, "", (void *, unsigned char, size_t, void *))                                  \
    X(MemsetD16Async, "", (void *, unsigned short, size_t, void *))                                \
    X(MemsetD32Async, "", (void *, unsigned, size_t, void *))                                      \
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
    X(LaunchKernel, "",                                                                            \
      (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,       \
       void **, void **))

extern struct cuda {
#define X(name, suffix, parameters) CUresult(*name) parameters;
    CUDA_FUNCTIONS(X)
#undef X
} cu;

/* What the bridge keeps for each device, for the life of the process. */
struct gpu {
    int ordinal;
    void *context, *fill, *copy_region;
    atomic_bool started, lost;
};

/* ---- library.c ---- */

/* Makes the GPU's context current, and says which to restore. Another library in this thread may
 * have chosen a different GPU. */
void *enter_gpu(const struct gpu *gpu);
void leave_gpu(void **previous);
#define ON(gpu) __attribute__((cleanup(leave_gpu))) void *previous_ = enter_gpu(gpu)

ze_result_t translate(struct gpu *gpu, CUresult result, const char *call);
#define CU(gpu, name, ...) translate(gpu, cu.name(__VA_ARGS__), "cu" #name)

/* Starts the device on first use. A null device stands for any that has been started. */
ze_result_t start_gpu(ze_device_handle_t device, struct gpu **out);

/* ---- builtins.c ---- */

ze_result_t load_builtins(struct gpu *gpu);
ze_result_t fill(struct gpu *gpu, void *stream, void *dst, const void *pattern, size_t pattern_size,
                 size_t size);
ze_result_t copy_region(struct gpu *gpu, void *stream, const struct pitched *dst,
                        const struct pitched *src, const ze_copy_region_t *extent);

/* ---- events.c ---- */

enum event_state { EVENT_RESET, EVENT_RECORDED, EVENT_SIGNALLED };

struct _ze_event_handle_t {
    struct event event;
    struct gpu *gpu;
    void *cuda, *stream;
    _Atomic enum event_state state;
};

/* Repeats `query` until it stops answering "not ready", or the timeout ends. */
ze_result_t poll_for(struct gpu *gpu, CUresult (*query)(void *), void *subject, uint64_t timeout);

/* ---- programs.c ---- */

struct _ze_kernel_handle_t {
    struct kernel kernel;
    struct gpu *gpu;
    void *function;
};

ze_result_t launch(ze_kernel_handle_t kernel, const ze_group_count_t *groups, void *stream);
