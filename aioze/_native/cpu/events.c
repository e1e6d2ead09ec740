/* Events. A signalled event stays so until the host resets it. */
#include "cpu.h"

#define HOST_VISIBLE(event)                                                                        \
    REQUIRE(pool_of(&(event)->event)->flags & ZE_EVENT_POOL_FLAG_HOST_VISIBLE,                     \
            INVALID_SYNCHRONIZATION_OBJECT, "the event's pool is not visible to the host")

#define NOT_IN_USE(event)                                                                          \
    REQUIRE(!(event)->signaller && !(event)->waiters, HANDLE_OBJECT_IN_USE,                        \
            "a pending command signals the event or waits for it")

ze_result_t enter_event(ze_event_handle_t event, struct handle **entered) {
    if (!event || lenient) return ZE_RESULT_SUCCESS;
    HANDLE(event, EVENT);
    REQUIRE(!atomic_exchange(&event->event.handle.busy, true), HANDLE_OBJECT_IN_USE,
            "two threads are inside one event: each queries it, resets it or appends its signal");
    *entered = &event->event.handle;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventCreate(ze_event_pool_handle_t pool, const ze_event_desc_t *desc,
                          ze_event_handle_t *out) {
    ENTER(pool, POOL);
    return event_new(pool, desc, sizeof **out, out);
}

ze_result_t zeEventDestroy(ze_event_handle_t event) {
    ENTER(event, EVENT);
    LOCKED(&driver_mutex);
    NOT_IN_USE(event);
    event_delete(&event->event);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventHostSignal(ze_event_handle_t event) {
    ENTER(event, EVENT);
    HOST_VISIBLE(event);
    LOCKED(&driver_mutex);
    REQUIRE(!event->signaller, HANDLE_OBJECT_IN_USE, "a pending command signals the event");
    event->signalled = true;
    wake_engines();
    pthread_cond_broadcast(&progress);
    return ZE_RESULT_SUCCESS;
}

static ze_context_handle_t context_of(ze_event_handle_t event) {
    return (ze_context_handle_t)pool_of(&event->event)->handle.parent;
}

static ze_result_t read_status(ze_event_handle_t event) {
    /* SYCL queries events that are not visible to the host, to learn which it can reuse. */
    if (!lenient) HOST_VISIBLE(event);
    if (!event->signalled)
        return event->failed ? refuse_as_lost(context_of(event)) : ZE_RESULT_NOT_READY;
    REQUIRE(!event->is_stale || lenient, INVALID_SYNCHRONIZATION_OBJECT,
            "the command wrote host memory, but its event has no host scope");
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventQueryStatus(ze_event_handle_t event) {
    ENTER(event, EVENT);
    EXCLUSIVE_EVENT(event);
    return read_status(event);
}

static bool has_ended(void *subject) {
    ze_event_handle_t event = subject;
    return event->signalled || event->failed;
}

ze_result_t zeEventHostSynchronize(ze_event_handle_t event, uint64_t timeout) {
    ENTER(event, EVENT);
    EXCLUSIVE_EVENT(event);
    HOST_VISIBLE(event);
    LOCKED(&driver_mutex);
    TRY(wait_until(has_ended, event, context_of(event), timeout));
    return read_status(event);
}

ze_result_t zeEventHostReset(ze_event_handle_t event) {
    ENTER(event, EVENT);
    EXCLUSIVE_EVENT(event);
    /* SYCL resets the events of its barriers, which are not visible to the host, to reuse them. */
    if (!lenient) HOST_VISIBLE(event);
    LOCKED(&driver_mutex);
    NOT_IN_USE(event);
    event->signalled = event->has_ticks = false;
    return ZE_RESULT_SUCCESS;
}
