/* external.c: device and pinned memory that a file descriptor stands for. The GPU's context is
 * current in each of these calls. */
#pragma once
#include "bridge.h"

struct external {
    void *base;     /* null if the allocation is not external */
    size_t mapped;  /* the length of the mapping, for memory of CUDA's own */
    void *foreign;  /* CUDA's handle, for memory of another API */
    int descriptor; /* what was exported, or else -1 */
};

ze_result_t create_external(struct gpu *gpu, enum memory_kind kind, size_t size, size_t alignment,
                            struct external *out);
/* The descriptor stays the caller's. */
ze_result_t open_external(struct gpu *gpu, enum memory_kind kind, int descriptor, size_t size,
                          struct external *out);
ze_result_t close_external(struct gpu *gpu, const struct external *external);

/* memory.c: the host's memory that is nearest to the GPU. */
cuda_location host_beside(const struct gpu *gpu);
