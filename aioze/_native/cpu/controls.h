/* What the CPU driver exports beside Level Zero. cffi reads this file too, without the
 * preprocessor lines. The controls act on every context of the process. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* The kinds of command, as bits. */
enum {
    AIOZE_COPY = 1,
    AIOZE_FILL = 2,
    AIOZE_LAUNCH = 4,
    AIOZE_BARRIER = 8,
    AIOZE_PREFETCH = 16,
    AIOZE_ADVISE = 32,
};

/* An unfinished command. */
typedef struct {
    uint64_t id; /* counts up in the order in which commands reach their engines */
    uint64_t bytes;
    uint32_t kind, ordinal, index, held;
    uint32_t priority; /* a ze_command_queue_priority_t */
    char kernel[256];  /* a launch's kernel name, cut to fit; otherwise empty */
} aioze_cpu_command;

/* What exists in the driver now, and what it has done so far. */
typedef struct {
    uint64_t handles, allocations, bytes;
    uint64_t appended; /* commands given to engines; a recorded one counts at each execution */
    uint64_t executed; /* executions of regular lists */
} aioze_cpu_counts;

/* What has been asked of one allocation. */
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

/* Holds the commands of these kinds that reach an engine from now on. Until it is released, a held
 * command keeps back the engine's later commands of its priority. The commands of a regular list
 * reach their engine when the list is executed. */
void aiozeCpuHold(uint32_t kinds);
/* Releases one command or, given zero, all that are held. */
void aiozeCpuRelease(uint64_t id);
/* Runs one command at a time, chosen at random with this seed from those that may run. Zero ends
 * the shuffle. */
void aiozeCpuShuffle(uint64_t seed);
/* Plans a fault: lets `skip` calls of the function pass, and answers `result` to the next `times`.
 * "Device lost" also hangs every context. With `replays`, each execution of a command that the
 * function recorded counts as a call. A null function forgets every plan. Returns zero if there is
 * no memory for the plan. */
uint32_t aiozeCpuFail(const char *function, uint32_t result, uint32_t skip, uint32_t times,
                      uint32_t replays);
/* Returns how many calls the function's plans have yet to let pass or to fail. */
uint64_t aiozeCpuPlanned(const char *function);
/* Hangs every context that exists: its commands never end. */
void aiozeCpuHang(void);
/* Refuses allocations past this many bytes in all. Zero lifts the limit. */
void aiozeCpuLimitMemory(uint64_t bytes);
/* Sets whether different root devices reach each other's memory. They do at first. */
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
