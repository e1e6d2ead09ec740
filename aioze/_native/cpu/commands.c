/* A command's way from its append to an engine. The handles and memory that it names are checked at
 * the append. The state of its events is checked when it reaches the engine, which for a recorded
 * command is when its list is executed. */
#include "cpu.h"

enum { CHECKSUM_LIMIT = 16 << 10 }; /* the largest copy whose source is watched for changes */

static ze_result_t check_event(const struct place *place, ze_event_handle_t event) {
    HANDLE(event, EVENT);
    ze_event_pool_handle_t pool = pool_of(&event->event);
    ze_device_handle_t device = pool->device;
    REQUIRE(pool->handle.parent == &place->context->handle &&
                (!device || device == place->device || device == place->device->parent),
            INVALID_SYNCHRONIZATION_OBJECT, "the event is of another context or device");
    return ZE_RESULT_SUCCESS;
}

/* Whether a query of the event would spin on Intel's discrete cards. There, a timed event of an
 * in-order immediate list follows a counter, and a query waits until its times are written. */
static bool would_spin_in_query(const struct list *list, ze_event_handle_t signal) {
    return !lenient && list->in_order && list->state == LIST_IMMEDIATE &&
           is_timed(&signal->event) &&
           !(list->place.device->properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED);
}

ze_result_t new_command(struct command **out, ze_command_list_handle_t list, uint32_t kind,
                        uint32_t max_uses, ze_event_handle_t signal, uint32_t wait_count,
                        ze_event_handle_t *waits) {
    NOT_CLOSED(list);
    if (signal) TRY(check_event(&list->list.place, signal));
    REQUIRE(!signal || !would_spin_in_query(&list->list, signal), INVALID_SYNCHRONIZATION_OBJECT,
            "a query of a timed event on an in-order list would block");
    if (wait_count) POINTER(waits);
    struct command *command = *out = calloc(1, sizeof *command);
    ALLOCATED(command);
    ALLOCATED(command->waits = malloc((wait_count + 1) * sizeof *waits));
    ALLOCATED(command->uses = malloc((max_uses + 1) * sizeof *command->uses));
    for (uint32_t i = 0; i < wait_count; i++) {
        TRY(check_event(&list->list.place, waits[i]));
        REQUIRE(waits[i] != signal, INVALID_SYNCHRONIZATION_OBJECT,
                "deadlock: the command waits for its own signal");
        command->waits[i] = waits[i];
    }
    command->list = list;
    command->kind = kind;
    command->faults_before = fault_count;
    command->signal = signal;
    command->wait_count = wait_count;
    return ZE_RESULT_SUCCESS;
}

ze_result_t use_memory_of(ze_context_handle_t context, struct command *command, char **address,
                          size_t span, bool writes) {
    struct allocation *allocation = &lent_memory;
    if (!is_lent(context, *address, span))
        TRY(find_range(context, command->list->list.place.device, *address, span, &allocation));
    command->uses[command->use_count++] =
        (struct use){allocation, writes, *address, allocation->sequence};
    if (allocation->backing) *address = allocation->backing + (*address - allocation->address);
    return ZE_RESULT_SUCCESS;
}

ze_result_t use_memory(struct command *command, char **address, size_t span, bool writes) {
    return use_memory_of(command->list->list.place.context, command, address, span, writes);
}

static ze_result_t check_signal(const struct engine *engine, ze_event_handle_t signal) {
    REQUIRE(!signal->signalled && !signal->signaller, INVALID_SYNCHRONIZATION_OBJECT,
            "the signal event was not reset, or a pending command signals it");
    if (!signal->waiters) return ZE_RESULT_SUCCESS;
    for (const struct command *earlier = engine->head; earlier; earlier = earlier->next)
        for (uint32_t i = 0; i < earlier->wait_count; i++)
            REQUIRE(earlier->waits[i] != signal, INVALID_SYNCHRONIZATION_OBJECT,
                    "deadlock: an earlier command of this engine waits for the signal event");
    return ZE_RESULT_SUCCESS;
}

/* Notes a checksum of a small copy's host source, so that the engine can tell whether the client
 * changed the source while the copy was pending. */
static void note_source_checksum(struct command *command) {
    const struct allocation *source = command->uses[1].allocation;
    command->has_checksum = imitates_gpu && source->kind == MEMORY_HOST && !source->writers &&
                           command->depth * command->height == 1 &&
                           command->src.span <= CHECKSUM_LIMIT;
    if (command->has_checksum)
        command->checksum = checksum(command->src.address, command->src.span);
}

ze_result_t submit(struct command **owner, struct lane *lane) {
    struct command *command = *owner;
    if (command->signal) TRY(check_signal(lane->engine, command->signal));
    if (command->kind == AIOZE_COPY) note_source_checksum(command);
    command->lane = lane;
    enqueue(command);
    *owner = NULL;
    return ZE_RESULT_SUCCESS;
}

static void for_each_handle(const struct command *command, void (*visit)(void *)) {
    visit(command->kernel);
    visit(command->signal);
    for (uint32_t i = 0; i < command->wait_count; i++) visit(command->waits[i]);
}

ze_result_t commit(struct command **owner) {
    struct command *command = *owner;
    ze_command_list_handle_t list = command->list;
    if (list->list.state == LIST_IMMEDIATE) return submit(owner, &list->lane);
    for_each_handle(command, handle_hold);
    *(list->head ? &list->tail->next : &list->head) = command;
    list->tail = command;
    *owner = NULL;
    return ZE_RESULT_SUCCESS;
}

void forget_recorded(ze_command_list_handle_t list) {
    while (list->head) {
        struct command *command = list->head;
        list->head = command->next;
        for_each_handle(command, handle_drop);
        command_free(command);
    }
}

/* Checks that no kernel, event or memory that a recorded command names has been released since. */
static ze_result_t check_still_exists(const struct command *command) {
    TRY(check_recorded(command->kernel));
    TRY(check_recorded(command->signal));
    for (uint32_t i = 0; i < command->wait_count; i++) TRY(check_recorded(command->waits[i]));
    for (uint32_t i = 0; i < command->use_count; i++) {
        const struct use *use = &command->uses[i];
        const struct allocation *now = find_allocation(use->address);
        REQUIRE(use->allocation == &lent_memory ? is_lent(NULL, use->address, 1)
                                                : now && now->sequence == use->sequence,
                INVALID_ARGUMENT, "memory was freed after a list recorded it");
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t submit_recorded(ze_command_list_handle_t list, struct lane *lane,
                            ze_fence_handle_t fence, ze_event_handle_t replay_signal) {
    REQUIRE(!list->pending, HANDLE_OBJECT_IN_USE, "the list is still running");
    for (struct command *recorded = list->head; recorded; recorded = recorded->next) {
        TRY(check_still_exists(recorded));
        TRY(inject_into_replay(recorded));
        COMMAND(command);
        ALLOCATED(command = malloc(sizeof *command));
        *command = *recorded;
        command->next = NULL;
        command->borrows_arrays = true;
        command->fence = fence;
        command->replay_signal = replay_signal;
        TRY(submit(&command, lane));
    }
    return ZE_RESULT_SUCCESS;
}
