/* external.c: device and pinned memory that a file descriptor stands for. These functions need the
 * GPU's context to be current. */
#pragma once
#include "bridge.h"

/* The part of an allocation that only exported or imported memory has. */
struct external {
    void *base;     /* null if the allocation is not external */
    size_t mapped;  /* the length of the mapping, for memory of CUDA's own */
    void *foreign;  /* CUDA's handle, for memory of another API */
    int descriptor; /* what was exported, or else -1 */
};

/* Allocates memory, and exports a descriptor for it. */
ze_result_t create_external(struct gpu *gpu, enum memory_kind kind, size_t size, size_t alignment,
                            struct external *out);
/* Maps the memory behind a descriptor, which stays the caller's. */
ze_result_t open_external(struct gpu *gpu, enum memory_kind kind, int descriptor, size_t size,
                          struct external *out);
ze_result_t close_external(struct gpu *gpu, const struct external *external);

/* ---- memory.c ---- */

enum { GRANULE = 2 << 20 }; /* the unit in which CUDA's calls for virtual memory map it */

/* Returns the NUMA node of the host that is nearest to the GPU. */
cuda_location nearest_host_location(const struct gpu *gpu);
/* Lets the host, at `host`, and every GPU read and write a mapping of the host's memory. */
CUresult grant_access_to_all(void *base, size_t size, cuda_location host);
