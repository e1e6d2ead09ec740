/* Engines. All lanes of one ordinal and index feed one engine, so a command that waits holds up
 * every later one of its priority, as on a GPU. */
#include <sched.h>

#include "cpu.h"

enum { WINDOW = 8 };
#define IDLE_SPIN (50 * MICROSECOND)

pthread_mutex_t state = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t progress;
struct engine *engines;
uint32_t held_kinds;
uint64_t shuffle_state, appended_count, executed_count;

static uint64_t next_rank(void) {
    shuffle_state = shuffle_state * UINT64_C(6364136223846793005) + 1442695040888963407;
    if (!shuffle_state) shuffle_state = 1;
    return shuffle_state >> 24;
}

static void nudge(struct engine *engine) {
    engine->nudges++;
    pthread_cond_signal(&engine->wake);
}

void nudge_engines(void) {
    for (struct engine *engine = engines; engine; engine = engine->next)
        if (engine->head) nudge(engine);
}

static bool must_follow(const struct command *command, const struct command *earlier) {
    if (command->lane != earlier->lane) return false;
    return earlier->kind == AIOZE_BARRIER ||
           (command->kind == AIOZE_BARRIER && !command->wait_count) ||
           (command->list == earlier->list && command->list->list.in_order);
}

static bool may_start(const struct engine *engine, const struct command *command) {
    if (command->held) return false;
    for (uint32_t i = 0; i < command->wait_count; i++)
        if (!command->waits[i]->signalled) return false;
    for (const struct command *earlier = engine->head; earlier != command; earlier = earlier->next)
        if (must_follow(command, earlier)) return false;
    return true;
}

/* Commands start in order, but those that have started may end in any. An imitated GPU ends the
 * latest first, which exposes a client that relies on an order it did not ask for. */
static struct command *candidate_at(const struct engine *engine,
                                    ze_command_queue_priority_t priority) {
    uint32_t left = engine->queued[priority] < WINDOW ? engine->queued[priority] : WINDOW;
    struct command *best = NULL;
    for (struct command *command = engine->head; left; command = command->next) {
        if (command->lane->priority != priority) continue;
        if (!may_start(engine, command)) break;
        if (!best || (shuffle_state ? command->rank < best->rank : imitating)) best = command;
        left--;
    }
    return best;
}

static struct command *candidate(const struct engine *engine) {
    if (engine->context->hung) return NULL;
    struct command *best = candidate_at(engine, ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH);
    if (!best) best = candidate_at(engine, ZE_COMMAND_QUEUE_PRIORITY_NORMAL);
    return best ? best : candidate_at(engine, ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW);
}

static struct command *choose(const struct engine *engine) {
    struct command *mine = candidate(engine);
    if (!mine || !shuffle_state) return mine;
    for (const struct engine *other = engines; other; other = other->next) {
        if (other->running) return NULL;
        const struct command *rival = candidate(other);
        if (rival && rival->rank < mine->rank) return NULL;
    }
    return mine;
}

void command_free(struct command *command) {
    if (!command->borrows) {
        free(command->waits);
        free(command->uses);
        free(command->arguments);
        free(command->data);
    }
    free(command);
}

void enqueue(struct command *command) {
    struct engine *engine = command->lane->engine;
    command->id = ++appended_count;
    command->held = held_kinds & command->kind;
    if (shuffle_state) command->rank = next_rank();
    for (uint32_t i = 0; i < command->wait_count; i++) command->waits[i]->waiters++;
    for (uint32_t i = 0; i < command->use_count; i++) {
        command->uses[i].allocation->users++;
        command->uses[i].allocation->writers += command->uses[i].writes;
    }
    if (command->kernel) command->kernel->users++;
    if (command->signal) command->signal->signaller = command;
    if (command->fence) command->fence->pending++;
    command->list->pending++;
    command->lane->pending++;
    engine->queued[command->lane->priority]++;
    *(engine->head ? &engine->tail->next : &engine->head) = command;
    engine->tail = command;
    /* In a shuffle, other engines may be giving way to the candidate that this one displaces. */
    if (shuffle_state) nudge_engines();
    else nudge(engine);
}

void dequeue(struct command *command) {
    struct engine *engine = command->lane->engine;
    struct command *before = NULL, **link = &engine->head;
    for (; *link != command; link = &before->next) before = *link;
    *link = command->next;
    if (engine->tail == command) engine->tail = before;
    for (uint32_t i = 0; i < command->wait_count; i++) command->waits[i]->waiters--;
    for (uint32_t i = 0; i < command->use_count; i++) {
        command->uses[i].allocation->users--;
        command->uses[i].allocation->writers -= command->uses[i].writes;
    }
    if (command->kernel) command->kernel->users--;
    if (command->signal) command->signal->signaller = NULL;
    if (command->fence) command->fence->pending--;
    command->list->pending--;
    command->lane->pending--;
    engine->queued[command->lane->priority]--;
    command_free(command);
}

