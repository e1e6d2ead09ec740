/* Barriers, copies and fills, on any list. */
#include "cpu.h"

enum {
    HOST_COPY_LIMIT = 64 << 10, /* up to here, Intel's driver may copy inside the append */
    PATTERN_LIMIT = 1024,       /* how many fill patterns a list may leave unreleased */
};

/* Notes a copy's uses of its destination and its source. A lenient driver takes pageable memory. */
static ze_result_t use_both_sides(struct command *command, ze_context_handle_t src_context) {
    /* This stands in for a pageable side, so that both uses can always be read. `use_count` leaves
     * it out. */
    static struct allocation pageable;
    struct pitched *dst = &command->dst, *src = &command->src;
    command->uses[0].allocation = command->uses[1].allocation = &pageable;
    if (!lenient || find_allocation(dst->address))
        TRY(use_memory(command, &dst->address, dst->span, true));
    if (!lenient || find_allocation(src->address))
        TRY(use_memory_of(src_context, command, &src->address, src->span, false));
    return ZE_RESULT_SUCCESS;
}

/* Whether Intel's driver would make this copy on the host, inside the append, and for that first
 * wait for the list's earlier commands. */
static bool would_copy_inside_append(const struct command *command) {
    ze_command_list_handle_t list = command->list;
    for (uint32_t i = 0; i < command->wait_count; i++)
        if (!command->waits[i]->signalled) return false;
    return list->list.in_order && list->lane.pending && command->width <= HOST_COPY_LIMIT &&
           !(list->list.place.device->properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED) &&
           (command->uses[0].allocation->kind == MEMORY_DEVICE) !=
               (command->uses[1].allocation->kind == MEMORY_DEVICE);
}

ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t signal,
                                       uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_BARRIER, 0, signal, wait_count, waits);
    return end_append(&command);
}

static ze_result_t describe_copy(struct command *command, void *dst,
                                 ze_context_handle_t src_context, const void *src, size_t size) {
    POINTER(dst);
    POINTER(src);
    REQUIRE(size, INVALID_SIZE, "an empty copy is undefined");
    uintptr_t to = (uintptr_t)dst, from = (uintptr_t)src;
    REQUIRE((to > from ? to - from : from - to) >= size, OVERLAPPING_REGIONS,
            "an overlapping copy is undefined");
    command->dst = (struct pitched){.address = dst, .span = size};
    command->src = (struct pitched){.address = (char *)src, .span = size};
    command->width = size;
    command->height = command->depth = 1;
    TRY(use_both_sides(command, src_context));
    REQUIRE(lenient || !would_copy_inside_append(command), INVALID_ARGUMENT,
            "a small copy on a busy list, with no pending wait event, would block");
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *dst,
                                          const void *src, size_t size, ze_event_handle_t signal,
                                          uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_COPY, 2, signal, wait_count, waits);
    TRY(describe_copy(command, dst, list->list.place.context, src, size));
    return end_append(&command);
}

ze_result_t zeCommandListAppendMemoryCopyFromContext(
    ze_command_list_handle_t list, void *dst, ze_context_handle_t src_context, const void *src,
    size_t size, ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    HANDLE(src_context, CONTEXT);
    APPEND(AIOZE_COPY, 2, signal, wait_count, waits);
    TRY(describe_copy(command, dst, src_context, src, size));
    return end_append(&command);
}

/* Intel's driver takes any region for a copy engine, and beyond these limits copies wrong bytes. */
static ze_result_t check_copy_engine_limits(const struct command *command) {
    const struct list *list = &command->list->list;
    bool computes = group_of(list)->flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE;
    if (!imitates_gpu || lenient || computes) return ZE_RESULT_SUCCESS;
    bool is_xe_lp = release_of(list->place.device) < XE_HPG;
    REQUIRE((command->dst.pitch | command->src.pitch) >> (is_xe_lp ? 15 : 18) == 0, INVALID_SIZE,
            "the pitch is too long for a copy engine");
    REQUIRE(command->width <= 1 << 14, INVALID_SIZE, "the rows are too wide for a copy engine");
    REQUIRE(command->depth <= 1 << 10, INVALID_SIZE, "too many slices for a copy engine");
    for (const struct use *use = command->uses; use < command->uses + command->use_count; use++)
        REQUIRE(use->address - use->allocation->address <= UINT32_MAX, INVALID_ARGUMENT,
                "the region starts too far into its allocation for a copy engine");
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendMemoryCopyRegion(
    ze_command_list_handle_t list, void *dst, const ze_copy_region_t *dst_region,
    uint32_t dst_pitch, uint32_t dst_slice_pitch, const void *src,
    const ze_copy_region_t *src_region, uint32_t src_pitch, uint32_t src_slice_pitch,
    ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_COPY, 2, signal, wait_count, waits);
    struct pitched *to = &command->dst, *from = &command->src;
    TRY(check_region(dst, dst_region, src_region, dst_pitch, dst_slice_pitch, to));
    TRY(check_region(src, src_region, dst_region, src_pitch, src_slice_pitch, from));
    REQUIRE(to->address + to->span <= from->address || from->address + from->span <= to->address,
            OVERLAPPING_REGIONS, "the regions overlap");
    command->width = dst_region->width;
    command->height = dst_region->height;
    command->depth = dst_region->depth ? dst_region->depth : 1;
    TRY(use_both_sides(command, list->list.place.context));
    TRY(check_copy_engine_limits(command));
    return end_append(&command);
}

ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *dst,
                                          const void *pattern, size_t pattern_size, size_t size,
                                          ze_event_handle_t signal, uint32_t wait_count,
                                          ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_FILL, 1, signal, wait_count, waits);
    TRY(check_fill(group_of(&list->list), dst, pattern, pattern_size, size));
    REQUIRE(lenient || list->unreleased_patterns < PATTERN_LIMIT, OUT_OF_DEVICE_MEMORY,
            "fill patterns pile up: the list is never synchronized");
    command->dst.address = dst;
    command->width = size;
    command->height = command->depth = 1;
    TRY(use_memory(command, &command->dst.address, size, true));
    ALLOCATED(command->data = malloc(pattern_size));
    memcpy(command->data, pattern, command->data_size = pattern_size);
    list->unreleased_patterns += pattern_size > 1 && list->list.state == LIST_IMMEDIATE;
    return end_append(&command);
}
