/* One host copy, of any layout. host.h describes the plan. */
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "../pattern.h"
#include "api.h"

struct dimension {
    int64_t extent, dst_stride, src_stride;
};

/* Some bytes of each item. `swapped` is the width of the numbers whose bytes are reversed. */
struct part {
    int64_t offset, length, swapped;
};

struct plan {
    int64_t item_size, dimension_count, part_count, uncached;
    struct dimension dimensions[];
};

enum { MAX_DIMENSIONS = 65 };

static void copy_part(char *dst, const char *src, const struct part *part) {
    dst += part->offset;
    src += part->offset;
    int64_t width = part->swapped;
    if (width < 2) memcpy(dst, src, (size_t)part->length);
    else
        for (int64_t at = 0; at < part->length; at += width)
            for (int64_t i = 0; i < width; i++) dst[at + i] = src[at + width - 1 - i];
}

/* An ordinary store first reads its cache line, which doubles the traffic to a destination that is
 * far larger than the cache. memcpy avoids that too, but only for runs longer than a chunk. */
void copy_uncached(char *dst, const char *src, size_t size) {
    size_t at = 0;
#ifdef __SSE2__
    if (size >= 4096) {
        memcpy(dst, src, at = -(uintptr_t)dst % 64);
        for (; at + 64 <= size; at += 64)
#pragma GCC unroll 4
            for (size_t i = at; i < at + 64; i += 16)
                _mm_stream_si128((__m128i *)(dst + i), _mm_loadu_si128((const __m128i *)(src + i)));
        _mm_sfence();
    }
#endif
    memcpy(dst + at, src + at, size - at);
}

#define EACH_ITEM for (int64_t i = 0; i < count; i++, dst += dst_stride, src += src_stride)

static void copy_row(const struct plan *plan, char *dst, const char *src, int64_t count) {
    const struct dimension *row = &plan->dimensions[plan->dimension_count - 1];
    const struct part *parts = (const struct part *)(row + 1);
    int64_t size = plan->item_size, dst_stride = row->dst_stride, src_stride = row->src_stride;
    if (plan->part_count) {
        EACH_ITEM for (int64_t p = 0; p < plan->part_count; p++) copy_part(dst, src, &parts[p]);
    } else if (dst_stride == size && src_stride == size) {
        if (plan->uncached) copy_uncached(dst, src, (size_t)(count * size));
        else memcpy(dst, src, (size_t)(count * size));
    } else if (dst_stride == size && src_stride == 0) {
        repeat_pattern(dst, (size_t)(count * size), src, (size_t)size);
    } else {
        /* A constant size turns memcpy into one move. */
        switch (size) {
        case 1: EACH_ITEM *dst = *src; break;
        case 2: EACH_ITEM memcpy(dst, src, 2); break;
        case 4: EACH_ITEM memcpy(dst, src, 4); break;
        case 8: EACH_ITEM memcpy(dst, src, 8); break;
        default: EACH_ITEM memcpy(dst, src, (size_t)size);
        }
    }
}

void aioze_copy(const char *words, uintptr_t dst, uintptr_t src, uint64_t first, uint64_t count) {
    const struct plan *plan = (const struct plan *)words;
    const struct dimension *dimensions = plan->dimensions;
    int64_t last = plan->dimension_count - 1, index[MAX_DIMENSIONS];
    for (int64_t d = last, rest = (int64_t)first; d >= 0; rest /= dimensions[d--].extent) {
        index[d] = rest % dimensions[d].extent;
        dst += (uintptr_t)(index[d] * dimensions[d].dst_stride);
        src += (uintptr_t)(index[d] * dimensions[d].src_stride);
    }
    for (int64_t left = (int64_t)count; left;) {
        int64_t step = dimensions[last].extent - index[last];
        if (step > left) step = left;
        copy_row(plan, (char *)dst, (const char *)src, step);
        left -= step;
        /* Move on like an odometer: a dimension that wraps carries one into the next. */
        for (int64_t d = last; d >= 0; d--, step = 1) {
            bool wraps = index[d] + step == dimensions[d].extent;
            if (wraps) step = -index[d];
            index[d] += step;
            dst += (uintptr_t)(step * dimensions[d].dst_stride);
            src += (uintptr_t)(step * dimensions[d].src_stride);
            if (!wraps) break;
        }
    }
}

void aioze_memcpy(uintptr_t dst, uintptr_t src, size_t size) {
    memcpy((void *)dst, (const void *)src, size);
}
