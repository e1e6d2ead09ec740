/* Reads and raises Vulkan's timeline semaphores on the host, through Vulkan itself.
 *
 * Level Zero and CUDA can import one too, but can only put a wait for it on an engine. That stalls
 * unrelated work, and cannot be taken back. The loader is looked up at run time. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api.h"

#define LOADER "libvulkan.so.1"
#define VERSION_1_2 (1u << 22 | 2u << 12)

enum { OUT_OF_HOST_MEMORY = -1, INITIALIZATION_FAILED = -3, TOO_MANY_OBJECTS = -10 };
enum { TIMELINE = 1, OPAQUE_FD = 1, MOST_GPUS = 64, UUID_SIZE = 16 };

/* Vulkan's structure types. */
enum {
    APPLICATION_INFO = 0,
    INSTANCE_CREATE_INFO = 1,
    DEVICE_QUEUE_CREATE_INFO = 2,
    DEVICE_CREATE_INFO = 3,
    SEMAPHORE_CREATE_INFO = 9,
    PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001,
    PHYSICAL_DEVICE_ID_PROPERTIES = 1000071004,
    IMPORT_SEMAPHORE_FD_INFO = 1000079000,
    PHYSICAL_DEVICE_TIMELINE_SEMAPHORE_FEATURES = 1000207000,
    SEMAPHORE_TYPE_CREATE_INFO = 1000207002,
    SEMAPHORE_SIGNAL_INFO = 1000207005,
};

/* Vulkan's structs are declared where they are used, so that building needs no Vulkan headers.
 * Each begins with this. */
struct head {
    uint32_t type;
    const void *next;
};

struct names {
    uint32_t layer_count;
    const char *const *layers;
    uint32_t extension_count;
    const char *const *extensions;
};

/* X(result, name after "vk", parameters) */
#define VULKAN_FUNCTIONS(X)                                                                        \
    X(void, DestroyInstance, (void *, const void *))                                               \
    X(int, EnumeratePhysicalDevices, (void *, uint32_t *, void **))                                \
    X(void, GetPhysicalDeviceProperties2, (void *, void *))                                        \
    X(int, CreateDevice, (void *, const void *, const void *, void **))                            \
    X(int, CreateSemaphore, (void *, const void *, const void *, uint64_t *))                      \
    X(void, DestroySemaphore, (void *, uint64_t, const void *))                                    \
    X(int, ImportSemaphoreFdKHR, (void *, const void *))                                           \
    X(int, GetSemaphoreCounterValue, (void *, uint64_t, uint64_t *))                               \
    X(int, SignalSemaphore, (void *, const void *))

struct aioze_vulkan {
    void *instance, *device;
#define X(returned, name, parameters) returned(*name) parameters;
    VULKAN_FUNCTIONS(X)
#undef X
};

int aioze_vulkan_is_installed(void) { return dlopen(LOADER, RTLD_NOW | RTLD_LOCAL) != NULL; }

