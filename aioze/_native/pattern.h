#pragma once
#include <string.h>

/* Fills `size` bytes, a multiple of `period`, by copying what is already written. The copied run
 * stops growing while it still fits the cache. */
static inline void repeat_pattern(char *dst, size_t size, const char *pattern, size_t period) {
    if (period == 1) {
        memset(dst, *pattern, size);
        return;
    }
    memcpy(dst, pattern, period);
    for (size_t done = period, run = period; done < size;) {
        size_t step = run < size - done ? run : size - done;
        memcpy(dst + done, dst, step);
        done += step;
        if (run < 16384) run = done;
    }
}
