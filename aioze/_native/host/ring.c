/* The ring of events: which one an append signals, and which one it waits for. */
#include <stdlib.h>

#include "api.h"

static struct ring_event *event_at(struct aioze_ring *ring, uint64_t position) {
    return &ring->events[position % ring->size];
}

ze_result_t fail(struct aioze_ring *ring, ze_result_t result, const char *call) {
    ring->failure = result;
    ring->call = call;
    return result;
}

struct aioze_ring *aioze_ring_new(const struct aioze_api *api, ze_device_handle_t device,
                                  ze_command_list_handle_t list, ze_event_handle_t *events,
                                  uint32_t size) {
    struct aioze_ring *ring = calloc(1, sizeof *ring + size * sizeof *ring->events);
    if (!ring) return NULL;
    ring->api = api;
    ring->device = device;
    ring->list = list;
    ring->size = size;
    for (uint32_t i = 0; i < size; i++) ring->events[i].event = events[i];
    return ring;
}

void aioze_ring_free(struct aioze_ring *ring) { free(ring); }
const char *aioze_ring_failed_call(const struct aioze_ring *ring) { return ring->call; }

ze_result_t begin_append(struct aioze_ring *ring, struct append_events *out) {
    if (!ring->size) { /* The ring encodes a regular list. */
        *out = (struct append_events){NULL, 0, NULL};
        CALL(zeCommandListAppendBarrier, ring->list, NULL, 0, NULL);
        return ZE_RESULT_SUCCESS;
    }
    open_batch(ring);
    struct ring_event *next = event_at(ring, ring->appended);
    if (next->used) CALL(zeEventHostReset, next->event);
    next->used = true;
    *out = (struct append_events){next->event, ring->appended > 0, NULL};
    if (out->count) out->waits = &event_at(ring, ring->appended - 1)->event;
    return ZE_RESULT_SUCCESS;
}

void end_append(struct aioze_ring *ring) {
    ring->unsent++;
    ring->appended++;
}

ze_event_handle_t last_event(struct aioze_ring *ring) {
    return event_at(ring, ring->appended - 1)->event;
}

ze_result_t append_barrier(struct aioze_ring *ring) {
    struct append_events events;
    TRY(begin_append(ring, &events));
    /* A barrier with no wait events waits for everything before it. */
    CALL(zeCommandListAppendBarrier, ring->list, events.signal, 0, NULL);
    end_append(ring);
    return ZE_RESULT_SUCCESS;
}

ze_result_t fence_off(struct aioze_ring *ring) {
    ring->appended++;
    ze_result_t result = append_barrier(ring);
    if (result) ring->appended--;
    else ring->unsent++;
    return result;
}

ze_result_t release_patterns(struct aioze_ring *ring) {
    if (!ring->api->zeCommandListHostSynchronize) {
        CALL(zeCommandListReset, ring->list);
        return ZE_RESULT_SUCCESS;
    }
    ze_result_t result = ring->api->zeCommandListHostSynchronize(ring->list, 0);
    if (!result || result == ZE_RESULT_NOT_READY) return ZE_RESULT_SUCCESS;
    return fail(ring, result, "zeCommandListHostSynchronize");
}

/* Intel's driver of API 1.3 has the call, but answers that it is unsupported. */
ze_result_t device_status(const struct aioze_api *api, ze_device_handle_t device) {
    ze_result_t result = api->zeDeviceGetStatus(device);
    return result == ZE_RESULT_ERROR_UNSUPPORTED_FEATURE ? ZE_RESULT_SUCCESS : result;
}

/* Returns success if all of the ring's work has ended. A failing query may be the only thing wrong
 * with the driver, so a synchronize that does not wait is tried next. */
static ze_result_t ask_whether_empty(struct aioze_ring *ring) {
    if (ring->appended) {
        ze_result_t result = ring->api->zeEventQueryStatus(last_event(ring));
        if (result == ZE_RESULT_NOT_READY || result == ZE_RESULT_ERROR_DEVICE_LOST) return result;
        if (result) CALL(zeEventHostSynchronize, last_event(ring), 0);
    }
    for (int i = 0; i < AIOZE_BATCHES; i++)
        if (ring->batches[i].running) CALL(zeFenceQueryStatus, ring->batches[i].fence);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_drain(struct aioze_ring *ring) {
    drop_batch(ring); /* Its commands have been failed, or their loop is gone. */
    ze_result_t result = ask_whether_empty(ring);
    if (!result || result == ZE_RESULT_ERROR_DEVICE_LOST) return ZE_RESULT_SUCCESS;
    return device_status(ring->api, ring->device) ? ZE_RESULT_SUCCESS : result;
}
