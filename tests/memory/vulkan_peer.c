/* The other API in test_vulkan.py: a Vulkan program with one buffer and one timeline semaphore,
 * both of which it exports. Each function returns a VkResult. */
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        VkResult result_ = (call);                                                                 \
        if (result_ < 0 || result_ == VK_TIMEOUT) return result_;                                  \
    } while (0)
#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define FIND(name) ((PFN_##name)vkGetDeviceProcAddr(device, #name))

static VkInstance instance;
static VkPhysicalDevice gpu;
static VkDevice device;
static VkQueue queue;
static VkCommandPool pool;
static VkSemaphore semaphore;
static uint64_t awaited;
static struct buffer {
    VkBuffer handle;
    VkDeviceMemory memory;
} exported, staging;
static VkDeviceSize size;

int start(uint32_t vendor, int with_semaphores) {
    VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_2};
    VkInstanceCreateInfo wanted = {TYPE(INSTANCE_CREATE_INFO), .pApplicationInfo = &application};
    TRY(vkCreateInstance(&wanted, NULL, &instance));
    VkPhysicalDevice gpus[16];
    uint32_t count = 16;
    TRY(vkEnumeratePhysicalDevices(instance, &count, gpus));
    for (gpu = NULL; count--;) {
        VkPhysicalDeviceProperties properties;
        vkGetPhysicalDeviceProperties(gpus[count], &properties);
        if (properties.vendorID == vendor) gpu = gpus[count];
    }
    if (!gpu) return VK_ERROR_INCOMPATIBLE_DRIVER;
    const char *extensions[] = {"VK_KHR_external_memory_fd", "VK_KHR_external_semaphore_fd"};
    VkPhysicalDeviceTimelineSemaphoreFeatures timelines = {
        TYPE(PHYSICAL_DEVICE_TIMELINE_SEMAPHORE_FEATURES), .timelineSemaphore = VK_TRUE};
    VkDeviceQueueCreateInfo first = {TYPE(DEVICE_QUEUE_CREATE_INFO), .queueCount = 1,
                                     .pQueuePriorities = &(float){0}};
    VkDeviceCreateInfo info = {TYPE(DEVICE_CREATE_INFO),
                               .pNext = &timelines,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &first,
                               .enabledExtensionCount = with_semaphores ? 2 : 1,
                               .ppEnabledExtensionNames = extensions};
    TRY(vkCreateDevice(gpu, &info, NULL, &device));
    vkGetDeviceQueue(device, 0, 0, &queue);
    return vkCreateCommandPool(device, &(VkCommandPoolCreateInfo){TYPE(COMMAND_POOL_CREATE_INFO)},
                               NULL, &pool);
}

