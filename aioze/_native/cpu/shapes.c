/* The hardware that the driver claims to be, chosen by AIOZE_CPU_SHAPE. */
#include <sched.h>
#include <unistd.h>

#include "cpu.h"

bool imitates_gpu, lenient;

/* Intel's packing of a chip's IP version. */
#define IP(architecture, release, revision) ((architecture) << 22 | (release) << 14 | (revision))

enum { MAX_ROOTS = 2 };

/* The first shape is the processor as it is, and the others imitate Intel's GPUs. Their vendor id
 * stays zero all the same, because Intel's would make a client choose Intel's GPU compiler. */
static const struct shape {
    const char *name;
    uint32_t minor, ip_version, devices, tiles; /* The API's version is 1.minor. */
    bool discrete, concurrent_shared, small_allocations, cooperative;
    uint32_t compute_engines, main_engines, link_engines; /* The last two kinds only copy. */
    size_t copy_pattern;                                  /* the longest that those can fill with */
    bool lacks_doubles;
} shapes[] = {
    {"host", .minor = 14, .devices = 1, .tiles = 1, .concurrent_shared = true, .cooperative = true,
     .compute_engines = 4, .main_engines = 1, .link_engines = 2, .copy_pattern = 16},
    {"integrated", .minor = 6, .ip_version = IP(20, 4, 4), .devices = 1, .tiles = 1,
     .cooperative = true, .compute_engines = 1},
    {"discrete", .minor = 14, .ip_version = IP(20, 1, 0), .devices = 1, .tiles = 1,
     .discrete = true, .cooperative = true, .compute_engines = 1, .main_engines = 1,
     .copy_pattern = 1},
    {"tiles", .minor = 14, .ip_version = IP(12, 60, 7), .devices = MAX_ROOTS, .tiles = 2,
     .discrete = true, .concurrent_shared = true, .cooperative = true, .compute_engines = 4,
     .main_engines = 1, .link_engines = 4, .copy_pattern = 1},
    {"legacy", .minor = 5, .ip_version = IP(12, 10, 0), .devices = 1, .tiles = 1, .discrete = true,
     .small_allocations = true, .compute_engines = 1, .main_engines = 1, .copy_pattern = 16},
    {"alchemist", .minor = 14, .ip_version = IP(12, 55, 8), .devices = 1, .tiles = 1,
     .discrete = true, .small_allocations = true, .compute_engines = 1, .main_engines = 1,
     .copy_pattern = 1, .lacks_doubles = true},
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

static void add_processor_caches(ze_device_handle_t device) {
    static const int levels[MAX_CACHES] = {_SC_LEVEL1_DCACHE_SIZE, _SC_LEVEL2_CACHE_SIZE,
                                           _SC_LEVEL3_CACHE_SIZE};
    for (size_t i = 0; i < COUNT(levels); i++) {
        long size = sysconf(levels[i]);
        if (size > 0) add_cache(device, (size_t)size);
    }
}

/* Describes the device that spans some tiles of a card: one bit of `tiles` for each. */
static void describe_device(ze_device_handle_t device, const struct shape *shape, uint32_t card,
                            uint32_t tiles) {
    uint32_t tile_count = (uint32_t)__builtin_popcount(tiles);
    uint32_t slices = imitates_gpu ? shape->compute_engines : 1;
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    device->memory = memory / shape->tiles * tile_count;
    device->concurrent_shared = shape->concurrent_shared;
    device->local_rounding_mask = imitates_gpu ? 1023 : 0;
    device->host_atomics = !shape->discrete;
    device->ticks_per_second = imitates_gpu ? 19200000 : SECOND;
    device->ip_version = shape->ip_version;
    device->pci = shape->discrete ? (ze_pci_address_ext_t){.bus = 3 + card}
                                  : (ze_pci_address_ext_t){.device = 2};
    add_processor_caches(device);
    device->properties = (ze_device_properties_t){
        .type = imitates_gpu ? ZE_DEVICE_TYPE_GPU : ZE_DEVICE_TYPE_CPU,
        .flags = (shape->discrete ? 0 : ZE_DEVICE_PROPERTY_FLAG_INTEGRATED) |
                 (device->parent ? ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE : 0),
        .subdeviceId = device->parent ? (uint32_t)__builtin_ctz(tiles) : 0,
        .maxMemAllocSize = shape->small_allocations ? (UINT64_C(4) << 30) - 8192 : device->memory,
        .maxHardwareContexts = 65536,
        .maxCommandQueuePriority = 2,
        .numThreadsPerEU = 1,
        .physicalEUSimdWidth = 1,
        .numEUsPerSubslice = (uint32_t)sysconf(_SC_NPROCESSORS_ONLN),
        .numSubslicesPerSlice = slices,
        .numSlices = tile_count,
        .timestampValidBits = imitates_gpu ? 36 : 64,
        .kernelTimestampValidBits = imitates_gpu ? 32 : 64,
        .uuid = {'a', 'i', 'o', 'z', 'e', [14] = (uint8_t)tiles, (uint8_t)card},
    };
    char *name = device->properties.name;
    if (imitates_gpu) sprintf(name, "CPU driver in the %s shape", shape->name);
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
        .flags = ZE_DEVICE_MODULE_FLAG_FP16 | ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS |
                 (shape->lacks_doubles ? 0 : ZE_DEVICE_MODULE_FLAG_FP64),
        .maxArgumentsSize = 2048,
        .printfBufferSize = 1 << 20,
    };
    add_queue_group(device, true, shape->compute_engines, SIZE_MAX);
    if (shape->cooperative)
        device->groups[0].flags |= ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS;
    if (shape->main_engines) add_queue_group(device, false, 1, shape->copy_pattern);
    if (shape->link_engines)
        add_queue_group(device, false, shape->link_engines, shape->copy_pattern);
}

