/* Reads a step's program: cuts a phase into pieces, and makes the calls for one piece. */
#include <string.h>

#include "state.h"

struct axis {
    int64_t extent, dst_stride, src_stride;
};

static const struct aioze_tiling *tiling_of(const struct aioze_phase *phase) {
    return phase->flags & AIOZE_TILED ? (const struct aioze_tiling *)(phase + 1) : NULL;
}

static const struct axis *axes_of(const struct aioze_tiling *tiling) {
    return (const struct axis *)(tiling + 1);
}

const char *tail_of(const struct aioze_phase *phase) {
    const struct aioze_tiling *tiling = tiling_of(phase);
    return tiling ? (const char *)(axes_of(tiling) + tiling->axis_count) : (const char *)(phase + 1);
}

const struct aioze_phase *next_phase(const struct aioze_phase *phase) {
    return phase->next ? (const struct aioze_phase *)((const char *)phase + phase->next) : NULL;
}

/* The size of a whole piece in the dimension that is cut. */
static uint64_t cut_size(const struct aioze_phase *phase, const struct aioze_tiling *tiling) {
    return tiling->cut == 0 ? phase->width : tiling->cut == 1 ? tiling->height : tiling->depth;
}

static uint64_t count_cuts(const struct aioze_phase *phase, const struct aioze_tiling *tiling) {
    return (tiling->extent - 1) / cut_size(phase, tiling) + 1;
}

uint64_t count_pieces(const struct aioze_phase *phase) {
    const struct aioze_tiling *tiling = tiling_of(phase);
    if (!tiling) return 1;
    uint64_t count = count_cuts(phase, tiling);
    for (uint64_t i = 0; i < tiling->axis_count; i++) count *= (uint64_t)axes_of(tiling)[i].extent;
    return count;
}

struct box box_of(const struct aioze_phase *phase, uint64_t index) {
    const struct aioze_tiling *tiling = tiling_of(phase);
    if (!tiling) return (struct box){0, 0, phase->width, 1, 1};
    uint64_t cuts = count_cuts(phase, tiling), size = cut_size(phase, tiling);
    uint64_t at = index % cuts * size;
    if (size > tiling->extent - at) size = tiling->extent - at;
    struct box box = {at, at, size, 1, 1};
    if (tiling->cut == 1)
        box = (struct box){at * tiling->dst_pitch, at * tiling->src_pitch, phase->width, size, 1};
    if (tiling->cut == 2)
        box = (struct box){at * tiling->dst_slice, at * tiling->src_slice, phase->width,
                           tiling->height, size};
    index /= cuts;
    for (uint64_t i = tiling->axis_count; i--;) {
        const struct axis *axis = &axes_of(tiling)[i];
        box.dst += index % (uint64_t)axis->extent * (uint64_t)axis->dst_stride;
        box.src += index % (uint64_t)axis->extent * (uint64_t)axis->src_stride;
        index /= (uint64_t)axis->extent;
    }
    return box;
}

void copy_on_host(const struct piece *piece) {
    const struct aioze_phase *phase = piece->phase;
    bool packs = phase->kind == AIOZE_DO_UPLOAD || phase->kind == AIOZE_DO_SMALL_UPLOAD;
    uint64_t offset = packs ? piece->box.src : piece->box.dst, size = bytes_of(&piece->box);
    uintptr_t dst = phase->dst, src = phase->src;
    /* The pinned side is given as the address where the packed whole would begin. */
    if (phase->kind != AIOZE_DO_HOST_COPY) *(packs ? &dst : &src) = piece->pinned - offset;
    if (phase->flags & AIOZE_PLANNED) {
        uint64_t item_size = *(const uint64_t *)tail_of(phase);
        aioze_copy(tail_of(phase), dst, src, offset / item_size, size / item_size);
    } else if (phase->flags & AIOZE_UNCACHED) {
        copy_uncached((char *)(dst + offset), (const char *)(src + offset), size);
    } else {
        aioze_memcpy(dst + offset, src + offset, size);
    }
}

static ze_result_t append_copy(struct aioze_ring *ring, const struct piece *piece, void *dst,
                               const void *src) {
    const struct box *box = &piece->box;
    if (piece->phase->flags & (AIOZE_TO_IMAGE | AIOZE_FROM_IMAGE))
        return append_image_copy(ring, piece, dst, src);
    if (box->height == 1 && box->depth == 1) {
        APPEND(zeCommandListAppendMemoryCopy, dst, src, box->width);
        return ZE_RESULT_SUCCESS;
    }
    const struct aioze_tiling *tiling = tiling_of(piece->phase);
    ze_copy_region_t region = {.width = (uint32_t)box->width,
                               .height = (uint32_t)box->height,
                               .depth = box->depth > 1 ? (uint32_t)box->depth : 0};
    APPEND(zeCommandListAppendMemoryCopyRegion, dst, &region, (uint32_t)tiling->dst_pitch,
           (uint32_t)tiling->dst_slice, src, &region, (uint32_t)tiling->src_pitch,
           (uint32_t)tiling->src_slice);
    return ZE_RESULT_SUCCESS;
}

ze_result_t append_piece(struct aioze_ring *ring, const struct piece *piece) {
    const struct aioze_phase *phase = piece->phase;
    void *dst = (void *)(uintptr_t)(phase->dst + piece->box.dst);
    void *src = (void *)(uintptr_t)(phase->src + piece->box.src);
    size_t size = piece->box.width;
    switch (phase->kind) {
    case AIOZE_DO_LAUNCH: return append_launch(ring, phase);
    case AIOZE_DO_EXECUTE: return append_list(ring, dst);
    case AIOZE_DO_COPY: return append_copy(ring, piece, dst, src);
    case AIOZE_DO_SMALL_UPLOAD: copy_on_host(piece); /* fall through */
    case AIOZE_DO_UPLOAD: return append_copy(ring, piece, dst, (void *)piece->pinned);
    case AIOZE_DO_SMALL_DOWNLOAD:
    case AIOZE_DO_DOWNLOAD: return append_copy(ring, piece, (void *)piece->pinned, src);
    case AIOZE_DO_PULL:
        APPEND(zeCommandListAppendMemoryCopyFromContext, dst,
               ((const struct aioze_device *)(uintptr_t)phase->other)->context, src, size);
        return ZE_RESULT_SUCCESS;
    case AIOZE_DO_FILL:
        APPEND(zeCommandListAppendMemoryFill, dst, tail_of(phase), phase->other, size);
        return ZE_RESULT_SUCCESS;
    }
    /* A hint takes no events, so a barrier follows it. */
    open_batch(ring);
    if (phase->kind == AIOZE_DO_PREFETCH)
        CALL(zeCommandListAppendMemoryPrefetch, ring->list, dst, size);
    else
        CALL(zeCommandListAppendMemAdvise, ring->list, ring->device, dst, size,
             (ze_memory_advice_t)phase->other);
    return append_barrier(ring);
}

uint32_t aioze_encode(struct aioze_ring *ring, const char *program) {
    const struct aioze_phase *phase = (const struct aioze_phase *)program;
    return append_piece(ring, &(struct piece){.phase = phase, .box = box_of(phase, 0)});
}
