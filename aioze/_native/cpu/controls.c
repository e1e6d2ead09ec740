/* The test controls of controls.h. */
#include "opencl.h"

static pthread_mutex_t fault_mutex = PTHREAD_MUTEX_INITIALIZER;

/* One plan of aiozeCpuFail's. It is freed when its last failure has happened. */
static struct fault {
    struct fault *next;
    uint64_t sequence; /* `fault_count` when it was planned, itself included */
    uint32_t result, skip, times, replays;
    char function[];
} *faults; /* oldest first */
_Atomic uint64_t fault_count;

#define EACH_COMMAND(command)                                                                      \
    for (struct engine *engine = engines; engine; engine = engine->next)                           \
        for (struct command *command = engine->head; command; command = command->next)

void aiozeCpuHold(uint32_t kinds) {
    LOCKED(&driver_mutex);
    held_kinds = kinds;
}

void aiozeCpuRelease(uint64_t id) {
    LOCKED(&driver_mutex);
    EACH_COMMAND(command) if (!id || command->id == id) command->held = false;
    wake_engines();
}

void aiozeCpuShuffle(uint64_t seed) {
    LOCKED(&driver_mutex);
    shuffle_state = seed;
    wake_engines();
}

static void hang_contexts(void) {
    for (ze_context_handle_t context = contexts; context; context = context->next)
        context->hung = true;
}

static void remove_fault(struct fault **link) {
    struct fault *fault = *link;
    *link = fault->next;
    free(fault);
}

/* Counts one call of `function` against the planned faults, and returns the error of one that is
 * due. A replay meets only faults that were planned for replays, and only those after the first
 * `faults_before`. Needs `driver_mutex` held. */
static ze_result_t apply_faults(const char *function, bool is_replay, uint64_t faults_before) {
    LOCKED(&fault_mutex);
    for (struct fault **link = &faults, *fault; (fault = *link); link = &fault->next) {
        if (strcmp(function, fault->function)) continue;
        if (is_replay && (!fault->replays || fault->sequence <= faults_before)) continue;
        if (fault->skip) {
            fault->skip--;
            continue;
        }
        ze_result_t result = (ze_result_t)fault->result;
        if (!--fault->times) remove_fault(link);
        if (result == ZE_RESULT_ERROR_DEVICE_LOST) hang_contexts();
        return refuse(result, "an injected failure");
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t inject(const char *function) {
    LOCKED(&driver_mutex);
    return apply_faults(function, false, 0);
}

ze_result_t inject_into_replay(struct command *recorded) {
    /* The append has already been counted against the faults that were planned by then, so the
     * first execution passes over those. */
    uint64_t faults_before = recorded->faults_before;
    recorded->faults_before = 0;
    /* A command with a signal is part of a batch, which runs only once. Its append stands for
     * it. */
    if (!intercept || recorded->signal) return ZE_RESULT_SUCCESS;
    return apply_faults(recorded->call, true, faults_before);
}

uint32_t aiozeCpuFail(const char *function, uint32_t result, uint32_t skip, uint32_t times,
                      uint32_t replays) {
    LOCKED(&fault_mutex);
    intercept = function ? inject : NULL;
    while (!function && faults) remove_fault(&faults);
    if (!function || !times) return 1;
    struct fault **link = &faults;
    while (*link) link = &(*link)->next;
    if (!(*link = malloc(sizeof **link + strlen(function) + 1))) return 0;
    **link = (struct fault){NULL, ++fault_count, result, skip, times, replays};
    strcpy((*link)->function, function);
    return 1;
}

uint64_t aiozeCpuPlanned(const char *function) {
    LOCKED(&fault_mutex);
    uint64_t calls = 0;
    for (const struct fault *fault = faults; fault; fault = fault->next)
        if (!strcmp(function, fault->function)) calls += (uint64_t)fault->skip + fault->times;
    return calls;
}

void aiozeCpuHang(void) {
    LOCKED(&driver_mutex);
    hang_contexts();
}

void aiozeCpuLimitMemory(uint64_t bytes) {
    LOCKED(&driver_mutex);
    memory_limit = bytes;
}

void aiozeCpuAllowPeers(uint32_t allowed) {
    LOCKED(&driver_mutex);
    peers_allowed = allowed;
}

static void name_kernel(const struct command *command, aioze_cpu_command *out) {
    char *name = name_in_runtime(command->kernel);
    if (name) snprintf(out->kernel, sizeof out->kernel, "%s", name_in_source(name));
    free(name);
}

uint32_t aiozeCpuPending(aioze_cpu_command *out, uint32_t capacity) {
    LOCKED(&driver_mutex);
    uint32_t count = 0;
    EACH_COMMAND(command) {
        if (count < capacity)
            out[count] = (aioze_cpu_command){
                .id = command->id,
                .bytes = command->width * command->height * command->depth,
                .kind = command->kind,
                .ordinal = engine->ordinal,
                .index = engine->index,
                .held = command->held,
                .priority = command->lane->priority,
            };
        if (count < capacity && command->kind == AIOZE_LAUNCH) name_kernel(command, &out[count]);
        count++;
    }
    return count;
}

void aiozeCpuCount(aioze_cpu_counts *out) {
    LOCKED(&driver_mutex);
    *out = (aioze_cpu_counts){(uint64_t)live_handles, allocation_count, allocated_bytes,
                              appended_count, executed_count};
}

uint32_t aiozeCpuInspect(uintptr_t address, aioze_cpu_memory *out) {
    LOCKED(&driver_mutex);
    const struct allocation *found = find_allocation((const void *)address);
    if (!found) return 0;
    *out = (aioze_cpu_memory){found->prefetched, found->advice, !!found->resident, found->imported};
    return 1;
}

uint32_t aiozeCpuTakeMisuses(char *first, size_t size) { return take_misuses(first, size); }
