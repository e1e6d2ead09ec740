/* Images. The pixels are packed in device memory of this driver's, so a copy is an ordinary one.
 * The OpenCL runtime has an image over that same memory, for kernels. */
#include "../common/images.h"
#include "lenient.h"
#include "opencl.h"

enum { MEM_READ_WRITE = 1, MEM_USE_HOST_PTR = 8, IMAGE_ALIGNMENT = 4096 };
enum { OUT_OF_MEMORY_LOW = -6, OUT_OF_MEMORY_HIGH = -4, INVALID_IMAGE_SIZE = -40 };

struct _ze_image_handle_t {
    struct image image;
    char *address; /* of its allocation, as a client would know it */
    void *opencl;
};

struct opencl_image_desc {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    void *buffer;
};

/* These are Intel's limits. Its Xe-HPC chips have no images at all. Nor has this driver on another
 * runtime than Intel's, since PoCL lacks some of the formats. */
void backend_image_limits(ze_device_handle_t device, uint32_t out[3]) {
    bool has_none = device->ip_version >> 14 == (12 << 8 | 60) || !is_intels_runtime();
    out[0] = out[1] = has_none ? 0 : 16384;
    out[2] = has_none ? 0 : 2048;
}

static uint32_t opencl_channel_type(const struct image *image) {
    /* By Level Zero's type, and then by the size of a channel: 1, 2 or 4 bytes. */
    static const uint32_t types[][3] = {
        [ZE_IMAGE_FORMAT_TYPE_UINT] = {0x10da, 0x10db, 0x10dc},
        [ZE_IMAGE_FORMAT_TYPE_SINT] = {0x10d7, 0x10d8, 0x10d9},
        [ZE_IMAGE_FORMAT_TYPE_UNORM] = {0x10d2, 0x10d3},
        [ZE_IMAGE_FORMAT_TYPE_SNORM] = {0x10d0, 0x10d1},
        [ZE_IMAGE_FORMAT_TYPE_FLOAT] = {0, 0x10dd, 0x10de},
    };
    return types[image->type][image->channel_size / 2];
}

static ze_result_t show_to_opencl(ze_image_handle_t image) {
    static const uint32_t orders[] = {0x10b0, 0x10b2, 0x10b5}; /* CL_R, CL_RG and CL_RGBA */
    static const uint32_t types[] = {0x10f4, 0x10f1, 0x10f2};  /* of one to three dimensions */
    const struct image *facts = &image->image;
    uint32_t format[] = {orders[facts->channels / 2], opencl_channel_type(facts)};
    struct opencl_image_desc desc = {.type = types[facts->dimensions - 1],
                                     .width = facts->size[0],
                                     .height = facts->size[1],
                                     .depth = facts->size[2]};
    char *backing;
    {
        LOCKED(&state);
        backing = find_allocation(image->address)->backing;
    }
    int error;
    image->opencl = cl.CreateImage(cl.context, MEM_READ_WRITE | MEM_USE_HOST_PTR, format, &desc,
                                   backing, &error);
    if (image->opencl) return ZE_RESULT_SUCCESS;
    bool is_full = error >= OUT_OF_MEMORY_LOW && error <= OUT_OF_MEMORY_HIGH;
    return refuse(is_full                       ? ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
                  : error == INVALID_IMAGE_SIZE ? ZE_RESULT_ERROR_UNSUPPORTED_SIZE
                                                : ZE_RESULT_ERROR_UNSUPPORTED_IMAGE_FORMAT,
                  "the OpenCL runtime refuses the image with error %d", error);
}

static ze_result_t provide(ze_image_handle_t image) {
    const struct image *facts = &image->image;
    size_t size = pixel_size(facts) * facts->size[0] * facts->size[1] * facts->size[2];
    void *address;
    TRY(backend_allocate(facts->context, facts->device, MEMORY_DEVICE, size, IMAGE_ALIGNMENT,
                         &address));
    image->address = address;
    ze_result_t result = show_to_opencl(image);
    if (result) zeMemFree(facts->context, address);
    return result;
}

ze_result_t zeImageCreate(ze_context_handle_t context, ze_device_handle_t device,
                          const ze_image_desc_t *desc, ze_image_handle_t *out) {
    ENTER(context, CONTEXT);
    STRUCTURE(desc, IMAGE_DESC);
    POINTER(out);
    KEEP_SIGNALS();
    ze_image_handle_t image = handle_new(sizeof *image, HANDLE_IMAGE, context);
    HAVE(image);
    ze_result_t result = describe_image(context, device, desc, &image->image);
    if (!result && start_opencl(NULL))
        result = refuse(ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE, "the OpenCL runtime is unusable");
    if (!result) result = provide(image);
    if (result) handle_delete(image);
    else *out = image;
    return result;
}

ze_result_t zeImageDestroy(ze_image_handle_t image) {
    ENTER(image, IMAGE);
    {
        LOCKED(&state);
        REQUIRE(!find_allocation(image->address)->users, HANDLE_OBJECT_IN_USE,
                "a pending command uses the image");
    }
    if (image->opencl) cl.ReleaseMemObject(image->opencl);
    image->opencl = NULL;
    TRY(zeMemFree(image->image.context, image->address));
    handle_delete(image);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeImageViewCreateExp(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_image_desc_t *desc, ze_image_handle_t image,
                                 ze_image_handle_t *out) {
    (void)context, (void)device, (void)desc, (void)image, (void)out;
    return misuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, "the driver lists no views of images");
}

