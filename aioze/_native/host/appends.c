/* Copies, fills and hints. Each is one call from Python, however many it makes to the driver. */
#include <string.h>

#include "api.h"

uint32_t aioze_ring_copy(struct aioze_ring *ring, uintptr_t dst, uintptr_t src, size_t size) {
    APPEND(size, false, zeCommandListAppendMemoryCopy, (void *)dst, (void *)src, size);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_copy_from(struct aioze_ring *ring, uintptr_t dst, ze_context_handle_t context,
                              uintptr_t src, size_t size) {
    APPEND(size, false, zeCommandListAppendMemoryCopyFromContext, (void *)dst, context, (void *)src,
           size);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_upload(struct aioze_ring *ring, uintptr_t dst, uintptr_t staging, uintptr_t src,
                           size_t size) {
    memcpy((void *)staging, (void *)src, size);
    return aioze_ring_copy(ring, dst, staging, size);
}

uint32_t aioze_ring_copy_region(struct aioze_ring *ring, uintptr_t dst, uintptr_t src,
                                uint32_t width, uint32_t height, uint32_t depth, uint32_t dst_pitch,
                                uint32_t src_pitch, uint32_t dst_slice, uint32_t src_slice) {
    uint64_t kind = (uint64_t)width * height * depth + 1;
    ze_copy_region_t region = {.width = width, .height = height, .depth = depth > 1 ? depth : 0};
    APPEND(kind, false, zeCommandListAppendMemoryCopyRegion, (void *)dst, &region, dst_pitch, dst_slice,
           (void *)src, &region, src_pitch, src_slice);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_fill(struct aioze_ring *ring, uintptr_t dst, const char *pattern,
                         size_t pattern_size, size_t size) {
    APPEND(~size, false, zeCommandListAppendMemoryFill, (void *)dst, pattern, pattern_size, size);
    return ZE_RESULT_SUCCESS;
}

/* A hint takes no events, so a barrier follows it. */
uint32_t aioze_ring_prefetch(struct aioze_ring *ring, uintptr_t address, size_t size) {
    open_batch(ring);
    CALL(zeCommandListAppendMemoryPrefetch, ring->list, (void *)address, size);
    return append_barrier(ring);
}

uint32_t aioze_ring_advise(struct aioze_ring *ring, uintptr_t address, size_t size,
                           ze_memory_advice_t advice) {
    open_batch(ring);
    CALL(zeCommandListAppendMemAdvise, ring->list, ring->device, (void *)address, size, advice);
    return append_barrier(ring);
}
