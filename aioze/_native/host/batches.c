/* For chips whose immediate lists are not trusted. The ring's events still tell when each command
 * has ended; a batch's fence only tells when its list may be used again. */
#include "api.h"

void aioze_ring_use_queue(struct aioze_ring *ring, ze_command_queue_handle_t queue,
                          ze_command_list_handle_t *lists, ze_fence_handle_t *fences) {
    ring->queue = queue;
    for (int i = 0; i < AIOZE_BATCHES; i++)
        ring->batches[i] = (struct batch){lists[i], fences[i], false};
}

uint32_t aioze_ring_make_room(struct aioze_ring *ring) {
    struct batch *batch = &ring->batches[ring->batch];
    if (!batch->running) return ZE_RESULT_SUCCESS;
    CALL(zeFenceQueryStatus, batch->fence);
    CALL(zeFenceReset, batch->fence);
    CALL(zeCommandListReset, batch->list);
    batch->running = false;
    return ZE_RESULT_SUCCESS;
}

void open_batch(struct aioze_ring *ring) {
    if (ring->queue) ring->list = ring->batches[ring->batch].list;
}

static ze_result_t execute_batch(struct aioze_ring *ring, struct batch *batch) {
    CALL(zeCommandListClose, batch->list);
    CALL(zeCommandQueueExecuteCommandLists, ring->queue, 1, &batch->list, batch->fence);
    batch->running = true;
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_send(struct aioze_ring *ring) {
    if (!ring->queue || !ring->list) return ZE_RESULT_SUCCESS;
    ze_result_t result = execute_batch(ring, &ring->batches[ring->batch]);
    if (result) ring->appended -= ring->unsent;
    ring->batch = (ring->batch + 1) % AIOZE_BATCHES;
    ring->list = NULL;
    ring->unsent = 0;
    return result;
}

uint32_t aioze_ring_execute(struct aioze_ring *ring, ze_command_list_handle_t list) {
    if (!ring->queue) {
        APPEND((uintptr_t)list, false, zeCommandListImmediateAppendCommandListsExp, 1, &list);
        return ZE_RESULT_SUCCESS;
    }
    /* A queue's lists may overlap. Only the barriers, at both ends, keep this one in its place. */
    CALL(zeCommandQueueExecuteCommandLists, ring->queue, 1, &list, NULL);
    return append_barrier(ring);
}