ze_result_t zeImageGetDeviceOffsetExp(ze_image_handle_t image, uint64_t *out) {
    (void)image, (void)out;
    return misuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, "the driver lists no bindless images");
}

/* ---- Arguments ---- */

/* The runtime's samplers are few and small, so they stay for the life of the process. */
static void *opencl_sampler(const ze_sampler_desc_t *desc) {
    static const uint32_t modes[] = {
        [ZE_SAMPLER_ADDRESS_MODE_NONE] = 0x1130,
        [ZE_SAMPLER_ADDRESS_MODE_CLAMP] = 0x1131,           /* CL_ADDRESS_CLAMP_TO_EDGE */
        [ZE_SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER] = 0x1132, /* CL_ADDRESS_CLAMP */
        [ZE_SAMPLER_ADDRESS_MODE_REPEAT] = 0x1133,
        [ZE_SAMPLER_ADDRESS_MODE_MIRROR] = 0x1134,
    };
    const uint32_t nearest = 0x1140;
    static void *samplers[COUNT(modes)][2][2];
    bool normalized = desc->isNormalized;
    void **sampler = &samplers[desc->addressMode][desc->filterMode][normalized];
    int error;
    if (!*sampler)
        *sampler = cl.CreateSampler(cl.context, normalized, modes[desc->addressMode],
                                    nearest + desc->filterMode, &error);
    return *sampler;
}

ze_result_t capture_image_argument(struct command *command, const struct kernel *kernel,
                                   uint32_t index) {
    const struct argument *argument = &kernel->arguments[index];
    void **value = (void **)(command->data + argument->offset);
    TRY(check_image_argument(kernel, index, value)); /* It may be gone since it was set. */
    if (argument->kind == ARGUMENT_SAMPLER) {
        HAVE(*value = opencl_sampler(&((ze_sampler_handle_t)*value)->desc));
        return ZE_RESULT_SUCCESS;
    }
    ze_image_handle_t image = *value;
    char *address = image->address;
    *value = image->opencl;
    return use_memory(command, &address, 1, argument->writes);
}

/* ---- Copies ---- */

/* One side of a copy: a region of an image, or packed memory if there is no image. */
static ze_result_t use_side(struct command *command, struct pitched *side, ze_image_handle_t image,
                            const ze_image_region_t *region, const void *memory) {
    *side = (struct pitched){(char *)memory, command->width, command->width * command->height, 0};
    if (image) {
        size_t pixel = pixel_size(&image->image);
        side->pitch = pixel * image->image.size[0];
        side->slice_pitch = side->pitch * image->image.size[1];
        side->address = image->address + region->originX * pixel + region->originY * side->pitch +
                        region->originZ * side->slice_pitch;
    }
    side->span = (command->depth - 1) * side->slice_pitch + (command->height - 1) * side->pitch +
                 command->width;
    return use_memory(command, &side->address, side->span, side == &command->dst);
}

static void take_extent(struct command *command, ze_image_handle_t image,
                        const ze_image_region_t *region) {
    command->width = region->width * pixel_size(&image->image);
    command->height = region->height;
    command->depth = region->depth;
}

ze_result_t zeCommandListAppendImageCopyRegion(ze_command_list_handle_t list, ze_image_handle_t dst,
                                               ze_image_handle_t src,
                                               const ze_image_region_t *dst_region,
                                               const ze_image_region_t *src_region,
                                               ze_event_handle_t signal, uint32_t wait_count,
                                               ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_COPY, 2, signal, wait_count, waits);
    ze_image_region_t to, from;
    TRY(check_image_region(&list->list, dst, dst_region, &to));
    TRY(check_image_region(&list->list, src, src_region, &from));
    TRY(check_image_pair(dst, &to, src, &from));
    take_extent(command, dst, &to);
    TRY(use_side(command, &command->dst, dst, &to, NULL));
    TRY(use_side(command, &command->src, src, &from, NULL));
    return end_append(&command);
}

ze_result_t zeCommandListAppendImageCopyToMemory(ze_command_list_handle_t list, void *dst,
                                                 ze_image_handle_t src,
                                                 const ze_image_region_t *region,
                                                 ze_event_handle_t signal, uint32_t wait_count,
                                                 ze_event_handle_t *waits) {
    ENTER(list, LIST);
    POINTER(dst);
    APPEND(AIOZE_COPY, 2, signal, wait_count, waits);
    ze_image_region_t from;
    TRY(check_image_region(&list->list, src, region, &from));
    take_extent(command, src, &from);
    TRY(use_side(command, &command->dst, NULL, NULL, dst));
    TRY(use_side(command, &command->src, src, &from, NULL));
    return end_append(&command);
}

ze_result_t zeCommandListAppendImageCopyFromMemory(ze_command_list_handle_t list,
                                                   ze_image_handle_t dst, const void *src,
                                                   const ze_image_region_t *region,
                                                   ze_event_handle_t signal, uint32_t wait_count,
                                                   ze_event_handle_t *waits) {
    ENTER(list, LIST);
    POINTER(src);
    APPEND(AIOZE_COPY, 2, signal, wait_count, waits);
    ze_image_region_t to;
    TRY(check_image_region(&list->list, dst, region, &to));
    take_extent(command, dst, &to);
    TRY(use_side(command, &command->dst, dst, &to, NULL));
    TRY(use_side(command, &command->src, NULL, NULL, src));
    return end_append(&command);
}
