/* Images. The pixels are packed in device memory of this driver's, so a copy is an ordinary one.
 * The OpenCL runtime has an image over that same memory, for kernels. */
#include "../common/images.h"
#include "opencl.h"

enum { IMAGE_ALIGNMENT = 4096 };
enum { CL_MEM_READ_WRITE = 1, CL_MEM_USE_HOST_PTR = 8 };
enum { CL_R = 0x10b0, CL_RG = 0x10b2, CL_RGBA = 0x10b5 };
enum { CL_MEM_OBJECT_IMAGE1D = 0x10f4, CL_MEM_OBJECT_IMAGE2D = 0x10f1, CL_MEM_OBJECT_IMAGE3D };
enum { CL_FILTER_NEAREST = 0x1140 }; /* CL_FILTER_LINEAR follows, as in Level Zero. */
/* OpenCL's errors. The three from -6 to -4 all mean a lack of memory. */
enum { CL_OUT_OF_HOST_MEMORY = -6, CL_ALLOCATION_FAILURE = -4, CL_INVALID_IMAGE_SIZE = -40 };

struct _ze_image_handle_t {
    struct image image;
    char *address; /* of its allocation, as a client would know it */
    void *opencl;
};

/* cl_image_desc */
struct opencl_image_desc {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    void *buffer;
};

/* These are the limits of Intel's GPUs, of which the Xe-HPC chips have no images at all. This
 * driver also has none on another OpenCL runtime than Intel's, since PoCL lacks some formats. */
void backend_image_limits(ze_device_handle_t device, uint32_t out[3]) {
    bool has_none = release_of(device) == XE_HPC || !is_intels_runtime();
    out[0] = out[1] = has_none ? 0 : 16384;
    out[2] = has_none ? 0 : 2048;
}

static uint32_t opencl_channel_type(const struct image *image) {
    /* OpenCL's cl_channel_type, by Level Zero's type and then by a channel's size: 1, 2 or 4. */
    static const uint32_t types[][3] = {
        [ZE_IMAGE_FORMAT_TYPE_UINT] = {0x10da, 0x10db, 0x10dc},
        [ZE_IMAGE_FORMAT_TYPE_SINT] = {0x10d7, 0x10d8, 0x10d9},
        [ZE_IMAGE_FORMAT_TYPE_UNORM] = {0x10d2, 0x10d3},
        [ZE_IMAGE_FORMAT_TYPE_SNORM] = {0x10d0, 0x10d1},
        [ZE_IMAGE_FORMAT_TYPE_FLOAT] = {0, 0x10dd, 0x10de},
    };
    return types[image->type][image->channel_size / 2];
}

static ze_result_t create_opencl_image(ze_image_handle_t image) {
    static const uint32_t orders[] = {CL_R, CL_RG, CL_RGBA};
    static const uint32_t types[] = {CL_MEM_OBJECT_IMAGE1D, CL_MEM_OBJECT_IMAGE2D,
                                     CL_MEM_OBJECT_IMAGE3D};
    const struct image *common = &image->image;
    uint32_t format[] = {orders[common->channels / 2], opencl_channel_type(common)};
    struct opencl_image_desc desc = {.type = types[common->dimensions - 1],
                                     .width = common->size[0],
                                     .height = common->size[1],
                                     .depth = common->size[2]};
    char *backing;
    {
        LOCKED(&driver_mutex);
        backing = find_allocation(image->address)->backing;
    }
    int error;
    image->opencl = cl.CreateImage(cl.context, CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR, format,
                                   &desc, backing, &error);
    if (image->opencl) return ZE_RESULT_SUCCESS;
    bool is_full = error >= CL_OUT_OF_HOST_MEMORY && error <= CL_ALLOCATION_FAILURE;
    return refuse(is_full                          ? ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
                  : error == CL_INVALID_IMAGE_SIZE ? ZE_RESULT_ERROR_UNSUPPORTED_SIZE
                                                   : ZE_RESULT_ERROR_UNSUPPORTED_IMAGE_FORMAT,
                  "the OpenCL runtime refuses the image with error %d", error);
}

static ze_result_t allocate_pixels(ze_image_handle_t image) {
    const struct image *common = &image->image;
    size_t size = pixel_size(common) * common->size[0] * common->size[1] * common->size[2];
    void *address;
    TRY(backend_allocate(common->context, common->device, MEMORY_DEVICE, size, IMAGE_ALIGNMENT,
                         &address));
    image->address = address;
    ze_result_t result = create_opencl_image(image);
    if (result) zeMemFree(common->context, address);
    return result;
}

