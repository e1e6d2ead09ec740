/* What both drivers do with images and samplers: all checks, and the appends of copies. */
#include "images.h"

ze_result_t zeDeviceGetImageProperties(ze_device_handle_t device,
                                       ze_device_image_properties_t *out) {
    ENTER(device, DEVICE);
    STRUCTURE(out, DEVICE_IMAGE_PROPERTIES);
    uint32_t limits[3];
    backend_image_limits(device, limits);
    uint32_t arguments = limits[0] ? MAX_ARGUMENTS : 0;
    *out = (ze_device_image_properties_t){
        .stype = out->stype,
        .maxImageDims1D = limits[0],
        .maxImageDims2D = limits[1],
        .maxImageDims3D = limits[2],
        .maxSamplers = arguments,
        .maxReadImageArgs = arguments,
        .maxWriteImageArgs = arguments,
    };
    return ZE_RESULT_SUCCESS;
}

static ze_result_t describe_format(const ze_image_format_t *format, struct image *out) {
    /* By ze_image_format_layout_t: the number of channels, and the bytes of each. */
    static const struct {
        uint8_t channels, size;
    } layouts[] = {{1, 1}, {1, 2}, {1, 4}, {2, 1}, {4, 1}, {2, 2}, {4, 2}, {2, 4}, {4, 4}};
    REQUIRE(format->layout < COUNT(layouts) && format->type <= ZE_IMAGE_FORMAT_TYPE_FLOAT,
            UNSUPPORTED_IMAGE_FORMAT, "unknown layout or type");
    out->type = format->type;
    out->channels = layouts[format->layout].channels;
    out->channel_size = layouts[format->layout].size;
    /* Intel's driver makes such images, and then refuses them as a kernel's arguments. */
    bool is_normalized =
        out->type == ZE_IMAGE_FORMAT_TYPE_UNORM || out->type == ZE_IMAGE_FORMAT_TYPE_SNORM;
    REQUIRE(!(is_normalized && out->channel_size == 4) &&
                !(out->type == ZE_IMAGE_FORMAT_TYPE_FLOAT && out->channel_size == 1),
            UNSUPPORTED_IMAGE_FORMAT, "OpenCL has no such type of channel");
    /* Intel's driver derives the channel order from the swizzles alone. */
    bool has_four = out->channels == 4;
    REQUIRE(format->x == ZE_IMAGE_FORMAT_SWIZZLE_R &&
                format->y == (out->channels > 1 ? ZE_IMAGE_FORMAT_SWIZZLE_G
                                                : ZE_IMAGE_FORMAT_SWIZZLE_0) &&
                format->z == (has_four ? ZE_IMAGE_FORMAT_SWIZZLE_B : ZE_IMAGE_FORMAT_SWIZZLE_0) &&
                format->w == (has_four ? ZE_IMAGE_FORMAT_SWIZZLE_A : ZE_IMAGE_FORMAT_SWIZZLE_1),
            UNSUPPORTED_IMAGE_FORMAT, "the swizzles are not those of CL_R, CL_RG or CL_RGBA");
    return ZE_RESULT_SUCCESS;
}