static bool names(const struct command *command, const void *owner) {
    return command->list == owner || command->lane == owner || command->fence == owner;
}

void discard_if_hung(ze_context_handle_t context, const void *owner) {
    if (!context->hung) return;
    for (struct engine *engine = engines; engine; engine = engine->next) {
        while (engine->running && names(engine->running, owner))
            pthread_cond_wait(&progress, &state);
        for (struct command *command = engine->head, *next; command; command = next) {
            next = command->next;
            if (names(command, owner)) dequeue(command);
        }
    }
}

static bool writes_host_memory(const struct command *command) {
    for (uint32_t i = 0; i < command->use_count; i++)
        if (command->uses[i].writes && command->uses[i].allocation->kind != MEMORY_DEVICE)
            return true;
    return false;
}

static void finish(struct engine *engine, struct command *command, ze_result_t result) {
    ze_event_handle_t signal = command->signal;
    ze_fence_handle_t fence = command->fence;
    if (signal)
        signal->stale = !(signal->event.signal_scope & ZE_EVENT_SCOPE_FLAG_HOST) &&
                        writes_host_memory(command);
    if (command->kind == AIOZE_PREFETCH) command->uses->allocation->prefetched += command->width;
    if (command->kind == AIOZE_ADVISE) command->uses->allocation->advice = command->advice;
    stamp_end(signal, engine->device);
    dequeue(command);
    if (result) {
        /* Level Zero cannot fail one command after its append. */
        ze_context_handle_t context = engine->context;
        if (!context->hung)
            snprintf(context->cause, sizeof context->cause, "%s", last_description());
        context->hung = true;
        if (signal) signal->failed = true;
    } else if (!engine->context->hung) {
        if (signal) signal->signalled = true;
        if (fence && !fence->pending) fence->signalled = true;
    }
    engine->stuck = engine->context->hung;
    nudge_engines();
    pthread_cond_broadcast(&progress);
}

/* Waking a sleeping thread costs more than a short command, so look out for the next one first. */
static void idle(struct engine *engine, bool was_working) {
    unsigned seen = engine->nudges;
    if (was_working) {
        pthread_mutex_unlock(&state);
        for (uint64_t end = now_ns() + IDLE_SPIN; engine->nudges == seen && now_ns() < end;)
            sched_yield();
        pthread_mutex_lock(&state);
    }
    if (engine->nudges == seen) pthread_cond_wait(&engine->wake, &state);
}

static void *run_engine(void *argument) {
    struct engine *engine = argument;
    bool was_working = false;
    LOCKED(&state);
    while (!engine->stopping) {
        struct command *command = choose(engine);
        if (command) {
            engine->running = command;
            stamp_start(command->replay, engine->device);
            stamp_start(command->signal, engine->device);
            pthread_mutex_unlock(&state);
            ze_result_t result = execute(engine, command);
            pthread_mutex_lock(&state);
            engine->running = NULL;
            finish(engine, command, result);
        } else {
            idle(engine, was_working);
        }
        was_working = command;
    }
    return NULL;
}

static ze_result_t find_engine(ze_context_handle_t context, ze_device_handle_t device,
                               uint32_t ordinal, uint32_t index, uint32_t twin,
                               struct engine **out) {
    for (*out = engines; *out; *out = (*out)->next)
        if ((*out)->context == context && (*out)->device == device && (*out)->ordinal == ordinal &&
            (*out)->index == index && (*out)->twin == twin)
            return ZE_RESULT_SUCCESS;
    struct engine *engine = malloc(sizeof *engine);
    HAVE(engine);
    *engine = (struct engine){
        .next = engines, .context = context, .device = device, .ordinal = ordinal, .index = index};
    engine->twin = twin;
    init_condition(&engine->wake);
    if (start_thread(&engine->thread, "aioze-engine", run_engine, engine)) {
        free(engine);
        return refuse(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, "cannot start an engine's thread");
    }
    *out = engines = engine;
    return ZE_RESULT_SUCCESS;
}

ze_result_t open_lane(struct lane *lane, const struct place *place,
                      const ze_command_queue_desc_t *desc) {
    lane->priority = desc->priority;
    /* Beyond the first engine a kernel may wait on a pipe, so each priority has a twin of it. */
    uint32_t twin = imitating || !desc->index ? 0 : desc->priority;
    return find_engine(place->context, place->device, place->ordinal, desc->index, twin,
                       &lane->engine);
}

static struct engine *detach_engine(ze_context_handle_t context) {
    LOCKED(&state);
    for (struct engine **link = &engines; *link; link = &(*link)->next) {
        struct engine *engine = *link;
        if (engine->context != context) continue;
        *link = engine->next;
        engine->stopping = true;
        nudge(engine);
        return engine;
    }
    return NULL;
}

void stop_engines(ze_context_handle_t context) {
    for (struct engine *engine; (engine = detach_engine(context));) {
        pthread_join(engine->thread, NULL);
        release_opencl_queue(engine);
        pthread_cond_destroy(&engine->wake);
        free(engine);
    }
}
