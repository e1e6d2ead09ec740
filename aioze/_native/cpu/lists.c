/* Immediate command lists: every append is checked, then queued on the list's engine. */
#include "cpu.h"

enum {
    HOST_COPY_LIMIT = 64 << 10, /* up to here, Intel's driver may copy inside the append */
    CHECKSUM_LIMIT = 16 << 10,
    PATTERN_LIMIT = 1024,
};

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *desc,
                                         ze_command_list_handle_t *out) {
    ENTER(context, CONTEXT);
    TRY(check_queue(device, desc));
    POINTER(out);
    LOCKED(&state);
    struct engine *engine;
    TRY(find_engine(context, device, desc->ordinal, desc->index, &engine));
    HAVE(*out = handle_new(sizeof **out, HANDLE_LIST, context));
    (*out)->engine = engine;
    (*out)->in_order = desc->flags & ZE_COMMAND_QUEUE_FLAG_IN_ORDER;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListDestroy(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    LOCKED(&state);
    if (list->engine->context->hung) discard_commands(list);
    REQUIRE(!list->pending, HANDLE_OBJECT_IN_USE, "the list is busy: this call would block");
    handle_delete(list);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListReset(ze_command_list_handle_t list) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    LOCKED(&state);
    REQUIRE(!list->pending, HANDLE_OBJECT_IN_USE, "the list is busy");
    list->patterns = 0;
    return ZE_RESULT_SUCCESS;
}

static bool is_drained(void *list) { return !((ze_command_list_handle_t)list)->pending; }

ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t list, uint64_t timeout) {
    ENTER(list, LIST);
    SINCE(6);
    EXCLUSIVE(list);
    LOCKED(&state);
    TRY(wait_until(is_drained, list, list->engine->context, timeout));
    list->patterns = 0;
    return ZE_RESULT_SUCCESS;
}

static const ze_command_queue_group_properties_t *group_of(ze_command_list_handle_t list) {
    return &list->engine->device->groups[list->engine->ordinal];
}

static ze_result_t check_event(const struct engine *engine, ze_event_handle_t event) {
    HANDLE(event, EVENT);
    ze_event_pool_handle_t pool = pool_of(&event->event);
    REQUIRE(pool->handle.parent == &engine->context->handle &&
                (!pool->device || pool->device == engine->device),
            INVALID_SYNCHRONIZATION_OBJECT, "the event is of another context or device");
    return ZE_RESULT_SUCCESS;
}

static ze_result_t check_signal(const struct engine *engine, ze_event_handle_t signal) {
    TRY(check_event(engine, signal));
    REQUIRE(!signal->signalled && !signal->signaller, INVALID_SYNCHRONIZATION_OBJECT,
            "the signal event was not reset, or a pending command signals it");
    if (!signal->waiters) return ZE_RESULT_SUCCESS;
    for (const struct command *earlier = engine->head; earlier; earlier = earlier->next)
        for (uint32_t i = 0; i < earlier->wait_count; i++)
            REQUIRE(earlier->waits[i] != signal, INVALID_SYNCHRONIZATION_OBJECT,
                    "deadlock: an earlier command of this engine waits for the signal event");
    return ZE_RESULT_SUCCESS;
}

static ze_result_t begin(struct command **out, ze_command_list_handle_t list, uint32_t kind,
                         uint32_t max_uses, ze_event_handle_t signal, uint32_t wait_count,
                         ze_event_handle_t *waits) {
    if (signal) TRY(check_signal(list->engine, signal));
    if (wait_count) POINTER(waits);
    struct command *command = *out = calloc(1, sizeof *command);
    HAVE(command);
    HAVE(command->waits = malloc((wait_count + 1) * sizeof *waits));
    HAVE(command->uses = malloc((max_uses + 1) * sizeof *command->uses));
    for (uint32_t i = 0; i < wait_count; i++) {
        TRY(check_event(list->engine, waits[i]));
        REQUIRE(waits[i] != signal, INVALID_SYNCHRONIZATION_OBJECT,
                "deadlock: the command waits for its own signal");
        command->waits[i] = waits[i];
    }
    command->list = list;
    command->kind = kind;
    command->signal = signal;
    command->wait_count = wait_count;
    return ZE_RESULT_SUCCESS;
}

static void drop_command(struct command **command) {
    if (*command) command_free(*command);
}

static ze_result_t commit(struct command **command) {
    enqueue(*command);
    *command = NULL;
    return ZE_RESULT_SUCCESS;
}

/* Opens an append: declares `command`, which is freed unless it reaches commit(). */
#define APPEND(kind, max_uses)                                                                     \
    EXCLUSIVE(list);                                                                               \
    LOCKED(&state);                                                                                \
    __attribute__((cleanup(drop_command))) struct command *command = NULL;                         \
    TRY(begin(&command, list, kind, max_uses, signal, wait_count, waits))

