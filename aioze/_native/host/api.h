/* One driver's entry points, and the rings that call them. The binding fills the entry points in,
 * and leaves null those that it must not call: missing ones, and ones newer than the driver. */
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

#include "dispatcher.h"
#include "images.h"
#include "semaphores.h"

/* A command list and its events (see host.h). Only the thread that owns its lane touches it. */
struct aioze_ring {
    const struct aioze_api *api;
    ze_device_handle_t device;
    ze_command_list_handle_t list; /* with a queue: the open batch, or null */
    ze_result_t failure;           /* the result of the call that last failed */
    const char *call;              /* and the name of that call */

    ze_command_queue_handle_t queue; /* null unless the ring runs batches */
    struct batch {
        ze_command_list_handle_t list;
        ze_fence_handle_t fence;
        bool running;
    } batches[AIOZE_BATCHES];
    uint32_t batch, unsent; /* the open or next batch, and the commands in it */

    uint32_t size;     /* the number of events */
    uint64_t appended; /* the number of events that appends have ever taken */
    struct ring_event {
        ze_event_handle_t event;
        bool used;
    } events[];
};

/* What one append signals, and what it waits for. */
struct append_events {
    ze_event_handle_t signal;
    uint32_t count;
    ze_event_handle_t *waits;
};

/* ring.c */
/* Every append to a ring stands between these two calls. The first gives it its events. */
ze_result_t begin_append(struct aioze_ring *ring, struct append_events *out);
void end_append(struct aioze_ring *ring);
/* The event that the latest append signals. */
ze_event_handle_t last_event(struct aioze_ring *ring);
/* A barrier that signals the ring's next event once all that is before it has ended. */
ze_result_t append_barrier(struct aioze_ring *ring);
/* After a failed append, which may have left part of its work on the list: gives up its event, and
 * appends a barrier with the next one. */
ze_result_t fence_off(struct aioze_ring *ring);
/* Lets the driver release the patterns of the fills that an empty immediate list has run. */
ze_result_t release_patterns(struct aioze_ring *ring);
ze_result_t device_status(const struct aioze_api *api, ze_device_handle_t device);
/* Notes which call failed, and returns its result. */
ze_result_t fail(struct aioze_ring *ring, ze_result_t result, const char *call);

/* batches.c */
/* With a queue, makes sure that a batch is open. */
void open_batch(struct aioze_ring *ring);
/* Forgets the open batch, whose commands then never run. */
void drop_batch(struct aioze_ring *ring);
/* Readies the lists of the next batch. Returns NOT_READY while those are still running. */
ze_result_t make_room(struct aioze_ring *ring);
/* Hands the open batch to the queue. If that fails, its commands no longer count as appended. */
ze_result_t send_batch(struct aioze_ring *ring);
/* Runs an encoded list, which is not running now. With a queue, no batch may be open. */
ze_result_t append_list(struct aioze_ring *ring, ze_command_list_handle_t list);

/* launch.c */
ze_result_t append_launch(struct aioze_ring *ring, const struct aioze_phase *phase);
bool launch_prints(const struct aioze_phase *phase);
/* Gives two keys. Launches of one kernel and grid share `alike`, and those whose scalar arguments
 * are equal too share `same`. */
void hash_launch(const struct aioze_phase *phase, uint64_t *alike, uint64_t *same);

/* copy.c */
void copy_uncached(char *dst, const char *src, size_t size);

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

/* Makes one append, which signals the ring's next event and waits for the previous one. */
#define APPEND(name, ...)                                                                          \
    do {                                                                                           \
        struct append_events events_;                                                              \
        TRY(begin_append(ring, &events_));                                                         \
        CALL(name, ring->list, __VA_ARGS__, events_.signal, events_.count, events_.waits);         \
        end_append(ring);                                                                          \
    } while (0)
