/* The ring of events: which one an append signals, and which have fired. */
#include <stdlib.h>

#include "api.h"

enum { LEAP = 16 };
#define WATCHDOG (500 * MILLISECOND)

static struct slot *slot_at(struct aioze_ring *ring, uint64_t position) {
    return &ring->slots[position % ring->size];
}

static struct memory *memory_of(struct aioze_ring *ring, const struct slot *slot) {
    return &ring->memories[slot->kind * UINT64_C(0x9e3779b97f4a7c15) >> 58];
}

/* Waking a sleeping thread, and then the loop, can take half a millisecond. So if a command like
 * the head was timed, the loop polls around its expected end, unless that delay is a trifle. */
static void start_head(struct aioze_ring *ring, uint64_t now) {
    uint64_t duration = 0;
    if (ring->retired < ring->appended) { /* Else the feeder may be writing that slot. */
        const struct slot *head = slot_at(ring, ring->retired);
        const struct memory *memory = memory_of(ring, head);
        if (memory->kind == head->kind) duration = memory->duration;
    }
    uint64_t lead = duration / 5 < MILLISECOND ? duration / 5 : MILLISECOND;
    ring->since = ring->checked = ring->busy_at = ring->origin = now;
    ring->due = duration > MILLISECOND ? now + duration - lead : 0;
    ring->window = duration < 64 * MILLISECOND ? 2 * lead : 0;
}

static void start_alone(struct aioze_ring *ring) {
    start_head(ring, now_ns());
    uint32_t patience = ring->linger.patience;
    ring->linger.patience = 0;
    if (patience && !ring->queue) ring->linger.retired = aioze_ring_retire(ring, 1, patience) > 0;
}

struct aioze_linger *aioze_ring_linger(struct aioze_ring *ring) { return &ring->linger; }

ze_result_t fail(struct aioze_ring *ring, ze_result_t result, const char *call) {
    ring->failure = result;
    ring->call = call;
    return result;
}

struct aioze_ring *aioze_ring_new(const struct aioze_api *api, ze_device_handle_t device,
                                  ze_command_list_handle_t list, ze_event_handle_t *events,
                                  uint32_t size) {
    struct aioze_ring *ring = calloc(1, sizeof *ring + size * sizeof *ring->slots);
    if (!ring) return NULL;
    ring->api = api;
    ring->device = device;
    ring->list = list;
    ring->size = size;
    for (uint32_t i = 0; i < size; i++) ring->slots[i].event = events[i];
    return ring;
}

void aioze_ring_free(struct aioze_ring *ring) {
    aioze_feeder_stop(ring);
    free(ring->feeder);
    free(ring);
}

uint32_t aioze_ring_failure(const struct aioze_ring *ring) { return ring->failure; }
const char *aioze_ring_failed_call(const struct aioze_ring *ring) { return ring->call; }

ze_result_t begin_append(struct aioze_ring *ring, uint64_t kind, bool prints, struct events *out) {
    if (!ring->size) {
        *out = (struct events){NULL, 0, NULL};
        CALL(zeCommandListAppendBarrier, ring->list, NULL, 0, NULL);
        return ZE_RESULT_SUCCESS;
    }
    open_batch(ring);
    struct slot *slot = slot_at(ring, ring->appended);
    if (slot->used) CALL(zeEventHostReset, slot->event);
    *slot = (struct slot){kind, slot->event, slot->event, true, prints};
    *out = (struct events){slot->event, ring->appended > 0, NULL};
    if (out->count) out->waits = &slot_at(ring, ring->appended - 1)->event;
    return ZE_RESULT_SUCCESS;
}

void end_append(struct aioze_ring *ring) {
    ring->unsent++;
    if (ring->size && ring->appended++ == ring->retired) start_alone(ring);
}

void aioze_ring_expect(struct aioze_ring *ring) {
    struct slot *slot = slot_at(ring, ring->appended);
    slot->watched = slot->event;
    end_append(ring);
}

ze_event_handle_t aioze_ring_event(struct aioze_ring *ring, uint64_t position) {
    return slot_at(ring, position)->event;
}

