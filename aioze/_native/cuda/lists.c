/* The life of command lists, immediate and regular. */
#include "bridge.h"

ze_result_t zeCommandListCreate(ze_context_handle_t context, ze_device_handle_t device,
                                const ze_command_list_desc_t *desc, ze_command_list_handle_t *out) {
    ENTER(context, CONTEXT);
    TRY(regular_list_new(context, device, desc, sizeof **out, out));
    ze_result_t result = start_gpu(device, &(*out)->gpu);
    if (result) handle_delete(*out);
    else context->device = device;
    return result;
}

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *desc,
                                         ze_command_list_handle_t *out) {
    ENTER(context, CONTEXT);
    TRY(immediate_list_new(context, device, desc, sizeof **out, out));
    ze_result_t result = start_gpu(device, &(*out)->gpu);
    if (!result) result = open_stream((*out)->gpu, desc->priority, &(*out)->stream);
    if (result) handle_delete(*out);
    else context->device = device;
    return result;
}

ze_result_t zeCommandListDestroy(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    if (list->list.state == LIST_IMMEDIATE) close_stream(list->gpu, list->stream);
    forget_recorded(list);
    free(list->commands);
    handle_delete(list);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListClose(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    OPEN(list);
    TRY(build_graph(list));
    list->list.state = LIST_CLOSED;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListReset(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    forget_recorded(list);
    if (list->list.state == LIST_CLOSED) list->list.state = LIST_OPEN;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t list, uint64_t timeout) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    IMMEDIATE(list);
    return poll_for(list->gpu, cu.StreamQuery, list->stream, timeout);
}
