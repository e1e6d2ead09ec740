/* One driver's entry points. The binding fills them in, and leaves null those that it must not
 * call: missing ones, and ones newer than the driver. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#include "../clock.h"
#include "../ze.h"

struct aioze_api {
#define FUNCTION(name, table, slot, minor) __typeof__(name) *name;
#include "../functions.h"
#undef FUNCTION
};

#include "host.h"
#include "launch.h"

struct aioze_ring {
    const struct aioze_api *api;
    ze_device_handle_t device;
    ze_command_list_handle_t list; /* with a queue: the open batch, or null */
    _Atomic ze_result_t failure;
    const char *_Atomic call;
    struct feeder *_Atomic feeder; /* null until it is first needed */

    ze_command_queue_handle_t queue; /* null unless it batches */
    struct batch {
        ze_command_list_handle_t list;
        ze_fence_handle_t fence;
        bool running;
    } batches[AIOZE_BATCHES];
    uint32_t batch, unsent; /* the open or next batch, and the commands in it */

    struct aioze_linger linger;
    uint32_t size;
    _Atomic uint64_t appended; /* moved by whoever appends: the loop, or one thread in its place */
    _Atomic uint64_t retired;  /* moved by the loop */
    uint64_t since;    /* when the command at the head got there */
    uint64_t checked;  /* when the watchdog last asked about the device */
    uint64_t busy_at;  /* when the head was last seen running */
    uint64_t origin;   /* from when the waiter's pauses grow */
    uint64_t due;      /* from when the head is expected to end; zero if unknown, or past */
    uint64_t window;   /* how long the loop should poll from then on */
    struct memory {
        uint64_t kind, duration;
    } memories[64]; /* how long commands took when they last ran */
    struct slot {
        uint64_t kind; /* equal for commands that are likely to take equally long */
        ze_event_handle_t event;
        ze_event_handle_t watched; /* `event`, unless the append failed */
        bool used, prints;
    } slots[];
};

/* What one append signals, and what it waits for. */
struct events {
    ze_event_handle_t signal;
    uint32_t count;
    ze_event_handle_t *waits;
};

ze_result_t begin_append(struct aioze_ring *ring, uint64_t kind, bool prints, struct events *out);
void end_append(struct aioze_ring *ring);
/* A launch without end_append(), whose timing of the head is the loop's business. */
ze_result_t launch_uncounted(struct aioze_ring *ring, ze_kernel_handle_t kernel, const char *layout,
                             const char *grid, const char *values);
size_t layout_size(const char *layout);
size_t values_size(const char *layout);
/* A barrier that signals the next slot's event once all that is before it has ended. */
ze_result_t append_barrier(struct aioze_ring *ring);
/* With a queue, makes sure that a batch is open. */
void open_batch(struct aioze_ring *ring);
/* Forgets the open batch, whose commands then never run. */
void drop_batch(struct aioze_ring *ring);
/* Notes which call failed, and returns its result. */
ze_result_t fail(struct aioze_ring *ring, ze_result_t result, const char *call);

#define TRY(step)                                                                                  \
    do {                                                                                           \
        ze_result_t tried_ = (step);                                                               \
        if (tried_) return tried_;                                                                 \
    } while (0)

#define CALL(name, ...)                                                                            \
    do {                                                                                           \
        ze_result_t result_ = ring->api->name(__VA_ARGS__);                                        \
        if (result_) return fail(ring, result_, #name);                                            \
    } while (0)

/* Appends with the next slot's event, behind the previous slot's. */
#define APPEND(kind, prints, name, ...)                                                            \
    do {                                                                                           \
        struct events events_;                                                                     \
        TRY(begin_append(ring, kind, prints, &events_));                                           \
        CALL(name, ring->list, __VA_ARGS__, events_.signal, events_.count, events_.waits);         \
        end_append(ring);                                                                          \
    } while (0)

/* Asks whether the head command has ended. Every half second of waiting it also asks whether the
 * device is alive, because a hung one leaves its events pending for ever. */
ze_result_t query_head(struct aioze_ring *ring, uint64_t now);
