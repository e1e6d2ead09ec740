/* What the CPU driver exports beside Level Zero. cffi reads this file too, without the
 * preprocessor lines. The controls act on every context of the process. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    AIOZE_COPY = 1,
    AIOZE_FILL = 2,
    AIOZE_LAUNCH = 4,
    AIOZE_BARRIER = 8,
    AIOZE_PREFETCH = 16,
    AIOZE_ADVISE = 32,
};

typedef struct {
    uint64_t id; /* counts up in the order in which commands reach their engines */
    uint64_t bytes;
    uint32_t kind, ordinal, index, held;
    uint32_t priority; /* a ze_command_queue_priority_t */
    char kernel[256];  /* a launch's kernel name, cut to fit; otherwise empty */
} aioze_cpu_command;

typedef struct {
    uint64_t handles, allocations, bytes;
    uint64_t appended; /* commands given to engines; a recorded one counts at each execution */
    uint64_t executed; /* executions of regular lists */
} aioze_cpu_counts;

typedef struct {
    uint64_t prefetched; /* bytes, over all prefetches that have run */
    int32_t advice;      /* the last ze_memory_advice_t that has run, or -1 */
    uint32_t resident, imported;
} aioze_cpu_memory;

#pragma GCC visibility push(default)

/* Names the OpenCL library that runs kernels, unless AIOZE_OPENCL_RUNTIME does. */
void aiozeCpuSetRuntime(const char *path);
/* Call before exit(): the runtime's destructors crash under a running kernel. */
void aiozeCpuPrepareExit(void);

/* Commands of these kinds that reach an engine from now on keep it busy until released, for all
 * commands of their priority. Those of a regular list reach it when the list is executed. */
void aiozeCpuHold(uint32_t kinds);
/* Releases one command or, given zero, all that are held. */
void aiozeCpuRelease(uint64_t id);
/* Runs one command at a time, picking among those that may run by this seed. Zero ends that. */
void aiozeCpuShuffle(uint64_t seed);
/* Lets `skip` calls of the function pass, then answers `result` to `times` of them. A lost
 * device hangs as well. A null function forgets every plan. Returns zero without memory.
 * With `replays`, each execution of a command that such a call recorded counts as the call. */
uint32_t aiozeCpuFail(const char *function, uint32_t result, uint32_t skip, uint32_t times,
                      uint32_t replays);
/* The calls that the function's plans have yet to let pass or to fail. */
uint64_t aiozeCpuPlanned(const char *function);
/* Hangs every context that exists: its commands never end. */
void aiozeCpuHang(void);
/* Refuses allocations past this many bytes in all. Zero lifts the limit. */
void aiozeCpuLimitMemory(uint64_t bytes);
/* Whether different root devices reach each other's memory. They do at first. */
void aiozeCpuAllowPeers(uint32_t allowed);
/* Sets the clock of every device, which runs on from there. */
void aiozeCpuSetClock(uint64_t ticks);

/* Lists unfinished commands, and returns how many there are. */
uint32_t aiozeCpuPending(aioze_cpu_command *out, uint32_t capacity);
void aiozeCpuCount(aioze_cpu_counts *out);
/* Describes the allocation around an address. Returns zero if there is none. */
uint32_t aiozeCpuInspect(uintptr_t address, aioze_cpu_memory *out);
/* Returns and forgets the number of API misuses, with the description of the first. */
uint32_t aiozeCpuTakeMisuses(char *first, size_t size);

#pragma GCC visibility pop