ze_result_t describe_image(ze_context_handle_t context, ze_device_handle_t device,
                           const ze_image_desc_t *desc, struct image *out) {
    HANDLE(device, DEVICE);
    EXTENSIBLE(desc, IMAGE_DESC);
    uint32_t limits[3];
    backend_image_limits(device, limits);
    REQUIRE(limits[0], UNSUPPORTED_FEATURE, "the device has no images");
    REQUIRE(desc->flags <= ZE_IMAGE_FLAG_KERNEL_WRITE, UNSUPPORTED_ENUMERATION, "unknown flags");
    /* The types 1D, 2D and 3D are 0, 2 and 4. The odd numbers between them are arrays. */
    REQUIRE(desc->type <= ZE_IMAGE_TYPE_3D && desc->type % 2 == 0 && !desc->arraylevels &&
                !desc->miplevels,
            UNSUPPORTED_ENUMERATION, "the image is an array or a buffer, or has levels");
    TRY(describe_format(&desc->format, out));
    out->dimensions = desc->type / 2 + 1;
    uint64_t size[3] = {desc->width, desc->height, desc->depth};
    for (uint32_t i = 0; i < 3; i++) {
        /* The unused sides must be 1: Intel's driver makes the region of a whole image from all
         * three. */
        uint32_t most = i < out->dimensions ? limits[out->dimensions - 1] : 1;
        REQUIRE(size[i] && size[i] <= most, INVALID_SIZE, "a side is zero, or over %u", most);
        out->size[i] = (uint32_t)size[i];
    }
    out->context = context;
    out->device = device;
    out->is_writable = desc->flags & ZE_IMAGE_FLAG_KERNEL_WRITE;
    return ZE_RESULT_SUCCESS;
}

