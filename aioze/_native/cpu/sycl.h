/* The further part of Level Zero that SYCL needs to run on this driver, and that aioze needs only
 * to share memory and queues with SYCL. test_declarations.py compares it with the real headers. */
#pragma once
#include "../ze.h"

enum {
    ZE_STRUCTURE_TYPE_MODULE_PROPERTIES = 0x1c,
    ZE_STRUCTURE_TYPE_DEVICE_P2P_PROPERTIES = 0xb,
    ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS = 1,
    ZE_DEVICE_P2P_PROPERTY_FLAG_ACCESS = 1,
};

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t flags;
} ze_module_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t flags;
} ze_device_p2p_properties_t;

ze_result_t zeCommandListAppendSignalEvent(ze_command_list_handle_t list, ze_event_handle_t signal);
ze_result_t zeCommandListAppendWaitOnEvents(ze_command_list_handle_t list, uint32_t wait_count,
                                            ze_event_handle_t *waits);
ze_result_t zeCommandQueueSynchronize(ze_command_queue_handle_t queue, uint64_t timeout);
ze_result_t zeKernelSuggestGroupSize(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z,
                                     uint32_t *group_x, uint32_t *group_y, uint32_t *group_z);
ze_result_t zeKernelGetName(ze_kernel_handle_t kernel, size_t *size, char *name);
ze_context_handle_t zeDriverGetDefaultContext(ze_driver_handle_t driver);
ze_result_t zeMemGetAddressRange(ze_context_handle_t context, const void *address, void **base,
                                 size_t *size);
ze_result_t zeModuleGetProperties(ze_module_handle_t module, ze_module_properties_t *out);
ze_result_t zeDeviceGetP2PProperties(ze_device_handle_t device, ze_device_handle_t peer,
                                     ze_device_p2p_properties_t *out);

#define SYCL_FUNCTIONS                                                                             \
    FUNCTION(zeCommandListAppendSignalEvent, CommandList, 18, 0)                                   \
    FUNCTION(zeCommandListAppendWaitOnEvents, CommandList, 19, 0)                                  \
    FUNCTION(zeCommandQueueSynchronize, CommandQueue, 3, 0)                                        \
    FUNCTION(zeKernelSuggestGroupSize, Kernel, 4, 0)                                               \
    FUNCTION(zeKernelGetName, Kernel, 11, 0)                                                       \
    FUNCTION(zeDriverGetDefaultContext, Driver, 8, 14)                                             \
    FUNCTION(zeMemGetAddressRange, Mem, 5, 0)                                                      \
    FUNCTION(zeModuleGetProperties, Module, 6, 0)                                                  \
    FUNCTION(zeDeviceGetP2PProperties, Device, 11, 0)
