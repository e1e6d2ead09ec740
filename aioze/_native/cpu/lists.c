/* The life of command lists, immediate and regular. */
#include "cpu.h"
#include "sycl.h"

ze_result_t zeCommandListCreate(ze_context_handle_t context, ze_device_handle_t device,
                                const ze_command_list_desc_t *desc, ze_command_list_handle_t *out) {
    ENTER(context, CONTEXT);
    return regular_list_new(context, device, desc, sizeof **out, out);
}

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *desc,
                                         ze_command_list_handle_t *out) {
    ENTER(context, CONTEXT);
    POINTER(desc);
    ze_command_queue_desc_t asynchronous = *desc;
    bool synchronous = lenient && (int)desc->mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS;
    if (synchronous) asynchronous.mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS;
    TRY(immediate_list_new(context, device, &asynchronous, sizeof **out, out));
    (*out)->is_synchronous = synchronous;
    LOCKED(&driver_mutex);
    ze_result_t result = open_lane(&(*out)->lane, &(*out)->list.place, desc);
    if (result) handle_delete(*out);
    return result;
}

static bool is_drained(void *subject) {
    ze_command_list_handle_t list = subject;
    return !list->pending && !list->lane.pending;
}

ze_result_t wait_if_synchronous(ze_command_list_handle_t list) {
    if (!list->is_synchronous) return ZE_RESULT_SUCCESS;
    TRY(wait_until(is_drained, list, list->list.place.context, UINT64_MAX));
    list->unreleased_patterns = 0;
    return list->list.place.context->hung ? refuse_as_lost(list->list.place.context)
                                          : ZE_RESULT_SUCCESS;
}

ze_result_t end_append(struct command **command) {
    ze_command_list_handle_t list = (*command)->list;
    TRY(commit(command));
    return wait_if_synchronous(list);
}

ze_result_t zeCommandListDestroy(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    LOCKED(&driver_mutex);
    bool immediate = list->list.state == LIST_IMMEDIATE;
    discard_if_hung(list->list.place.context, immediate ? (void *)&list->lane : list);
    REQUIRE(is_drained(list), HANDLE_OBJECT_IN_USE, "the list is busy%s",
            immediate ? ": this call would block" : "");
    forget_recorded(list);
    handle_delete(list);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListClose(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    LOCKED(&driver_mutex);
    OPEN(list);
    list->list.state = LIST_CLOSED;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListReset(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    LOCKED(&driver_mutex);
    REQUIRE(is_drained(list), HANDLE_OBJECT_IN_USE, "the list is busy");
    forget_recorded(list);
    if (list->list.state == LIST_CLOSED) list->list.state = LIST_OPEN;
    list->unreleased_patterns = 0;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t list, uint64_t timeout) {
    ENTER(list, LIST);
    SINCE(6);
    EXCLUSIVE(list);
    LOCKED(&driver_mutex);
    IMMEDIATE(list);
    TRY(wait_until(is_drained, list, list->list.place.context, timeout));
    list->unreleased_patterns = 0;
    return ZE_RESULT_SUCCESS;
}
