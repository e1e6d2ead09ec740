/* The checks on allocations, advice, fills and region copies. */
#include <unistd.h>

#include "driver.h"

static bool power_of_two(size_t n) { return n && !(n & (n - 1)); }

/* What is chained to the descriptor of an allocation. */
struct extensions {
    const ze_relaxed_allocation_limits_exp_desc_t *relaxed;
    const ze_external_memmap_sysmem_ext_desc_t *imported;
};

static ze_result_t read_chain(const void *next, enum memory_kind kind, struct extensions *out) {
    while (next) {
        ze_structure_type_t stype = *(const ze_structure_type_t *)next;
        if (stype == ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC && !out->relaxed) {
            out->relaxed = next;
            next = out->relaxed->pNext;
            REQUIRE(has_extension(RELAXED_LIMITS_EXTENSION), UNSUPPORTED_ENUMERATION,
                    "needs " RELAXED_LIMITS_EXTENSION);
            REQUIRE(out->relaxed->flags == ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE,
                    INVALID_ARGUMENT, "the relaxed limits lack the flag MAX_SIZE");
            continue;
        }
        REQUIRE(stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC && !out->imported &&
                    kind == MEMORY_HOST,
                UNSUPPORTED_ENUMERATION, "pNext leads to a structure that does not belong here");
        REQUIRE(has_extension(SYSMEM_EXTENSION), UNSUPPORTED_ENUMERATION,
                "needs " SYSMEM_EXTENSION);
        out->imported = next;
        next = out->imported->pNext;
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t import(ze_context_handle_t context,
                          const ze_external_memmap_sysmem_ext_desc_t *desc, size_t size,
                          void **out) {
    POINTER(desc->pSystemMemory);
    REQUIRE(desc->size == size, INVALID_SIZE, "the two sizes differ");
    REQUIRE(((uintptr_t)desc->pSystemMemory | size) % (size_t)getpagesize() == 0, INVALID_ARGUMENT,
            "the range is not whole pages");
    TRY(backend_import(context, desc->pSystemMemory, size));
    *out = desc->pSystemMemory;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t allocate(ze_context_handle_t context, ze_device_handle_t device,
                            enum memory_kind kind, const void *chain, size_t size, size_t alignment,
                            void **out) {
    POINTER(out);
    struct extensions extensions = {0};
    TRY(read_chain(chain, kind, &extensions));
    ze_device_handle_t measure = device ? device : the_driver.devices;
    REQUIRE(size && (extensions.relaxed || size <= measure->properties.maxMemAllocSize),
            UNSUPPORTED_SIZE, "%zu bytes is not a legal size", size);
    if (extensions.relaxed && device && size > device->memory)
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_SIZE, "%zu bytes is more than the device has",
                      size);
    REQUIRE(!alignment || power_of_two(alignment), UNSUPPORTED_ALIGNMENT,
            "the alignment is not a power of two");
    if (size > SIZE_MAX / 4 || alignment > SIZE_MAX / 4) /* so that a backend may add them */
        return refuse(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, "no address space is that large");
    if (extensions.imported) return import(context, extensions.imported, size, out);
    return backend_allocate(context, device, kind, size, alignment, out);
}

ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc,
                             size_t size, size_t alignment, ze_device_handle_t device, void **out) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    EXTENSIBLE(desc, DEVICE_MEM_ALLOC_DESC);
    return allocate(context, device, MEMORY_DEVICE, desc->pNext, size, alignment, out);
}

ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *desc,
                           size_t size, size_t alignment, void **out) {
    ENTER(context, CONTEXT);
    EXTENSIBLE(desc, HOST_MEM_ALLOC_DESC);
    return allocate(context, NULL, MEMORY_HOST, desc->pNext, size, alignment, out);
}

ze_result_t zeMemAllocShared(ze_context_handle_t context,
                             const ze_device_mem_alloc_desc_t *device_desc,
                             const ze_host_mem_alloc_desc_t *host_desc, size_t size,
                             size_t alignment, ze_device_handle_t device, void **out) {
    ENTER(context, CONTEXT);
    if (device) HANDLE(device, DEVICE);
    EXTENSIBLE(device_desc, DEVICE_MEM_ALLOC_DESC);
    STRUCTURE(host_desc, HOST_MEM_ALLOC_DESC); /* Intel's driver seeks the limits in the other. */
    return allocate(context, device, MEMORY_SHARED, device_desc->pNext, size, alignment, out);
}

ze_result_t check_advice(ze_device_handle_t device, ze_memory_advice_t advice) {
    HANDLE(device, DEVICE);
    REQUIRE(advice <= ZE_MEMORY_ADVICE_CLEAR_SYSTEM_MEMORY_PREFERRED_LOCATION, INVALID_ENUMERATION,
            "no such advice");
    if (advice > ZE_MEMORY_ADVICE_BIAS_UNCACHED) SINCE(7);
    return ZE_RESULT_SUCCESS;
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
