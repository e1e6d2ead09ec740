/* Which device reaches which memory, and the calls that say where memory should live. All memory is
 * the host's here, so those calls only leave a note that the test controls can read. */
#include "cpu.h"

bool peers_allowed = true;

static ze_device_handle_t root_of(ze_device_handle_t device) {
    return device->parent ? root_of(device->parent) : device;
}

static bool reaches(ze_device_handle_t device, ze_device_handle_t owner) {
    return !owner || peers_allowed || root_of(device) == root_of(owner);
}

ze_result_t zeDeviceCanAccessPeer(ze_device_handle_t device, ze_device_handle_t peer,
                                  uint8_t *out) {
    ENTER(device, DEVICE);
    HANDLE(peer, DEVICE);
    POINTER(out);
    LOCKED(&driver_mutex);
    *out = reaches(device, peer);
    return ZE_RESULT_SUCCESS;
}

ze_result_t find_range(ze_context_handle_t context, ze_device_handle_t device, const char *address,
                       size_t span, struct allocation **out) {
    const struct allocation *allocation = *out = find_allocation(address);
    REQUIRE(allocation, INVALID_ARGUMENT, "%p is pageable or freed memory", (void *)address);
    REQUIRE(span && span <= allocation->size - (size_t)(address - allocation->address),
            INVALID_SIZE, "the range is empty, or leaves its allocation");
    REQUIRE(allocation->context == context, INVALID_ARGUMENT, "the memory is of another context");
    REQUIRE(reaches(device, allocation->device), INVALID_ARGUMENT,
            "the memory is of a device that this one cannot reach");
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextMakeMemoryResident(ze_context_handle_t context, ze_device_handle_t device,
                                        void *address, size_t size) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    LOCKED(&driver_mutex);
    struct allocation *allocation;
    TRY(find_range(context, device, address, size, &allocation));
    allocation->resident |= UINT64_C(1) << device->index;
    return ZE_RESULT_SUCCESS;
}

/* Residency is not counted: one eviction undoes it, for the whole allocation. */
ze_result_t zeContextEvictMemory(ze_context_handle_t context, ze_device_handle_t device,
                                 void *address, size_t size) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    LOCKED(&driver_mutex);
    struct allocation *allocation;
    TRY(find_range(context, device, address, size, &allocation));
    REQUIRE(!allocation->users, HANDLE_OBJECT_IN_USE, "a pending command uses this memory");
    uint64_t bit = UINT64_C(1) << device->index;
    REQUIRE(allocation->resident & bit, INVALID_ARGUMENT, "the memory was not made resident");
    allocation->resident &= ~bit;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t describe_hint(struct command *command, const void *address, size_t size) {
    command->dst.address = (char *)address;
    command->width = size;
    command->height = command->depth = 1;
    TRY(use_memory(command, &command->dst.address, size, false));
    REQUIRE(command->uses->allocation->kind == MEMORY_SHARED, INVALID_ARGUMENT,
            "hints are for shared memory");
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendMemoryPrefetch(ze_command_list_handle_t list, const void *address,
                                              size_t size) {
    ENTER(list, LIST);
    APPEND(AIOZE_PREFETCH, 1, NULL, 0, NULL);
    TRY(describe_hint(command, address, size));
    return end_append(&command);
}

ze_result_t zeCommandListAppendMemAdvise(ze_command_list_handle_t list, ze_device_handle_t device,
                                         const void *address, size_t size,
                                         ze_memory_advice_t advice) {
    ENTER(list, LIST);
    TRY(check_advice(device, advice));
    APPEND(AIOZE_ADVISE, 1, NULL, 0, NULL);
    TRY(describe_hint(command, address, size));
    /* Given this advice and a preferred location, Intel's driver stops moving the memory back to
     * the host. */
    REQUIRE(advice != ZE_MEMORY_ADVICE_SET_READ_MOSTLY || device->concurrent_shared || lenient,
            INVALID_ARGUMENT, "read-mostly advice can leave the host with stale values");
    command->advice = advice;
    return end_append(&command);
}
