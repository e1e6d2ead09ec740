/* The checks on making command lists, queues and fences, and on bringing them together. */
#include "driver.h"

/* Checks the descriptor of what runs commands: a queue, or an immediate list. */
static ze_result_t check_queue(ze_device_handle_t device, const ze_command_queue_desc_t *desc) {
    HANDLE(device, DEVICE);
    STRUCTURE(desc, COMMAND_QUEUE_DESC);
    REQUIRE(desc->ordinal < device->group_count, INVALID_ARGUMENT, "no such ordinal");
    REQUIRE(desc->index < device->groups[desc->ordinal].numQueues, INVALID_ARGUMENT,
            "no such index");
    REQUIRE(desc->mode == ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS, UNSUPPORTED_ENUMERATION,
            "only the asynchronous mode promises appends that do not wait");
    if (desc->flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER) SINCE(7);
    REQUIRE(desc->priority <= ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH, INVALID_ENUMERATION,
            "no such priority");
    return ZE_RESULT_SUCCESS;
}

static ze_result_t list_new(struct place place, enum list_state state, bool in_order, size_t size,
                            ze_command_list_handle_t *out) {
    POINTER(out);
    struct list *list = handle_new(size, HANDLE_LIST, place.context);
    ALLOCATED(list);
    list->place = place;
    list->state = state;
    list->in_order = in_order;
    *out = (ze_command_list_handle_t)list;
    return ZE_RESULT_SUCCESS;
}

ze_result_t regular_list_new(ze_context_handle_t context, ze_device_handle_t device,
                             const ze_command_list_desc_t *desc, size_t size,
                             ze_command_list_handle_t *out) {
    HANDLE(device, DEVICE);
    STRUCTURE(desc, COMMAND_LIST_DESC);
    struct place place = {context, device, desc->commandQueueGroupOrdinal};
    REQUIRE(place.ordinal < device->group_count, INVALID_ARGUMENT, "no such ordinal");
    REQUIRE(!(desc->flags & ~ZE_COMMAND_LIST_FLAG_IN_ORDER), UNSUPPORTED_ENUMERATION,
            "unknown flags");
    if (desc->flags) SINCE(7);
    return list_new(place, LIST_OPEN, desc->flags, size, out);
}

ze_result_t immediate_list_new(ze_context_handle_t context, ze_device_handle_t device,
                               const ze_command_queue_desc_t *desc, size_t size,
                               ze_command_list_handle_t *out) {
    TRY(check_queue(device, desc));
    return list_new((struct place){context, device, desc->ordinal}, LIST_IMMEDIATE,
                    desc->flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER, size, out);
}

ze_result_t queue_new(ze_context_handle_t context, ze_device_handle_t device,
                      const ze_command_queue_desc_t *desc, size_t size,
                      ze_command_queue_handle_t *out) {
    TRY(check_queue(device, desc));
    POINTER(out);
    struct queue *queue = handle_new(size, HANDLE_QUEUE, context);
    ALLOCATED(queue);
    queue->place = (struct place){context, device, desc->ordinal};
    *out = (ze_command_queue_handle_t)queue;
    return ZE_RESULT_SUCCESS;
}

ze_result_t check_submission(const struct place *place, uint32_t count,
                             ze_command_list_handle_t *lists, ze_command_queue_handle_t queue,
                             ze_fence_handle_t fence) {
    POINTER(lists);
    REQUIRE(count, INVALID_SIZE, "there is no list to execute");
    for (uint32_t i = 0; i < count; i++) {
        const struct list *list = (const struct list *)lists[i];
        HANDLE(list, LIST);
        REQUIRE(list->state == LIST_CLOSED, INVALID_ARGUMENT, "a list is immediate, or not closed");
        REQUIRE(list->place.context == place->context && list->place.device == place->device,
                INVALID_ARGUMENT, "a list is of another context or device");
        REQUIRE(list->place.ordinal == place->ordinal, INVALID_COMMAND_LIST_TYPE,
                "a list is of another ordinal");
    }
    if (!fence) return ZE_RESULT_SUCCESS;
    HANDLE(fence, FENCE);
    REQUIRE(((struct handle *)fence)->parent == (struct handle *)queue,
            INVALID_SYNCHRONIZATION_OBJECT, "the fence is of another queue");
    return ZE_RESULT_SUCCESS;
}

ze_result_t check_recorded(const void *handle) {
    REQUIRE(!handle || ((const struct handle *)handle)->kind, INVALID_NULL_HANDLE,
            "an event or kernel was destroyed after a list recorded it");
    return ZE_RESULT_SUCCESS;
}

ze_result_t fence_new(ze_command_queue_handle_t queue, const ze_fence_desc_t *desc, size_t size,
                      ze_fence_handle_t *out) {
    STRUCTURE(desc, FENCE_DESC);
    POINTER(out);
    REQUIRE(!desc->flags, UNSUPPORTED_ENUMERATION, "unknown flags");
    ALLOCATED(*out = handle_new(size, HANDLE_FENCE, queue));
    return ZE_RESULT_SUCCESS;
}
