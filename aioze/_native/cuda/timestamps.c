/* The device's clock, in nanoseconds. CUDA tells only the time between two events, as a float of
 * milliseconds, which is good to a microsecond for about 16 s. So times are measured from a base
 * event, and an event that is read over a second after the base takes its place. A long idle gap
 * shifts all later readings alike, by 6e-8 of the gap: far less than the clocks drift apart. */
#include "bridge.h"

enum { REBASE_AFTER_MS = 1000, PROBES = 3 };

static pthread_mutex_t clock_mutex = PTHREAD_MUTEX_INITIALIZER;

static uint64_t as_ticks(float ms) { return (uint64_t)(int64_t)((double)ms * MILLISECOND); }

/* Finds the time of a CUDA event that has fired. If that event becomes the new base, the caller
 * gets a spare one in its place. Needs `clock_mutex` held. */
static ze_result_t read_clock(struct gpu *gpu, void **event, uint64_t *ticks) {
    void *spare = gpu->base_event;
    if (spare) {
        float ms;
        TRY(CU(gpu, EventElapsedTime, &ms, gpu->base_event, *event));
        *ticks = gpu->base_ticks + as_ticks(ms);
        if (ms < REBASE_AFTER_MS) return ZE_RESULT_SUCCESS;
    } else {
        TRY(CU(gpu, EventCreate, &spare, 0));
        *ticks = raw_ns(); /* Any origin would do that leaves room for earlier events. */
    }
    gpu->base_event = *event;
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
    ON_GPU(event->gpu);
    LOCKED(&clock_mutex);
    if (!event->has_ticks) {
        float ms;
        /* This answers "not ready" while the command is pending. */
        TRY(CU(event->gpu, EventElapsedTime, &ms, event->start, event->cuda));
        TRY(read_clock(event->gpu, &event->start, &event->ticks.kernelStart));
        event->ticks.kernelEnd = event->ticks.kernelStart + as_ticks(ms);
        event->has_ticks = true;
    }
    out->global = out->context = event->ticks;
    return ZE_RESULT_SUCCESS;
}

/* Records an event and waits for it. Tells when the host saw it fire, and the event's own time. */
static ze_result_t probe(struct gpu *gpu, uint64_t *host_time, uint64_t *ticks) {
    TRY(CU(gpu, EventRecord, gpu->probe_event, gpu->probe_stream));
    TRY(poll_for(gpu, cu.EventQuery, gpu->probe_event, UINT64_MAX));
    *host_time = raw_ns();
    LOCKED(&clock_mutex);
    return read_clock(gpu, &gpu->probe_event, ticks);
}

/* Waits for the device. The host always sees an event a little late, so of several probes this
 * keeps the one in which the host's time is the least ahead of the device's. */
ze_result_t zeDeviceGetGlobalTimestamps(ze_device_handle_t device, uint64_t *host_time,
                                        uint64_t *ticks) {
    ENTER(device, DEVICE);
    POINTER(host_time);
    POINTER(ticks);
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    ON_GPU(gpu);
    static pthread_mutex_t probe_mutex = PTHREAD_MUTEX_INITIALIZER;
    LOCKED(&probe_mutex);
    if (!gpu->probe_event) TRY(CU(gpu, EventCreate, &gpu->probe_event, 0));
    if (!gpu->probe_stream)
        TRY(open_stream(gpu, ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH, &gpu->probe_stream));
    for (int i = 0; i < PROBES; i++) {
        uint64_t host_ns, device_ticks;
        TRY(probe(gpu, &host_ns, &device_ticks));
        if (i && host_ns - *host_time >= device_ticks - *ticks) continue;
        *host_time = host_ns;
        *ticks = device_ticks;
    }
    return ZE_RESULT_SUCCESS;
}
