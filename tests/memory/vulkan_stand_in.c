/* Stands in for libvulkan.so.1, since no Vulkan driver without a GPU exports semaphores. It reads
 * aioze's structures by Vulkan's real declarations, and aborts at a mistake. A semaphore's
 * descriptor is a file of eight bytes, and the value with all bits set means a lost device. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <vulkan/vulkan.h>

#define IS(pointer, name) assert((pointer)->sType == VK_STRUCTURE_TYPE_##name)

/* The tests set and read these. The second of two GPUs has the UUID. */
uint8_t uuid[VK_UUID_SIZE];
uint32_t vendor;
_Atomic int semaphores;
int opened_gpu;

struct VkSemaphore_T {
    _Atomic uint64_t *counter;
};

static VkResult CreateInstance(const VkInstanceCreateInfo *info, const void *a, VkInstance *out) {
    IS(info, INSTANCE_CREATE_INFO);
    IS(info->pApplicationInfo, APPLICATION_INFO);
    assert(info->pApplicationInfo->apiVersion == VK_API_VERSION_1_2);
    assert(!a && !info->enabledLayerCount && !info->enabledExtensionCount);
    *out = (VkInstance)uuid;
    return VK_SUCCESS;
}

static void DestroyInstance(VkInstance instance, const void *a) { assert(instance && !a); }

static VkResult EnumeratePhysicalDevices(VkInstance instance, uint32_t *count,
                                         VkPhysicalDevice *out) {
    assert(instance && *count >= 2);
    *count = 2;
    out[0] = (VkPhysicalDevice)1, out[1] = (VkPhysicalDevice)2;
    return VK_SUCCESS;
}

static void GetPhysicalDeviceProperties2(VkPhysicalDevice gpu, VkPhysicalDeviceProperties2 *out) {
    _Static_assert(sizeof *out == 840 && sizeof(VkPhysicalDeviceIDProperties) == 64, "as in aioze");
    VkPhysicalDeviceIDProperties *id = out->pNext;
    IS(out, PHYSICAL_DEVICE_PROPERTIES_2);
    IS(id, PHYSICAL_DEVICE_ID_PROPERTIES);
    out->properties = (VkPhysicalDeviceProperties){VK_API_VERSION_1_3, .vendorID = vendor};
    if (gpu == (VkPhysicalDevice)2) memcpy(id->deviceUUID, uuid, sizeof uuid);
}

static VkResult CreateDevice(VkPhysicalDevice gpu, const VkDeviceCreateInfo *info, const void *a,
                             VkDevice *out) {
    const VkPhysicalDeviceTimelineSemaphoreFeatures *timelines = info->pNext;
    IS(info, DEVICE_CREATE_INFO);
    IS(timelines, PHYSICAL_DEVICE_TIMELINE_SEMAPHORE_FEATURES);
    IS(info->pQueueCreateInfos, DEVICE_QUEUE_CREATE_INFO);
    assert(!a && timelines->timelineSemaphore && !info->pEnabledFeatures);
    assert(info->pQueueCreateInfos->queueCount == 1 && !*info->pQueueCreateInfos->pQueuePriorities);
    assert(info->queueCreateInfoCount == 1 && info->enabledExtensionCount == 1);
    assert(!strcmp(*info->ppEnabledExtensionNames, VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME));
    opened_gpu = (int)(intptr_t)gpu;
    *out = (VkDevice)gpu;
    return VK_SUCCESS;
}

static VkResult CreateSemaphore(VkDevice device, const VkSemaphoreCreateInfo *info, const void *a,
                                VkSemaphore *out) {
    const VkSemaphoreTypeCreateInfo *type = info->pNext;
    IS(info, SEMAPHORE_CREATE_INFO);
    IS(type, SEMAPHORE_TYPE_CREATE_INFO);
    assert(device && !a && type->semaphoreType == VK_SEMAPHORE_TYPE_TIMELINE);
    *out = calloc(1, sizeof **out);
    semaphores++;
    return VK_SUCCESS;
}

static void DestroySemaphore(VkDevice device, VkSemaphore semaphore, const void *a) {
    assert(device && !a);
    if (semaphore->counter) munmap(semaphore->counter, 8);
    free(semaphore);
    semaphores--;
}

static VkResult ImportSemaphoreFdKHR(VkDevice device, const VkImportSemaphoreFdInfoKHR *info) {
    struct stat file;
    IS(info, IMPORT_SEMAPHORE_FD_INFO_KHR);
    assert(device && !info->flags && !fstat(info->fd, &file));
    assert(info->handleType == VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT);
    if (file.st_size != 8) return VK_ERROR_INVALID_EXTERNAL_HANDLE;
    info->semaphore->counter = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED, info->fd, 0);
    close(info->fd);
    return VK_SUCCESS;
}

static VkResult GetSemaphoreCounterValue(VkDevice device, VkSemaphore semaphore, uint64_t *out) {
    assert(device);
    return (*out = *semaphore->counter) == UINT64_MAX ? VK_ERROR_DEVICE_LOST : VK_SUCCESS;
}

static VkResult SignalSemaphore(VkDevice device, const VkSemaphoreSignalInfo *info) {
    IS(info, SEMAPHORE_SIGNAL_INFO);
    assert(device && info->value > *info->semaphore->counter);
    *info->semaphore->counter = info->value;
    return VK_SUCCESS;
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *wanted) {
#define OFFER(name)                                                                                \
    if (!strcmp(wanted, "vk" #name)) return (PFN_vkVoidFunction)name;
    OFFER(CreateInstance)
    assert(instance);
    OFFER(DestroyInstance) OFFER(EnumeratePhysicalDevices) OFFER(GetPhysicalDeviceProperties2)
    OFFER(CreateDevice) OFFER(CreateSemaphore) OFFER(DestroySemaphore) OFFER(ImportSemaphoreFdKHR)
    OFFER(GetSemaphoreCounterValue) OFFER(SignalSemaphore)
    return NULL;
}
