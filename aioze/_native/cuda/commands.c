/* Commands: keeping them in a regular list, and giving them to a stream. */
#include "bridge.h"

ze_result_t check_events(const struct command *command) {
    ze_event_handle_t signal = command->signal, *waits = command->waits;
    if (signal) HANDLE(signal, EVENT);
    if (command->wait_count) POINTER(waits);
    for (uint32_t i = 0; i < command->wait_count; i++) HANDLE(waits[i], EVENT);
    return ZE_RESULT_SUCCESS;
}

ze_result_t refuse_early_wait(void) {
    return refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
                  "CUDA cannot wait for an event before its signal is submitted");
}

ze_result_t issue_waits_and_start(struct gpu *gpu, void *stream, const struct command *command) {
    for (uint32_t i = 0; i < command->wait_count; i++) {
        ze_event_handle_t event = command->waits[i];
        if (event->stream == stream || event->state == EVENT_SIGNALLED) continue;
        if (event->state == EVENT_RESET) return refuse_early_wait();
        TRY(CU(gpu, StreamWaitEvent, stream, event->cuda, 0));
    }
    ze_event_handle_t signal = command->signal;
    if (!signal || !signal->start) return ZE_RESULT_SUCCESS;
    signal->has_ticks = false;
    return CU(gpu, EventRecord, signal->start, stream);
}

ze_result_t issue_signal(struct gpu *gpu, void *stream, ze_event_handle_t signal) {
    if (!signal) return ZE_RESULT_SUCCESS;
    TRY(CU(gpu, EventRecord, signal->cuda, stream));
    signal->stream = stream;
    signal->state = EVENT_RECORDED;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t issue_work(struct gpu *gpu, void *stream, const struct command *command) {
    switch (command->kind) {
    case COPY:
        return CU(gpu, MemcpyAsync, command->copy.dst, command->copy.src, command->copy.size,
                  stream);
    case COPY_REGION:
        return issue_region_copy(gpu, stream, &command->region.dst, &command->region.src,
                                 &command->region.extent);
    case COPY_IMAGE:
        return issue_image_copy(gpu, stream, &command->image);
    case FILL:
        return issue_fill(gpu, stream, command->fill.dst, command->fill.pattern,
                          command->fill.pattern_size, command->fill.size);
    case LAUNCH:
        return issue_launch(&command->launch, stream);
    case PREFETCH:
        return CU(gpu, MemPrefetchAsync, command->hint.address, command->hint.size,
                  command->hint.location, 0, stream);
    case ADVISE:
        return CU(gpu, MemAdvise, command->hint.address, command->hint.size, command->hint.advice,
                  command->hint.location);
    default:
        return ZE_RESULT_SUCCESS;
    }
}

static ze_result_t issue(struct gpu *gpu, void *stream, const struct command *command) {
    TRY(issue_waits_and_start(gpu, stream, command));
    TRY(issue_work(gpu, stream, command));
    return issue_signal(gpu, stream, command->signal);
}

ze_result_t issue_recorded(ze_command_list_handle_t list, void *stream) {
    if (list->graph) return CU(list->gpu, GraphLaunch, list->graph, stream);
    for (size_t i = 0; i < list->count; i++) TRY(issue(list->gpu, stream, &list->commands[i]));
    return ZE_RESULT_SUCCESS;
}

static void for_each_event(const struct command *command, void (*visit)(void *)) {
    visit(command->signal);
    for (uint32_t i = 0; i < command->wait_count; i++) visit(command->waits[i]);
}

static ze_result_t record(ze_command_list_handle_t list, struct command command) {
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 16;
        struct command *commands = realloc(list->commands, capacity * sizeof *commands);
        ALLOCATED(commands);
        list->commands = commands;
        list->capacity = capacity;
    }
    size_t size = command.wait_count * sizeof *command.waits;
    ze_event_handle_t *waits = size ? malloc(size) : NULL;
    ALLOCATED(waits || !size);
    command.waits = waits ? memcpy(waits, command.waits, size) : NULL;
    if (command.kind == LAUNCH && copy_launch_arguments(&command.launch)) {
        free(waits);
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    }
    for_each_event(&command, handle_hold);
    list->commands[list->count++] = command;
    return ZE_RESULT_SUCCESS;
}

ze_result_t append(ze_command_list_handle_t list, const struct command *command) {
    NOT_CLOSED(list);
    TRY(check_events(command));
    if (list->list.state == LIST_OPEN) return record(list, *command);
    bool only_submits_work = command->kind != ADVISE && command->kind != PREFETCH;
    ENTER_GPU(list->gpu, !only_submits_work);
    return issue(list->gpu, list->stream, command);
}

void forget_recorded(ze_command_list_handle_t list) {
    while (list->count) {
        struct command *command = &list->commands[--list->count];
        if (command->kind == LAUNCH) free_launch_arguments(&command->launch);
        for_each_event(command, handle_drop);
        free(command->waits);
    }
    if (!list->graph) return;
    ON_GPU(list->gpu);
    cu.GraphExecDestroy(list->graph); /* It fails only in a lost context, which took the graph. */
    list->graph = NULL;
}
