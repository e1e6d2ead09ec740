/* Events. The host can neither reset nor signal a CUDA event, so each event has a state of its own,
 * which says whether to ask CUDA at all. */
#include <sched.h>

#include "bridge.h"

static void destroy_event(ze_event_handle_t event) {
    /* These fail only in a lost context, which took the events along. */
    if (event->cuda) cu.EventDestroy(event->cuda);
    if (event->start) cu.EventDestroy(event->start);
    event_delete(&event->event);
}

ze_result_t zeEventCreate(ze_event_pool_handle_t pool, const ze_event_desc_t *desc,
                          ze_event_handle_t *out) {
    ENTER(pool, POOL);
    struct gpu *gpu;
    TRY(start_gpu(pool->device, &gpu));
    TRY(event_new(pool, desc, sizeof **out, out));
    (*out)->gpu = gpu;
    ON_GPU(gpu);
    bool timed = is_timed(&(*out)->event);
    ze_result_t result = CU(gpu, EventCreate, &(*out)->cuda, timed ? 0 : CU_EVENT_DISABLE_TIMING);
    if (!result && timed) result = CU(gpu, EventCreate, &(*out)->start, 0);
    if (result) destroy_event(*out);
    return result;
}

ze_result_t zeEventDestroy(ze_event_handle_t event) {
    ENTER(event, EVENT);
    ON_GPU(event->gpu);
    destroy_event(event);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventHostSignal(ze_event_handle_t event) {
    ENTER(event, EVENT);
    event->state = EVENT_SIGNALLED;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventHostReset(ze_event_handle_t event) {
    ENTER(event, EVENT);
    event->stream = NULL;
    event->state = EVENT_RESET;
    return ZE_RESULT_SUCCESS;
}

static CUresult query_event(void *subject) {
    ze_event_handle_t event = subject;
    enum event_state state = event->state;
    if (state == EVENT_RECORDED) return cu.EventQuery(event->cuda);
    return state == EVENT_RESET ? CUDA_ERROR_NOT_READY : 0;
}

ze_result_t poll_for(struct gpu *gpu, CUresult (*query)(void *), void *subject, uint64_t timeout) {
    ON_GPU(gpu);
    for (uint64_t began = timeout ? now_ns() : 0;; sched_yield()) {
        ze_result_t result = translate(gpu, query(subject), "the device's work");
        if (result != ZE_RESULT_NOT_READY || !timeout || now_ns() - began >= timeout) return result;
    }
}

ze_result_t zeEventQueryStatus(ze_event_handle_t event) {
    ENTER(event, EVENT);
    return poll_for(event->gpu, query_event, event, 0);
}

ze_result_t zeEventHostSynchronize(ze_event_handle_t event, uint64_t timeout) {
    ENTER(event, EVENT);
    TRY(poll_for(event->gpu, query_event, event, timeout));
    if (event->state != EVENT_RECORDED) return ZE_RESULT_SUCCESS;
    ON_GPU(event->gpu);
    /* This returns at once, but makes CUDA print what kernels wrote with printf. */
    return CU(event->gpu, EventSynchronize, event->cuda);
}
