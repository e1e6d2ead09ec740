/* Contexts, lists, queues, fences and events. */

enum {
    ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xd,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC = 0xe,
    ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC = 0xf,
    ZE_STRUCTURE_TYPE_EVENT_POOL_DESC = 0x10,
    ZE_STRUCTURE_TYPE_EVENT_DESC = 0x11,
    ZE_STRUCTURE_TYPE_FENCE_DESC = 0x12,
};

enum {
    ZE_COMMAND_QUEUE_FLAG_IN_ORDER = 2, /* since 1.7 */
    ZE_COMMAND_LIST_FLAG_IN_ORDER = 8,  /* since 1.7 */
    ZE_EVENT_POOL_FLAG_HOST_VISIBLE = 1,
    ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP = 4,
    ZE_EVENT_SCOPE_FLAG_HOST = 4,
};

typedef enum { ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2 } ze_command_queue_mode_t;

typedef enum {
    ZE_COMMAND_QUEUE_PRIORITY_NORMAL = 0,
    ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW = 1,
    ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH = 2
} ze_command_queue_priority_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
} ze_context_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t ordinal, index, flags;
    ze_command_queue_mode_t mode;
    ze_command_queue_priority_t priority;
} ze_command_queue_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t commandQueueGroupOrdinal, flags;
} ze_command_list_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
} ze_fence_desc_t;

typedef struct {
    uint32_t originX, originY, originZ, width, height, depth;
} ze_copy_region_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags, count;
} ze_event_pool_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t index, signal, wait;
} ze_event_desc_t;

typedef struct {
    uint64_t kernelStart, kernelEnd;
} ze_kernel_timestamp_data_t;

typedef struct {
    ze_kernel_timestamp_data_t global, context;
} ze_kernel_timestamp_result_t;

ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *desc,
                            ze_context_handle_t *out);
ze_result_t zeContextDestroy(ze_context_handle_t context);
ze_result_t zeContextGetStatus(ze_context_handle_t context);
ze_result_t zeCommandQueueCreate(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_command_queue_desc_t *desc,
                                 ze_command_queue_handle_t *out);
ze_result_t zeCommandQueueDestroy(ze_command_queue_handle_t queue);
ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t queue, uint32_t count,
                                              ze_command_list_handle_t *lists,
                                              ze_fence_handle_t fence);
ze_result_t zeFenceCreate(ze_command_queue_handle_t queue, const ze_fence_desc_t *desc,
                          ze_fence_handle_t *out);
ze_result_t zeFenceDestroy(ze_fence_handle_t fence);
ze_result_t zeFenceHostSynchronize(ze_fence_handle_t fence, uint64_t timeout);
ze_result_t zeFenceQueryStatus(ze_fence_handle_t fence);
ze_result_t zeFenceReset(ze_fence_handle_t fence);
ze_result_t zeCommandListCreate(ze_context_handle_t context, ze_device_handle_t device,
                                const ze_command_list_desc_t *desc, ze_command_list_handle_t *out);
ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *desc,
                                         ze_command_list_handle_t *out);
ze_result_t zeCommandListDestroy(ze_command_list_handle_t list);
ze_result_t zeCommandListClose(ze_command_list_handle_t list);
ze_result_t zeCommandListReset(ze_command_list_handle_t list);
ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t list, uint64_t timeout);
ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t signal,
                                       uint32_t wait_count, ze_event_handle_t *waits);
ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *dst,
                                          const void *src, size_t size, ze_event_handle_t signal,
                                          uint32_t wait_count, ze_event_handle_t *waits);
ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *dst,
                                          const void *pattern, size_t pattern_size, size_t size,
                                          ze_event_handle_t signal, uint32_t wait_count,
                                          ze_event_handle_t *waits);
ze_result_t zeCommandListAppendMemoryCopyRegion(
    ze_command_list_handle_t list, void *dst, const ze_copy_region_t *dst_region,
    uint32_t dst_pitch, uint32_t dst_slice_pitch, const void *src,
    const ze_copy_region_t *src_region, uint32_t src_pitch, uint32_t src_slice_pitch,
    ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits);
ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list,
                                            ze_kernel_handle_t kernel,
                                            const ze_group_count_t *groups,
                                            ze_event_handle_t signal, uint32_t wait_count,
                                            ze_event_handle_t *waits);
ze_result_t zeCommandListImmediateAppendCommandListsExp(
    ze_command_list_handle_t list, uint32_t count, ze_command_list_handle_t *lists,
    ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits);
ze_result_t zeEventPoolCreate(ze_context_handle_t context, const ze_event_pool_desc_t *desc,
                              uint32_t device_count, ze_device_handle_t *devices,
                              ze_event_pool_handle_t *out);
ze_result_t zeEventPoolDestroy(ze_event_pool_handle_t pool);
ze_result_t zeEventCreate(ze_event_pool_handle_t pool, const ze_event_desc_t *desc,
                          ze_event_handle_t *out);
ze_result_t zeEventDestroy(ze_event_handle_t event);
ze_result_t zeEventHostSignal(ze_event_handle_t event);
ze_result_t zeEventHostSynchronize(ze_event_handle_t event, uint64_t timeout);
ze_result_t zeEventQueryStatus(ze_event_handle_t event);
ze_result_t zeEventHostReset(ze_event_handle_t event);
ze_result_t zeEventQueryKernelTimestamp(ze_event_handle_t event, ze_kernel_timestamp_result_t *out);
ze_result_t zeDeviceGetGlobalTimestamps(ze_device_handle_t device, uint64_t *host_time,
                                        uint64_t *ticks);
