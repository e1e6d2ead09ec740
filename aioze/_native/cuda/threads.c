/* The CUDA state of the calling thread: its current context, and its mode of capture. The thread
 * may be the application's, so each call leaves both as other libraries expect them. */
#include "bridge.h"

struct thread_state enter_gpu(const struct gpu *gpu, bool ignores_captures) {
    struct thread_state before = {.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    cu.CtxGetCurrent(&before.context);
    if (before.context != gpu->context) {
        cu.CtxSetCurrent(gpu->context);
        /* CUDA's runtime takes the current context's GPU for its own, and GPU 0 if there is no
         * context. So if the thread had none, GPU 0's context may stay current, which spares every
         * later call the switch. In all other cases the thread gets its context back. */
        before.restores_context = before.context || gpu->ordinal;
    }
    /* While any thread captures a graph in CUDA's global mode, a query or an allocation fails and
     * spoils that capture, unless the calling thread's mode is relaxed. */
    if (ignores_captures) {
        cu.ThreadExchangeStreamCaptureMode(&before.capture_mode);
        before.restores_mode = before.capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return before;
}

void leave_gpu(const struct thread_state *before) {
    if (before->restores_mode) cu.ThreadExchangeStreamCaptureMode(&(int){before->capture_mode});
    if (before->restores_context) cu.CtxSetCurrent(before->context);
}

/* Makes other libraries take the device for this thread's current GPU, until aiozeCudaLeave. */
EXPORT ze_result_t aiozeCudaEnter(ze_device_handle_t device, uintptr_t *previous) {
    ENTER(device, DEVICE);
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    void *context = NULL;
    TRY(CU(gpu, CtxGetCurrent, &context));
    *previous = (uintptr_t)context;
    return CU(gpu, CtxSetCurrent, gpu->context);
}

EXPORT ze_result_t aiozeCudaLeave(uintptr_t previous) {
    return CU(NULL, CtxSetCurrent, (void *)previous);
}
