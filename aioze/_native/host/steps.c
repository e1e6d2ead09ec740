/* The graph of steps: when a step may start, and what its end does to those that follow it. */
#include <stdlib.h>
#include <string.h>

#include "state.h"

/* A step with more unfinished predecessors than this does not look for a list to follow them on. */
enum { FEW_PREDECESSORS = 16 };
/* How long after its last piece has begun a transfer is likely to end. */
#define LAST_PIECES (2 * MILLISECOND)

static struct aioze_dispatcher *dispatcher_of(const struct step *step) {
    return step->device->dispatcher;
}

struct step *new_step(struct aioze_device *device, uint32_t number, const char *program,
                      size_t size, uint32_t edge_count) {
    struct step *step = malloc(sizeof *step + edge_count * sizeof *step->edges + size);
    if (!step) return NULL;
    *step = (struct step){
        .device = device, .number = number, .timing_lane = -1, .edge_count = edge_count};
    list_init(&step->link);
    list_init(&step->successors);
    if (!size) return step;
    const struct aioze_phase *phase = memcpy(step->edges + edge_count, program, size);
    step->program = step->phase = phase;
    step->piece_count = count_pieces(phase);
    step->is_single = phase->route && !phase->next && step->piece_count == 1 && !is_staged(phase);
    return step;
}

void free_step(struct step *step) {
    if (!step) return;
    if (step->program && has_file(step->program)) close_leftover_file(step->program);
    free(step->failure.description);
    free(step);
}

/* The other device whose memory the phase reads, if there is one. */
static const struct aioze_device *lender_of(const struct aioze_phase *phase) {
    return phase->kind == AIOZE_DO_PULL ? (const void *)(uintptr_t)phase->other : NULL;
}

bool involves(const struct step *step, const struct aioze_device *device) {
    for (const struct aioze_phase *phase = step->program; phase; phase = next_phase(phase))
        if ((phase->route && phase->route->device == device) || lender_of(phase) == device)
            return true;
    return step->device == device;
}

static bool involves_a_lost_device(const struct step *step) {
    for (const struct aioze_phase *phase = step->program; phase; phase = next_phase(phase))
        if ((phase->route && phase->route->device->loss) ||
            (lender_of(phase) && lender_of(phase)->loss))
            return true;
    return step->device->loss;
}

static void stop_needing_watcher(struct step *step) {
    dispatcher_of(step)->needing_watcher -= step->needs_watcher;
    step->needs_watcher = false;
}

/* Every change of state goes through here, to keep the count of exclusive steps. */
static void set_state(struct step *step, enum aioze_state state) {
    const struct aioze_phase *phase = step->program;
    if (phase && phase->flags & AIOZE_EXCLUSIVE) {
        uint32_t *count = &phase->route->device->exclusive[phase->route->priority];
        *count -= step->state == AIOZE_READY || step->state == AIOZE_STARTED;
        *count += state == AIOZE_READY || state == AIOZE_STARTED;
    }
    step->state = state;
}

void wait_for_end(struct step *step) {
    list_remove(&step->link);
    set_state(step, AIOZE_WAITING);
}

/* The lane that holds all of the step's unfinished predecessors, if there is one. */
static struct lane *common_lane(const struct step *step) {
    struct lane *lane = NULL;
    for (uint32_t i = 0; i < step->edge_count; i++) {
        const struct step *earlier = step->edges[i].earlier;
        if (earlier && lane && earlier->lane != lane) return NULL;
        if (earlier) lane = earlier->lane;
    }
    return lane;
}

bool follows_last(const struct step *step, const struct lane *lane) {
    for (uint32_t i = 0; i < step->edge_count; i++)
        if (step->edges[i].earlier && step->edges[i].earlier->position == lane->tail) return true;
    return false;
}

/* Puts a step that ends in line for settle(), so that a long chain of ends needs no recursion. */
static void mark_ended(struct step *step, enum aioze_state state) {
    set_state(step, state);
    for (uint32_t i = 0; i < step->edge_count; i++) {
        if (step->edges[i].earlier) list_remove(&step->edges[i].link);
        step->edges[i].earlier = NULL;
    }
    list_move(&dispatcher_of(step)->settling, &step->link);
}

