/* Allocations, and where they live. */

enum {
    ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC = 0x15,
    ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16,
    ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC = 0x20001,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC = 0x20037, /* since 1.14 */
};

enum { ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE = 1 };

typedef enum {
    ZE_MEMORY_ADVICE_SET_READ_MOSTLY = 0,
    ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY = 1,
    ZE_MEMORY_ADVICE_SET_PREFERRED_LOCATION = 2,
    ZE_MEMORY_ADVICE_CLEAR_PREFERRED_LOCATION = 3,
    ZE_MEMORY_ADVICE_SET_NON_ATOMIC_MOSTLY = 4,
    ZE_MEMORY_ADVICE_CLEAR_NON_ATOMIC_MOSTLY = 5,
    ZE_MEMORY_ADVICE_BIAS_CACHED = 6,
    ZE_MEMORY_ADVICE_BIAS_UNCACHED = 7,
    ZE_MEMORY_ADVICE_SET_SYSTEM_MEMORY_PREFERRED_LOCATION = 8,  /* since 1.7 */
    ZE_MEMORY_ADVICE_CLEAR_SYSTEM_MEMORY_PREFERRED_LOCATION = 9 /* since 1.7 */
} ze_memory_advice_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags, ordinal;
} ze_device_mem_alloc_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
} ze_host_mem_alloc_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
} ze_relaxed_allocation_limits_exp_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    void *pSystemMemory;
    uint64_t size;
} ze_external_memmap_sysmem_ext_desc_t; /* since 1.14 */

ze_result_t zeMemAllocShared(ze_context_handle_t context,
                             const ze_device_mem_alloc_desc_t *device_desc,
                             const ze_host_mem_alloc_desc_t *host_desc, size_t size,
                             size_t alignment, ze_device_handle_t device, void **out);
ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc,
                             size_t size, size_t alignment, ze_device_handle_t device, void **out);
ze_result_t zeMemAllocHost(ze_context_handle_t context, const ze_host_mem_alloc_desc_t *desc,
                           size_t size, size_t alignment, void **out);
ze_result_t zeMemFree(ze_context_handle_t context, void *address);
ze_result_t zeContextMakeMemoryResident(ze_context_handle_t context, ze_device_handle_t device,
                                        void *address, size_t size);
ze_result_t zeContextEvictMemory(ze_context_handle_t context, ze_device_handle_t device,
                                 void *address, size_t size);
ze_result_t zeDeviceCanAccessPeer(ze_device_handle_t device, ze_device_handle_t peer, uint8_t *out);
ze_result_t zeCommandListAppendMemoryCopyFromContext(
    ze_command_list_handle_t list, void *dst, ze_context_handle_t src_context, const void *src,
    size_t size, ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits);
ze_result_t zeCommandListAppendMemoryPrefetch(ze_command_list_handle_t list, const void *address,
                                              size_t size);
ze_result_t zeCommandListAppendMemAdvise(ze_command_list_handle_t list, ze_device_handle_t device,
                                         const void *address, size_t size,
                                         ze_memory_advice_t advice);
