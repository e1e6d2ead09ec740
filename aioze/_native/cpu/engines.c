/* Contexts and their engines. All lists of one ordinal and index feed one engine, so a command
 * that waits holds up everything appended after it, as on a GPU. */
#include <sched.h>
#include <unistd.h>

#include "cpu.h"

enum { WINDOW = 8 };
#define IDLE_SPIN (50 * MICROSECOND)
#define HANG_NOTICED (500 * MILLISECOND)

pthread_mutex_t state = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t progress;
ze_context_handle_t contexts;
struct engine *engines;
uint32_t held_kinds;
uint64_t shuffle_state, appended_count;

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

static bool may_start(const struct engine *engine, const struct command *command) {
    if (command->held) return false;
    for (uint32_t i = 0; i < command->wait_count; i++)
        if (!command->waits[i]->signalled) return false;
    bool follows_list =
        command->list->in_order || (command->kind == AIOZE_BARRIER && !command->wait_count);
    for (const struct command *earlier = engine->head; earlier != command; earlier = earlier->next)
        if (earlier->list == command->list && (follows_list || earlier->kind == AIOZE_BARRIER))
            return false;
    return true;
}

/* Commands start in order, but those that have started may end in any. An imitated GPU ends the
 * latest first, which exposes a client that relies on an order it did not ask for. */
static struct command *candidate(const struct engine *engine) {
    if (engine->context->hung) return NULL;
    struct command *best = NULL, *command = engine->head;
    for (int n = 0; command && n < WINDOW && may_start(engine, command); n++) {
        if (!best || (shuffle_state ? command->rank < best->rank : imitating)) best = command;
        command = command->next;
    }
    return best;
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
    free(command->waits);
    free(command->uses);
    free(command->arguments);
    free(command->data);
    free(command);
}

void enqueue(struct command *command) {
    struct engine *engine = command->list->engine;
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
    command->list->pending++;
    *(engine->head ? &engine->tail->next : &engine->head) = command;
    engine->tail = command;
    nudge(engine);
}

static void dequeue(struct engine *engine, struct command *command) {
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
    command->list->pending--;
    command_free(command);
}

void discard_commands(ze_command_list_handle_t list) {
    struct engine *engine = list->engine;
    while (engine->running) pthread_cond_wait(&progress, &state);
    for (struct command *command = engine->head, *next; command; command = next) {
        next = command->next;
        if (command->list == list) dequeue(engine, command);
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
    if (signal)
        signal->stale = !(signal->event.signal_scope & ZE_EVENT_SCOPE_FLAG_HOST) &&
                        writes_host_memory(command);
    dequeue(engine, command);
    if (result) {
        /* Level Zero cannot fail one command after its append. */
        engine->context->hung = true;
        if (signal) signal->failure = ZE_RESULT_ERROR_DEVICE_LOST;
    } else if (signal && !engine->context->hung) {
        signal->signalled = true;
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

ze_result_t find_engine(ze_context_handle_t context, ze_device_handle_t device, uint32_t ordinal,
                        uint32_t index, struct engine **out) {
    for (*out = engines; *out; *out = (*out)->next)
        if ((*out)->context == context && (*out)->device == device && (*out)->ordinal == ordinal &&
            (*out)->index == index)
            return ZE_RESULT_SUCCESS;
    struct engine *engine = malloc(sizeof *engine);
    HAVE(engine);
    *engine = (struct engine){
        .next = engines, .context = context, .device = device, .ordinal = ordinal, .index = index};
    init_condition(&engine->wake);
    if (start_thread(&engine->thread, "aioze-engine", run_engine, engine)) {
        free(engine);
        return refuse(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, "cannot start an engine's thread");
    }
    *out = engines = engine;
    return ZE_RESULT_SUCCESS;
}

/* As on Intel's driver, only a long wait notices a hang. */
ze_result_t wait_until(bool (*ready)(void *), void *subject, ze_context_handle_t context,
                       uint64_t timeout) {
    uint64_t began = now_ns();
    while (!ready(subject)) {
        uint64_t waited = now_ns() - began;
        if (context->hung && waited >= HANG_NOTICED) return ZE_RESULT_ERROR_DEVICE_LOST;
        if (waited >= timeout) return ZE_RESULT_NOT_READY;
        uint64_t left = timeout - waited;
        struct timespec until =
            as_timespec(began + waited + (left < HANG_NOTICED ? left : HANG_NOTICED));
        pthread_cond_timedwait(&progress, &state, &until);
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *desc,
                            ze_context_handle_t *out) {
    ENTER(driver, DRIVER);
    STRUCTURE(desc, CONTEXT_DESC);
    POINTER(out);
    HAVE(*out = handle_new(sizeof **out, HANDLE_CONTEXT, NULL));
    LOCKED(&state);
    (*out)->next = contexts;
    contexts = *out;
    return ZE_RESULT_SUCCESS;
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

ze_result_t zeContextDestroy(ze_context_handle_t context) {
    ENTER(context, CONTEXT);
    CHILDLESS(context);
    for (struct engine *engine; (engine = detach_engine(context));) {
        pthread_join(engine->thread, NULL);
        release_opencl_queue(engine);
        pthread_cond_destroy(&engine->wake);
        free(engine);
    }
    LOCKED(&state);
    ze_context_handle_t *link = &contexts;
    while (*link != context) link = &(*link)->next;
    *link = context->next;
    handle_delete(context);
    return ZE_RESULT_SUCCESS;
}

static bool nothing_runs(void *unused) {
    (void)unused;
    for (const struct engine *engine = engines; engine; engine = engine->next)
        if (engine->running) return false;
    return true;
}

static void skip_destructors(int status, void *unused) {
    (void)unused;
    fflush(NULL);
    _exit(status);
}

void aiozeCpuPrepareExit(void) {
    if (the_driver.handle.pid != current_pid) return;
    aiozeCpuHang();
    LOCKED(&state);
    /* A kernel cannot be stopped, and may never end. The latest handler runs first. */
    if (contexts && wait_until(nothing_runs, NULL, contexts, HANG_NOTICED))
        on_exit(skip_destructors, NULL);
}

ze_result_t zeDeviceGetStatus(ze_device_handle_t device) {
    ENTER(device, DEVICE);
    LOCKED(&state);
    for (const struct engine *engine = engines; engine; engine = engine->next)
        if (engine->device == device && engine->context->hung && (engine->head || engine->stuck))
            return refuse(ZE_RESULT_ERROR_DEVICE_LOST, "an engine hangs");
    return ZE_RESULT_SUCCESS;
}
