/* Appends one piece of a copy to or from an image. */
#include "state.h"

static const struct aioze_image_box *box_at(uint64_t address) {
    return (const struct aioze_image_box *)(uintptr_t)address;
}

/* The pixels that hold `size` bytes from `offset` on, if the box were packed. */
static ze_image_region_t part_of(const struct aioze_image_box *box, uint64_t offset,
                                 uint64_t size) {
    ze_image_region_t part = box->region;
    uint64_t first = offset / box->pixel_size, count = size / box->pixel_size;
    uint64_t row = part.width, slice = row * part.height;
    part.originX += (uint32_t)(first % row);
    part.originY += (uint32_t)(first % slice / row);
    part.originZ += (uint32_t)(first / slice);
    if (count < row) part.width = (uint32_t)count;
    if (count < slice) part.height = count < row ? 1 : (uint32_t)(count / row);
    part.depth = count < slice ? 1 : (uint32_t)(count / slice);
    return part;
}

ze_result_t append_image_copy(struct aioze_ring *ring, const struct piece *piece, void *dst,
                              const void *src) {
    const struct aioze_phase *phase = piece->phase;
    const struct aioze_image_box *to = NULL, *from = NULL;
    if (phase->flags & AIOZE_TO_IMAGE) to = box_at(phase->dst);
    if (phase->flags & AIOZE_FROM_IMAGE) from = box_at(phase->src);
    ze_image_region_t dst_part, src_part;
    if (to) dst_part = part_of(to, piece->box.dst, bytes_of(&piece->box));
    if (from) src_part = part_of(from, piece->box.src, bytes_of(&piece->box));
    if (to && from)
        APPEND(zeCommandListAppendImageCopyRegion, to->image, from->image, &dst_part, &src_part);
    else if (to) APPEND(zeCommandListAppendImageCopyFromMemory, to->image, src, &dst_part);
    else APPEND(zeCommandListAppendImageCopyToMemory, dst, from->image, &src_part);
    return ZE_RESULT_SUCCESS;
}
