/* Sets a kernel up, and appends its launch. */
#include <string.h>

#include "api.h"

static uint32_t word(const char *words, size_t index) {
    uint32_t value;
    memcpy(&value, words + 4 * index, sizeof value);
    return value;
}

uint32_t aioze_ring_launch(struct aioze_ring *ring, ze_kernel_handle_t kernel, const char *layout,
                           const char *grid, const char *values) {
    uint64_t kind = (uintptr_t)kernel;
    for (int i = 0; i < 6; i++) kind = kind * 31 + word(grid, i);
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
    ze_group_count_t counts = {word(grid, 3), word(grid, 4), word(grid, 5)};
    APPEND(kind, word(layout, 0), zeCommandListAppendLaunchKernel, kernel, &counts);
    return ZE_RESULT_SUCCESS;
}
