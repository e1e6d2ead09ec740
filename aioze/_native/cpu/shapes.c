/* The hardware that the driver claims to be, chosen by AIOZE_CPU_SHAPE. */
#include <sched.h>
#include <unistd.h>

#include "cpu.h"

bool imitating;

static const struct shape {
    const char *name;
    uint32_t minor, devices;
    bool discrete, concurrent_shared, small_allocations;
    uint32_t main_engines, link_engines;
    size_t copy_pattern;
} shapes[] = {
    {"host", 13, 1, false, true, false, 1, 2, 16},
    {"integrated", 6, 1, false, false, false, 0, 0, 0},
    {"discrete", 13, 1, true, false, false, 1, 0, 1},
    {"tiles", 13, 2, true, true, false, 1, 4, 1},
    {"legacy", 5, 1, true, false, true, 1, 0, 16},
};

static void read_processor_name(char *name, size_t size) {
    snprintf(name, size, "CPU");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file) return;
    char line[256], model[128];
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "model name : %127[^\n]", model) == 1) {
            snprintf(name, size, "%s", model);
            break;
        }
    fclose(file);
}

static void describe(ze_device_handle_t device, const struct shape *shape, uint32_t index) {
    device->memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    device->concurrent_shared = shape->concurrent_shared;
    device->properties = (ze_device_properties_t){
        .type = imitating ? ZE_DEVICE_TYPE_GPU : ZE_DEVICE_TYPE_CPU,
        .flags = shape->discrete ? 0 : ZE_DEVICE_PROPERTY_FLAG_INTEGRATED,
        .maxMemAllocSize = shape->small_allocations ? (UINT64_C(4) << 30) - 8192 : device->memory,
        .maxHardwareContexts = 65536,
        .numThreadsPerEU = 1,
        .physicalEUSimdWidth = 1,
        .numEUsPerSubslice = (uint32_t)sysconf(_SC_NPROCESSORS_ONLN),
        .numSubslicesPerSlice = 1,
        .numSlices = 1,
        .uuid = {'a', 'i', 'o', 'z', 'e', [15] = (uint8_t)index},
    };
    char *name = device->properties.name;
    if (imitating) sprintf(name, "CPU driver in the %s shape", shape->name);
    else read_processor_name(name, sizeof device->properties.name);
    device->compute = (ze_device_compute_properties_t){
        .maxTotalGroupSize = 1024,
        .maxGroupSizeX = 1024,
        .maxGroupSizeY = 1024,
        .maxGroupSizeZ = 1024,
        .maxGroupCountX = UINT32_MAX,
        .maxGroupCountY = UINT32_MAX,
        .maxGroupCountZ = UINT32_MAX,
        .maxSharedLocalMemory = 64 << 10,
        .numSubGroupSizes = 1,
        .subGroupSizes = {1},
    };
    device->modules = (ze_device_module_properties_t){
        .spirvVersionSupported = 0x10004,
        .flags = ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_FP64 |
                 ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS,
        .maxArgumentsSize = 2048,
        .printfBufferSize = 1 << 20,
    };
    add_queue_group(device, true, 1, SIZE_MAX);
    if (shape->main_engines) add_queue_group(device, false, 1, shape->copy_pattern);
    if (shape->link_engines)
        add_queue_group(device, false, shape->link_engines, shape->copy_pattern);
}

ze_result_t backend_start(void) {
    const char *wanted = getenv("AIOZE_CPU_SHAPE");
    const struct shape *shape = wanted && *wanted ? NULL : shapes;
    for (size_t i = 0; !shape && i < COUNT(shapes); i++)
        if (!strcmp(wanted, shapes[i].name)) shape = &shapes[i];
    if (!shape)
        return refuse(ZE_RESULT_ERROR_UNINITIALIZED,
                      "AIOZE_CPU_SHAPE is '%s', not host, integrated, discrete, tiles or legacy",
                      wanted);
    imitating = shape != shapes;
    init_condition(&progress);
    the_driver.version = API(shape->minor);
    the_driver.extensions[0] = (ze_driver_extension_properties_t){"AIOZE_driver_cpu", API(0)};
    the_driver.extensions[1] =
        (ze_driver_extension_properties_t){"AIOZE_native_opencl_source", API(0)};
    the_driver.device_count = shape->devices;
    for (uint32_t i = 0; i < shape->devices; i++) describe(&the_driver.devices[i], shape, i);
    return ZE_RESULT_SUCCESS;
}
