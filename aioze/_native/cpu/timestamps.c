/* The devices' clock, and the times that events take from it. */
#include "cpu.h"

/* An imitated GPU's counters wrap this long after they are first read. */
#define FIRST_WRAP (50 * MILLISECOND)

static bool started;
/* The devices' clock read `origin_ticks` when raw_ns() was `origin_ns`. */
static uint64_t origin_ns, origin_ticks;

static uint64_t as_ticks(ze_device_handle_t device, uint64_t ns) {
    return (uint64_t)((unsigned __int128)ns * device->ticks_per_second / SECOND);
}

static void set_clock(uint64_t ns, uint64_t ticks) {
    started = true;
    origin_ns = ns;
    origin_ticks = ticks;
}

void aiozeCpuSetClock(uint64_t ticks) {
    LOCKED(&driver_mutex);
    set_clock(raw_ns(), ticks);
}

static uint64_t read_clock(ze_device_handle_t device, uint64_t ns, uint32_t valid_bits) {
    if (!started) set_clock(ns, imitates_gpu ? -as_ticks(device, FIRST_WRAP) : 0);
    return (origin_ticks + as_ticks(device, ns - origin_ns)) & UINT64_MAX >> (64 - valid_bits);
}

static uint64_t kernel_ticks(ze_device_handle_t device) {
    return read_clock(device, raw_ns(), device->properties.kernelTimestampValidBits);
}

void stamp_start(ze_event_handle_t event, ze_device_handle_t device) {
    if (!event || event->has_ticks || !is_timed(&event->event)) return;
    event->ticks.kernelStart = kernel_ticks(device);
    event->has_ticks = true;
}

void stamp_end(ze_event_handle_t event, ze_device_handle_t device) {
    if (event && event->has_ticks) event->ticks.kernelEnd = kernel_ticks(device);
}

ze_result_t zeEventQueryKernelTimestamp(ze_event_handle_t event,
                                        ze_kernel_timestamp_result_t *out) {
    ENTER(event, EVENT);
    EXCLUSIVE_EVENT(event);
    POINTER(out);
    REQUIRE(is_timed(&event->event), INVALID_SYNCHRONIZATION_OBJECT,
            "the event's pool keeps no timestamps");
    LOCKED(&driver_mutex);
    if (!event->signalled) return ZE_RESULT_NOT_READY;
    REQUIRE(event->has_ticks, INVALID_SYNCHRONIZATION_OBJECT, "the host's signal has no times");
    out->global = out->context = event->ticks;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetGlobalTimestamps(ze_device_handle_t device, uint64_t *host_time,
                                        uint64_t *ticks) {
    ENTER(device, DEVICE);
    POINTER(host_time);
    POINTER(ticks);
    LOCKED(&driver_mutex);
    *host_time = raw_ns();
    *ticks = read_clock(device, *host_time, device->properties.timestampValidBits);
    return ZE_RESULT_SUCCESS;
}
