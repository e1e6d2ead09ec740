/* Streams, and executing regular lists on them: for a queue, or through an immediate list. */
#include "bridge.h"

/* CUDA's default priority is its lowest, so low and normal are the same. */
ze_result_t open_stream(struct gpu *gpu, ze_command_queue_priority_t priority, void **out) {
    ON_GPU(gpu);
    if (priority == ZE_COMMAND_QUEUE_PRIORITY_NORMAL)
        return CU(gpu, StreamCreate, out, CU_STREAM_NON_BLOCKING);
    int least, greatest;
    TRY(CU(gpu, CtxGetStreamPriorityRange, &least, &greatest));
    return CU(gpu, StreamCreateWithPriority, out, CU_STREAM_NON_BLOCKING,
              priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH ? greatest : least);
}

void close_stream(struct gpu *gpu, void *stream) {
    ON_GPU(gpu);
    /* These fail only in a lost context, which took the stream along. */
    cu.StreamSynchronize(stream);
    cu.StreamDestroy(stream);
}

ze_result_t zeCommandQueueCreate(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_command_queue_desc_t *desc,
                                 ze_command_queue_handle_t *out) {
    ENTER(context, CONTEXT);
    TRY(queue_new(context, device, desc, sizeof **out, out));
    ze_command_queue_handle_t queue = *out;
    pthread_mutex_init(&queue->submitting, NULL);
    ze_result_t result = start_gpu(device, &queue->gpu);
    if (!result) result = open_stream(queue->gpu, desc->priority, &queue->stream);
    if (result) handle_delete(queue);
    return result;
}

ze_result_t zeCommandQueueDestroy(ze_command_queue_handle_t queue) {
    ENTER(queue, QUEUE);
    CHILDLESS(queue);
    close_stream(queue->gpu, queue->stream);
    pthread_mutex_destroy(&queue->submitting);
    handle_delete(queue);
    return ZE_RESULT_SUCCESS;
}

/* Checks that what the command names still exists, and that each event it waits for is signalled by
 * work that was submitted before, or by an earlier command of this submission. */
static ze_result_t check_command(const struct command *command, uint64_t submission) {
    if (command->kind == LAUNCH) TRY(check_recorded(command->launch.kernel));
    for (uint32_t i = 0; i < command->wait_count; i++) {
        ze_event_handle_t event = command->waits[i];
        TRY(check_recorded(event));
        if (event->state == EVENT_RESET && event->signalled_by_submission != submission)
            return refuse_early_wait();
    }
    TRY(check_recorded(command->signal));
    if (command->signal) command->signal->signalled_by_submission = submission;
    return ZE_RESULT_SUCCESS;
}

/* Finds what can be known to fail before anything is issued. */
static ze_result_t check_commands(uint32_t count, ze_command_list_handle_t *lists) {
    static _Atomic uint64_t submissions;
    uint64_t submission = ++submissions;
    for (uint32_t i = 0; i < count; i++)
        for (size_t j = 0; j < lists[i]->count; j++)
            TRY(check_command(&lists[i]->commands[j], submission));
    return ZE_RESULT_SUCCESS;
}

static ze_result_t issue_lists(void *stream, uint32_t count, ze_command_list_handle_t *lists) {
    for (uint32_t i = 0; i < count; i++) TRY(issue_recorded(lists[i], stream));
    return ZE_RESULT_SUCCESS;
}

/* Returns `result`, but after a failure first waits for the commands that were issued before it.
 * The caller of a failed execution has no event to wait on, and may free what the lists name. */
static ze_result_t drain_if_failed(void *stream, ze_result_t result) {
    if (result) cu.StreamSynchronize(stream);
    return result;
}

ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t queue, uint32_t count,
                                              ze_command_list_handle_t *lists,
                                              ze_fence_handle_t fence) {
    ENTER(queue, QUEUE);
    TRY(check_submission(&queue->queue.place, count, lists, queue, fence));
    LOCKED(&queue->submitting);
    TRY(check_commands(count, lists));
    ON_GPU(queue->gpu);
    ze_result_t result = issue_lists(queue->stream, count, lists);
    if (!result && fence) result = CU(queue->gpu, EventRecord, fence->cuda, queue->stream);
    if (!result && fence) fence->recorded = true;
    return drain_if_failed(queue->stream, result);
}

ze_result_t zeCommandListImmediateAppendCommandListsExp(
    ze_command_list_handle_t list, uint32_t count, ze_command_list_handle_t *lists,
    ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    IMMEDIATE(list);
    struct command events = {.signal = signal, .wait_count = wait_count, .waits = waits};
    TRY(check_events(&events));
    TRY(check_submission(&list->list.place, count, lists, NULL, NULL));
    TRY(check_commands(count, lists));
    ON_GPU(list->gpu);
    TRY(issue_waits_and_start(list->gpu, list->stream, &events));
    ze_result_t result = issue_lists(list->stream, count, lists);
    if (!result) result = issue_signal(list->gpu, list->stream, signal);
    return drain_if_failed(list->stream, result);
}
