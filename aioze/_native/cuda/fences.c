/* Fences: a CUDA event that is recorded after the lists of an execution. */
#include "bridge.h"

ze_result_t zeFenceCreate(ze_command_queue_handle_t queue, const ze_fence_desc_t *desc,
                          ze_fence_handle_t *out) {
    ENTER(queue, QUEUE);
    TRY(fence_new(queue, desc, sizeof **out, out));
    (*out)->gpu = queue->gpu;
    ON_GPU(queue->gpu);
    ze_result_t result = CU(queue->gpu, EventCreate, &(*out)->cuda, CU_EVENT_DISABLE_TIMING);
    if (result) handle_delete(*out);
    return result;
}

ze_result_t zeFenceDestroy(ze_fence_handle_t fence) {
    ENTER(fence, FENCE);
    ON_GPU(fence->gpu);
    cu.EventDestroy(fence->cuda); /* It fails only in a lost context, which took the event along. */
    handle_delete(fence);
    return ZE_RESULT_SUCCESS;
}

static CUresult query_fence(void *subject) {
    ze_fence_handle_t fence = subject;
    return fence->recorded ? cu.EventQuery(fence->cuda) : CUDA_ERROR_NOT_READY;
}

ze_result_t zeFenceHostSynchronize(ze_fence_handle_t fence, uint64_t timeout) {
    ENTER(fence, FENCE);
    TRY(poll_for(fence->gpu, query_fence, fence, timeout));
    ON_GPU(fence->gpu);
    /* This returns at once, but makes CUDA print what kernels wrote with printf. */
    return CU(fence->gpu, EventSynchronize, fence->cuda);
}

ze_result_t zeFenceQueryStatus(ze_fence_handle_t fence) {
    ENTER(fence, FENCE);
    return poll_for(fence->gpu, query_fence, fence, 0);
}

ze_result_t zeFenceReset(ze_fence_handle_t fence) {
    ENTER(fence, FENCE);
    fence->recorded = false;
    return ZE_RESULT_SUCCESS;
}