/* Returns the tiles of a card that ZE_AFFINITY_MASK leaves visible, as bits. Its entries are "card"
 * or "card.tile". The mask is meant for GPUs, so the host shape stays whatever it says. */
static uint32_t visible_tiles(const struct shape *shape, uint32_t card) {
    const char *entry = getenv("ZE_AFFINITY_MASK");
    uint32_t all = (1u << shape->tiles) - 1, visible = 0;
    if (!imitates_gpu || !entry || !*entry || !strcmp(entry, "default")) return all;
    for (; entry; entry = strchr(entry, ',') ? strchr(entry, ',') + 1 : NULL) {
        uint32_t named, tile;
        int fields = sscanf(entry, "%9u.%9u", &named, &tile);
        if (fields < 1 || named != card) continue;
        if (fields == 1) visible = all;
        else if (tile < shape->tiles) visible |= 1u << tile;
    }
    return visible;
}

static void add_devices(const struct shape *shape) {
    uint32_t cards[MAX_ROOTS], roots = 0;
    for (uint32_t card = 0; card < shape->devices; card++)
        if (visible_tiles(shape, card)) cards[roots++] = card;
    the_driver.device_count = roots;
    for (uint32_t i = 0; i < roots; i++) {
        uint32_t tiles = visible_tiles(shape, cards[i]);
        describe_device(&the_driver.devices[i], shape, cards[i], tiles);
        if (__builtin_popcount(tiles) == 1) continue; /* A lone tile is the root itself. */
        for (uint32_t tile = 0; tile < shape->tiles; tile++) {
            if (!(tiles >> tile & 1)) continue;
            ze_device_handle_t device = &the_driver.devices[roots + the_driver.sub_device_count++];
            device->parent = &the_driver.devices[i];
            describe_device(device, shape, cards[i], 1u << tile);
        }
    }
}

static void add_extensions(void) {
    add_extension("AIOZE_driver_cpu");
    add_extension("AIOZE_native_opencl_source");
    add_extension(GLOBAL_OFFSET_EXTENSION);
    add_extension(MODULE_PROGRAM_EXTENSION);
    add_extension(RELAXED_LIMITS_EXTENSION);
    if (the_driver.version >= API(14)) {
        add_extension(IMMEDIATE_APPEND_EXTENSION);
        add_extension(SYSMEM_EXTENSION);
    }
    if (imitates_gpu) {
        add_extension(IP_VERSION_EXTENSION);
        add_extension(PCI_EXTENSION);
    }
}

/* Whether a variable's value is this word, in any case and with any space around it. A variable
 * that is not set counts as empty. */
static bool is_word(const char *setting, const char *word) {
    const char *const space = " \t\r\n";
    const char *text = setting ? setting + strspn(setting, space) : "";
    size_t length = strlen(word);
    return !strncasecmp(text, word, length) && !text[length + strspn(text + length, space)];
}

static bool is_on(const char *setting) {
    static const char *const words[] = {"1", "on", "yes", "y", "true", "t", "enable", "enabled"};
    for (size_t i = 0; i < COUNT(words); i++)
        if (is_word(setting, words[i])) return true;
    return false;
}

ze_result_t backend_start(void) {
    const char *wanted = getenv("AIOZE_CPU_SHAPE");
    const struct shape *shape = is_word(wanted, "") ? shapes : NULL;
    for (size_t i = 0; !shape && i < COUNT(shapes); i++)
        if (is_word(wanted, shapes[i].name)) shape = &shapes[i];
    if (!shape)
        return refuse(ZE_RESULT_ERROR_UNINITIALIZED,
                      "AIOZE_CPU_SHAPE is '%s', not host, integrated, discrete, tiles, legacy "
                      "or alchemist",
                      wanted);
    imitates_gpu = shape != shapes;
    lenient = is_on(getenv("AIOZE_CPU_LENIENT"));
    init_condition(&progress);
    the_driver.version = API(shape->minor);
    the_driver.release = 1u << 24 | shape->minor << 16;
    add_extensions();
    add_devices(shape);
    return ZE_RESULT_SUCCESS;
}