/* Puts a step that has not started in line, if its predecessors allow that now. */
static void consider(struct step *step) {
    struct lane *behind = NULL;
    if (step->state > AIOZE_READY || step->in_the_way) return;
    if (step->unended) {
        if (step->state == AIOZE_READY || step->unended > FEW_PREDECESSORS) return;
        if (!(behind = common_lane(step))) return;
    }
    if (!step->program) {
        mark_ended(step, AIOZE_SUCCEEDED);
        return;
    }
    /* On a route with one lane, a follower is in the very line that it would now be put in. */
    const struct aioze_route *route = step->program->route;
    if (step->state == AIOZE_READY && step->lane && step->lane->route == route &&
        route->most_lanes == 1)
        return;
    step->lane = behind;
    set_state(step, AIOZE_READY);
    line_up(step, behind);
}

static bool is_in_the_way(const struct edge *edge) {
    return edge->needs_end || !edge->earlier->position;
}

/* Tells the successors of each step that has ended, and puts the step in the news. */
static void settle(struct aioze_dispatcher *dispatcher) {
    for (struct step *step; (step = list_first(&dispatcher->settling));) {
        list_move(&dispatcher->news, &step->link);
        dispatcher->unfinished--;
        dispatcher->may_append = true;
        stop_needing_watcher(step);
        if (step->device->arrival == step) step->device->arrival = NULL;
        if (step->device->timed && step->state != AIOZE_RETURNED) {
            step->ended = now_ns();
            if (!step->started) step->started = step->ended;
        }
        for (struct edge *edge; (edge = list_first(&step->successors));) {
            struct step *later = edge->later;
            later->in_the_way -= is_in_the_way(edge);
            later->unended--;
            list_remove(&edge->link);
            edge->earlier = NULL;
            if (step->state == AIOZE_SUCCEEDED) consider(later);
            else if (later->state <= AIOZE_READY) mark_ended(later, AIOZE_RETURNED);
        }
    }
}

static void end_step(struct step *step, enum aioze_state state) {
    mark_ended(step, state);
    settle(dispatcher_of(step));
}

void return_step(struct step *step) { end_step(step, AIOZE_RETURNED); }

static bool make_room_for_number(struct aioze_dispatcher *dispatcher, uint32_t number) {
    if (number < dispatcher->step_room) return true;
    uint32_t room = 2 * number + 64;
    struct step **steps = realloc(dispatcher->steps, room * sizeof *steps);
    if (!steps) return false;
    memset(steps + dispatcher->step_room, 0, (room - dispatcher->step_room) * sizeof *steps);
    dispatcher->steps = steps;
    dispatcher->step_room = room;
    return true;
}

bool enter_step(struct step *step, const uint32_t *after) {
    struct aioze_dispatcher *dispatcher = dispatcher_of(step);
    if (!make_room_for_number(dispatcher, step->number)) return false;
    dispatcher->steps[step->number] = step;
    dispatcher->unfinished++;
    dispatcher->uncollected++;
    dispatcher->needing_watcher++;
    step->needs_watcher = true;
    bool may_run = !involves_a_lost_device(step);
    for (uint32_t i = 0; i < step->edge_count; i++) {
        uint32_t number = after[i] / 2;
        struct step *earlier = number < dispatcher->step_room ? dispatcher->steps[number] : NULL;
        struct edge *edge = &step->edges[i];
        *edge = (struct edge){.later = step, .needs_end = after[i] % 2 || !step->is_single};
        if (!earlier || earlier->state >= AIOZE_SUCCEEDED) {
            may_run &= !earlier || earlier->state == AIOZE_SUCCEEDED;
            continue;
        }
        edge->earlier = earlier;
        list_init(&edge->link);
        list_move(&earlier->successors, &edge->link);
        step->unended++;
        step->in_the_way += is_in_the_way(edge);
    }
    /* A step that only waits for an event or a semaphore leaves the host nothing to do. */
    const struct aioze_phase *first = step->program;
    if (first && first->kind == AIOZE_DO_WATCH && first->src != AIOZE_SEMAPHORE_SIGNAL)
        stop_needing_watcher(step);
    if (may_run) consider(step);
    else mark_ended(step, AIOZE_RETURNED);
    settle(dispatcher);
    return true;
}

