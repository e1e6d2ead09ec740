/* The checks on allocations, fills and region copies. */
#include "driver.h"

static bool power_of_two(size_t n) { return n && !(n & (n - 1)); }

static ze_result_t allocate(ze_context_handle_t context, ze_device_handle_t device,
                            enum memory_kind kind, size_t size, size_t alignment, void **out) {
    POINTER(out);
    uint64_t limit = (device ? device : the_driver.devices)->properties.maxMemAllocSize;
    REQUIRE(size && size <= limit, UNSUPPORTED_SIZE, "%zu bytes is not a legal size", size);
    REQUIRE(!alignment || power_of_two(alignment), UNSUPPORTED_ALIGNMENT,
            "the alignment is not a power of two");
    return backend_allocate(context, device, kind, size, alignment, out);
}

ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc,
                             size_t size, size_t alignment, ze_device_handle_t device, void **out) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    STRUCTURE(desc, DEVICE_MEM_ALLOC_DESC);
    return allocate(context, device, MEMORY_DEVICE, size, alignment, out);
}

ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *desc,
                           size_t size, size_t alignment, void **out) {
    ENTER(context, CONTEXT);
    STRUCTURE(desc, HOST_MEM_ALLOC_DESC);
    return allocate(context, NULL, MEMORY_HOST, size, alignment, out);
}

ze_result_t zeMemAllocShared(ze_context_handle_t context,
                             const ze_device_mem_alloc_desc_t *device_desc,
                             const ze_host_mem_alloc_desc_t *host_desc, size_t size,
                             size_t alignment, ze_device_handle_t device, void **out) {
    ENTER(context, CONTEXT);
    if (device) HANDLE(device, DEVICE);
    STRUCTURE(device_desc, DEVICE_MEM_ALLOC_DESC);
    STRUCTURE(host_desc, HOST_MEM_ALLOC_DESC);
    return allocate(context, device, MEMORY_SHARED, size, alignment, out);
}

ze_result_t check_fill(const ze_command_queue_group_properties_t *group, const void *dst,
                       const void *pattern, size_t pattern_size, size_t size) {
    POINTER(dst);
    POINTER(pattern);
    REQUIRE(power_of_two(pattern_size) && pattern_size <= group->maxMemoryFillPatternSize,
            INVALID_SIZE, "this engine takes no pattern of %zu bytes", pattern_size);
    REQUIRE(size && size % pattern_size == 0, INVALID_SIZE,
            "the length is not a positive multiple of the pattern");
    REQUIRE((uintptr_t)dst % pattern_size == 0, INVALID_ARGUMENT,
            "the destination is not aligned to the pattern");
    return ZE_RESULT_SUCCESS;
}

ze_result_t check_region(const void *base, const ze_copy_region_t *region,
                         const ze_copy_region_t *other, uint32_t pitch, uint32_t slice_pitch,
                         struct pitched *out) {
    POINTER(base);
    POINTER(region);
    POINTER(other);
    REQUIRE(region->width == other->width && region->height == other->height &&
                region->depth == other->depth,
            INVALID_ARGUMENT, "the regions differ in extent");
    REQUIRE(region->width && region->height, INVALID_SIZE, "the region is empty");
    REQUIRE(region->width <= pitch, INVALID_ARGUMENT, "rows are wider than the pitch");
    size_t slice = (size_t)(region->height - 1) * pitch + region->width;
    REQUIRE(region->depth <= 1 || slice <= slice_pitch, INVALID_ARGUMENT,
            "slices are larger than the slice pitch");
    REQUIRE(region->depth <= 1 || slice_pitch % pitch == 0, INVALID_ARGUMENT,
            "the slice pitch is not a whole number of rows");
    out->pitch = pitch;
    out->slice_pitch = region->depth ? slice_pitch : 0;
    out->address = (char *)base + region->originX + region->originY * out->pitch +
                   region->originZ * out->slice_pitch;
    out->span = slice + (region->depth ? region->depth - 1 : 0) * out->slice_pitch;
    return ZE_RESULT_SUCCESS;
}
