/* Images and samplers. */

typedef struct _ze_image_handle_t *ze_image_handle_t;
typedef struct _ze_sampler_handle_t *ze_sampler_handle_t;

enum {
    ZE_STRUCTURE_TYPE_DEVICE_IMAGE_PROPERTIES = 0xa,
    ZE_STRUCTURE_TYPE_IMAGE_DESC = 0x13,
    ZE_STRUCTURE_TYPE_SAMPLER_DESC = 0x1f,
    ZE_STRUCTURE_TYPE_BINDLESS_IMAGE_EXP_DESC = 0x2001e, /* since 1.9 */
};

enum {
    ZE_IMAGE_FLAG_KERNEL_WRITE = 1,
    ZE_IMAGE_BINDLESS_EXP_FLAG_BINDLESS = 1,      /* since 1.9 */
    ZE_IMAGE_BINDLESS_EXP_FLAG_SAMPLED_IMAGE = 2, /* since 1.9 */
};

typedef enum { ZE_IMAGE_TYPE_1D = 0, ZE_IMAGE_TYPE_2D = 2, ZE_IMAGE_TYPE_3D = 4 } ze_image_type_t;

typedef enum {
    ZE_IMAGE_FORMAT_LAYOUT_8 = 0,
    ZE_IMAGE_FORMAT_LAYOUT_16 = 1,
    ZE_IMAGE_FORMAT_LAYOUT_32 = 2,
    ZE_IMAGE_FORMAT_LAYOUT_8_8 = 3,
    ZE_IMAGE_FORMAT_LAYOUT_8_8_8_8 = 4,
    ZE_IMAGE_FORMAT_LAYOUT_16_16 = 5,
    ZE_IMAGE_FORMAT_LAYOUT_16_16_16_16 = 6,
    ZE_IMAGE_FORMAT_LAYOUT_32_32 = 7,
    ZE_IMAGE_FORMAT_LAYOUT_32_32_32_32 = 8
} ze_image_format_layout_t;

typedef enum {
    ZE_IMAGE_FORMAT_TYPE_UINT = 0,
    ZE_IMAGE_FORMAT_TYPE_SINT = 1,
    ZE_IMAGE_FORMAT_TYPE_UNORM = 2,
    ZE_IMAGE_FORMAT_TYPE_SNORM = 3,
    ZE_IMAGE_FORMAT_TYPE_FLOAT = 4
} ze_image_format_type_t;

typedef enum {
    ZE_IMAGE_FORMAT_SWIZZLE_R = 0,
    ZE_IMAGE_FORMAT_SWIZZLE_G = 1,
    ZE_IMAGE_FORMAT_SWIZZLE_B = 2,
    ZE_IMAGE_FORMAT_SWIZZLE_A = 3,
    ZE_IMAGE_FORMAT_SWIZZLE_0 = 4,
    ZE_IMAGE_FORMAT_SWIZZLE_1 = 5
} ze_image_format_swizzle_t;

typedef enum {
    ZE_SAMPLER_ADDRESS_MODE_NONE = 0,
    ZE_SAMPLER_ADDRESS_MODE_REPEAT = 1,
    ZE_SAMPLER_ADDRESS_MODE_CLAMP = 2,
    ZE_SAMPLER_ADDRESS_MODE_CLAMP_TO_BORDER = 3,
    ZE_SAMPLER_ADDRESS_MODE_MIRROR = 4
} ze_sampler_address_mode_t;

typedef enum {
    ZE_SAMPLER_FILTER_MODE_NEAREST = 0,
    ZE_SAMPLER_FILTER_MODE_LINEAR = 1
} ze_sampler_filter_mode_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t maxImageDims1D, maxImageDims2D, maxImageDims3D;
    uint64_t maxImageBufferSize;
    uint32_t maxImageArraySlices, maxSamplers, maxReadImageArgs, maxWriteImageArgs;
} ze_device_image_properties_t;

typedef struct {
    ze_image_format_layout_t layout;
    ze_image_format_type_t type;
    ze_image_format_swizzle_t x, y, z, w;
} ze_image_format_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
    ze_image_type_t type;
    ze_image_format_t format;
    uint64_t width;
    uint32_t height, depth, arraylevels, miplevels;
} ze_image_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
} ze_image_bindless_exp_desc_t; /* since 1.9 */

typedef struct {
    uint32_t originX, originY, originZ, width, height, depth;
} ze_image_region_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_sampler_address_mode_t addressMode;
    ze_sampler_filter_mode_t filterMode;
    uint8_t isNormalized;
} ze_sampler_desc_t;

ze_result_t zeDeviceGetImageProperties(ze_device_handle_t device,
                                       ze_device_image_properties_t *out);
ze_result_t zeImageCreate(ze_context_handle_t context, ze_device_handle_t device,
                          const ze_image_desc_t *desc, ze_image_handle_t *out);
ze_result_t zeImageDestroy(ze_image_handle_t image);
ze_result_t zeImageViewCreateExp(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_image_desc_t *desc, ze_image_handle_t image,
                                 ze_image_handle_t *out);
ze_result_t zeImageGetDeviceOffsetExp(ze_image_handle_t image, uint64_t *out);
ze_result_t zeSamplerCreate(ze_context_handle_t context, ze_device_handle_t device,
                            const ze_sampler_desc_t *desc, ze_sampler_handle_t *out);
ze_result_t zeSamplerDestroy(ze_sampler_handle_t sampler);
ze_result_t zeCommandListAppendImageCopyRegion(ze_command_list_handle_t list, ze_image_handle_t dst,
                                               ze_image_handle_t src,
                                               const ze_image_region_t *dst_region,
                                               const ze_image_region_t *src_region,
                                               ze_event_handle_t signal, uint32_t wait_count,
                                               ze_event_handle_t *waits);
ze_result_t zeCommandListAppendImageCopyToMemory(ze_command_list_handle_t list, void *dst,
                                                 ze_image_handle_t src,
                                                 const ze_image_region_t *region,
                                                 ze_event_handle_t signal, uint32_t wait_count,
                                                 ze_event_handle_t *waits);
ze_result_t zeCommandListAppendImageCopyFromMemory(ze_command_list_handle_t list,
                                                   ze_image_handle_t dst, const void *src,
                                                   const ze_image_region_t *region,
                                                   ze_event_handle_t signal, uint32_t wait_count,
                                                   ze_event_handle_t *waits);
