/* Start-up, and the queries that are answered from what backend_start() wrote down. */
#include "driver.h"

enum { ALL_INIT_FLAGS = 3 }; /* GPU_ONLY and VPU_ONLY */

struct _ze_driver_handle_t the_driver;

static ze_result_t start_result = ZE_RESULT_ERROR_UNINITIALIZED;
static char start_failure[512];

static void start(void) {
    start_result = backend_start();
    if (start_result) {
        snprintf(start_failure, sizeof start_failure, "%s", last_description());
        return;
    }
    handle_init(&the_driver.handle, HANDLE_DRIVER, NULL);
    for (uint32_t i = 0; i < the_driver.device_count + the_driver.sub_device_count; i++) {
        handle_init(&the_driver.devices[i].handle, HANDLE_DEVICE, NULL);
        the_driver.devices[i].index = i;
    }
}

static ze_result_t start_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return start_result;
}

/* Returns why zeInit failed. Level Zero's call for error descriptions needs a driver's handle, and
 * after that failure there is none. */
EXPORT const char *aiozeStartFailure(void) { return start_failure; }

uint32_t enumerate(uint32_t *count, const void *out, uint32_t available) {
    bool asks_for_count = *count == 0;
    if (asks_for_count || *count > available) *count = available;
    return out && !asks_for_count ? *count : 0;
}

ze_result_t zeInit(uint32_t flags) {
    REQUIRE(flags <= ALL_INIT_FLAGS, INVALID_ENUMERATION, "unknown flags");
    INTERCEPT();
    return start_once();
}