/* Takes a step that has started to its next phase or to its end, if its pieces allow that. */
static void advance_step(struct step *step) {
    if (step->phase && step->next_piece == step->piece_count) {
        const struct aioze_phase *next = next_phase(step->phase);
        if (next && step->in_flight && !(next->flags & AIOZE_IN_LIST_ORDER)) return;
        step->phase = next;
        if (next) {
            step->next_piece = 0;
            step->piece_count = count_pieces(next);
            line_up(step, NULL);
        }
    }
    if (step->phase || step->in_flight) return;
    if (step->is_lost) end_step(step, AIOZE_LOST);
    else end_step(step, step->failure.result ? AIOZE_FAILED : AIOZE_SUCCEEDED);
}

void fail_step(struct step *step, struct failure failure) {
    if (step->failure.result) free(failure.description);
    else step->failure = failure;
    step->phase = NULL;
    list_remove(&step->link);
}

void lose_step(struct step *step) {
    step->is_lost = true;
    fail_step(step, (struct failure){0});
    advance_step(step);
}

void end_watch(struct step *step, struct failure failure) {
    step->failure = failure;
    end_step(step, failure.result ? AIOZE_FAILED : AIOZE_SUCCEEDED);
}

struct piece *begin_piece(struct step *step, struct lane *lane) {
    struct aioze_dispatcher *dispatcher = dispatcher_of(step);
    bool is_first = step->state != AIOZE_STARTED;
    set_state(step, AIOZE_STARTED);
    if (is_first && step->device->timed) step->started = now_ns();
    struct piece *piece = list_first(&dispatcher->spare_pieces);
    if (piece) list_remove(&piece->link);
    else if (!(piece = malloc(sizeof *piece))) {
        fail_step(step, (struct failure){ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, "malloc", NULL});
        advance_step(step);
        return NULL;
    }
    *piece = (struct piece){.step = step, .phase = step->phase, .lane = lane, .is_first = is_first};
    list_init(&piece->link);
    piece->box = box_of(step->phase, step->next_piece++);
    step->in_flight++;
    if (step->next_piece < step->piece_count) return piece;
    list_remove(&step->link);
    if (step->piece_count > 1 && !step->phase->next && dispatcher->spare_cores)
        dispatcher->loop_polls_until = now_ns() + LAST_PIECES;
    return piece;
}

void note_appended(struct piece *piece) {
    struct step *step = piece->step;
    if (!step->is_single) {
        advance_step(step);
        return;
    }
    if (step->failure.result || step->is_lost) return;
    step->lane = piece->lane;
    step->position = piece->lane->tail;
    if (piece->phase->kind != AIOZE_DO_SMALL_DOWNLOAD) stop_needing_watcher(step);
    for (struct link *at = step->successors.next; at != &step->successors; at = at->next) {
        struct edge *edge = (struct edge *)at;
        if (edge->needs_end) continue;
        edge->later->in_the_way--;
        consider(edge->later);
    }
}

void end_piece(struct piece *piece) {
    struct step *step = piece->step;
    struct aioze_dispatcher *dispatcher = dispatcher_of(step);
    if (is_staged(piece->phase)) {
        struct aioze_staging *staging = staging_of(piece->phase);
        staging->free[staging->free_count++] = piece->pinned;
    }
    dispatcher->host_pieces -= piece->phase->kind == AIOZE_DO_HOST_COPY;
    dispatcher->may_append = true;
    list_move(&dispatcher->spare_pieces, &piece->link);
    step->in_flight--;
    advance_step(step);
}
