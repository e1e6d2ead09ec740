/* The CUDA bridge: Level Zero on NVIDIA's driver, which it loads at run time.
 * A list is a stream, an event is a CUDA event, and every context is the device's primary one. */
#pragma once
#include "../common/driver.h"
#include "api.h"

extern struct cuda cu;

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
