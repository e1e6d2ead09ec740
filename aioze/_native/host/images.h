/* Copies to and from images. cffi reads this file too.
 *
 * With one of these flags, the phase's `dst` or `src` is the address of an aioze_image_box. That
 * side's offsets count bytes as if the box were packed, and each piece is whole slices, whole rows
 * of one slice, or a part of one row. The flags have the bits of two that are for launches. */
#pragma once

enum { AIOZE_TO_IMAGE = 1024, AIOZE_FROM_IMAGE = 2048 };

struct aioze_image_box {
    ze_image_handle_t image;
    ze_image_region_t region;
    uint32_t pixel_size;
};
