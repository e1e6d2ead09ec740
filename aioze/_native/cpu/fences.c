/* Fences. A fence fires when the commands of the execution that it was given to have ended. */
#include "cpu.h"

#define NOT_IN_USE(fence)                                                                          \
    REQUIRE(!(fence)->pending, HANDLE_OBJECT_IN_USE, "a running list signals the fence")

static ze_context_handle_t context_of(ze_fence_handle_t fence) {
    return (ze_context_handle_t)fence->handle.parent->parent;
}

ze_result_t zeFenceCreate(ze_command_queue_handle_t queue, const ze_fence_desc_t *desc,
                          ze_fence_handle_t *out) {
    ENTER(queue, QUEUE);
    return fence_new(queue, desc, sizeof **out, out);
}

ze_result_t zeFenceDestroy(ze_fence_handle_t fence) {
    ENTER(fence, FENCE);
    LOCKED(&driver_mutex);
    discard_if_hung(context_of(fence), fence);
    NOT_IN_USE(fence);
    handle_delete(fence);
    return ZE_RESULT_SUCCESS;
}

static bool has_fired(void *fence) { return ((ze_fence_handle_t)fence)->signalled; }

ze_result_t zeFenceHostSynchronize(ze_fence_handle_t fence, uint64_t timeout) {
    ENTER(fence, FENCE);
    LOCKED(&driver_mutex);
    return wait_until(has_fired, fence, context_of(fence), timeout);
}

ze_result_t zeFenceQueryStatus(ze_fence_handle_t fence) {
    ENTER(fence, FENCE);
    return has_fired(fence) ? ZE_RESULT_SUCCESS : ZE_RESULT_NOT_READY;
}

ze_result_t zeFenceReset(ze_fence_handle_t fence) {
    ENTER(fence, FENCE);
    LOCKED(&driver_mutex);
    NOT_IN_USE(fence);
    fence->signalled = false;
    return ZE_RESULT_SUCCESS;
}
