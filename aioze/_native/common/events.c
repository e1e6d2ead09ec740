/* Event pools, and the part of an event that both drivers share. */
#include "driver.h"

ze_result_t zeEventPoolCreate(ze_context_handle_t context, const ze_event_pool_desc_t *desc,
                              uint32_t device_count, ze_device_handle_t *devices,
                              ze_event_pool_handle_t *out) {
    ENTER(context, CONTEXT);
    STRUCTURE(desc, EVENT_POOL_DESC);
    POINTER(out);
    REQUIRE(desc->count, INVALID_SIZE, "the pool is empty");
    if (device_count) POINTER(devices);
    for (uint32_t i = 0; i < device_count; i++) HANDLE(devices[i], DEVICE);
    ze_event_pool_handle_t pool = handle_new(sizeof *pool, HANDLE_POOL, context);
    ALLOCATED(pool);
    pool->taken = calloc(desc->count, sizeof *pool->taken);
    if (!pool->taken) {
        handle_delete(pool);
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    }
    pool->device = device_count == 1 ? devices[0] : NULL;
    pool->flags = desc->flags;
    pool->count = desc->count;
    *out = pool;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventPoolDestroy(ze_event_pool_handle_t pool) {
    ENTER(pool, POOL);
    CHILDLESS(pool);
    free(pool->taken);
    handle_delete(pool);
    return ZE_RESULT_SUCCESS;
}

ze_result_t event_new(ze_event_pool_handle_t pool, const ze_event_desc_t *desc, size_t size,
                      ze_event_handle_t *out) {
    EXCLUSIVE(pool);
    STRUCTURE(desc, EVENT_DESC);
    POINTER(out);
    REQUIRE(desc->index < pool->count && !pool->taken[desc->index], INVALID_ARGUMENT,
            "index %u is outside the pool, or taken", desc->index);
    struct event *event = handle_new(size, HANDLE_EVENT, pool);
    ALLOCATED(event);
    event->index = desc->index;
    event->signal_scope = desc->signal;
    pool->taken[desc->index] = true;
    *out = (ze_event_handle_t)event;
    return ZE_RESULT_SUCCESS;
}

void event_delete(struct event *event) {
    pool_of(event)->taken[event->index] = false;
    handle_delete(event);
}

uint64_t raw_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_RAW, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}
