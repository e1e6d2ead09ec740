/* Decides which piece goes next, and onto which lane. */
#include "state.h"

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
/* A copy over the bus up to this size takes no turns: it goes straight onto the list. */
#define SMALL_COPY (256 * KIB)
/* A lane that holds this many bytes of copies over the bus gets no further piece of a large one.
 * That bounds the wait of a small copy. */
#define BUS_WINDOW (32 * MIB)
/* The most work on one lane, once the device has a high-priority route that must get ahead. */
#define SHALLOW MILLISECOND

enum {
    PIECES_IN_FLIGHT = 16, /* the most, for one step that is on a lane and not staged */
    CROWD = 4,             /* With this many steps under way, tiny kernels share a lane. */
    PARKING_LANES = 3      /* With parked copies on more lanes, CUDA holds up unrelated ones. */
};

static _Atomic int deep_lists_allowed; /* Above zero, SHALLOW does not apply. */

void aioze_allow_deep_lists(int change) { deep_lists_allowed += change; }

/* ---- Lines ---- */

/* The line for the step's direction and size. Each class of size is eight times the last. */
static struct link *transfer_line(struct aioze_route *route, const struct step *step) {
    struct box box = box_of(step->phase, 0);
    uint32_t class = 0;
    for (uint64_t size = bytes_of(&box) * step->piece_count; size > 2 * MIB; size /= 8)
        if (++class == SIZE_CLASSES - 1) break;
    uint32_t line = class + SIZE_CLASSES * (step->phase->kind == AIOZE_DO_DOWNLOAD);
    route->used_lines |= 1u << line;
    return &route->transfers[line];
}

static bool takes_turns(const struct step *step) {
    if (!step->is_single) return true;
    struct box box = box_of(step->phase, 0);
    return step->phase->flags & AIOZE_CROSSES_BUS && bytes_of(&box) > SMALL_COPY;
}

/* Some kernels can run on no lane but the first, so one that may wait for the host avoids that. */
static bool avoids(const struct aioze_phase *phase, const struct lane *lane) {
    return may_wait(phase) && lane == lane->route->lanes && !(phase->flags & AIOZE_FIRST_LANE);
}

static bool may_follow_on(const struct step *step, const struct lane *lane) {
    const struct aioze_phase *phase = step->phase;
    if (avoids(phase, lane)) return false;
    if (lane->route == phase->route)
        return !(phase->flags & AIOZE_EXCLUSIVE) &&
               (!(phase->flags & AIOZE_FIRST_LANE) || lane == lane->route->lanes);
    return lane->route->device == phase->route->device &&
           phase->flags & (lane->route->computes ? AIOZE_FITS_COMPUTE : AIOZE_FITS_COPY);
}

void line_up(struct step *step, struct lane *behind) {
    struct aioze_dispatcher *dispatcher = step->device->dispatcher;
    const struct aioze_phase *phase = step->phase;
    struct aioze_route *route = phase->route ? phase->route : &dispatcher->host;
    dispatcher->may_append = true;
    if (phase->kind == AIOZE_DO_WATCH) {
        dispatcher->watched_since = now_ns();
        if (phase->src && step->device->timed) step->started = dispatcher->watched_since;
        list_move(&dispatcher->watched, &step->link);
    } else if (behind && (behind->route != route || route->most_lanes > 1)) {
        behind->route->may_have_followers = true;
        if (may_follow_on(step, behind)) list_move(&behind->followers, &step->link);
        else wait_for_end(step);
    } else if (takes_turns(step)) {
        list_move(transfer_line(route, step), &step->link);
    } else {
        bool first_only = phase->flags & AIOZE_FIRST_LANE && route->most_lanes > 1;
        list_move(first_only ? &route->first_only : &route->ready, &step->link);
    }
}

/* ---- Room on a lane ---- */

/* Where the phase's bytes would begin in the strip, counted since the lane was last empty. */
static uint64_t place_in_strip(const struct lane *lane, const struct aioze_phase *phase) {
    uint64_t rest = lane->strip_size - lane->strip_head % lane->strip_size;
    return lane->strip_head + (phase->width > rest ? rest : 0);
}

static bool may_run_kernel(const struct lane *lane, const struct aioze_phase *phase) {
    const struct aioze_route *route = lane->route;
    const struct aioze_device *device = route->device;
    if (phase->kind == AIOZE_DO_LAUNCH && (device->kernels_are_owned || device->borrowers))
        return false;
    if (phase->flags & AIOZE_EXCLUSIVE && device->beside_first[route->priority]) return false;
    if (lane != route->lanes && device->exclusive[route->priority]) return false;
    return !device->has_urgent_route || lane->queued_time < SHALLOW || deep_lists_allowed > 0 ||
           route->priority == ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH;
}

