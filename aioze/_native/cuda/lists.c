/* Immediate command lists. A stream is always in order, which Level Zero allows of any list. */
#include "bridge.h"

enum { NON_BLOCKING = 1 };

struct _ze_command_list_handle_t {
    struct handle handle;
    struct gpu *gpu;
    const ze_command_queue_group_properties_t *group;
    void *stream;
};

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *desc,
                                         ze_command_list_handle_t *out) {
    ENTER(context, CONTEXT);
    TRY(check_queue(device, desc));
    POINTER(out);
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    ze_command_list_handle_t list = handle_new(sizeof *list, HANDLE_LIST, context);
    HAVE(list);
    list->gpu = gpu;
    list->group = &device->groups[desc->ordinal];
    ON(gpu);
    ze_result_t result = CU(gpu, StreamCreate, &list->stream, NON_BLOCKING);
    if (result) handle_delete(list);
    else *out = list;
    return result;
}

ze_result_t zeCommandListDestroy(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    ON(list->gpu);
    /* These fail only in a lost context, which took the stream along. */
    cu.StreamSynchronize(list->stream);
    cu.StreamDestroy(list->stream);
    handle_delete(list);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListReset(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t list, uint64_t timeout) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    return poll_for(list->gpu, cu.StreamQuery, list->stream, timeout);
}

static ze_result_t wait_for(ze_command_list_handle_t list, ze_event_handle_t signal, uint32_t count,
                            ze_event_handle_t *waits) {
    if (signal) HANDLE(signal, EVENT);
    if (count) POINTER(waits);
    for (uint32_t i = 0; i < count; i++) {
        ze_event_handle_t event = waits[i];
        HANDLE(event, EVENT);
        if (event->stream == list->stream || event->state == EVENT_SIGNALLED) continue;
        if (event->state == EVENT_RESET)
            return refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
                          "CUDA cannot wait for an event before its signal is submitted");
        TRY(CU(list->gpu, StreamWaitEvent, list->stream, event->cuda, 0));
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t record(ze_command_list_handle_t list, ze_event_handle_t signal) {
    if (!signal) return ZE_RESULT_SUCCESS;
    TRY(CU(list->gpu, EventRecord, signal->cuda, list->stream));
    signal->stream = list->stream;
    signal->state = EVENT_RECORDED;
    return ZE_RESULT_SUCCESS;
}

#define APPEND()                                                                                   \
    ENTER(list, LIST);                                                                             \
    EXCLUSIVE(list);                                                                               \
    ON(list->gpu);                                                                                 \
    TRY(wait_for(list, signal, wait_count, waits))

ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t signal,
                                       uint32_t wait_count, ze_event_handle_t *waits) {
    APPEND();
    return record(list, signal);
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *dst,
                                          const void *src, size_t size, ze_event_handle_t signal,
                                          uint32_t wait_count, ze_event_handle_t *waits) {
    APPEND();
    TRY(CU(list->gpu, MemcpyAsync, dst, src, size, list->stream));
    return record(list, signal);
}

ze_result_t zeCommandListAppendMemoryCopyRegion(
    ze_command_list_handle_t list, void *dst, const ze_copy_region_t *dst_region,
    uint32_t dst_pitch, uint32_t dst_slice_pitch, const void *src,
    const ze_copy_region_t *src_region, uint32_t src_pitch, uint32_t src_slice_pitch,
    ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
    APPEND();
    struct pitched to, from;
    TRY(check_region(dst, dst_region, src_region, dst_pitch, dst_slice_pitch, &to));
    TRY(check_region(src, src_region, dst_region, src_pitch, src_slice_pitch, &from));
    TRY(copy_region(list->gpu, list->stream, &to, &from, dst_region));
    return record(list, signal);
}

ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *dst,
                                          const void *pattern, size_t pattern_size, size_t size,
                                          ze_event_handle_t signal, uint32_t wait_count,
                                          ze_event_handle_t *waits) {
    APPEND();
    TRY(check_fill(list->group, dst, pattern, pattern_size, size));
    TRY(fill(list->gpu, list->stream, dst, pattern, pattern_size, size));
    return record(list, signal);
}

ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list,
                                            ze_kernel_handle_t kernel,
                                            const ze_group_count_t *groups,
                                            ze_event_handle_t signal, uint32_t wait_count,
                                            ze_event_handle_t *waits) {
    APPEND();
    HANDLE(kernel, KERNEL);
    EXCLUSIVE(kernel);
    REQUIRE(kernel->gpu == list->gpu, INVALID_ARGUMENT, "the kernel is of another device");
    TRY(check_launch(&kernel->kernel, groups));
    TRY(launch(kernel, groups, list->stream));
    return record(list, signal);
}
