/* Sets a kernel up, and appends its launch. */
#include <stdio.h>
#include <string.h>

#include "api.h"

static uint32_t word(const char *words, size_t index) {
    uint32_t value;
    memcpy(&value, words + 4 * index, sizeof value);
    return value;
}

static inline uint64_t kind_of(ze_kernel_handle_t kernel, const char *grid) {
    uint64_t kind = (uintptr_t)kernel;
    for (int i = 0; i < 6; i++) kind = kind * 31 + word(grid, i);
    return kind;
}

static inline ze_result_t set_up(struct aioze_ring *ring, ze_kernel_handle_t kernel,
                                 const char *layout, const char *grid, const char *values) {
    CALL(zeKernelSetGroupSize, kernel, word(grid, 0), word(grid, 1), word(grid, 2));
    for (uint32_t i = 0; i < word(layout, 1); i++) {
        uint32_t role = word(layout, 2 + 2 * i), size = word(layout, 3 + 2 * i);
        uint64_t number = 0; /* drivers read a value of up to eight bytes as an aligned one */
        if (size <= sizeof number) memcpy(&number, values, size);
        if (role == AIOZE_ARGUMENT_LOCAL) CALL(zeKernelSetArgumentValue, kernel, i, number, NULL);
        else if (role == AIOZE_ARGUMENT_POINTER)
            CALL(zeKernelSetArgumentValue, kernel, i, size, number ? &number : NULL);
        else
            CALL(zeKernelSetArgumentValue, kernel, i, size,
                 size <= sizeof number ? (const void *)&number : values);
        values += size;
    }
    return ZE_RESULT_SUCCESS;
}

size_t layout_size(const char *layout) { return 8 + 8 * (size_t)word(layout, 1); }

size_t values_size(const char *layout) {
    size_t size = 0;
    for (uint32_t i = 0; i < word(layout, 1); i++) size += word(layout, 3 + 2 * i);
    return size;
}

ze_result_t launch_uncounted(struct aioze_ring *ring, ze_kernel_handle_t kernel, const char *layout,
                             const char *grid, const char *values) {
    TRY(set_up(ring, kernel, layout, grid, values));
    ze_group_count_t counts = {word(grid, 3), word(grid, 4), word(grid, 5)};
    struct events events;
    TRY(begin_append(ring, kind_of(kernel, grid), word(layout, 0), &events));
    CALL(zeCommandListAppendLaunchKernel, ring->list, kernel, &counts, events.signal, events.count,
         events.waits);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_launch(struct aioze_ring *ring, ze_kernel_handle_t kernel, const char *layout,
                           const char *grid, const char *values) {
    TRY(launch_uncounted(ring, kernel, layout, grid, values));
    end_append(ring);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_launch_special(struct aioze_ring *ring, ze_kernel_handle_t kernel,
                                   const char *layout, const char *grid, const char *values,
                                   const char *offset, int cooperative) {
    if (offset)
        CALL(zeKernelSetGlobalOffsetExp, kernel, word(offset, 0), word(offset, 1), word(offset, 2));
    if (!cooperative) return aioze_ring_launch(ring, kernel, layout, grid, values);
    TRY(set_up(ring, kernel, layout, grid, values));
    ze_group_count_t counts = {word(grid, 3), word(grid, 4), word(grid, 5)};
    APPEND(kind_of(kernel, grid), word(layout, 0), zeCommandListAppendLaunchCooperativeKernel,
           kernel, &counts);
    return ZE_RESULT_SUCCESS;
}

void aioze_flush_output(void) { fflush(stdout); }