static bool has_room(struct lane *lane, const struct aioze_phase *phase) {
    if (lane->is_owned || lane->ring_tail - lane->ring_head >= lane->depth) return false;
    if (lane->patterns >= MOST_PATTERNS) return false;
    if (is_kernel(phase) && !may_run_kernel(lane, phase)) return false;
    if (is_empty(lane)) lane->strip_head = lane->strip_tail = 0;
    if (uses_strip(phase) &&
        place_in_strip(lane, phase) + phase->width - lane->strip_tail > lane->strip_size)
        return false;
    if (!lane->batches) return true;
    bool needs_own_batch = phase->kind == AIOZE_DO_EXECUTE || phase->flags & AIOZE_MAY_BLOCK;
    if (needs_own_batch && lane->sent != lane->tail) {
        lane->send_at = 0;
        lane->route->device->dispatcher->may_append = true;
        return false;
    }
    return lane->has_batch_room;
}

static bool may_park(const struct lane *lane) {
    return lane->parked || lane->route->device->parking_lanes < PARKING_LANES;
}

static struct piece *begin_on(struct step *step, struct lane *lane) {
    struct piece *piece = begin_piece(step, lane);
    if (!piece) return NULL;
    if (uses_strip(piece->phase)) {
        uint64_t start = place_in_strip(lane, piece->phase);
        piece->pinned = lane->strip + start % lane->strip_size;
        lane->strip_head = start + (piece->phase->width + 127) / 128 * 128;
    } else if (is_staged(piece->phase)) {
        struct aioze_staging *staging = staging_of(piece->phase);
        piece->pinned = staging->free[--staging->free_count];
    }
    return piece;
}

/* ---- Single steps ---- */

/* Whether some lane but the first will have room, even if no kernel that waits for the host ends. */
static bool has_lane_to_come(const struct aioze_route *route) {
    bool any_waits = false, any_ends = false;
    for (const struct lane *lane = route->lanes->next; lane; lane = lane->next) {
        any_waits |= lane->waiting_kernels > 0;
        any_ends |= !lane->waiting_kernels;
    }
    /* An exclusive step waits for such a kernel, and keeps all others off these lanes meanwhile. */
    return any_ends && !(any_waits && route->device->exclusive[route->priority]);
}

/* Chooses the lane for a single step, or null if it has to wait. In a crowd that is a lane of tiny
 * kernels. Otherwise it is a free lane, a new one if that can be had, or the one that ends first. */
static struct lane *lane_for(struct aioze_route *route, const struct aioze_phase *phase) {
    struct aioze_dispatcher *dispatcher = route->device->dispatcher;
    if (route->most_lanes == 1) return has_room(route->lanes, phase) ? route->lanes : NULL;
    if (dispatcher->uncollected >= CROWD && !may_wait(phase))
        EACH_LANE(lane, route)
            if (!is_empty(lane) && !lane->not_tiny && head_run_time(lane) < MILLISECOND)
                return has_room(lane, phase) ? lane : NULL;
    bool any_free = false;
    EACH_LANE(lane, route) {
        if (!is_empty(lane) || lane->is_owned || avoids(phase, lane)) continue;
        if (has_room(lane, phase)) return lane;
        any_free = true;
    }
    if (!any_free && route->lane_count < route->most_lanes) {
        dispatcher->has_device_news |= !route->wants_lane;
        route->wants_lane = true;
        return NULL;
    }
    struct lane *best = NULL;
    uint64_t least = UINT64_MAX;
    EACH_LANE(lane, route) {
        if (lane->waiting_kernels || (avoids(phase, lane) && has_lane_to_come(route))) continue;
        /* A piece that has run for long is likely to run for as long again. */
        uint64_t wait = lane->queued_time + (is_empty(lane) ? 0 : head_run_time(lane));
        if (wait < least && has_room(lane, phase)) {
            best = lane;
            least = wait;
        }
    }
    return best;
}

static struct piece *choose_ready(struct aioze_route *route) {
    struct step *step = list_first(&route->first_only);
    if (step && has_room(route->lanes, step->phase)) return begin_on(step, route->lanes);
    if (!(step = list_first(&route->ready))) return NULL;
    struct lane *lane = lane_for(route, step->phase);
    return lane ? begin_on(step, lane) : NULL;
}

