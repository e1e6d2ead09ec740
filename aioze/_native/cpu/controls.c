/* The test controls of controls.h. */
#include "cpu.h"

static pthread_mutex_t fault_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct fault {
    char function[64];
    uint32_t result, skip, times;
} faults[8];

#define EACH_COMMAND(command)                                                                      \
    for (struct engine *engine = engines; engine; engine = engine->next)                           \
        for (struct command *command = engine->head; command; command = command->next)

void aiozeCpuHold(uint32_t kinds) {
    LOCKED(&state);
    held_kinds = kinds;
}

void aiozeCpuRelease(uint64_t id) {
    LOCKED(&state);
    EACH_COMMAND(command) if (!id || command->id == id) command->held = false;
    nudge_engines();
}

void aiozeCpuShuffle(uint64_t seed) {
    LOCKED(&state);
    shuffle_state = seed;
    nudge_engines();
}

static ze_result_t inject(const char *function) {
    LOCKED(&fault_mutex);
    for (struct fault *fault = faults; fault < faults + COUNT(faults); fault++) {
        if (!fault->times || strcmp(function, fault->function)) continue;
        if (fault->skip) {
            fault->skip--;
            continue;
        }
        fault->times--;
        if (fault->result == ZE_RESULT_ERROR_DEVICE_LOST) aiozeCpuHang();
        return refuse((ze_result_t)fault->result, "an injected failure");
    }
    return ZE_RESULT_SUCCESS;
}

/* A null function forgets every planned failure. */
void aiozeCpuFail(const char *function, uint32_t result, uint32_t skip, uint32_t times) {
    LOCKED(&fault_mutex);
    intercept = function ? inject : NULL;
    if (!function) {
        memset(faults, 0, sizeof faults);
        return;
    }
    struct fault *fault = faults;
    while (fault->times && fault + 1 < faults + COUNT(faults)) fault++;
    *fault = (struct fault){.result = result, .skip = skip, .times = times};
    snprintf(fault->function, sizeof fault->function, "%s", function);
}

void aiozeCpuHang(void) {
    LOCKED(&state);
    for (ze_context_handle_t context = contexts; context; context = context->next)
        context->hung = true;
}

void aiozeCpuLimitMemory(uint64_t bytes) {
    LOCKED(&state);
    memory_limit = bytes;
}

void aiozeCpuAllowPeers(uint32_t allowed) {
    LOCKED(&state);
    peers_allowed = allowed;
}

uint32_t aiozeCpuPending(aioze_cpu_command *out, uint32_t capacity) {
    LOCKED(&state);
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
        count++;
    }
    return count;
}

void aiozeCpuCount(aioze_cpu_counts *out) {
    LOCKED(&state);
    *out = (aioze_cpu_counts){(uint64_t)live_handles, allocation_count, allocated_bytes,
                              appended_count, executed_count};
}

uint32_t aiozeCpuInspect(uintptr_t address, aioze_cpu_memory *out) {
    LOCKED(&state);
    const struct allocation *found = find_allocation((const void *)address);
    if (!found) return 0;
    *out = (aioze_cpu_memory){found->prefetched, found->advice, !!found->resident, found->imported};
    return 1;
}

uint32_t aiozeCpuTakeMisuses(char *first, size_t size) { return take_misuses(first, size); }
