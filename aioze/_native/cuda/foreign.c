/* The memory, streams and events of other CUDA libraries, for which Level Zero has no calls.
 * PyTorch and CuPy use the primary context too, so their handles are valid here. */
#include "bridge.h"

enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9 }; /* CUpointer_attribute */
enum { DEFAULT_STREAM = 1 }; /* CU_STREAM_LEGACY */

EXPORT int aiozeCudaOrdinal(ze_device_handle_t device) { return gpu_of(device)->ordinal; }

/* Finds where an address lies. `kind` becomes an enum memory_kind, or -1 for memory that CUDA does
 * not know, and `ordinal` becomes that of the GPU. */
static ze_result_t locate(struct gpu *gpu, uintptr_t address, int *kind, int *ordinal) {
    unsigned type = 0, managed = 0;
    int attributes[] = {MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL};
    void *values[] = {&type, &managed, ordinal};
    ON_GPU(gpu);
    TRY(CU(gpu, PointerGetAttributes, COUNT(attributes), attributes, values, address));
    *kind = managed ? MEMORY_SHARED : type == CU_MEMORYTYPE_DEVICE ? MEMORY_DEVICE : -1;
    if (!managed && type == CU_MEMORYTYPE_HOST) *kind = MEMORY_HOST;
    return ZE_RESULT_SUCCESS;
}

bool is_managed(struct gpu *gpu, const void *address) {
    int kind, ordinal;
    return !locate(gpu, (uintptr_t)address, &kind, &ordinal) && kind == MEMORY_SHARED;
}

EXPORT ze_result_t aiozeCudaLocate(ze_device_handle_t device, uintptr_t address, int *kind,
                                   int *ordinal) {
    ENTER(device, DEVICE);
    return locate(gpu_of(device), address, kind, ordinal);
}

EXPORT ze_result_t aiozeCudaOpenStream(ze_device_handle_t device, uintptr_t *out) {
    ENTER(device, DEVICE);
    void *stream;
    TRY(open_stream(gpu_of(device), ZE_COMMAND_QUEUE_PRIORITY_NORMAL, &stream));
    *out = (uintptr_t)stream;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t refuse_capture(void) {
    return refuse(ZE_RESULT_ERROR_INVALID_ARGUMENT,
                  "a CUDA graph is being captured, so the work has not been submitted; "
                  "hand it over after the capture has ended");
}

/* Whether the stream is part of a graph's capture, which any other use of it would spoil. */
static bool is_captured(uintptr_t stream) {
    int capturing = 0;
    CUresult result = cu.StreamIsCapturing((void *)stream, &capturing);
    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || (!result && capturing);
}

/* Answers NOT_READY while the stream has work. */
EXPORT ze_result_t aiozeCudaQueryStream(ze_device_handle_t device, uintptr_t stream) {
    ENTER(device, DEVICE);
    struct gpu *gpu = gpu_of(device);
    ON_GPU(gpu);
    return is_captured(stream) ? refuse_capture() : CU(gpu, StreamQuery, (void *)stream);
}

/* Between aiozeCudaBeginWork and aiozeCudaEndWork, other libraries take the device for this
 * thread's current GPU. The first also returns whether the default stream is idle, and the second
 * whether `stream` is, because a separate query would cost Python another turn at the GIL. After a
 * failure they answer "busy", and the caller meets the error when it marks the stream. */
EXPORT int aiozeCudaBeginWork(ze_device_handle_t device, uintptr_t *previous) {
    void *context = NULL;
    cu.CtxGetCurrent(&context);
    *previous = (uintptr_t)context;
    return !cu.CtxSetCurrent(gpu_of(device)->context) &&
           !aiozeCudaQueryStream(device, DEFAULT_STREAM);
}

EXPORT int aiozeCudaEndWork(ze_device_handle_t device, const uintptr_t *previous,
                            uintptr_t stream) {
    bool is_idle = !aiozeCudaQueryStream(device, stream);
    return !cu.CtxSetCurrent((void *)*previous) && is_idle;
}

/* Makes the stream wait for another library's CUDA event as it is recorded now. The library may
 * then record the event again, or destroy it. */
EXPORT ze_result_t aiozeCudaFollowEvent(ze_device_handle_t device, uintptr_t stream,
                                        uintptr_t event) {
    ENTER(device, DEVICE);
    struct gpu *gpu = gpu_of(device);
    ON_GPU(gpu);
    CUresult state = cu.EventQuery((void *)event);
    if (state == CUDA_ERROR_CAPTURED_EVENT) return refuse_capture();
    if (state != CUDA_ERROR_NOT_READY) return translate(gpu, state, "cuEventQuery");
    return CU(gpu, StreamWaitEvent, (void *)stream, (void *)event, 0);
}

/* Makes the event a mark: it fires when the work that is in the stream now has ended. */
EXPORT ze_result_t aiozeCudaMarkStream(ze_event_handle_t event, uintptr_t stream) {
    ENTER(event, EVENT);
    struct gpu *gpu = event->gpu;
    ON_GPU(gpu);
    if (is_captured(stream)) return refuse_capture();
    CUresult result = cu.EventRecord(event->cuda, (void *)stream);
    if (result == CUDA_ERROR_INVALID_HANDLE)
        return refuse(ZE_RESULT_ERROR_INVALID_ARGUMENT,
                      "the stream is of another GPU or context; use one of CUDA device %d",
                      gpu->ordinal);
    TRY(translate(gpu, result, "cuEventRecord"));
    event->state = EVENT_RECORDED;
    return ZE_RESULT_SUCCESS;
}

/* Makes the stream wait for one of our events, which a mark or an append has been given. */
EXPORT ze_result_t aiozeCudaFollowMark(ze_event_handle_t event, uintptr_t stream) {
    ENTER(event, EVENT);
    struct gpu *gpu = event->gpu;
    ON_GPU(gpu);
    return CU(gpu, StreamWaitEvent, (void *)stream, event->cuda, 0);
}

/* Blocks until the stream's work has ended. */
EXPORT ze_result_t aiozeCudaWaitForStream(ze_device_handle_t device, uintptr_t stream) {
    ENTER(device, DEVICE);
    struct gpu *gpu = gpu_of(device);
    ON_GPU(gpu);
    return CU(gpu, StreamSynchronize, (void *)stream);
}