ze_result_t zeImageCreate(ze_context_handle_t context, ze_device_handle_t device,
                          const ze_image_desc_t *desc, ze_image_handle_t *out) {
    ENTER(context, CONTEXT);
    STRUCTURE(desc, IMAGE_DESC);
    POINTER(out);
    PRESERVE_SIGNAL_HANDLERS();
    ze_image_handle_t image = handle_new(sizeof *image, HANDLE_IMAGE, context);
    ALLOCATED(image);
    ze_result_t result = describe_image(context, device, desc, &image->image);
    if (!result && start_opencl(NULL))
        result = refuse(ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE,
                        "the OpenCL runtime is unusable; `aioze doctor` tells why");
    if (!result) result = allocate_pixels(image);
    if (result) handle_delete(image);
    else *out = image;
    return result;
}

ze_result_t zeImageDestroy(ze_image_handle_t image) {
    ENTER(image, IMAGE);
    {
        LOCKED(&driver_mutex);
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

/* Returns the OpenCL runtime's sampler with these settings, or null. There are few of them and they
 * are small, so they stay for the life of the process. */
static void *opencl_sampler(const ze_sampler_desc_t *desc) {
    static const uint32_t modes[] = {
        [ZE_SAMPLER_ADDRESS_MODE_NONE] = 0x1130,
        [ZE_SAMPLER_ADDRESS_MODE_CLAMP] = 0x1131,           /* CL_ADDRESS_CLAMP_TO_EDGE */
        [ZE_SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER] = 0x1132, /* CL_ADDRESS_CLAMP */
        [ZE_SAMPLER_ADDRESS_MODE_REPEAT] = 0x1133,
        [ZE_SAMPLER_ADDRESS_MODE_MIRROR] = 0x1134,
    };
    static void *samplers[COUNT(modes)][2][2];
    bool normalized = desc->isNormalized;
    void **sampler = &samplers[desc->addressMode][desc->filterMode][normalized];
    int error;
    if (!*sampler)
        *sampler = cl.CreateSampler(cl.context, normalized, modes[desc->addressMode],
                                    CL_FILTER_NEAREST + desc->filterMode, &error);
    return *sampler;
}

ze_result_t capture_image_argument(struct command *command, const struct kernel *kernel,
                                   uint32_t index) {
    const struct argument *argument = &kernel->arguments[index];
    void **value = (void **)(command->data + argument->offset);
    /* The image or sampler may have been destroyed since the argument was set. */
    TRY(check_image_argument(kernel, index, value));
    if (argument->kind == ARGUMENT_SAMPLER) {
        ALLOCATED(*value = opencl_sampler(&((ze_sampler_handle_t)*value)->desc));
        return ZE_RESULT_SUCCESS;
    }
    ze_image_handle_t image = *value;
    char *address = image->address;
    *value = image->opencl;
    return use_memory(command, &address, 1, argument->writes);
}

/* ---- Copies ---- */

/* Describes one side of the copy as `rows`, and notes the use of its memory. */
static ze_result_t use_side(struct command *command, const struct image_side *side,
                            struct pitched *rows) {
    *rows = (struct pitched){.address = (char *)side->memory,
                             .pitch = command->width,
                             .slice_pitch = command->width * command->height};
    if (side->image) {
        const struct image *image = &side->image->image;
        rows->pitch = pixel_size(image) * image->size[0];
        rows->slice_pitch = rows->pitch * image->size[1];
        rows->address = side->image->address + side->x * pixel_size(image) +
                        side->y * rows->pitch + side->z * rows->slice_pitch;
    }
    rows->span = (command->depth - 1) * rows->slice_pitch + (command->height - 1) * rows->pitch +
                 command->width;
    return use_memory(command, &rows->address, rows->span, rows == &command->dst);
}

ze_result_t backend_copy_image(ze_command_list_handle_t list, const struct image_copy *copy,
                               const char *call, ze_event_handle_t signal, uint32_t wait_count,
                               ze_event_handle_t *waits) {
    APPEND(AIOZE_COPY, 2, signal, wait_count, waits);
    command->call = call;
    command->width = (size_t)copy->width * copy->pixel_size;
    command->height = copy->height;
    command->depth = copy->depth;
    TRY(use_side(command, &copy->dst, &command->dst));
    TRY(use_side(command, &copy->src, &command->src));
    return end_append(&command);
}
