/* Modules and kernels. */

enum {
    ZE_STRUCTURE_TYPE_MODULE_DESC = 0x1b,
    ZE_STRUCTURE_TYPE_KERNEL_DESC = 0x1d,
    ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES = 0x1e,
    ZE_STRUCTURE_TYPE_MODULE_PROGRAM_EXP_DESC = 0x20002,
};

enum {
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST = 1,
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE = 2,
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED = 4,
};

enum { ZE_CACHE_CONFIG_FLAG_LARGE_SLM = 1, ZE_CACHE_CONFIG_FLAG_LARGE_DATA = 2 };

typedef enum { ZE_MODULE_FORMAT_IL_SPIRV = 0, ZE_MODULE_FORMAT_NATIVE = 1 } ze_module_format_t;

typedef struct {
    uint32_t numConstants;
    const uint32_t *pConstantIds;
    const void **pConstantValues;
} ze_module_constants_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_module_format_t format;
    size_t inputSize;
    const uint8_t *pInputModule;
    const char *pBuildFlags;
    const ze_module_constants_t *pConstants;
} ze_module_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t count;
    const size_t *inputSizes;
    const uint8_t **pInputModules;
    const char **pBuildFlags;
    const ze_module_constants_t **pConstants;
} ze_module_program_exp_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t flags;
    const char *pKernelName;
} ze_kernel_desc_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t numKernelArgs, requiredGroupSizeX, requiredGroupSizeY, requiredGroupSizeZ;
    uint32_t requiredNumSubGroups, requiredSubgroupSize, maxSubgroupSize, maxNumSubgroups;
    uint32_t localMemSize, privateMemSize, spillMemSize;
    uint8_t uuid[32];
} ze_kernel_properties_t;

typedef struct {
    uint32_t groupCountX, groupCountY, groupCountZ;
} ze_group_count_t;

ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device,
                           const ze_module_desc_t *desc, ze_module_handle_t *out,
                           ze_module_build_log_handle_t *log);
ze_result_t zeModuleDestroy(ze_module_handle_t module);
ze_result_t zeModuleGetKernelNames(ze_module_handle_t module, uint32_t *count, const char **names);
ze_result_t zeModuleBuildLogDestroy(ze_module_build_log_handle_t log);
ze_result_t zeModuleBuildLogGetString(ze_module_build_log_handle_t log, size_t *size, char *text);
ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *desc,
                           ze_kernel_handle_t *out);
ze_result_t zeKernelDestroy(ze_kernel_handle_t kernel);
ze_result_t zeKernelSetGroupSize(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z);
ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t kernel, uint32_t index, size_t size,
                                     const void *value);
ze_result_t zeKernelGetProperties(ze_kernel_handle_t kernel, ze_kernel_properties_t *out);
ze_result_t zeModuleGetNativeBinary(ze_module_handle_t module, size_t *size, uint8_t *binary);
ze_result_t zeModuleGetGlobalPointer(ze_module_handle_t module, const char *name, size_t *size,
                                     void **address);
ze_result_t zeKernelSetCacheConfig(ze_kernel_handle_t kernel, uint32_t flags);
ze_result_t zeKernelSetIndirectAccess(ze_kernel_handle_t kernel, uint32_t flags);
ze_result_t zeKernelSetGlobalOffsetExp(ze_kernel_handle_t kernel, uint32_t x, uint32_t y,
                                       uint32_t z);
ze_result_t zeKernelSuggestMaxCooperativeGroupCount(ze_kernel_handle_t kernel, uint32_t *count);
ze_result_t zeCommandListAppendLaunchCooperativeKernel(ze_command_list_handle_t list,
                                                       ze_kernel_handle_t kernel,
                                                       const ze_group_count_t *groups,
                                                       ze_event_handle_t signal,
                                                       uint32_t wait_count,
                                                       ze_event_handle_t *waits);
