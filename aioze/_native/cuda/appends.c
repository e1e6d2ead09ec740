/* Barriers, copies and fills, on any list. */
#include "bridge.h"

ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t signal,
                                       uint32_t wait_count, ze_event_handle_t *waits) {
    APPEND();
    return append(list, &(struct command){BARRIER, signal, wait_count, waits, .copy = {0}});
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *dst,
                                          const void *src, size_t size, ze_event_handle_t signal,
                                          uint32_t wait_count, ze_event_handle_t *waits) {
    APPEND();
    struct command command = {COPY, signal, wait_count, waits, .copy = {dst, src, size}};
    return append(list, &command);
}

/* The source's context is only checked, because CUDA tells a pointer's device from its address. */
ze_result_t zeCommandListAppendMemoryCopyFromContext(
    ze_command_list_handle_t list, void *dst, ze_context_handle_t src_context, const void *src,
    size_t size, ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
    APPEND();
    HANDLE(src_context, CONTEXT);
    struct command command = {COPY, signal, wait_count, waits, .copy = {dst, src, size}};
    return append(list, &command);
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
    struct command command = {COPY_REGION, signal, wait_count, waits,
                              .region = {to, from, *dst_region}};
    return append(list, &command);
}

ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *dst,
                                          const void *pattern, size_t pattern_size, size_t size,
                                          ze_event_handle_t signal, uint32_t wait_count,
                                          ze_event_handle_t *waits) {
    APPEND();
    TRY(check_fill(group_of(&list->list), dst, pattern, pattern_size, size));
    struct command command = {FILL, signal, wait_count, waits,
                              .fill = {dst, size, pattern_size, ""}};
    memcpy(command.fill.pattern, pattern, pattern_size);
    return append(list, &command);
}
