/* Images are CUDA arrays. A bindless view of one is a surface object or, if it has a sampler, a
 * texture object, and that object is the view's "device offset". */
#include "bridge.h"

/* Device attributes. After each come the limits on the two sides of 2D, and the three of 3D. */
enum { MAX_TEXTURE_1D = 21, MAX_SURFACE_1D = 55 };
/* CUarray_format. After a format of integers come those of 16 and of 32 bits. */
enum { FORMAT_UINT8 = 1, FORMAT_SINT8 = 8, FORMAT_HALF = 0x10 };
enum { ADDRESS_WRAP, ADDRESS_CLAMP, ADDRESS_MIRROR, ADDRESS_BORDER }; /* CUaddress_mode */
enum { READ_AS_INTEGER = 1, NORMALIZED_COORDINATES = 2 };             /* a texture's flags */
enum { ARRAY_HAS_SURFACES = 2, RESOURCE_IS_ARRAY = 0 };

/* An image, which owns its array, or a view, which is a child of the image and shares the array. */
struct _ze_image_handle_t {
    struct image image;
    struct gpu *gpu;
    void *array;
    enum { OWNS_ARRAY, SURFACE, TEXTURE } role;
    unsigned long long object; /* a view's surface or texture object */
};

/* An image must suit both a texture and a surface, so the smaller limit holds. */
void backend_image_limits(ze_device_handle_t device, uint32_t out[3]) {
    static const int dimensions_of[] = {0, 1, 1, 2, 2, 2};
    static const int kinds[] = {MAX_TEXTURE_1D, MAX_SURFACE_1D};
    out[0] = out[1] = out[2] = UINT32_MAX;
    for (size_t kind = 0; kind < COUNT(kinds); kind++)
        for (int side = 0; side < (int)COUNT(dimensions_of); side++) {
            int most = 0;
            cu.DeviceGetAttribute(&most, kinds[kind] + side, gpu_of(device)->ordinal);
            uint32_t *limit = &out[dimensions_of[side]];
            if ((uint32_t)most < *limit) *limit = (uint32_t)most;
        }
}

/* Returns the image's CUarray_format. An array holds plain integers even if the image is
 * normalized: it is the texture that reads them as fractions. */
static unsigned array_format(const struct image *image) {
    unsigned doublings = image->channel_size / 2; /* 0, 1 or 2, for channels of 1, 2 or 4 bytes */
    if (image->type == ZE_IMAGE_FORMAT_TYPE_FLOAT) return FORMAT_HALF * doublings;
    bool is_signed =
        image->type == ZE_IMAGE_FORMAT_TYPE_SINT || image->type == ZE_IMAGE_FORMAT_TYPE_SNORM;
    return (is_signed ? FORMAT_SINT8 : FORMAT_UINT8) + doublings;
}

static ze_result_t create_array(ze_image_handle_t image) {
    const struct image *common = &image->image;
    TRY(start_gpu(common->device, &image->gpu));
    ON_GPU(image->gpu);
    cuda_array_desc desc = {
        .width = common->size[0],
        .height = common->dimensions > 1 ? common->size[1] : 0,
        .depth = common->dimensions > 2 ? common->size[2] : 0,
        .format = array_format(common),
        .channels = common->channels,
        .flags = ARRAY_HAS_SURFACES,
    };
    return CU(image->gpu, Array3DCreate, &image->array, &desc);
}

ze_result_t zeImageCreate(ze_context_handle_t context, ze_device_handle_t device,
                          const ze_image_desc_t *desc, ze_image_handle_t *out) {
    ENTER(context, CONTEXT);
    STRUCTURE(desc, IMAGE_DESC);
    POINTER(out);
    ze_image_handle_t image = handle_new(sizeof *image, HANDLE_IMAGE, context);
    ALLOCATED(image);
    ze_result_t result = describe_image(context, device, desc, &image->image);
    if (!result) result = create_array(image);
    if (result) handle_delete(image);
    else *out = image;
    return result;
}

