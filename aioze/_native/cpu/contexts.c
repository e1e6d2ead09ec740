/* Contexts, and how a hang in one shows. */
#include <unistd.h>

#include "cpu.h"

#define NOTICE_HANG_AFTER (500 * MILLISECOND)

ze_context_handle_t contexts;

ze_result_t refuse_as_lost(ze_context_handle_t context) {
    return refuse(ZE_RESULT_ERROR_DEVICE_LOST, "%s",
                  *context->cause ? context->cause : "an engine hangs");
}

/* As on Intel's driver, only a long wait notices a hang. */
ze_result_t wait_until(bool (*ready)(void *), void *subject, ze_context_handle_t context,
                       uint64_t timeout) {
    uint64_t began = now_ns();
    while (!ready(subject)) {
        uint64_t waited = now_ns() - began;
        if (context->hung && waited >= NOTICE_HANG_AFTER) return refuse_as_lost(context);
        if (waited >= timeout) return ZE_RESULT_NOT_READY;
        uint64_t left = timeout - waited;
        struct timespec until =
            as_timespec(began + waited + (left < NOTICE_HANG_AFTER ? left : NOTICE_HANG_AFTER));
        pthread_cond_timedwait(&progress, &driver_mutex, &until);
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *desc,
                            ze_context_handle_t *out) {
    ENTER(driver, DRIVER);
    STRUCTURE(desc, CONTEXT_DESC);
    POINTER(out);
    ALLOCATED(*out = handle_new(sizeof **out, HANDLE_CONTEXT, NULL));
    LOCKED(&driver_mutex);
    (*out)->next = contexts;
    contexts = *out;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextDestroy(ze_context_handle_t context) {
    ENTER(context, CONTEXT);
    CHILDLESS(context);
    stop_engines(context);
    LOCKED(&driver_mutex);
    ze_context_handle_t *link = &contexts;
    while (*link != context) link = &(*link)->next;
    *link = context->next;
    handle_delete(context);
    return ZE_RESULT_SUCCESS;
}

static bool nothing_runs(void *unused) {
    (void)unused;
    for (const struct engine *engine = engines; engine; engine = engine->next)
        if (engine->running) return false;
    return true;
}

static void skip_destructors(int status, void *unused) {
    (void)unused;
    fflush(NULL);
    _exit(status);
}

void aiozeCpuPrepareExit(void) {
    if (the_driver.handle.pid != current_pid) return;
    aiozeCpuHang();
    LOCKED(&driver_mutex);
    /* A kernel cannot be stopped, and may never end. If one still runs, the process must leave
     * without the runtime's destructors. The exit handler that is added last runs first. */
    if (contexts && wait_until(nothing_runs, NULL, contexts, NOTICE_HANG_AFTER))
        on_exit(skip_destructors, NULL);
}

ze_result_t zeDeviceGetStatus(ze_device_handle_t device) {
    ENTER(device, DEVICE);
    LOCKED(&driver_mutex);
    for (const struct engine *engine = engines; engine; engine = engine->next)
        if (engine->device == device && engine->context->hung && (engine->head || engine->is_stuck))
            return refuse_as_lost(engine->context);
    return ZE_RESULT_SUCCESS;
}
