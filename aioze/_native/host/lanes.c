/* The two roles that call the driver: the appender, and the poller. */
#include <stdlib.h>

#include "state.h"

/* How often the driver is asked for the status of a device that makes no progress. */
#define WATCHDOG (500 * MILLISECOND)
/* How long the loop may go on adding to a batch before another thread sends it. */
#define BATCH_DELAY (300 * MICROSECOND)

enum {
    QUERY_AHEAD = 16,              /* the pieces that one query of a later event may settle */
    MOST_ASKED = 64,               /* the watched steps that one poll asks about */
    MOST_BYTES_COMMITTED = 1 << 20 /* the small downloads that one poll of a lane copies out */
};

static bool may_take_role(const struct aioze_dispatcher *dispatcher) {
    return !dispatcher->stopped && !dispatcher->pausing;
}

static void announce_free_role(struct aioze_dispatcher *dispatcher) {
    if (!may_take_role(dispatcher)) pthread_cond_broadcast(&dispatcher->quiet);
}

/* Adds a piece to the counts of its lane and its device, or with -1 takes it out of them. */
static void count_piece(const struct piece *piece, int sign) {
    struct lane *lane = piece->lane;
    struct aioze_device *device = lane->route->device;
    lane->queued_time += (uint64_t)sign * piece->expected;
    if (piece->phase->flags & AIOZE_CROSSES_BUS)
        lane->bus_bytes += (uint64_t)sign * bytes_of(&piece->box);
    if (!piece->is_tiny) lane->not_tiny += sign;
    if (is_kernel(piece->phase)) {
        lane->kernels += sign;
        if (may_wait(piece->phase)) lane->waiting_kernels += sign;
        if (lane != lane->route->lanes) device->beside_first[lane->route->priority] += sign;
    }
    if (piece->is_parked) {
        device->parking_lanes -= lane->parked > 0;
        lane->parked += sign;
        device->parking_lanes += lane->parked > 0;
    }
}

/* ---- The appender ---- */

static struct failure ring_failure(const struct lane *lane) {
    return failure_of(lane->route->device, lane->ring->failure, lane->ring->call);
}

/* Notes that all of the lane's pieces have reached the device. */
static void mark_sent(struct lane *lane) {
    bool was_idle = lane->head == lane->sent;
    lane->sent = lane->tail;
    if (was_idle && !is_empty(lane)) start_head(lane, now_ns());
}

static void close_batch(struct lane *lane) {
    lane->route->device->dispatcher->needing_watcher -= lane->sent != lane->tail;
    lane->has_batch_room = false;
    mark_sent(lane);
}

/* Unlocks. Makes one call about the lane as a whole. If that fails, the device is lost. */
static ze_result_t call_on(struct lane *lane, ze_result_t (*call)(struct aioze_ring *),
                           enum aioze_loss loss) {
    struct aioze_device *device = lane->route->device;
    lane->is_owned = true;
    unlock(device->dispatcher);
    ze_result_t result = call(lane->ring);
    bool failed = result && (result != ZE_RESULT_NOT_READY || call != make_room);
    struct failure failure = failed ? ring_failure(lane) : (struct failure){0};
    lock(device->dispatcher);
    lane->is_owned = false;
    if (failed) lose_device(device, loss, failure);
    return result;
}

/* Unlocks. Sends a batch that is due, makes room for the next, and releases fill patterns. */
static void tend(struct lane *lane, uint64_t now) {
    struct aioze_device *device = lane->route->device;
    if (lane->is_owned || device->loss) return;
    if (lane->sent != lane->tail && lane->send_at <= now) {
        /* Later steps may already count on these pieces, so they cannot fail alone. */
        if (call_on(lane, send_batch, AIOZE_BATCH_REFUSED)) return;
        close_batch(lane);
    }
    if (lane->batches && !lane->has_batch_room && !device->loss) {
        lane->has_batch_room = !call_on(lane, make_room, AIOZE_CALL_FAILED);
        device->dispatcher->awaits_fence |= !lane->has_batch_room;
        device->dispatcher->may_append |= lane->has_batch_room;
    }
    if (lane->patterns && is_empty(lane) &&
        (device->api->zeCommandListHostSynchronize || lane->patterns >= MOST_PATTERNS)) {
        lane->patterns = 0;
        call_on(lane, release_patterns, AIOZE_CALL_FAILED);
        device->dispatcher->may_append = true;
    }
}