ze_result_t zeInitDrivers(uint32_t *count, ze_driver_handle_t *drivers,
                          ze_init_driver_type_desc_t *desc) {
    STRUCTURE(desc, INIT_DRIVER_TYPE_DESC);
    INTERCEPT();
    TRY(start_once());
    /* This is no misuse, because the client cannot know the version before this call. */
    if (the_driver.version < API(10)) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    return zeDriverGet(count, drivers);
}

ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *drivers) {
    POINTER(count);
    TRY(start_result);
    if (enumerate(count, drivers, 1)) drivers[0] = &the_driver;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetApiVersion(ze_driver_handle_t driver, ze_api_version_t *version) {
    ENTER(driver, DRIVER);
    POINTER(version);
    *version = (ze_api_version_t)driver->version;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetProperties(ze_driver_handle_t driver, ze_driver_properties_t *out) {
    ENTER(driver, DRIVER);
    /* The stype is not checked: loaders call this themselves, and some leave it unset. */
    POINTER(out);
    memcpy(out->uuid, driver->extensions[0].name, sizeof out->uuid);
    out->driverVersion = driver->release;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetExtensionProperties(ze_driver_handle_t driver, uint32_t *count,
                                           ze_driver_extension_properties_t *out) {
    ENTER(driver, DRIVER);
    POINTER(count);
    uint32_t wanted = enumerate(count, out, driver->extension_count);
    for (uint32_t i = 0; i < wanted; i++) out[i] = driver->extensions[i];
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDriverGetLastErrorDescription(ze_driver_handle_t driver, const char **text) {
    HANDLE(driver, DRIVER);
    SINCE(6);
    POINTER(text);
    *text = last_description();
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGet(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *devices) {
    ENTER(driver, DRIVER);
    POINTER(count);
    uint32_t wanted = enumerate(count, devices, driver->device_count);
    for (uint32_t i = 0; i < wanted; i++) devices[i] = &driver->devices[i];
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetSubDevices(ze_device_handle_t device, uint32_t *count,
                                  ze_device_handle_t *devices) {
    ENTER(device, DEVICE);
    POINTER(count);
    ze_device_handle_t children[MAX_DEVICES], all = &the_driver.devices[the_driver.device_count];
    uint32_t found = 0;
    for (uint32_t i = 0; i < the_driver.sub_device_count; i++)
        if (all[i].parent == device) children[found++] = &all[i];
    uint32_t wanted = enumerate(count, devices, found);
    for (uint32_t i = 0; i < wanted; i++) devices[i] = children[i];
    return ZE_RESULT_SUCCESS;
}

/* Writes a properties structure, except for the stype and pNext that the caller set. */
#define ANSWER(out, facts)                                                                         \
    do {                                                                                           \
        __typeof__(*(out)) answer_ = (facts);                                                      \
        answer_.stype = (out)->stype;                                                              \
        answer_.pNext = (out)->pNext;                                                              \
        *(out) = answer_;                                                                          \
    } while (0)

ze_result_t zeDeviceGetProperties(ze_device_handle_t device, ze_device_properties_t *out) {
    ENTER(device, DEVICE);
    POINTER(out);
    /* Since API 1.2, the stype chooses whether the timer's resolution is a rate or a period. */
    bool as_rate = out->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
    REQUIRE(as_rate || out->stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, INVALID_ENUMERATION,
            "stype is not DEVICE_PROPERTIES");
    ze_device_ip_version_ext_t *ip = out->pNext;
    if (ip) {
        REQUIRE(ip->stype == ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT && !ip->pNext &&
                    has_extension(IP_VERSION_EXTENSION),
                UNSUPPORTED_ENUMERATION, "pNext leads to no extension that the driver lists");
        ip->ipVersion = device->ip_version;
    }
    ANSWER(out, device->properties);
    out->timerResolution = as_rate ? device->ticks_per_second : SECOND / device->ticks_per_second;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetComputeProperties(ze_device_handle_t device,
                                         ze_device_compute_properties_t *out) {
    ENTER(device, DEVICE);
    STRUCTURE(out, DEVICE_COMPUTE_PROPERTIES);
    ANSWER(out, device->compute);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetModuleProperties(ze_device_handle_t device,
                                        ze_device_module_properties_t *out) {
    ENTER(device, DEVICE);
    STRUCTURE(out, DEVICE_MODULE_PROPERTIES);
    ANSWER(out, device->modules);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t device, uint32_t *count,
                                                   ze_command_queue_group_properties_t *out) {
    ENTER(device, DEVICE);
    POINTER(count);
    uint32_t wanted = enumerate(count, out, device->group_count);
    for (uint32_t i = 0; i < wanted; i++) {
        STRUCTURE(&out[i], COMMAND_QUEUE_GROUP_PROPERTIES);
        ANSWER(&out[i], device->groups[i]);
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t device, uint32_t *count,
                                        ze_device_memory_properties_t *out) {
    ENTER(device, DEVICE);
    POINTER(count);
    if (enumerate(count, out, 1)) {
        STRUCTURE(out, DEVICE_MEMORY_PROPERTIES);
        ze_device_memory_properties_t memory = {
            .maxClockRate = device->memory_clock, .totalSize = device->memory, .name = "DDR"};
        ANSWER(out, memory);
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetMemoryAccessProperties(ze_device_handle_t device,
                                              ze_device_memory_access_properties_t *out) {
    ENTER(device, DEVICE);
    STRUCTURE(out, DEVICE_MEMORY_ACCESS_PROPERTIES);
    uint32_t atomic = device->host_atomics ? ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT_ATOMIC : 0;
    out->deviceAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW;
    out->hostAllocCapabilities = ZE_MEMORY_ACCESS_CAP_FLAG_RW | atomic;
    out->sharedSingleDeviceAllocCapabilities =
        ZE_MEMORY_ACCESS_CAP_FLAG_RW |
        (device->concurrent_shared ? ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT | atomic : 0);
    out->sharedCrossDeviceAllocCapabilities = out->sharedSystemAllocCapabilities = 0;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetCacheProperties(ze_device_handle_t device, uint32_t *count,
                                       ze_device_cache_properties_t *out) {
    ENTER(device, DEVICE);
    POINTER(count);
    uint32_t wanted = enumerate(count, out, device->cache_count);
    for (uint32_t i = 0; i < wanted; i++) {
        STRUCTURE(&out[i], DEVICE_CACHE_PROPERTIES);
        ANSWER(&out[i], (ze_device_cache_properties_t){.cacheSize = device->caches[i]});
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDevicePciGetPropertiesExt(ze_device_handle_t device, ze_pci_ext_properties_t *out) {
    ENTER(device, DEVICE);
    REQUIRE(has_extension(PCI_EXTENSION), UNSUPPORTED_FEATURE, "needs " PCI_EXTENSION);
    STRUCTURE(out, PCI_EXT_PROPERTIES);
    out->address = device->pci;
    out->maxSpeed = (ze_pci_speed_ext_t){-1, -1, -1}; /* unknown */
    return ZE_RESULT_SUCCESS;
}

/* As on Intel's driver, a hang shows only in zeDeviceGetStatus. */
ze_result_t zeContextGetStatus(ze_context_handle_t context) {
    ENTER(context, CONTEXT);
    return ZE_RESULT_SUCCESS;
}

void add_extension(const char *name) {
    ze_driver_extension_properties_t *entry = &the_driver.extensions[the_driver.extension_count++];
    snprintf(entry->name, sizeof entry->name, "%s", name);
    entry->version = API(0);
}

bool has_extension(const char *name) {
    for (uint32_t i = 0; i < the_driver.extension_count; i++)
        if (!strcmp(the_driver.extensions[i].name, name)) return true;
    return false;
}

void add_cache(ze_device_handle_t device, size_t size) {
    device->caches[device->cache_count++] = size;
}

void add_queue_group(ze_device_handle_t device, bool computes, uint32_t queues,
                     size_t max_pattern) {
    device->groups[device->group_count++] = (ze_command_queue_group_properties_t){
        .flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY |
                 (computes ? ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE : 0),
        .maxMemoryFillPatternSize = max_pattern,
        .numQueues = queues,
    };
}
