/* Runs a ring's commands in batches, on chips whose immediate lists are not trusted. The ring's
 * events still tell when each command has ended. A batch's fence only tells when its list may be
 * used again. */
#include "api.h"

void aioze_ring_use_queue(struct aioze_ring *ring, ze_command_queue_handle_t queue,
                          ze_command_list_handle_t *lists, ze_fence_handle_t *fences) {
    ring->queue = queue;
    for (int i = 0; i < AIOZE_BATCHES; i++)
        ring->batches[i] = (struct batch){lists[i], fences[i], false};
}

ze_result_t make_room(struct aioze_ring *ring) {
    for (uint32_t i = 0; i < 2; i++) { /* Running an encoded list takes a second batch's fence. */
        struct batch *batch = &ring->batches[(ring->batch + i) % AIOZE_BATCHES];
        if (!batch->running) continue;
        CALL(zeFenceQueryStatus, batch->fence);
        /* If a call below fails, closing the device must not wait for a fence that was reset. */
        batch->running = false;
        /* Only this makes Intel's queue forget the printing kernels that it has run. */
        CALL(zeFenceHostSynchronize, batch->fence, 0);
        CALL(zeFenceReset, batch->fence);
        CALL(zeCommandListReset, batch->list);
    }
    return ZE_RESULT_SUCCESS;
}

void open_batch(struct aioze_ring *ring) {
    if (ring->queue) ring->list = ring->batches[ring->batch].list;
}

void drop_batch(struct aioze_ring *ring) {
    if (!ring->queue) return;
    ring->appended -= ring->unsent;
    ring->list = NULL;
    ring->unsent = 0;
}

static ze_result_t execute(struct aioze_ring *ring, ze_command_list_handle_t list) {
    struct batch *batch = &ring->batches[ring->batch];
    CALL(zeCommandQueueExecuteCommandLists, ring->queue, 1, &list, batch->fence);
    batch->running = true;
    ring->batch = (ring->batch + 1) % AIOZE_BATCHES;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t close_and_execute(struct aioze_ring *ring) {
    CALL(zeCommandListClose, ring->list);
    return execute(ring, ring->list);
}

ze_result_t send_batch(struct aioze_ring *ring) {
    if (!ring->queue || !ring->list) return ZE_RESULT_SUCCESS;
    ze_result_t result = close_and_execute(ring);
    if (!result) ring->unsent = 0;
    drop_batch(ring);
    return result;
}

ze_result_t append_list(struct aioze_ring *ring, ze_command_list_handle_t list) {
    if (!ring->queue) {
        APPEND(zeCommandListImmediateAppendCommandListsExp, 1, &list);
        return ZE_RESULT_SUCCESS;
    }
    /* A queue's lists may overlap. Only the barriers, at both ends, keep this one in its place. */
    TRY(execute(ring, list));
    return append_barrier(ring);
}
