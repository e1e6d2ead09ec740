/* The device's clock, in nanoseconds. CUDA tells only the time between two events, as a float of
 * milliseconds, which is good to a microsecond for about 16 s. So times are measured from a base
 * event, and an event that is read over a second after the base takes its place. A long idle gap
 * shifts all later readings alike, by 6e-8 of the gap: far less than the clocks drift apart. */
#include "bridge.h"

enum { REBASE_AFTER_MS = 1000, PROBES = 3 };

static pthread_mutex_t measuring = PTHREAD_MUTEX_INITIALIZER;

static uint64_t as_ticks(float ms) { return (uint64_t)(int64_t)((double)ms * MILLISECOND); }

/* Reads an event that has fired, and may exchange it for another. Needs `measuring` held. */
static ze_result_t read_clock(struct gpu *gpu, void **event, uint64_t *ticks) {
    void *spare = gpu->base;
    if (spare) {
        float ms;
        TRY(CU(gpu, EventElapsedTime, &ms, gpu->base, *event));
        *ticks = gpu->base_ticks + as_ticks(ms);
        if (ms < REBASE_AFTER_MS) return ZE_RESULT_SUCCESS;
    } else {
        TRY(CU(gpu, EventCreate, &spare, 0));
        *ticks = raw_ns(); /* Any origin would do that leaves room for earlier events. */
    }
    gpu->base = *event;
    gpu->base_ticks = *ticks;
    *event = spare;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventQueryKernelTimestamp(ze_event_handle_t event,
                                        ze_kernel_timestamp_result_t *out) {
    ENTER(event, EVENT);
    POINTER(out);
    REQUIRE(is_timed(&event->event), INVALID_SYNCHRONIZATION_OBJECT,
            "the event's pool keeps no timestamps");
    enum event_state state = event->state;
    if (state == EVENT_RESET) return ZE_RESULT_NOT_READY;
    REQUIRE(state == EVENT_RECORDED, INVALID_SYNCHRONIZATION_OBJECT,
            "the host's signal has no times");
    ON(event->gpu);
    LOCKED(&measuring);
    if (!event->measured) {
        float ms;
        TRY(CU(event->gpu, EventElapsedTime, &ms, event->start, event->cuda)); /* or not ready */
        TRY(read_clock(event->gpu, &event->start, &event->ticks.kernelStart));
        event->ticks.kernelEnd = event->ticks.kernelStart + as_ticks(ms);
        event->measured = true;
    }
    out->global = out->context = event->ticks;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t probe(struct gpu *gpu, uint64_t *host_time, uint64_t *ticks) {
    TRY(CU(gpu, EventRecord, gpu->probe, gpu->probe_stream));
    TRY(poll_for(gpu, cu.EventQuery, gpu->probe, UINT64_MAX));
    *host_time = raw_ns();
    LOCKED(&measuring);
    return read_clock(gpu, &gpu->probe, ticks);
}

/* This waits for the device. The host sees an event a little late, so the promptest try wins. */
ze_result_t zeDeviceGetGlobalTimestamps(ze_device_handle_t device, uint64_t *host_time,
                                        uint64_t *ticks) {
    ENTER(device, DEVICE);
    POINTER(host_time);
    POINTER(ticks);
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    ON(gpu);
    static pthread_mutex_t probing = PTHREAD_MUTEX_INITIALIZER;
    LOCKED(&probing);
    if (!gpu->probe) TRY(CU(gpu, EventCreate, &gpu->probe, 0));
    if (!gpu->probe_stream)
        TRY(open_stream(gpu, ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH, &gpu->probe_stream));
    for (int i = 0; i < PROBES; i++) {
        uint64_t seen, fired;
        TRY(probe(gpu, &seen, &fired));
        if (i && seen - *host_time >= fired - *ticks) continue;
        *host_time = seen;
        *ticks = fired;
    }
    return ZE_RESULT_SUCCESS;
}
