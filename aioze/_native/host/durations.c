/* How long pieces took when they last ran. That decides which kernels may share a lane, how much a
 * list is given, and when the watcher looks: Level Zero has no descriptor to wait on. */
#include "state.h"

/* A kernel that takes less than this is tiny. */
#define TINY (100 * MICROSECOND)
#define ABOUT_TO_END (250 * MICROSECOND)
/* The watcher's pauses between two polls. The last is for a piece whose duration is steady. */
#define SHORTEST_PAUSE (20 * MICROSECOND)
#define USUAL_PAUSE (2 * MILLISECOND)
#define LONGEST_PAUSE (5 * MILLISECOND)
#define LONGEST_STEADY_PAUSE (50 * MILLISECOND)

/* A copy or a fill of up to these many bytes is tiny, or is always about to end. */
enum { TINY_COPY = 1 << 16, SHORT_COPY = 1 << 20 };

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t most(uint64_t a, uint64_t b) { return a > b ? a : b; }

static struct duration *entry_for(const struct piece *piece, uint64_t key) {
    return &piece->lane->route->device->durations[key * UINT64_C(0x9e3779b97f4a7c15) >> 56];
}

static const struct duration *known(const struct piece *piece, uint64_t key) {
    const struct duration *entry = entry_for(piece, key);
    return entry->key == key ? entry : NULL;
}

void predict(struct piece *piece) {
    const struct aioze_phase *phase = piece->phase;
    if (phase->kind == AIOZE_DO_LAUNCH) hash_launch(phase, &piece->alike, &piece->same);
    else if (phase->kind == AIOZE_DO_EXECUTE) piece->alike = piece->same = phase->dst;
    else piece->alike = piece->same = bytes_of(&piece->box) * 16 + phase->kind;
    const struct duration *entry = known(piece, piece->same);
    if (is_kernel(phase)) piece->is_tiny = entry && entry->is_tiny && !may_wait(phase);
    else piece->is_tiny = bytes_of(&piece->box) <= TINY_COPY;
    if (piece->is_tiny) piece->expected = TINY / 10;
    else piece->expected = entry && entry->at_least ? most(entry->at_least, TINY) : MILLISECOND;
}

/* Stores the bounds that one run has shown. A tiny piece stays tiny unless it was seen to be long,
 * since a late poll makes any piece look slow. */
static void note(struct duration *entry, uint64_t key, uint64_t at_least, uint64_t at_most) {
    if (entry->key != key) *entry = (struct duration){.key = key};
    uint64_t before = entry->at_least;
    entry->is_steady = at_least > before - before / 16 && at_least < before + before / 16;
    entry->is_tiny = at_most < TINY || (entry->is_tiny && at_least < 10 * TINY);
    entry->at_least = at_least;
}

/* A recorded duration errs towards short. Waking too early costs only a little, but waking too late
 * would make the piece look long again. */
void record_durations(const struct lane *lane, uint64_t count, uint64_t now) {
    uint64_t at_least = head_run_time(lane);
    for (uint64_t first = 0, last; first < count; first = last, at_least = 0) {
        /* Equal pieces in a row have shared the time since the first of them could start. */
        const struct piece *piece = piece_at(lane, lane->head + first);
        for (last = first + 1; last < count; last++)
            if (piece_at(lane, lane->head + last)->same != piece->same) break;
        uint64_t at_most = (now - most(lane->head_since, piece->appended_at)) / (last - first);
        if (at_least > at_most) at_least = at_most;
        if (piece->alike != piece->same)
            note(entry_for(piece, piece->alike), piece->alike, at_least, at_most);
        note(entry_for(piece, piece->same), piece->same, at_least, at_most);
    }
}

/* How long before its expected end a piece is looked at closely. */
static uint64_t lead_for(uint64_t duration) { return least(duration / 5, MILLISECOND); }

void start_head(struct lane *lane, uint64_t now) {
    const struct piece *piece = piece_at(lane, lane->head);
    const struct duration *same = known(piece, piece->same);
    const struct duration *entry = same ? same : known(piece, piece->alike);
    uint64_t duration = entry ? entry->at_least : 0;
    lane->head_since = lane->seen_running_at = lane->pauses_from = now;
    lane->due = duration > MILLISECOND ? now + duration - lead_for(duration) : 0;
    lane->steady_duration = same && same->is_steady ? duration : 0;
    bool is_short = duration && !lane->due && lane->route->device->dispatcher->spare_cores;
    lane->ends_by = is_short ? now + duration + duration / 4 + SHORTEST_PAUSE : 0;
}

bool is_about_to_end(const struct lane *lane, uint64_t now) {
    const struct piece *head = piece_at(lane, lane->head);
    if (!is_kernel(head->phase) && bytes_of(&head->box) <= SHORT_COPY) return true;
    return now < lane->ends_by && lane->ends_by < now + ABOUT_TO_END;
}

bool runs_short_piece(const struct aioze_dispatcher *dispatcher) {
    uint64_t now = now_ns();
    EACH_ROUTE(route, dispatcher)
        EACH_LANE(lane, route)
            if (lane->head != lane->sent && now < lane->ends_by) return true;
    return false;
}

/* Each look costs the watcher a wake-up, and each pause delays an end by half its length on
 * average. From 200 ms on, that delay is under one percent. */
static uint64_t pause_after(uint64_t waited) {
    if (waited / 16 < USUAL_PAUSE) return waited / 16;
    return least(most(waited / 128, USUAL_PAUSE), LONGEST_PAUSE);
}

/* Returns the pause that one busy lane allows. It never passes the moment that the head is due. */
static uint64_t pause_for(struct lane *lane, uint64_t now, uint64_t *window) {
    if (lane->due && lane->due <= now) {
        /* Waking the watcher, and then the loop, can take half a millisecond. So the end is polled
         * for, unless that delay is a trifle beside the piece. */
        uint64_t duration = lane->due - lane->head_since;
        if (duration < 64 * MILLISECOND) *window = 2 * lead_for(duration + duration / 4);
        lane->due = 0;
        lane->pauses_from = now;
    }
    uint64_t waited = now - least(now, lane->pauses_from);
    uint64_t steady = lane->steady_duration;
    if (!lane->due) return most(pause_after(waited), least(steady / 1024, USUAL_PAUSE));
    uint64_t pause = least(waited / 8, LONGEST_PAUSE);
    if (steady) pause = least(2 * waited, least(steady / 6, LONGEST_STEADY_PAUSE));
    return least(pause, lane->due - now);
}

uint64_t pause_for_lanes(struct aioze_dispatcher *dispatcher, uint64_t now, uint64_t *window) {
    uint64_t pause = LONGEST_STEADY_PAUSE;
    if (!list_is_empty(&dispatcher->watched))
        pause = pause_after(now - least(now, dispatcher->watched_since));
    if (!list_is_empty(&dispatcher->unasked)) pause = 0;
    if (dispatcher->awaits_fence && dispatcher->needing_watcher)
        pause = least(pause, pause_after(now - least(now, dispatcher->progress_at)));
    EACH_ROUTE(route, dispatcher)
        EACH_LANE(lane, route) {
            if (route->device->loss && !(is_empty(lane) && list_is_empty(&lane->packed))) pause = 0;
            if (lane->head != lane->sent) pause = least(pause, pause_for(lane, now, window));
            if (lane->sent != lane->tail)
                pause = least(pause, lane->send_at - least(now, lane->send_at));
        }
    return most(pause, SHORTEST_PAUSE);
}