/* Records that the command uses `span` bytes at `*address`, and points it at the backing memory. */
static ze_result_t use_memory(struct command *command, char **address, size_t span, bool writes) {
    const struct engine *engine = command->list->engine;
    struct allocation *allocation = find_allocation(*address);
    REQUIRE(allocation, INVALID_ARGUMENT, "%p is pageable or freed memory", (void *)*address);
    size_t offset = (size_t)(*address - allocation->address);
    REQUIRE(span <= allocation->size - offset, INVALID_SIZE, "the range leaves its allocation");
    REQUIRE(allocation->context == engine->context, INVALID_ARGUMENT,
            "the memory is of another context");
    REQUIRE(!allocation->device || allocation->device == engine->device, INVALID_ARGUMENT,
            "the memory is of a device that this one cannot reach");
    command->uses[command->use_count++] = (struct use){allocation, writes};
    *address = allocation->backing + offset;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t use_both_sides(struct command *command) {
    TRY(use_memory(command, &command->dst.address, command->dst.span, true));
    TRY(use_memory(command, &command->src.address, command->src.span, false));
    const struct allocation *source = command->uses[1].allocation;
    command->checksummed = imitating && source->kind == MEMORY_HOST && !source->writers &&
                           command->depth * command->height == 1 &&
                           command->src.span <= CHECKSUM_LIMIT;
    if (command->checksummed) command->checksum = checksum(command->src.address, command->src.span);
    return ZE_RESULT_SUCCESS;
}

static bool would_copy_inside_append(const struct command *command) {
    ze_command_list_handle_t list = command->list;
    for (uint32_t i = 0; i < command->wait_count; i++)
        if (!command->waits[i]->signalled) return false;
    return list->in_order && list->pending && command->width <= HOST_COPY_LIMIT &&
           !(list->engine->device->properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED) &&
           (command->uses[0].allocation->kind == MEMORY_DEVICE) !=
               (command->uses[1].allocation->kind == MEMORY_DEVICE);
}

ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t list, ze_event_handle_t signal,
                                       uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_BARRIER, 0);
    return commit(&command);
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *dst,
                                          const void *src, size_t size, ze_event_handle_t signal,
                                          uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_COPY, 2);
    REQUIRE(size, INVALID_SIZE, "an empty copy is undefined");
    uintptr_t to = (uintptr_t)dst, from = (uintptr_t)src;
    REQUIRE((to > from ? to - from : from - to) >= size, OVERLAPPING_REGIONS,
            "an overlapping copy is undefined");
    command->dst = (struct pitched){.address = dst, .span = size};
    command->src = (struct pitched){.address = (char *)src, .span = size};
    command->width = size;
    command->height = command->depth = 1;
    TRY(use_both_sides(command));
    REQUIRE(!would_copy_inside_append(command), INVALID_ARGUMENT,
            "a small copy on a busy list, with no pending wait event, would block");
    return commit(&command);
}

ze_result_t zeCommandListAppendMemoryCopyRegion(
    ze_command_list_handle_t list, void *dst, const ze_copy_region_t *dst_region,
    uint32_t dst_pitch, uint32_t dst_slice_pitch, const void *src,
    const ze_copy_region_t *src_region, uint32_t src_pitch, uint32_t src_slice_pitch,
    ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_COPY, 2);
    struct pitched *to = &command->dst, *from = &command->src;
    TRY(check_region(dst, dst_region, src_region, dst_pitch, dst_slice_pitch, to));
    TRY(check_region(src, src_region, dst_region, src_pitch, src_slice_pitch, from));
    REQUIRE(to->address + to->span <= from->address || from->address + from->span <= to->address,
            OVERLAPPING_REGIONS, "the regions overlap");
    command->width = dst_region->width;
    command->height = dst_region->height;
    command->depth = dst_region->depth ? dst_region->depth : 1;
    TRY(use_both_sides(command));
    return commit(&command);
}

ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t list, void *dst,
                                          const void *pattern, size_t pattern_size, size_t size,
                                          ze_event_handle_t signal, uint32_t wait_count,
                                          ze_event_handle_t *waits) {
    ENTER(list, LIST);
    APPEND(AIOZE_FILL, 1);
    TRY(check_fill(group_of(list), dst, pattern, pattern_size, size));
    REQUIRE(list->patterns < PATTERN_LIMIT, OUT_OF_DEVICE_MEMORY,
            "fill patterns pile up: the list is never synchronized");
    command->dst.address = dst;
    command->width = size;
    command->height = command->depth = 1;
    TRY(use_memory(command, &command->dst.address, size, true));
    HAVE(command->data = malloc(pattern_size));
    memcpy(command->data, pattern, command->data_size = pattern_size);
    list->patterns += pattern_size > 1;
    return commit(&command);
}

static ze_result_t capture_arguments(struct command *command, const struct kernel *kernel) {
    size_t size = kernel->argument_count * sizeof *kernel->arguments;
    HAVE(command->arguments = malloc(size + 1));
    HAVE(command->data = malloc(kernel->values_size + 1));
    memcpy(command->arguments, kernel->arguments, size);
    memcpy(command->data, kernel->values, kernel->values_size);
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        char **pointer = (char **)(command->data + kernel->arguments[i].offset);
        if (kernel->arguments[i].kind == ARGUMENT_POINTER && *pointer)
            TRY(use_memory(command, pointer, 1, true));
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list,
                                            ze_kernel_handle_t kernel,
                                            const ze_group_count_t *groups,
                                            ze_event_handle_t signal, uint32_t wait_count,
                                            ze_event_handle_t *waits) {
    ENTER(list, LIST);
    HANDLE(kernel, KERNEL);
    EXCLUSIVE(kernel);
    const struct kernel *facts = &kernel->kernel;
    APPEND(AIOZE_LAUNCH, facts->argument_count);
    REQUIRE(group_of(list)->flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE,
            INVALID_COMMAND_LIST_TYPE, "a copy engine runs no kernels");
    REQUIRE(facts->device == list->engine->device &&
                facts->handle.parent->parent == list->handle.parent,
            INVALID_ARGUMENT, "the kernel is of another context or device");
    TRY(check_launch(facts, groups));
    TRY(capture_arguments(command, facts));
    uint32_t counts[3] = {groups->groupCountX, groups->groupCountY, groups->groupCountZ};
    for (int i = 0; i < 3; i++) {
        command->group[i] = facts->group[i];
        command->size[i] = command->group[i] * counts[i];
    }
    command->kernel = kernel;
    return commit(&command);
}