static int create_instance(struct aioze_vulkan *vk) {
    void *loader = dlopen(LOADER, RTLD_NOW | RTLD_LOCAL);
    void *(*find)(void *, const char *) = loader ? dlsym(loader, "vkGetInstanceProcAddr") : NULL;
    if (!find) return INITIALIZATION_FAILED;
    struct {
        struct head head;
        const char *name;
        uint32_t version;
        const char *engine;
        uint32_t engine_version, api_version;
    } application = {{APPLICATION_INFO, NULL}, .name = "aioze", .api_version = VERSION_1_2};
    struct {
        struct head head;
        uint32_t flags;
        const void *application;
        struct names names;
    } wanted = {{INSTANCE_CREATE_INFO, NULL}, .application = &application};
    int (*create)(const void *, const void *, void **) = find(NULL, "vkCreateInstance");
    void *instance;
    int result = create(&wanted, NULL, &instance);
    if (result) return result;
    vk->instance = instance;
#define X(returned, name, parameters)                                                              \
    if (!(vk->name = find(instance, "vk" #name))) result = INITIALIZATION_FAILED;
    VULKAN_FUNCTIONS(X)
#undef X
    return result;
}

static void *find_gpu(const struct aioze_vulkan *vk, uint32_t vendor, const char *uuid,
                      bool any_of_vendor) {
    void *gpus[MOST_GPUS], *found = NULL;
    uint32_t count = MOST_GPUS;
    if (vk->EnumeratePhysicalDevices(vk->instance, &count, gpus) < 0) return NULL;
    for (uint32_t i = 0; i < count; i++) {
        struct {
            struct head head;
            char uuid[UUID_SIZE], rest[32];
        } id = {.head = {PHYSICAL_DEVICE_ID_PROPERTIES, NULL}};
        struct {
            struct head head;
            uint32_t api_version, driver_version, vendor;
            char rest[812];
        } properties = {.head = {PHYSICAL_DEVICE_PROPERTIES_2, &id}};
        vk->GetPhysicalDeviceProperties2(gpus[i], &properties);
        if (properties.vendor != vendor || properties.api_version < VERSION_1_2) continue;
        if (!memcmp(id.uuid, uuid, UUID_SIZE)) return gpus[i];
        if (any_of_vendor && !found) found = gpus[i];
    }
    return found;
}

static int create_device(struct aioze_vulkan *vk, void *gpu) {
    static const char *const extensions[] = {"VK_KHR_external_semaphore_fd"};
    static const float priority = 0;
    struct {
        struct head head;
        uint32_t flags, family, count;
        const float *priorities;
    } queue = {{DEVICE_QUEUE_CREATE_INFO, NULL}, 0, 0, 1, &priority}; /* A device must have one. */
    struct {
        struct head head;
        uint32_t enabled;
    } timelines = {{PHYSICAL_DEVICE_TIMELINE_SEMAPHORE_FEATURES, NULL}, true};
    struct {
        struct head head;
        uint32_t flags, queue_count;
        const void *queues;
        struct names names;
        const void *features;
    } wanted = {{DEVICE_CREATE_INFO, &timelines}, 0, 1, &queue, {0, NULL, 1, extensions}, NULL};
    return vk->CreateDevice(gpu, &wanted, NULL, &vk->device);
}

int aioze_vulkan_open(uint32_t vendor, const char *uuid, int any_of_vendor,
                      struct aioze_vulkan **out) {
    struct aioze_vulkan *vk = calloc(1, sizeof *vk);
    if (!vk) return OUT_OF_HOST_MEMORY;
    int result = create_instance(vk);
    void *gpu = result ? NULL : find_gpu(vk, vendor, uuid, any_of_vendor);
    if (gpu && !(result = create_device(vk, gpu))) {
        *out = vk;
        return 0;
    }
    if (vk->DestroyInstance) vk->DestroyInstance(vk->instance, NULL);
    free(vk);
    return result;
}

int aioze_vulkan_import(struct aioze_vulkan *vk, int descriptor, struct aioze_semaphore *out) {
    struct {
        struct head head;
        uint32_t kind;
        uint64_t initial_value;
    } timeline = {{SEMAPHORE_TYPE_CREATE_INFO, NULL}, TIMELINE, 0};
    struct {
        struct head head;
        uint32_t flags;
    } wanted = {{SEMAPHORE_CREATE_INFO, &timeline}, 0};
    uint64_t handle;
    int result = vk->CreateSemaphore(vk->device, &wanted, NULL, &handle);
    if (result) return result;
    /* Vulkan takes the descriptor over if it succeeds. */
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    struct {
        struct head head;
        uint64_t semaphore;
        uint32_t flags, handle_type;
        int descriptor;
    } import = {{IMPORT_SEMAPHORE_FD_INFO, NULL}, handle, 0, OPAQUE_FD, copy};
    result = copy < 0 ? TOO_MANY_OBJECTS : vk->ImportSemaphoreFdKHR(vk->device, &import);
    if (result && copy >= 0) close(copy);
    if (result) vk->DestroySemaphore(vk->device, handle, NULL);
    else *out = (struct aioze_semaphore){.vulkan = vk, .handle = handle};
    return result;
}

int aioze_vulkan_read(const struct aioze_semaphore *semaphore, uint64_t *value) {
    const struct aioze_vulkan *vk = semaphore->vulkan;
    return vk->GetSemaphoreCounterValue(vk->device, semaphore->handle, value);
}

int aioze_vulkan_signal(const struct aioze_semaphore *semaphore, uint64_t value) {
    struct {
        struct head head;
        uint64_t semaphore, value;
    } signal = {{SEMAPHORE_SIGNAL_INFO, NULL}, semaphore->handle, value};
    return semaphore->vulkan->SignalSemaphore(semaphore->vulkan->device, &signal);
}

void aioze_vulkan_destroy(const struct aioze_semaphore *semaphore) {
    semaphore->vulkan->DestroySemaphore(semaphore->vulkan->device, semaphore->handle, NULL);
}
