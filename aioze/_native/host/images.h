/* Copies to and from images. cffi reads this file too.
 *
 * The offsets on an image's side of a phase count bytes as if the box were packed. Each piece is
 * whole slices, whole rows of one slice, or a part of one row. */
#pragma once

struct aioze_image_box {
    ze_image_handle_t image;
    ze_image_region_t region;
    uint32_t pixel_size;
};
