/* images.c: what both drivers do with images and samplers. */
#pragma once
#include "driver.h"

/* The first member of a driver's image. */
struct image {
    struct handle handle;
    ze_context_handle_t context;
    ze_device_handle_t device;
    ze_image_format_type_t type;
    uint32_t dimensions, size[3];
    uint32_t channels, channel_size;
    bool is_writable; /* by kernels */
};

struct _ze_sampler_handle_t {
    struct handle handle;
    ze_sampler_desc_t desc;
};

/* Tells the longest side of an image with one, two and three dimensions. All three are zero if the
 * device has no images. */
void backend_image_limits(ze_device_handle_t device, uint32_t out[3]);

static inline size_t pixel_size(const struct image *image) {
    return image->channels * image->channel_size;
}

/* Checks the descriptor, apart from its extensions, and fills in all of `out` but its handle. */
ze_result_t describe_image(ze_context_handle_t context, ze_device_handle_t device,
                           const ze_image_desc_t *desc, struct image *out);
ze_result_t check_sampler(const ze_sampler_desc_t *desc);

/* A copy between two images, or between an image and memory. Coordinates count pixels. */
struct image_copy {
    struct image_side {
        ze_image_handle_t image; /* null if this side is packed pixels at `memory` */
        const void *memory;
        uint32_t x, y, z;
    } dst, src;
    uint32_t width, height, depth, pixel_size;
};

/* Appends a copy whose regions have been checked. `call` is the ze* function that asks for it. */
ze_result_t backend_copy_image(ze_command_list_handle_t list, const struct image_copy *copy,
                               const char *call, ze_event_handle_t signal, uint32_t wait_count,
                               ze_event_handle_t *waits);

/* Checks that the handle at `value` suits an argument that is an image or a sampler. */
ze_result_t check_image_argument(const struct kernel *kernel, uint32_t index, const void *value);
