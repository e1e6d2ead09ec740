/* Appends and polls. Each is one call from Python, however many it makes to the driver. */
#include <stdlib.h>
#include <string.h>

#include "api.h"

enum { LEAP = 16 };
#define WATCHDOG (500 * MILLISECOND)

#define CALL(name, ...)                                                                            \
    do {                                                                                           \
        ze_result_t result_ = ring->api->name(__VA_ARGS__);                                        \
        if (result_) return fail(ring, result_, #name);                                            \
    } while (0)

/* Appends with the next slot's event, behind the previous slot's. */
#define APPEND(name, ...)                                                                          \
    do {                                                                                           \
        struct slot *slot = slot_at(ring, ring->appended);                                         \
        if (slot->used) CALL(zeEventHostReset, slot->event);                                       \
        slot->used = true;                                                                         \
        slot->watched = slot->event;                                                               \
        slot->kind = kind;                                                                         \
        slot->prints = prints;                                                                     \
        CALL(name, ring->list, ##__VA_ARGS__, slot->event, chained,                                \
             chained ? &slot_at(ring, ring->appended - 1)->event : NULL);                          \
        if (ring->appended++ == ring->retired) start_alone(ring);                                  \
    } while (0)

static struct slot *slot_at(struct aioze_ring *ring, uint64_t position) {
    return &ring->slots[position % ring->size];
}

static struct memory *memory_of(struct aioze_ring *ring, const struct slot *slot) {
    return &ring->memories[slot->kind * UINT64_C(0x9e3779b97f4a7c15) >> 58];
}

/* Waking a sleeping thread, and then the loop, can take half a millisecond. So if a command like
 * the head was timed, the loop polls around its expected end, unless that delay is a trifle. */
static void start_head(struct aioze_ring *ring, uint64_t now) {
    const struct slot *head = slot_at(ring, ring->retired);
    const struct memory *memory = memory_of(ring, head);
    uint64_t duration = memory->kind == head->kind ? memory->duration : 0;
    uint64_t lead = duration / 5 < MILLISECOND ? duration / 5 : MILLISECOND;
    ring->since = ring->checked = ring->busy_at = ring->origin = now;
    ring->due = duration > MILLISECOND ? now + duration - lead : 0;
    ring->window = duration < 64 * MILLISECOND ? 2 * lead : 0;
}

static void start_alone(struct aioze_ring *ring) {
    start_head(ring, now_ns());
    uint32_t patience = ring->linger.patience;
    ring->linger.patience = 0;
    if (patience) ring->linger.retired = aioze_ring_retire(ring, 1, patience) > 0;
}

struct aioze_linger *aioze_ring_linger(struct aioze_ring *ring) { return &ring->linger; }

static ze_result_t fail(struct aioze_ring *ring, ze_result_t result, const char *call) {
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

void aioze_ring_free(struct aioze_ring *ring) { free(ring); }
uint32_t aioze_ring_failure(const struct aioze_ring *ring) { return ring->failure; }
const char *aioze_ring_failed_call(const struct aioze_ring *ring) { return ring->call; }

uint32_t aioze_ring_copy(struct aioze_ring *ring, uintptr_t dst, uintptr_t src, size_t size) {
    bool chained = ring->appended, prints = false;
    uint64_t kind = size;
    APPEND(zeCommandListAppendMemoryCopy, (void *)dst, (void *)src, size);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_upload(struct aioze_ring *ring, uintptr_t dst, uintptr_t staging, uintptr_t src,
                           size_t size) {
    memcpy((void *)staging, (void *)src, size);
    return aioze_ring_copy(ring, dst, staging, size);
}

uint32_t aioze_ring_copy_region(struct aioze_ring *ring, uintptr_t dst, uintptr_t src,
                                uint32_t width, uint32_t height, uint32_t depth, uint32_t dst_pitch,
                                uint32_t src_pitch, uint32_t dst_slice, uint32_t src_slice) {
    bool chained = ring->appended, prints = false;
    uint64_t kind = (uint64_t)width * height * depth + 1;
    ze_copy_region_t region = {.width = width, .height = height, .depth = depth > 1 ? depth : 0};
    APPEND(zeCommandListAppendMemoryCopyRegion, (void *)dst, &region, dst_pitch, dst_slice,
           (void *)src, &region, src_pitch, src_slice);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_fill(struct aioze_ring *ring, uintptr_t dst, const char *pattern,
                         size_t pattern_size, size_t size) {
    bool chained = ring->appended, prints = false;
    uint64_t kind = ~size;
    APPEND(zeCommandListAppendMemoryFill, (void *)dst, pattern, pattern_size, size);
    return ZE_RESULT_SUCCESS;
}

static uint32_t word(const char *words, size_t index) {
    uint32_t value;
    memcpy(&value, words + 4 * index, sizeof value);
    return value;
}

uint32_t aioze_ring_launch(struct aioze_ring *ring, ze_kernel_handle_t kernel, const char *layout,
                           const char *grid, const char *values) {
    uint64_t kind = (uintptr_t)kernel;
    for (int i = 0; i < 6; i++) kind = kind * 31 + word(grid, i);
    CALL(zeKernelSetGroupSize, kernel, word(grid, 0), word(grid, 1), word(grid, 2));
    for (uint32_t i = 0; i < word(layout, 1); i++) {
        uint32_t role = word(layout, 2 + 2 * i), size = word(layout, 3 + 2 * i);
        uint64_t number = 0; /* drivers read a value of up to eight bytes as an aligned one */
        if (size <= sizeof number) memcpy(&number, values, size);
        if (role == AIOZE_ARGUMENT_LOCAL) CALL(zeKernelSetArgumentValue, kernel, i, number, NULL);
        else if (role == AIOZE_ARGUMENT_POINTER)
            CALL(zeKernelSetArgumentValue, kernel, i, size, number ? &number : NULL);
        else
            CALL(zeKernelSetArgumentValue, kernel, i, size,
                 size <= sizeof number ? (const void *)&number : values);
        values += size;
    }
    bool chained = ring->appended, prints = word(layout, 0);
    ze_group_count_t counts = {word(grid, 3), word(grid, 4), word(grid, 5)};
    APPEND(zeCommandListAppendLaunchKernel, kernel, &counts);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t append_barrier(struct aioze_ring *ring) {
    bool chained = false, prints = false; /* With no wait events, it waits for all before it. */
    uint64_t kind = 0;
    APPEND(zeCommandListAppendBarrier);
    return ZE_RESULT_SUCCESS;
}

uint32_t aioze_ring_fence(struct aioze_ring *ring) {
    if (ring->appended == ring->retired) start_head(ring, now_ns());
    struct slot *failed = slot_at(ring, ring->appended++);
    failed->watched = slot_at(ring, ring->appended)->event;
    failed->prints = false;
    ze_result_t result = append_barrier(ring);
    if (result) ring->appended--;
    return result;
}

ze_result_t query_head(struct aioze_ring *ring, uint64_t now) {
    ze_result_t result = ring->api->zeEventQueryStatus(slot_at(ring, ring->retired)->watched);
    if (result != ZE_RESULT_NOT_READY)
        return result ? fail(ring, result, "zeEventQueryStatus") : result;
    ring->busy_at = now;
    if (now - ring->checked >= WATCHDOG) {
        CALL(zeDeviceGetStatus, ring->device); /* If it fails, the next caller asks again. */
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

void aioze_ring_wait(struct aioze_ring *ring) {
    const struct timespec pause = as_timespec(MILLISECOND);
    while (ring->retired < ring->appended) {
        int count = aioze_ring_retire(ring, (uint32_t)(ring->appended - ring->retired), 0);
        if (count < 0 && (ring->failure == ZE_RESULT_ERROR_DEVICE_LOST ||
                          ring->api->zeDeviceGetStatus(ring->device)))
            return;
        if (count <= 0) nanosleep(&pause, NULL);
    }
}
