/* Drivers, devices and what they report. */

enum {
    ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES = 0x1,
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 0x3,
    ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES = 0x4,
    ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES = 0x5,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES = 0x6,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES = 0x7,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES = 0x8,
    ZE_STRUCTURE_TYPE_DEVICE_CACHE_PROPERTIES = 0x9,
    ZE_STRUCTURE_TYPE_EU_COUNT_EXT = 0x10005,
    ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES = 0x10008,
    ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT = 0x1000f, /* since 1.5 */
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 = 0x20006,
    ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC = 0x20021, /* since 1.10 */
};

enum {
    ZE_INIT_FLAG_GPU_ONLY = 1,
    ZE_INIT_DRIVER_TYPE_FLAG_GPU = 1, /* since 1.10 */
    ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1,
    ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE = 2,
    ZE_DEVICE_PROPERTY_FLAG_ECC = 4,
    ZE_DEVICE_MODULE_FLAG_FP16 = 1,
    ZE_DEVICE_MODULE_FLAG_FP64 = 2,
    ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS = 4,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 1,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY = 2,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS = 4,
    ZE_MEMORY_ACCESS_CAP_FLAG_RW = 1,
    ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT = 4,
    ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT_ATOMIC = 8,
};

typedef enum { ZE_API_VERSION_1_0 = 0x10000 } ze_api_version_t;
typedef enum { ZE_DEVICE_TYPE_GPU = 1, ZE_DEVICE_TYPE_CPU = 2 } ze_device_type_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
} ze_init_driver_type_desc_t; /* since 1.10 */

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint8_t uuid[16];
    uint32_t driverVersion;
} ze_driver_properties_t;

typedef struct {
    char name[256];
    uint32_t version;
} ze_driver_extension_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_device_type_t type;
    uint32_t vendorId, deviceId, flags, subdeviceId, coreClockRate;
    uint64_t maxMemAllocSize;
    uint32_t maxHardwareContexts, maxCommandQueuePriority, numThreadsPerEU;
    uint32_t physicalEUSimdWidth, numEUsPerSubslice, numSubslicesPerSlice, numSlices;
    uint64_t timerResolution;
    uint32_t timestampValidBits, kernelTimestampValidBits;
    uint8_t uuid[16];
    char name[256];
} ze_device_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t ipVersion;
} ze_device_ip_version_ext_t; /* since 1.5 */

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t numTotalEUs;
} ze_eu_count_ext_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t maxTotalGroupSize, maxGroupSizeX, maxGroupSizeY, maxGroupSizeZ;
    uint32_t maxGroupCountX, maxGroupCountY, maxGroupCountZ;
    uint32_t maxSharedLocalMemory, numSubGroupSizes;
    uint32_t subGroupSizes[8];
} ze_device_compute_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t spirvVersionSupported, flags, fp16flags, fp32flags, fp64flags;
    uint32_t maxArgumentsSize, printfBufferSize;
    uint8_t nativeKernelSupported[16];
} ze_device_module_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t flags;
    size_t maxMemoryFillPatternSize;
    uint32_t numQueues;
} ze_command_queue_group_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t flags, maxClockRate, maxBusWidth;
    uint64_t totalSize;
    char name[256];
} ze_device_memory_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t hostAllocCapabilities, deviceAllocCapabilities;
    uint32_t sharedSingleDeviceAllocCapabilities, sharedCrossDeviceAllocCapabilities;
    uint32_t sharedSystemAllocCapabilities;
} ze_device_memory_access_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t flags;
    size_t cacheSize;
} ze_device_cache_properties_t;

typedef struct {
    uint32_t domain, bus, device, function;
} ze_pci_address_ext_t;

typedef struct {
    int32_t genVersion, width;
    int64_t maxBandwidth;
} ze_pci_speed_ext_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_pci_address_ext_t address;
    ze_pci_speed_ext_t maxSpeed;
} ze_pci_ext_properties_t;

ze_result_t zeInit(uint32_t flags);
ze_result_t zeInitDrivers(uint32_t *count, ze_driver_handle_t *drivers,
                          ze_init_driver_type_desc_t *desc);
ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *drivers);
ze_result_t zeDriverGetApiVersion(ze_driver_handle_t driver, ze_api_version_t *version);
ze_result_t zeDriverGetProperties(ze_driver_handle_t driver, ze_driver_properties_t *out);
ze_result_t zeDriverGetExtensionProperties(ze_driver_handle_t driver, uint32_t *count,
                                           ze_driver_extension_properties_t *out);
ze_result_t zeDriverGetLastErrorDescription(ze_driver_handle_t driver, const char **text);
ze_result_t zeDeviceGet(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *devices);
ze_result_t zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *count,
                                  ze_device_handle_t *devices);
ze_result_t zeDeviceGetProperties(ze_device_handle_t device, ze_device_properties_t *out);
ze_result_t zeDeviceGetComputeProperties(ze_device_handle_t device,
                                         ze_device_compute_properties_t *out);
ze_result_t zeDeviceGetModuleProperties(ze_device_handle_t device,
                                        ze_device_module_properties_t *out);
ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t device, uint32_t *count,
                                                   ze_command_queue_group_properties_t *out);
ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t device, uint32_t *count,
                                        ze_device_memory_properties_t *out);
ze_result_t zeDeviceGetMemoryAccessProperties(ze_device_handle_t device,
                                              ze_device_memory_access_properties_t *out);
ze_result_t zeDeviceGetCacheProperties(ze_device_handle_t device, uint32_t *count,
                                       ze_device_cache_properties_t *out);
ze_result_t zeDevicePciGetPropertiesExt(ze_device_handle_t device, ze_pci_ext_properties_t *out);
ze_result_t zeDeviceGetStatus(ze_device_handle_t device);