static int allocate(struct buffer *buffer, int dedicated, VkMemoryPropertyFlags flags) {
    int exports = buffer == &exported;
    VkExternalMemoryBufferCreateInfo external = {
        TYPE(EXTERNAL_MEMORY_BUFFER_CREATE_INFO),
        .handleTypes = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT};
    VkBufferCreateInfo info = {
        TYPE(BUFFER_CREATE_INFO), .pNext = exports ? &external : NULL, .size = size,
        .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    TRY(vkCreateBuffer(device, &info, NULL, &buffer->handle));
    VkMemoryRequirements needs;
    VkPhysicalDeviceMemoryProperties memories;
    vkGetBufferMemoryRequirements(device, buffer->handle, &needs);
    vkGetPhysicalDeviceMemoryProperties(gpu, &memories);
    uint32_t type = 0;
    while (!(needs.memoryTypeBits >> type & 1) ||
           (memories.memoryTypes[type].propertyFlags & flags) != flags)
        if (++type == memories.memoryTypeCount) return VK_ERROR_FEATURE_NOT_PRESENT;
    VkMemoryDedicatedAllocateInfo alone = {TYPE(MEMORY_DEDICATED_ALLOCATE_INFO),
                                           .buffer = buffer->handle};
    VkExportMemoryAllocateInfo export = {TYPE(EXPORT_MEMORY_ALLOCATE_INFO),
                                         .pNext = dedicated ? &alone : NULL,
                                         .handleTypes = external.handleTypes};
    VkMemoryAllocateInfo wanted = {TYPE(MEMORY_ALLOCATE_INFO), .pNext = exports ? &export : NULL,
                                   .allocationSize = needs.size, .memoryTypeIndex = type};
    TRY(vkAllocateMemory(device, &wanted, NULL, &buffer->memory));
    return vkBindBufferMemory(device, buffer->handle, buffer->memory, 0);
}

int export_memory(uint32_t bytes, int dedicated, int *descriptor) {
    size = bytes;
    TRY(allocate(&exported, dedicated, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT));
    TRY(allocate(&staging, 0,
                 VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT));
    VkMemoryGetFdInfoKHR info = {TYPE(MEMORY_GET_FD_INFO_KHR), .memory = exported.memory,
                                 .handleType = VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT};
    return FIND(vkGetMemoryFdKHR)(device, &info, descriptor);
}

int export_semaphore(int *descriptor) {
    VkExportSemaphoreCreateInfo export = {
        TYPE(EXPORT_SEMAPHORE_CREATE_INFO),
        .handleTypes = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT};
    VkSemaphoreTypeCreateInfo timeline = {TYPE(SEMAPHORE_TYPE_CREATE_INFO), .pNext = &export,
                                          .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
    VkSemaphoreCreateInfo wanted = {TYPE(SEMAPHORE_CREATE_INFO), .pNext = &timeline};
    TRY(vkCreateSemaphore(device, &wanted, NULL, &semaphore));
    VkSemaphoreGetFdInfoKHR info = {TYPE(SEMAPHORE_GET_FD_INFO_KHR), .semaphore = semaphore,
                                    .handleType = VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT};
    return FIND(vkGetSemaphoreFdKHR)(device, &info, descriptor);
}

int raise_to(uint32_t value) {
    uint64_t current;
    TRY(vkGetSemaphoreCounterValue(device, semaphore, &current));
    VkSemaphoreSignalInfo info = {TYPE(SEMAPHORE_SIGNAL_INFO), .semaphore = semaphore, .value = value};
    return current < value ? vkSignalSemaphore(device, &info) : VK_SUCCESS;
}

/* On Vulkan's queue: copies the buffer to staging, and then fills it with the word. Unless `turn`
 * is zero, that waits for the semaphore to reach it, and signals the next value. */
int swap(uint32_t word, uint32_t turn) {
    VkCommandBuffer commands;
    VkCommandBufferAllocateInfo wanted = {TYPE(COMMAND_BUFFER_ALLOCATE_INFO), .commandPool = pool,
                                          .commandBufferCount = 1};
    TRY(vkAllocateCommandBuffers(device, &wanted, &commands));
    TRY(vkBeginCommandBuffer(commands, &(VkCommandBufferBeginInfo){TYPE(COMMAND_BUFFER_BEGIN_INFO)}));
    VkPipelineStageFlags all = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    VkMemoryBarrier barrier = {TYPE(MEMORY_BARRIER), .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                               .dstAccessMask = VK_ACCESS_HOST_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
    vkCmdCopyBuffer(commands, exported.handle, staging.handle, 1, &(VkBufferCopy){.size = size});
    vkCmdPipelineBarrier(commands, all, all | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier, 0, NULL, 0,
                         NULL);
    vkCmdFillBuffer(commands, exported.handle, 0, size, word);
    TRY(vkEndCommandBuffer(commands));
    uint64_t before = turn, after = turn + 1;
    uint32_t count = turn != 0;
    VkTimelineSemaphoreSubmitInfo values = {TYPE(TIMELINE_SEMAPHORE_SUBMIT_INFO), NULL,
                                            count, &before, count, &after};
    VkSubmitInfo work = {TYPE(SUBMIT_INFO), &values, count, &semaphore, &all, 1, &commands,
                         count, &semaphore};
    if (turn) awaited = turn;
    return vkQueueSubmit(queue, 1, &work, VK_NULL_HANDLE);
}

/* Ends the queue's work whatever became of the test, so that it never waits for ever. */
static int drain(void) {
    if (awaited) TRY(raise_to((uint32_t)awaited));
    return vkQueueWaitIdle(queue);
}

/* What the latest swap found in the buffer. */
int read_staging(void *out) {
    void *mapped;
    TRY(drain());
    TRY(vkMapMemory(device, staging.memory, 0, size, 0, &mapped));
    memcpy(out, mapped, size);
    vkUnmapMemory(device, staging.memory);
    return VK_SUCCESS;
}

int stop(void) {
    TRY(drain());
    for (struct buffer *each = &exported; each; each = each == &exported ? &staging : NULL) {
        vkDestroyBuffer(device, each->handle, NULL);
        vkFreeMemory(device, each->memory, NULL);
        *each = (struct buffer){0};
    }
    vkDestroySemaphore(device, semaphore, NULL);
    vkDestroyCommandPool(device, pool, NULL);
    vkDestroyDevice(device, NULL);
    vkDestroyInstance(instance, NULL);
    semaphore = VK_NULL_HANDLE;
    awaited = 0;
    return VK_SUCCESS;
}
