/* Memory that a file descriptor stands for. */

enum {
    ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES = 0xc,
    ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES = 0x17,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC = 0x18,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD = 0x19,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD = 0x1a,
};

enum { ZE_EXTERNAL_MEMORY_TYPE_FLAG_OPAQUE_FD = 1, ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF = 2 };

enum {
    ZE_MEMORY_TYPE_UNKNOWN = 0,
    ZE_MEMORY_TYPE_HOST = 1,
    ZE_MEMORY_TYPE_DEVICE = 2,
    ZE_MEMORY_TYPE_SHARED = 3,
};

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t memoryAllocationImportTypes, memoryAllocationExportTypes;
    uint32_t imageImportTypes, imageExportTypes;
} ze_device_external_memory_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t type;
    uint64_t id, pageSize;
} ze_memory_allocation_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
} ze_external_memory_export_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
    int fd;
} ze_external_memory_import_fd_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
    int fd;
} ze_external_memory_export_fd_t;

ze_result_t zeDeviceGetExternalMemoryProperties(ze_device_handle_t device,
                                                ze_device_external_memory_properties_t *out);
ze_result_t zeMemGetAllocProperties(ze_context_handle_t context, const void *address,
                                    ze_memory_allocation_properties_t *out,
                                    ze_device_handle_t *device);
