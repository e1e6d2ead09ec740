/* The CUDA state of the calling thread: its current context, and its mode of capture. The thread may
 * be the application's, so each call leaves both as other libraries expect them. */
#include "bridge.h"

enum { RELAXED = 2 };

struct visit enter_gpu(const struct gpu *gpu, bool ignores_captures) {
    struct visit visit = {.capture_mode = RELAXED};
    cu.CtxGetCurrent(&visit.context);
    if (visit.context != gpu->context) {
        cu.CtxSetCurrent(gpu->context);
        /* CUDA's runtime takes the current context's GPU for its own, and without one takes GPU 0.
         * So only that GPU's context can stay, which spares every later call the switch. */
        visit.restores_context = visit.context || gpu->ordinal;
    }
    /* While any thread captures a graph in CUDA's global mode, a query or an allocation fails and
     * spoils that capture, unless the calling thread's mode is relaxed. */
    if (ignores_captures) {
        cu.ThreadExchangeStreamCaptureMode(&visit.capture_mode);
        visit.restores_mode = visit.capture_mode != RELAXED;
    }
    return visit;
}

void leave_gpu(const struct visit *visit) {
    if (visit->restores_mode) cu.ThreadExchangeStreamCaptureMode(&(int){visit->capture_mode});
    if (visit->restores_context) cu.CtxSetCurrent(visit->context);
}

/* Between these two calls, other libraries take the device for this thread's current GPU. */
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
