/* The checks on allocations, advice, fills and region copies. */
#include <unistd.h>

#include "external.h"

static bool power_of_two(size_t n) { return n && !(n & (n - 1)); }

/* The extensions that are chained to an allocation's descriptor. At most one of the last three is
 * set: pages of the client's to import, a wish to export, or a file descriptor to open. */
struct extensions {
    const ze_relaxed_allocation_limits_exp_desc_t *relaxed;
    const ze_external_memmap_sysmem_ext_desc_t *imported;
    const ze_external_memory_export_desc_t *exported;
    const ze_external_memory_import_fd_t *opened;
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
        bool has_source = out->imported || out->exported || out->opened;
        if (stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC && !has_source) {
            out->exported = next;
            next = out->exported->pNext;
            continue;
        }
        if (stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD && !has_source) {
            out->opened = next;
            next = out->opened->pNext;
            continue;
        }
        REQUIRE(stype == ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC && !has_source &&
                    kind == MEMORY_HOST,
                UNSUPPORTED_ENUMERATION, "pNext leads to a structure that does not belong here");
        REQUIRE(has_extension(SYSMEM_EXTENSION), UNSUPPORTED_ENUMERATION,
                "needs " SYSMEM_EXTENSION);
        out->imported = next;
        next = out->imported->pNext;
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t import_pages(ze_context_handle_t context,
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

static ze_result_t check_external(ze_device_handle_t device, enum memory_kind kind, uint32_t type) {
    REQUIRE(kind != MEMORY_SHARED, UNSUPPORTED_FEATURE, "shared memory has no descriptor");
    REQUIRE(power_of_two(type) && type & backend_external_types(device), UNSUPPORTED_ENUMERATION,
            "the flags are not one of the device's types of external memory");
    return ZE_RESULT_SUCCESS;
}

static ze_result_t allocate(ze_context_handle_t context, ze_device_handle_t device,
                            enum memory_kind kind, const void *chain, size_t size, size_t alignment,
                            void **out) {
    POINTER(out);
    struct extensions extensions = {0};
    TRY(read_chain(chain, kind, &extensions));
    ze_device_handle_t limiting_device = device ? device : the_driver.devices;
    REQUIRE(kind != MEMORY_HOST || !extensions.relaxed || extensions.relaxed == chain,
            UNSUPPORTED_SIZE,
            "Intel's driver seeks the relaxed limits of host memory first in pNext");
    REQUIRE(size && (extensions.relaxed || size <= limiting_device->properties.maxMemAllocSize),
            UNSUPPORTED_SIZE, "%zu bytes is not a legal size", size);
    if (extensions.relaxed && device && size > device->memory)
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_SIZE,
                      "%zu bytes is more than the device has, which is %zu", size,
                      (size_t)device->memory);
    REQUIRE(!alignment || power_of_two(alignment), UNSUPPORTED_ALIGNMENT,
            "the alignment is not a power of two");
    /* This bound lets a backend add the size and the alignment without overflow. */
    if (size > SIZE_MAX / 4 || alignment > SIZE_MAX / 4)
        return refuse(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, "no address space is that large");
    if (extensions.imported) return import_pages(context, extensions.imported, size, out);
    if (extensions.opened) {
        TRY(check_external(limiting_device, kind, extensions.opened->flags));
        return backend_open(context, device, kind, extensions.opened->fd, size, out);
    }
    if (extensions.exported) {
        TRY(check_external(limiting_device, kind, extensions.exported->flags));
        return backend_allocate_exported(context, device, kind, size, alignment, out);
    }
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
    /* Extensions belong on the device's descriptor: that is where Intel's driver looks for them. */
    STRUCTURE(host_desc, HOST_MEM_ALLOC_DESC);
    return allocate(context, device, MEMORY_SHARED, device_desc->pNext, size, alignment, out);
}

ze_result_t zeDeviceGetExternalMemoryProperties(ze_device_handle_t device,
                                                ze_device_external_memory_properties_t *out) {
    ENTER(device, DEVICE);
    STRUCTURE(out, DEVICE_EXTERNAL_MEMORY_PROPERTIES);
    out->memoryAllocationImportTypes = backend_external_types(device);
    out->memoryAllocationExportTypes = out->memoryAllocationImportTypes;
    out->imageImportTypes = out->imageExportTypes = 0;
    return ZE_RESULT_SUCCESS;
}

/* As on Intel's driver, an exported descriptor stays the driver's, and zeMemFree closes it. */
ze_result_t zeMemGetAllocProperties(ze_context_handle_t context, const void *address,
                                    ze_memory_allocation_properties_t *out,
                                    ze_device_handle_t *device) {
    static const uint32_t types[] = {[MEMORY_DEVICE] = ZE_MEMORY_TYPE_DEVICE,
                                     [MEMORY_HOST] = ZE_MEMORY_TYPE_HOST,
                                     [MEMORY_SHARED] = ZE_MEMORY_TYPE_SHARED};
    ENTER(context, CONTEXT);
    POINTER(address);
    EXTENSIBLE(out, MEMORY_ALLOCATION_PROPERTIES);
    struct allocation_facts facts = {.descriptor = -1};
    bool found = backend_describe(context, address, &facts);
    out->type = found ? types[facts.kind] : ZE_MEMORY_TYPE_UNKNOWN;
    out->id = facts.id;
    out->pageSize = found ? (uint64_t)getpagesize() : 0;
    if (device) *device = facts.device;
    ze_external_memory_export_fd_t *export = out->pNext;
    if (!export) return ZE_RESULT_SUCCESS;
    STRUCTURE(export, EXTERNAL_MEMORY_EXPORT_FD);
    ze_device_handle_t exporter = facts.device ? facts.device : the_driver.devices;
    TRY(check_external(exporter, facts.kind, export->flags));
    /* Without the wish at allocation, Intel's driver would export the whole pool that a small
     * allocation came from. */
    REQUIRE(facts.descriptor >= 0, INVALID_ARGUMENT, "the memory was not allocated for export");
    export->fd = facts.descriptor;
    return ZE_RESULT_SUCCESS;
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