/* Unlocks. Tends every lane, and notes whether any will need that again. */
static void tend_lanes(struct aioze_dispatcher *dispatcher) {
    uint64_t now = now_ns();
    dispatcher->needs_tending = false;
    EACH_ROUTE(route, dispatcher)
        EACH_LANE(lane, route) {
            dispatcher->needs_tending |= lane->batches || lane->patterns;
            if (!dispatcher->stopped) tend(lane, now);
        }
}

void hasten_batches(struct aioze_dispatcher *dispatcher) {
    if (!dispatcher->needs_tending) return;
    EACH_ROUTE(route, dispatcher)
        EACH_LANE(lane, route) lane->send_at = 0;
}

/* Records a piece that has just been appended as the lane's last. */
static void put_on_lane(struct piece *piece, bool sends) {
    struct lane *lane = piece->lane;
    uint64_t now = piece->appended_at = now_ns();
    piece->strip_head = lane->strip_head;
    lane->ring_tail = piece->ring_position;
    lane->patterns += piece->phase->kind == AIOZE_DO_FILL && !lane->batches;
    lane->route->device->dispatcher->needs_tending |= lane->batches || lane->patterns;
    if (lane->batches && lane->sent == lane->tail) {
        lane->route->device->dispatcher->needing_watcher++;
        lane->send_at = now + BATCH_DELAY;
    }
    if (sends) lane->send_at = 0;
    if (is_empty(lane)) lane->head_since = lane->seen_running_at = now;
    lane->pieces[lane->tail++ % MOST_DEPTH] = piece;
    if (!lane->batches) mark_sent(lane);
}

void append_owned(struct piece *piece, bool sends) {
    struct lane *lane = piece->lane;
    struct aioze_ring *ring = lane->ring;
    struct aioze_device *device = lane->route->device;
    struct failure refusal = {0}; /* This fails only the step. */
    struct failure fatal = {0};   /* This loses the device. */
    enum aioze_loss loss = AIOZE_NOT_LOST;
    bool own_batch = lane->batches && piece->phase->flags & AIOZE_MAY_BLOCK;
    bool is_wanted = !device->loss;
    /* Another core wrote the next step of a chain, so fetch that into the cache during the append. */
    for (int at = -4; at < 4; at++)
        __builtin_prefetch((void *)((uintptr_t)piece->step->successors.next + 64 * at), 1);
    unlock(device->dispatcher);
    ze_result_t result = is_wanted ? append_piece(ring, piece) : ZE_RESULT_SUCCESS;
    if (result == ZE_RESULT_ERROR_DEVICE_LOST) {
        loss = AIOZE_CALL_FAILED;
    } else if (result) {
        /* Part of the work may have reached the device, so the piece ends with a barrier. */
        refusal = ring_failure(lane);
        if (fence_off(ring)) loss = AIOZE_UNRESPONSIVE;
    }
    if (is_wanted && !loss && own_batch && send_batch(ring)) loss = AIOZE_BATCH_REFUSED;
    if (loss) fatal = ring_failure(lane);
    piece->event = last_event(ring);
    piece->ring_position = ring->appended;
    lock(device->dispatcher);
    lane->is_owned = false;
    if (piece->phase->kind == AIOZE_DO_LAUNCH) {
        device->kernels_are_owned = false;
        if (device->borrowers) pthread_cond_broadcast(&device->dispatcher->quiet);
    }
    device->dispatcher->may_append = true;
    put_on_lane(piece, sends);
    if (own_batch) close_batch(lane);
    if (refusal.result) {
        piece->failure.result = refusal.result;
        fail_step(piece->step, refusal);
    }
    if (loss) lose_device(device, loss, fatal);
    note_appended(piece);
}

/* Unlocks. Takes the piece's lane, and appends the piece or has a worker append it. */
static void start_append(struct aioze_dispatcher *dispatcher, struct piece *piece, bool sends) {
    piece->lane->is_owned = true;
    if (piece->phase->kind == AIOZE_DO_LAUNCH) piece->lane->route->device->kernels_are_owned = true;
    predict(piece);
    count_piece(piece, 1);
    if (piece->phase->flags & AIOZE_MAY_BLOCK) give_to_workers(&dispatcher->slow_appends, piece);
    else append_owned(piece, sends);
}