ze_result_t check_sampler(const ze_sampler_desc_t *desc) {
    STRUCTURE(desc, SAMPLER_DESC);
    ze_sampler_address_mode_t mode = desc->addressMode;
    REQUIRE(mode <= ZE_SAMPLER_ADDRESS_MODE_MIRROR &&
                desc->filterMode <= ZE_SAMPLER_FILTER_MODE_LINEAR,
            INVALID_ENUMERATION, "unknown address mode or filter");
    bool wraps = mode == ZE_SAMPLER_ADDRESS_MODE_REPEAT || mode == ZE_SAMPLER_ADDRESS_MODE_MIRROR;
    REQUIRE(desc->isNormalized || !wraps, INVALID_ARGUMENT,
            "repeating and mirroring are undefined without normalized coordinates");
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeSamplerCreate(ze_context_handle_t context, ze_device_handle_t device,
                            const ze_sampler_desc_t *desc, ze_sampler_handle_t *out) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    POINTER(out);
    uint32_t limits[3];
    backend_image_limits(device, limits);
    /* Intel's driver answers with this code too. */
    REQUIRE(limits[0], UNINITIALIZED, "the device has no samplers");
    TRY(check_sampler(desc));
    ALLOCATED(*out = handle_new(sizeof **out, HANDLE_SAMPLER, context));
    (*out)->desc = *desc;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeSamplerDestroy(ze_sampler_handle_t sampler) {
    ENTER(sampler, SAMPLER);
    handle_delete(sampler);
    return ZE_RESULT_SUCCESS;
}

/* Checks that the list may copy this region of the image, and makes it a side and the extent of the
 * copy. A null region stands for the whole image. */
static ze_result_t take_region(ze_command_list_handle_t list, ze_image_handle_t image,
                               const ze_image_region_t *region, struct image_copy *copy,
                               struct image_side *side) {
    HANDLE(image, IMAGE);
    const struct image *self = (struct image *)image;
    const struct place *place = &((struct list *)list)->place;
    REQUIRE(self->context == place->context && self->device == place->device, INVALID_ARGUMENT,
            "the image is of another context or device");
    const uint32_t *size = self->size;
    const ze_image_region_t whole = {0, 0, 0, size[0], size[1], size[2]};
    if (!region) region = &whole;
    REQUIRE(region->width && region->height && region->depth, INVALID_SIZE,
            "the region is empty; its unused sides must be 1");
    REQUIRE((uint64_t)region->originX + region->width <= size[0] &&
                (uint64_t)region->originY + region->height <= size[1] &&
                (uint64_t)region->originZ + region->depth <= size[2],
            INVALID_SIZE, "the region leaves the image");
    *side = (struct image_side){image, NULL, region->originX, region->originY, region->originZ};
    copy->width = region->width;
    copy->height = region->height;
    copy->depth = region->depth;
    copy->pixel_size = (uint32_t)pixel_size(self);
    return ZE_RESULT_SUCCESS;
}

static bool overlap(uint32_t a, uint32_t b, uint32_t extent) {
    return (a > b ? a - b : b - a) < extent;
}

ze_result_t zeCommandListAppendImageCopyRegion(ze_command_list_handle_t list, ze_image_handle_t dst,
                                               ze_image_handle_t src,
                                               const ze_image_region_t *dst_region,
                                               const ze_image_region_t *src_region,
                                               ze_event_handle_t signal, uint32_t wait_count,
                                               ze_event_handle_t *waits) {
    ENTER(list, LIST);
    struct image_copy copy, source;
    TRY(take_region(list, dst, dst_region, &copy, &copy.dst));
    TRY(take_region(list, src, src_region, &source, &copy.src));
    REQUIRE(copy.width == source.width && copy.height == source.height &&
                copy.depth == source.depth,
            INVALID_ARGUMENT, "the regions differ in size");
    const struct image *a = (struct image *)dst, *b = (struct image *)src;
    REQUIRE(a->type == b->type && a->channels == b->channels && a->channel_size == b->channel_size,
            INVALID_ARGUMENT, "the images differ in format");
    REQUIRE(!(dst == src && overlap(copy.dst.x, copy.src.x, copy.width) &&
              overlap(copy.dst.y, copy.src.y, copy.height) &&
              overlap(copy.dst.z, copy.src.z, copy.depth)),
            OVERLAPPING_REGIONS, "the regions overlap");
    return backend_copy_image(list, &copy, __func__, signal, wait_count, waits);
}

ze_result_t zeCommandListAppendImageCopyToMemory(ze_command_list_handle_t list, void *dst,
                                                 ze_image_handle_t src,
                                                 const ze_image_region_t *region,
                                                 ze_event_handle_t signal, uint32_t wait_count,
                                                 ze_event_handle_t *waits) {
    ENTER(list, LIST);
    POINTER(dst);
    struct image_copy copy = {.dst.memory = dst};
    TRY(take_region(list, src, region, &copy, &copy.src));
    return backend_copy_image(list, &copy, __func__, signal, wait_count, waits);
}

ze_result_t zeCommandListAppendImageCopyFromMemory(ze_command_list_handle_t list,
                                                   ze_image_handle_t dst, const void *src,
                                                   const ze_image_region_t *region,
                                                   ze_event_handle_t signal, uint32_t wait_count,
                                                   ze_event_handle_t *waits) {
    ENTER(list, LIST);
    POINTER(src);
    struct image_copy copy = {.src.memory = src};
    TRY(take_region(list, dst, region, &copy, &copy.dst));
    return backend_copy_image(list, &copy, __func__, signal, wait_count, waits);
}

/* Intel's driver would dereference a wrong handle of either kind without a check. */
ze_result_t check_image_argument(const struct kernel *kernel, uint32_t index, const void *value) {
    const struct argument *argument = &kernel->arguments[index];
    const struct handle *object, *context = kernel->handle.parent->parent;
    memcpy(&object, value, sizeof object);
    if (argument->kind == ARGUMENT_SAMPLER) {
        HANDLE(object, SAMPLER);
        REQUIRE(object->parent == context, INVALID_ARGUMENT, "the sampler is of another context");
        return ZE_RESULT_SUCCESS;
    }
    HANDLE(object, IMAGE);
    const struct image *image = (const struct image *)object;
    REQUIRE(object->parent == context && image->device == kernel->device, INVALID_ARGUMENT,
            "the image is of another context or device");
    REQUIRE(!argument->dimensions || argument->dimensions == image->dimensions, INVALID_ARGUMENT,
            "argument %u is an image of another type", index);
    REQUIRE(image->is_writable || !argument->writes, INVALID_ARGUMENT,
            "argument %u is written, and its image lacks ZE_IMAGE_FLAG_KERNEL_WRITE", index);
    return ZE_RESULT_SUCCESS;
}
