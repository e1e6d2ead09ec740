/* Executing regular lists, on a queue or through an immediate list. A queue does not order its
 * lists, any more than it orders commands: only barriers and events keep one after another. */
#include "cpu.h"
#include "sycl.h"

struct _ze_command_queue_handle_t {
    struct queue queue;
    struct lane lane;
};

ze_result_t zeCommandQueueCreate(ze_context_handle_t context, ze_device_handle_t device,
                                 const ze_command_queue_desc_t *desc,
                                 ze_command_queue_handle_t *out) {
    ENTER(context, CONTEXT);
    TRY(queue_new(context, device, desc, sizeof **out, out));
    ze_command_queue_handle_t queue = *out;
    LOCKED(&driver_mutex);
    ze_result_t result = open_lane(&queue->lane, &queue->queue.place, desc);
    if (result) handle_delete(queue);
    return result;
}

ze_result_t zeCommandQueueDestroy(ze_command_queue_handle_t queue) {
    ENTER(queue, QUEUE);
    CHILDLESS(queue);
    LOCKED(&driver_mutex);
    discard_if_hung(queue->queue.place.context, &queue->lane);
    REQUIRE(!queue->lane.pending, HANDLE_OBJECT_IN_USE, "the queue is busy");
    handle_delete(queue);
    return ZE_RESULT_SUCCESS;
}

static bool is_idle(void *queue) { return !((ze_command_queue_handle_t)queue)->lane.pending; }

ze_result_t zeCommandQueueSynchronize(ze_command_queue_handle_t queue, uint64_t timeout) {
    ENTER(queue, QUEUE);
    LOCKED(&driver_mutex);
    return wait_until(is_idle, queue, queue->queue.place.context, timeout);
}

/* Makes one call submit all of its commands or none. It remembers the engine's state from before
 * the call. No engine can start one of the commands meanwhile, since `driver_mutex` is held. */
struct submission {
    struct engine *engine;
    struct command *tail;
    uint64_t appended;
    bool accepted;
};

static void undo_unless_accepted(struct submission *submission) {
    if (submission->accepted) return;
    struct command **first = submission->tail ? &submission->tail->next : &submission->engine->head;
    while (*first) dequeue(*first);
    appended_count = submission->appended;
}

#define SUBMISSION(lane)                                                                           \
    __attribute__((cleanup(undo_unless_accepted))) struct submission submission = {                \
        (lane).engine, (lane).engine->tail, appended_count, false}

ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t queue, uint32_t count,
                                              ze_command_list_handle_t *lists,
                                              ze_fence_handle_t fence) {
    ENTER(queue, QUEUE);
    LOCKED(&driver_mutex);
    TRY(check_submission(&queue->queue.place, count, lists, queue, fence));
    REQUIRE(!fence || (!fence->signalled && !fence->pending), INVALID_SYNCHRONIZATION_OBJECT,
            "the fence was not reset, or a running list signals it");
    SUBMISSION(queue->lane);
    for (uint32_t i = 0; i < count; i++) TRY(submit_recorded(lists[i], &queue->lane, fence, NULL));
    submission.accepted = true;
    executed_count += count;
    if (fence && !fence->pending && !queue->queue.place.context->hung) {
        fence->signalled = true;
        pthread_cond_broadcast(&progress);
    }
    return ZE_RESULT_SUCCESS;
}

/* The lists run between two barriers: one takes the waits, and the other the signal. */
ze_result_t zeCommandListImmediateAppendCommandListsExp(
    ze_command_list_handle_t list, uint32_t count, ze_command_list_handle_t *lists,
    ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    SINCE(9);
    EXCLUSIVE_EVENT_AS(entered_signal, signal);
    APPEND(AIOZE_BARRIER, 0, NULL, wait_count, waits);
    IMMEDIATE(list);
    TRY(check_submission(&list->list.place, count, lists, NULL, NULL));
    COMMAND(closing);
    TRY(new_command(&closing, list, AIOZE_BARRIER, 0, signal, 0, NULL));
    SUBMISSION(list->lane);
    if (wait_count || list->list.in_order) TRY(commit(&command));
    for (uint32_t i = 0; i < count; i++) TRY(submit_recorded(lists[i], &list->lane, NULL, signal));
    TRY(commit(&closing));
    submission.accepted = true;
    executed_count += count;
    return wait_if_synchronous(list);
}