bool append_pieces(struct aioze_dispatcher *dispatcher, uint64_t deadline, bool sends) {
    if (dispatcher->has_appender || !may_take_role(dispatcher)) return false;
    dispatcher->has_appender = true;
    bool progress = false, is_late = false;
    do {
        dispatcher->may_append = dispatcher->awaits_fence = false;
        for (struct piece *piece;
             !is_late && may_take_role(dispatcher) && (piece = choose_piece(dispatcher));) {
            start_append(dispatcher, piece, sends);
            progress = true;
            is_late = now_ns() > deadline;
            dispatcher->may_append = is_late;
        }
        if (dispatcher->needs_tending) tend_lanes(dispatcher);
    } while (dispatcher->may_append && !is_late && may_take_role(dispatcher));
    dispatcher->has_appender = false;
    announce_free_role(dispatcher);
    return progress;
}

/* ---- The poller ---- */

/* Unlocked. Prints, reads timestamps or commits a download, for a piece whose event has fired.
 * Returns the number of bytes that it copied. */
static uint64_t finish_piece(const struct aioze_device *device, struct piece *piece) {
    if (piece->failure.result) return 0;
    /* A kernel's output appears only on a synchronize, whose result the query has given already. */
    if (piece->phase->kind == AIOZE_DO_LAUNCH && launch_prints(piece->phase))
        device->api->zeEventHostSynchronize(piece->event, 0);
    if (device->timed && !is_staged(piece->phase)) {
        ze_result_t result = device->api->zeEventQueryKernelTimestamp(piece->event, &piece->ticks);
        if (result) piece->failure = failure_of(device, result, "zeEventQueryKernelTimestamp");
    }
    if (piece->phase->kind != AIOZE_DO_SMALL_DOWNLOAD || piece->failure.result) return 0;
    copy_on_host(piece);
    return piece->box.width;
}

/* Unlocked. Counts the pieces from `first` on that have ended, up to `count`. */
static uint64_t query_pieces(const struct lane *lane, uint64_t first, uint64_t count,
                             struct failure *failure) {
    const struct aioze_device *device = lane->route->device;
    uint64_t ended = 0, known = 0, committed = 0;
    while (ended < count && committed < MOST_BYTES_COMMITTED) {
        /* When several have ended, the host is the slower side, and one query may settle many. */
        if (ended >= 2 && ended >= known && count - ended > QUERY_AHEAD &&
            !device->api->zeEventQueryStatus(piece_at(lane, first + ended + QUERY_AHEAD - 1)->event))
            known = ended + QUERY_AHEAD;
        struct piece *piece = piece_at(lane, first + ended);
        ze_result_t result =
            ended < known ? ZE_RESULT_SUCCESS : device->api->zeEventQueryStatus(piece->event);
        if (result && result != ZE_RESULT_NOT_READY)
            *failure = failure_of(device, result, "zeEventQueryStatus");
        if (result) break;
        committed += finish_piece(device, piece);
        ended++;
    }
    return ended;
}

/* Takes the piece that has ended off its lane. A staged download then goes to the workers. */
static void retire_head(struct lane *lane) {
    struct aioze_device *device = lane->route->device;
    struct piece *piece = piece_at(lane, lane->head++);
    struct step *step = piece->step;
    lane->ring_head = piece->ring_position;
    lane->strip_tail = piece->strip_head;
    count_piece(piece, -1);
    device->dispatcher->may_append = true;
    if (piece->failure.call) fail_step(step, piece->failure);
    if (device->timed && device == step->device && !step->program->next &&
        !is_staged(piece->phase) && !piece->failure.result && !device->loss) {
        step->timing_lane = lane->number;
        if (piece->is_first) step->first_tick = piece->ticks.global.kernelStart;
        step->last_tick = piece->ticks.global.kernelEnd;
    }
    if (piece->phase->kind == AIOZE_DO_DOWNLOAD && !step->failure.result && !step->is_lost)
        give_to_workers(&device->dispatcher->copies, piece);
    else end_piece(piece);
}

