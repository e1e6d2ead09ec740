/* The host's fill, for the dispatcher and the CPU driver. */
#pragma once
#include <string.h>

enum { CACHED_STRETCH = 16 << 10 };

/* Fills `size` bytes, a multiple of `period`, by copying what is already written. The stretch that
 * is copied doubles each time, but stops growing while it still fits the cache. */
static inline void repeat_pattern(char *dst, size_t size, const char *pattern, size_t period) {
    if (period == 1) {
        memset(dst, *pattern, size);
        return;
    }
    memcpy(dst, pattern, period);
    for (size_t done = period, stretch = period; done < size;) {
        size_t length = stretch < size - done ? stretch : size - done;
        memcpy(dst + done, dst, length);
        done += length;
        if (stretch < CACHED_STRETCH) stretch = done;
    }
}
