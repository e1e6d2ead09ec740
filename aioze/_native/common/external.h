/* What a driver supplies to memory.c for memory that a file descriptor stands for. */
#pragma once
#include "driver.h"

/* Returns the ZE_EXTERNAL_MEMORY_TYPE flags that the device can import and export. */
uint32_t backend_external_types(ze_device_handle_t device);

/* As backend_allocate(), for memory that has a descriptor until zeMemFree. */
ze_result_t backend_allocate_exported(ze_context_handle_t context, ze_device_handle_t device,
                                      enum memory_kind kind, size_t size, size_t alignment,
                                      void **out);
/* Makes an allocation of the first `size` bytes behind the client's descriptor. */
ze_result_t backend_open(ze_context_handle_t context, ze_device_handle_t device,
                         enum memory_kind kind, int descriptor, size_t size, void **out);

/* What zeMemGetAllocProperties reports of an allocation. */
struct allocation_facts {
    enum memory_kind kind;
    ze_device_handle_t device;
    uint64_t id;
    int descriptor; /* -1 unless it came from backend_allocate_exported() */
};

/* Describes the allocation that holds the address. Returns false if there is none. */
bool backend_describe(ze_context_handle_t context, const void *address,
                      struct allocation_facts *out);