/* Gives up the pieces of a lost device. Python never uses their memory again. */
static bool abandon_pieces(struct lane *lane) {
    bool any = !is_empty(lane) || !list_is_empty(&lane->packed);
    if (lane->sent != lane->tail) close_batch(lane);
    while (!is_empty(lane)) retire_head(lane);
    for (struct piece *piece; (piece = list_first(&lane->packed));) end_piece(piece);
    return any;
}

/* Unlocks. Retires the lane's pieces that have ended, and says whether there were any. */
static bool poll_lane(struct lane *lane) {
    struct aioze_device *device = lane->route->device;
    uint64_t first = lane->head, count = lane->sent - first;
    struct failure failure = {0};
    unlock(device->dispatcher);
    uint64_t asked_at = now_ns(), ended = query_pieces(lane, first, count, &failure);
    lock(device->dispatcher);
    uint64_t now = ended ? now_ns() : 0;
    if (!ended && asked_at > lane->seen_running_at) lane->seen_running_at = asked_at;
    device->dispatcher->expects_end |= is_about_to_end(lane, asked_at);
    if (ended) record_durations(lane, ended, now);
    for (uint64_t i = 0; i < ended; i++) retire_head(lane);
    if (ended) lane->head_since = lane->seen_running_at = now;
    if (ended && lane->head != lane->sent) start_head(lane, now);
    if (failure.result) lose_device(device, AIOZE_CALL_FAILED, failure);
    return ended;
}

/* Unlocks. A hung device leaves its events pending for ever, so its status is asked for too. */
static void check_alive(struct aioze_device *device, uint64_t waiting_since) {
    uint64_t now = now_ns();
    if (device->loss || now < waiting_since + WATCHDOG || now < device->checked_at + WATCHDOG)
        return;
    device->checked_at = now;
    unlock(device->dispatcher);
    ze_result_t result = device_status(device->api, device->handle);
    struct failure failure = failure_of(device, result, "zeDeviceGetStatus");
    lock(device->dispatcher);
    if (result) lose_device(device, AIOZE_CALL_FAILED, failure);
}

/* Unlocks. The watched steps are asked about in rounds, and a long round takes several calls. */
static bool poll_watched(struct aioze_dispatcher *dispatcher) {
    if (list_is_empty(&dispatcher->unasked) && !list_is_empty(&dispatcher->watched))
        list_move_all(&dispatcher->unasked, &dispatcher->watched);
    uint32_t count = MOST_ASKED;
    bool progress = false;
    for (struct step *step; count-- && (step = list_first(&dispatcher->unasked));) {
        struct aioze_device *device = step->device;
        const struct aioze_phase *watch = step->program;
        void *subject = (void *)(uintptr_t)watch->dst;
        list_move(&dispatcher->watched, &step->link);
        dispatcher->queried = step;
        unlock(dispatcher);
        ze_result_t result = watch->src ? aioze_semaphore_try(subject, watch->src, watch->width)
                                        : device->api->zeEventQueryStatus(subject);
        bool is_pending = result == ZE_RESULT_NOT_READY;
        const char *call = watch->src ? "a call on Vulkan's semaphore" : "zeEventQueryStatus";
        struct failure failure = failure_of(device, is_pending ? 0 : result, call);
        lock(dispatcher);
        dispatcher->queried = NULL;
        if (step->state != AIOZE_READY) { /* Its device was lost meanwhile. */
            free(failure.description);
        } else if (is_pending) {
            check_alive(device, dispatcher->watched_since);
        } else {
            end_watch(step, failure);
            progress = true;
        }
    }
    return progress;
}

bool poll_events(struct aioze_dispatcher *dispatcher) {
    if (dispatcher->has_poller || !may_take_role(dispatcher)) return false;
    dispatcher->has_poller = true;
    dispatcher->expects_end = false;
    bool progress = poll_watched(dispatcher);
    EACH_ROUTE(route, dispatcher)
        EACH_LANE(lane, route) {
            if (!route->device->loss && lane->head != lane->sent) {
                if (poll_lane(lane)) progress = true;
                else check_alive(route->device, lane->head_since);
            }
            if (route->device->loss && !lane->is_owned) progress |= abandon_pieces(lane);
        }
    dispatcher->has_poller = false;
    announce_free_role(dispatcher);
    return progress;
}