ze_result_t append_barrier(struct aioze_ring *ring) {
    struct events events;
    TRY(begin_append(ring, 0, false, &events));
    /* With no wait events, it waits for all before it. */
    CALL(zeCommandListAppendBarrier, ring->list, events.signal, 0, NULL);
    end_append(ring);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_fence(struct aioze_ring *ring) {
    if (ring->appended == ring->retired) start_head(ring, now_ns());
    struct slot *failed = slot_at(ring, ring->appended++);
    failed->watched = slot_at(ring, ring->appended)->event;
    failed->prints = false;
    ze_result_t result = append_barrier(ring);
    if (result) ring->appended--;
    else ring->unsent++;
    return result;
}

/* Intel's driver of API 1.3 has the call, and answers that it does not. */
static ze_result_t device_status(const struct aioze_ring *ring) {
    ze_result_t result = ring->api->zeDeviceGetStatus(ring->device);
    return result == ZE_RESULT_ERROR_UNSUPPORTED_FEATURE ? ZE_RESULT_SUCCESS : result;
}

ze_result_t query_head(struct aioze_ring *ring, uint64_t now) {
    if (ring->retired == ring->appended) /* The feeder has the head. */
        return aioze_feeder_was_refused(ring) ? ring->failure : ZE_RESULT_NOT_READY;
    ze_result_t result = ring->api->zeEventQueryStatus(slot_at(ring, ring->retired)->watched);
    if (result != ZE_RESULT_NOT_READY)
        return result ? fail(ring, result, "zeEventQueryStatus") : result;
    ring->busy_at = now;
    if (now - ring->checked >= WATCHDOG) {
        result = device_status(ring); /* If it fails, the next caller asks again. */
        if (result) return fail(ring, result, "zeDeviceGetStatus");
        ring->checked = now;
    }
    return ZE_RESULT_NOT_READY;
}

int aioze_ring_retire(struct aioze_ring *ring, uint32_t pending, uint32_t patience) {
    uint64_t began = now_ns(), now = began;
    uint32_t count = 0, ended = 0;
    while (count < pending) {
        /* When several have ended, the host is the slower side, and one query may settle many. */
        if (count >= 2 && count >= ended && pending - count > LEAP &&
            ring->appended - ring->retired > LEAP &&
            !ring->api->zeEventQueryStatus(slot_at(ring, ring->retired + LEAP - 1)->watched))
            ended = count + LEAP;
        ze_result_t result = count < ended ? ZE_RESULT_SUCCESS : query_head(ring, now);
        if (result == ZE_RESULT_NOT_READY) {
            if (count || !patience || (now = now_ns()) - began >= patience) break;
            continue;
        }
        if (result) return count ? (int)count : -1;
        const struct slot *slot = slot_at(ring, ring->retired++);
        /* Only a synchronize prints. The query has already given the event's result. */
        if (slot->prints) ring->api->zeEventHostSynchronize(slot->event, 0);
        /* It errs towards short: waking too early costs a little, and too late misleads again. */
        *memory_of(ring, slot) = (struct memory){slot->kind, ring->busy_at - ring->since};
        if (++count < pending) start_head(ring, now);
    }
    return (int)count;
}

static bool is_lost(const struct aioze_ring *ring, ze_result_t result) {
    return result == ZE_RESULT_ERROR_DEVICE_LOST || device_status(ring);
}

bool aioze_ring_drain(struct aioze_ring *ring) {
    /* What has not reached the driver has been failed, or its loop is gone. */
    aioze_feeder_stop(ring);
    drop_batch(ring);
    while (ring->retired < ring->appended) {
        int count = aioze_ring_retire(ring, (uint32_t)(ring->appended - ring->retired), 0);
        if (count < 0 && is_lost(ring, ring->failure)) return true;
        if (count <= 0) return false;
    }
    for (int i = 0; i < AIOZE_BATCHES; i++) {
        const struct batch *batch = &ring->batches[i];
        if (!batch->running) continue;
        ze_result_t result = ring->api->zeFenceQueryStatus(batch->fence);
        if (result) return is_lost(ring, result);
    }
    return true;
}