/* Begins a step that may go behind the lane's last piece. If unrelated work has come between a step
 * and its predecessor, the step waits for that predecessor's end and then chooses its lane anew. */
static struct piece *choose_follower(struct lane *lane) {
    for (struct step *step; (step = list_first(&lane->followers));) {
        bool changes_route = step->phase->route != lane->route;
        bool parks = changes_route && lane->kernels;
        bool in_place = follows_last(step, lane) || (!changes_route && !lane->not_tiny);
        if (!in_place || (parks && !may_park(lane))) {
            wait_for_end(step);
            continue;
        }
        if (!has_room(lane, step->phase)) return NULL;
        struct piece *piece = begin_on(step, lane);
        if (piece) piece->is_parked = parks;
        return piece;
    }
    return NULL;
}

/* ---- Transfers ---- */

static bool may_take_chunk(const struct aioze_phase *phase, const struct lane *lane) {
    const struct aioze_staging *staging = staging_of(phase);
    /* Behind a kernel a chunk may be held for long, so half of them are left for others. */
    bool is_behind_kernel = phase->flags & AIOZE_DETOUR && lane->kernels;
    return staging->free_count > (is_behind_kernel ? (staging->chunks + 1) / 2 : 0);
}

/* Whether the step's next piece would be a copy behind a kernel of its own. */
static bool parks_behind_itself(const struct step *step, const struct lane *lane) {
    return step->phase->flags & AIOZE_IN_LIST_ORDER && step->in_flight && lane->kernels &&
           !is_kernel(step->phase);
}

static bool may_begin_piece(struct aioze_dispatcher *dispatcher, const struct step *step,
                            struct lane *lane) {
    const struct aioze_phase *phase = step->phase;
    if (!lane) return dispatcher->host_pieces < 2 * dispatcher->copy_threads;
    if (is_staged(phase))
        return may_take_chunk(phase, lane) &&
               (phase->kind == AIOZE_DO_UPLOAD || has_room(lane, phase));
    if (phase->flags & AIOZE_CROSSES_BUS && lane->bus_bytes > BUS_WINDOW) return false;
    if (parks_behind_itself(step, lane) && !may_park(lane)) return false;
    return step->in_flight < PIECES_IN_FLIGHT && has_room(lane, phase);
}

/* Gives each line of transfers a turn. Pieces that start on the host go to the workers, and the
 * first piece that starts with an append is returned. */
static struct piece *choose_transfer(struct aioze_dispatcher *dispatcher,
                                     struct aioze_route *route) {
    for (uint32_t passed = 0; route->used_lines && passed < TRANSFER_LINES; passed++) {
        route->turn = (route->turn + 1) % TRANSFER_LINES;
        struct step *step = list_first(&route->transfers[route->turn]);
        if (!step) route->used_lines &= ~(1u << route->turn);
        if (!step || !may_begin_piece(dispatcher, step, route->lanes)) continue;
        bool parks = route->lanes && parks_behind_itself(step, route->lanes);
        struct piece *piece = begin_on(step, route->lanes);
        if (!piece) continue;
        piece->is_parked = parks;
        if (piece->lane && piece->phase->kind != AIOZE_DO_UPLOAD) return piece;
        dispatcher->host_pieces += !piece->lane;
        give_to_workers(&dispatcher->copies, piece);
        passed = UINT32_MAX; /* The count starts again, so every line gets another turn. */
    }
    return NULL;
}

static struct piece *choose_on(struct aioze_dispatcher *dispatcher, struct aioze_route *route) {
    struct piece *piece = choose_ready(route);
    if (piece) return piece;
    piece = list_first(&route->lanes->packed);
    if (piece && has_room(route->lanes, piece->phase)) {
        list_remove(&piece->link);
        return piece;
    }
    if ((piece = choose_transfer(dispatcher, route))) return piece;
    if (!route->may_have_followers) return NULL;
    bool any_left = false;
    EACH_LANE(lane, route) {
        if ((piece = choose_follower(lane))) return piece;
        any_left |= !list_is_empty(&lane->followers);
    }
    route->may_have_followers = any_left;
    return NULL;
}

struct piece *choose_piece(struct aioze_dispatcher *dispatcher) {
    choose_transfer(dispatcher, &dispatcher->host);
    for (struct aioze_device *device = dispatcher->devices; device; device = device->next)
        for (struct aioze_route *route = device->routes; route; route = route->next) {
            struct piece *piece = route->lanes && !device->loss ? choose_on(dispatcher, route) : NULL;
            if (piece) return piece;
        }
    return NULL;
}
