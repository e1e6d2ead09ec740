/* Engines. All lanes of one ordinal and index feed one engine, so a command that waits holds up
 * every later one of its priority, as on a GPU. */
#include <sched.h>

#include "cpu.h"

enum { WINDOW = 8 }; /* how many of an engine's oldest commands count as started together */
#define IDLE_SPIN (50 * MICROSECOND)

pthread_mutex_t driver_mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t progress;
struct engine *engines;
uint32_t held_kinds;
uint64_t shuffle_state, appended_count, executed_count;

/* Knuth's linear congruential generator. The state is never zero, which would end the shuffle. */
static uint64_t next_rank(void) {
    shuffle_state = shuffle_state * UINT64_C(6364136223846793005) + 1442695040888963407;
    if (!shuffle_state) shuffle_state = 1;
    return shuffle_state >> 24;
}

static void wake_engine(struct engine *engine) {
    engine->wake_count++;
    pthread_cond_signal(&engine->wakeup);
}

void wake_engines(void) {
    for (struct engine *engine = engines; engine; engine = engine->next)
        if (engine->head) wake_engine(engine);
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

/* Returns the engine's command of this priority that should run next, or null. On a GPU, commands
 * start in order, but those that have started may end in any. So an imitated GPU runs the latest of
 * them first, which exposes a client that relies on an order it did not ask for. */
static struct command *candidate_of_priority(const struct engine *engine,
                                             ze_command_queue_priority_t priority) {
    uint32_t left = engine->queued[priority] < WINDOW ? engine->queued[priority] : WINDOW;
    struct command *best = NULL;
    for (struct command *command = engine->head; left; command = command->next) {
        if (command->lane->priority != priority) continue;
        if (!may_start(engine, command)) break;
        if (!best || (shuffle_state ? command->rank < best->rank : imitates_gpu)) best = command;
        left--;
    }
    return best;
}

static struct command *next_candidate(const struct engine *engine) {
    if (engine->context->hung) return NULL;
    struct command *best = candidate_of_priority(engine, ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH);
    if (!best) best = candidate_of_priority(engine, ZE_COMMAND_QUEUE_PRIORITY_NORMAL);
    return best ? best : candidate_of_priority(engine, ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW);
}

/* Returns the command that the engine may run now, or null. In a shuffle, only the candidate with
 * the lowest rank of all engines may run, and only while no other command does. */
static struct command *choose_command(const struct engine *engine) {
    struct command *own = next_candidate(engine);
    if (!own || !shuffle_state) return own;
    for (const struct engine *other = engines; other; other = other->next) {
        if (other->running) return NULL;
        const struct command *rival = next_candidate(other);
        if (rival && rival->rank < own->rank) return NULL;
    }
    return own;
}

void command_free(struct command *command) {
    if (!command->borrows_arrays) {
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
    if (shuffle_state) wake_engines();
    else wake_engine(engine);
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

static bool belongs_to(const struct command *command, const void *owner) {
    return command->list == owner || command->lane == owner || command->fence == owner;
}

void discard_if_hung(ze_context_handle_t context, const void *owner) {
    if (!context->hung) return;
    for (struct engine *engine = engines; engine; engine = engine->next) {
        while (engine->running && belongs_to(engine->running, owner))
            pthread_cond_wait(&progress, &driver_mutex);
        for (struct command *command = engine->head, *next; command; command = next) {
            next = command->next;
            if (belongs_to(command, owner)) dequeue(command);
        }
    }
}

static bool writes_host_memory(const struct command *command) {
    for (uint32_t i = 0; i < command->use_count; i++)
        if (command->uses[i].writes && command->uses[i].allocation->kind != MEMORY_DEVICE)
            return true;
    return false;
}

static void end_command(struct engine *engine, struct command *command, ze_result_t result) {
    ze_event_handle_t signal = command->signal;
    ze_fence_handle_t fence = command->fence;
    if (signal)
        signal->is_stale = !(signal->event.signal_scope & ZE_EVENT_SCOPE_FLAG_HOST) &&
                        writes_host_memory(command);
    if (command->kind == AIOZE_PREFETCH) command->uses->allocation->prefetched += command->width;
    if (command->kind == AIOZE_ADVISE) command->uses->allocation->advice = command->advice;
    stamp_end(signal, engine->device);
    dequeue(command);
    if (result) {
        /* Level Zero cannot fail one command after its append, so the whole context hangs. */
        ze_context_handle_t context = engine->context;
        if (!context->hung)
            snprintf(context->cause, sizeof context->cause, "%s", last_description());
        context->hung = true;
        if (signal) signal->failed = true;
    } else if (!engine->context->hung) {
        if (signal) signal->signalled = true;
        if (fence && !fence->pending) fence->signalled = true;
    }
    engine->is_stuck = engine->context->hung;
    wake_engines();
    pthread_cond_broadcast(&progress);
}

/* Returns once the engine has been woken. Waking a sleeping thread costs more than a short command,
 * so an engine that has just worked first spins for a moment. */
static void wait_for_work(struct engine *engine, bool was_working) {
    unsigned seen = engine->wake_count;
    if (was_working) {
        pthread_mutex_unlock(&driver_mutex);
        for (uint64_t end = now_ns() + IDLE_SPIN; engine->wake_count == seen && now_ns() < end;)
            sched_yield();
        pthread_mutex_lock(&driver_mutex);
    }
    if (engine->wake_count == seen) pthread_cond_wait(&engine->wakeup, &driver_mutex);
}

static void *run_engine(void *argument) {
    struct engine *engine = argument;
    bool was_working = false;
    LOCKED(&driver_mutex);
    while (!engine->stopping) {
        struct command *command = choose_command(engine);
        if (command) {
            engine->running = command;
            stamp_start(command->replay_signal, engine->device);
            stamp_start(command->signal, engine->device);
            pthread_mutex_unlock(&driver_mutex);
            ze_result_t result = execute(engine, command);
            pthread_mutex_lock(&driver_mutex);
            engine->running = NULL;
            end_command(engine, command, result);
        } else {
            wait_for_work(engine, was_working);
        }
        was_working = command;
    }
    return NULL;
}

/* Finds the engine, or starts it on first use. */
static ze_result_t find_engine(ze_context_handle_t context, ze_device_handle_t device,
                               uint32_t ordinal, uint32_t index, uint32_t twin,
                               struct engine **out) {
    for (*out = engines; *out; *out = (*out)->next)
        if ((*out)->context == context && (*out)->device == device && (*out)->ordinal == ordinal &&
            (*out)->index == index && (*out)->twin == twin)
            return ZE_RESULT_SUCCESS;
    struct engine *engine = malloc(sizeof *engine);
    ALLOCATED(engine);
    *engine = (struct engine){
        .next = engines, .context = context, .device = device, .ordinal = ordinal, .index = index};
    engine->twin = twin;
    init_condition(&engine->wakeup);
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
    /* In the host shape, a kernel on any engine but the first may be waiting on a pipe. A kernel of
     * another priority must be able to pass it, so there each priority gets an engine of its
     * own. */
    uint32_t twin = imitates_gpu || !desc->index ? 0 : desc->priority;
    return find_engine(place->context, place->device, place->ordinal, desc->index, twin,
                       &lane->engine);
}

static struct engine *detach_engine(ze_context_handle_t context) {
    LOCKED(&driver_mutex);
    for (struct engine **link = &engines; *link; link = &(*link)->next) {
        struct engine *engine = *link;
        if (engine->context != context) continue;
        *link = engine->next;
        engine->stopping = true;
        wake_engine(engine);
        return engine;
    }
    return NULL;
}

void stop_engines(ze_context_handle_t context) {
    for (struct engine *engine; (engine = detach_engine(context));) {
        pthread_join(engine->thread, NULL);
        release_opencl_queue(engine);
        pthread_cond_destroy(&engine->wakeup);
        free(engine);
    }
}