static ze_result_t create_view_object(ze_image_handle_t view, const ze_sampler_desc_t *sampler) {
    static const int modes[] = {
        [ZE_SAMPLER_ADDRESS_MODE_NONE] = ADDRESS_CLAMP,
        [ZE_SAMPLER_ADDRESS_MODE_REPEAT] = ADDRESS_WRAP,
        [ZE_SAMPLER_ADDRESS_MODE_CLAMP] = ADDRESS_CLAMP,
        [ZE_SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER] = ADDRESS_BORDER,
        [ZE_SAMPLER_ADDRESS_MODE_MIRROR] = ADDRESS_MIRROR,
    };
    cuda_resource resource = {.type = RESOURCE_IS_ARRAY, .reserved = {0}};
    resource.array = view->array;
    ON_GPU(view->gpu);
    view->role = sampler ? TEXTURE : SURFACE;
    if (!sampler) return CU(view->gpu, SurfObjectCreate, &view->object, &resource);
    int mode = modes[sampler->addressMode], edge = modes[ZE_SAMPLER_ADDRESS_MODE_CLAMP];
    uint32_t dimensions = view->image.dimensions;
    bool has_integers = view->image.type <= ZE_IMAGE_FORMAT_TYPE_SINT;
    cuda_texture_desc desc = {
        /* The sides that the image lacks are clamped. Otherwise the hardware would blend a lone row
         * or slice with the border on either side of it. */
        .address_modes = {mode, dimensions > 1 ? mode : edge, dimensions > 2 ? mode : edge},
        .filter = (int)sampler->filterMode,
        .flags = (has_integers ? READ_AS_INTEGER : 0) |
                 (sampler->isNormalized ? NORMALIZED_COORDINATES : 0),
    };
    return CU(view->gpu, TexObjectCreate, &view->object, &resource, &desc, NULL);
}

ze_result_t zeImageViewCreateExp(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_image_desc_t *desc, ze_image_handle_t image,
                                 ze_image_handle_t *out) {
    ENTER(context, CONTEXT);
    HANDLE(image, IMAGE);
    EXTENSIBLE(desc, IMAGE_DESC);
    POINTER(out);
    const ze_image_bindless_exp_desc_t *bindless = desc->pNext;
    EXTENSIBLE(bindless, BINDLESS_IMAGE_EXP_DESC);
    bool is_sampled = bindless->flags & ZE_IMAGE_BINDLESS_EXP_FLAG_SAMPLED_IMAGE;
    if (is_sampled) TRY(check_sampler(bindless->pNext));
    ze_image_handle_t view = handle_new(sizeof *view, HANDLE_IMAGE, image);
    ALLOCATED(view);
    view->gpu = image->gpu;
    view->array = image->array;
    ze_result_t result = describe_image(context, device, desc, &view->image);
    if (!result) result = create_view_object(view, is_sampled ? bindless->pNext : NULL);
    if (result) handle_delete(view);
    else *out = view;
    return result;
}

ze_result_t zeImageGetDeviceOffsetExp(ze_image_handle_t image, uint64_t *out) {
    ENTER(image, IMAGE);
    POINTER(out);
    REQUIRE(image->role != OWNS_ARRAY, INVALID_ARGUMENT, "the image is not bindless");
    *out = image->object;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeImageDestroy(ze_image_handle_t image) {
    ENTER(image, IMAGE);
    CHILDLESS(image);
    struct gpu *gpu = image->gpu;
    STALLING(gpu);
    ON_GPU(gpu);
    ze_result_t result = image->role == TEXTURE   ? CU(gpu, TexObjectDestroy, image->object)
                         : image->role == SURFACE ? CU(gpu, SurfObjectDestroy, image->object)
                                                  : CU(gpu, ArrayDestroy, image->array);
    handle_delete(image);
    return gpu->lost ? ZE_RESULT_SUCCESS : result;
}

/* ---- Copies ---- */

static cuda_volume side_of(const struct image_copy *copy, const struct image_side *side) {
    size_t pixel = copy->pixel_size;
    if (side->image)
        return (cuda_volume){side->x * pixel, side->y, side->z,
                             .memory_type = CU_MEMORYTYPE_ARRAY, .array = side->image->array};
    return (cuda_volume){.memory_type = CU_MEMORYTYPE_UNIFIED,
                         .address = side->memory,
                         .pitch = copy->width * pixel,
                         .height = copy->height};
}

ze_result_t issue_image_copy(struct gpu *gpu, void *stream, const struct image_copy *copy) {
    cuda_copy_3d whole = {side_of(copy, &copy->src), side_of(copy, &copy->dst),
                          (size_t)copy->width * copy->pixel_size, copy->height, copy->depth};
    return CU(gpu, Memcpy3DAsync, &whole, stream);
}

ze_result_t backend_copy_image(ze_command_list_handle_t list, const struct image_copy *copy,
                               const char *call, ze_event_handle_t signal, uint32_t wait_count,
                               ze_event_handle_t *waits) {
    (void)call;
    EXCLUSIVE(list);
    return append(list, &(struct command){COPY_IMAGE, signal, wait_count, waits, .image = *copy});
}
