/* What the loop calls, and the watcher, which does the same work while the loop does not. */
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "../gate.h"
#include "state.h"

/* The longest that the loop works here in one call, give or take one piece. */
#define SLICE (300 * MICROSECOND)
/* The watcher naps for this long at a time, and leaves the work to a loop that polled meanwhile. */
#define NAP (200 * MICROSECOND)
/* Waking the watcher costs the loop more than a small command does. So the watcher goes on taking
 * naps for this long after it was last needed, before it sleeps until it is woken. */
#define NAPPING_TIME (2 * MILLISECOND)
/* How long after the latest progress the watcher spins, where cores are to spare. */
#define SPIN (200 * MICROSECOND)
#define SPIN_IN_LONG_RUN MILLISECOND

/* A driver takes as long over an append as all of Python does. So the watcher makes the appends
 * once the loop has published LONG_RUN steps with at least PILE steps uncollected. A pause between
 * two steps ends the run. */
enum { LONG_RUN = 128, PILE = 4 };
#define PAUSE_IN_RUN (5 * MILLISECOND)

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

/* The mutex is held for moments only, and sleeping for it would take far longer. */
void lock(struct aioze_dispatcher *dispatcher) {
    for (int tries = dispatcher->spare_cores ? 200 : 10; tries--;) {
        if (!pthread_mutex_trylock(&dispatcher->mutex)) return;
        for (int i = 0; i < 4; i++) relax();
    }
    pthread_mutex_lock(&dispatcher->mutex);
}

void unlock(struct aioze_dispatcher *dispatcher) {
    bool watcher = dispatcher->wake_watcher, worker = dispatcher->wake_worker;
    bool loop = dispatcher->wake_loop;
    dispatcher->wake_watcher = dispatcher->wake_worker = dispatcher->wake_loop = false;
    pthread_mutex_unlock(&dispatcher->mutex);
    if (loop) eventfd_write(dispatcher->wake_fd, 1);
    if (worker) pthread_cond_signal(&dispatcher->for_workers);
    if (watcher) pthread_cond_signal(&dispatcher->for_watcher);
}

void spin(struct aioze_dispatcher *dispatcher, _Atomic uint32_t *counter, uint64_t deadline) {
    uint32_t seen = *counter;
    unlock(dispatcher);
    while (*counter == seen && now_ns() < deadline) relax();
    lock(dispatcher);
}

static bool has_news(const struct aioze_dispatcher *dispatcher) {
    return dispatcher->has_device_news || !list_is_empty(&dispatcher->news);
}

static bool needs_watcher(const struct aioze_dispatcher *dispatcher) {
    return !dispatcher->stopped &&
           (dispatcher->needing_watcher || (dispatcher->loop_sleeps && dispatcher->unfinished));
}

/* Waking the loop can take half a millisecond, so it is woken ahead of an end that is near. */
static bool has_use_for_loop(const struct aioze_dispatcher *dispatcher) {
    return has_news(dispatcher) ||
           (dispatcher->loop_polls_until && now_ns() < dispatcher->loop_polls_until);
}

static void wake_loop_if_useful(struct aioze_dispatcher *dispatcher) {
    if (!dispatcher->loop_sleeps || !has_use_for_loop(dispatcher)) return;
    dispatcher->loop_sleeps = false;
    dispatcher->wake_loop = true;
}

void pass_on(struct aioze_dispatcher *dispatcher, uint64_t tolerance) {
    wake_loop_if_useful(dispatcher);
    if (dispatcher->stopped || !(needs_watcher(dispatcher) || dispatcher->in_long_run)) return;
    uint64_t now = now_ns();
    if (dispatcher->needing_watcher) dispatcher->needed_at = now;
    if (!dispatcher->loop_sleeps && now < dispatcher->polled_at + NAP && !dispatcher->in_long_run)
        tolerance = 2 * NAP;
    if (!dispatcher->watcher_wakes_at) {
        dispatcher->changes++;
    } else if (dispatcher->watcher_wakes_at > now + tolerance) {
        dispatcher->watcher_wakes_at = 0;
        dispatcher->wake_watcher = true;
    }
}

void leave(struct aioze_dispatcher *dispatcher) {
    pass_on(dispatcher, NAP / 4);
    unlock(dispatcher);
}

/* ---- The watcher ---- */

/* Unlocks. Puts the watcher to sleep, unless it must first wake another thread. */
static void sleep_until(struct aioze_dispatcher *dispatcher, uint64_t moment) {
    if (dispatcher->wake_loop || dispatcher->wake_worker) {
        unlock(dispatcher);
        lock(dispatcher);
        return;
    }
    struct timespec until = as_timespec(moment);
    dispatcher->watcher_wakes_at = moment;
    if (moment == UINT64_MAX) pthread_cond_wait(&dispatcher->for_watcher, &dispatcher->mutex);
    else pthread_cond_timedwait(&dispatcher->for_watcher, &dispatcher->mutex, &until);
    dispatcher->watcher_wakes_at = 0;
}

/* Unlocks. The watcher appends and polls once, and then spins or sleeps if nothing happened. */
static void watch_once(struct aioze_dispatcher *dispatcher) {
    uint64_t now = now_ns(), window = 0;
    dispatcher->watcher_appends = dispatcher->in_long_run;
    /* While the watcher has appends to make for a loop that polls, that loop makes the queries. */
    bool progress = append_pieces(dispatcher, now + SLICE / 4, true);
    if (!progress || now > dispatcher->polled_at + NAP) progress |= poll_events(dispatcher);
    now = now_ns();
    wake_loop_if_useful(dispatcher);
    if (progress) dispatcher->progress_at = now;
    bool is_free_to_append = !dispatcher->has_appender && !dispatcher->pausing;
    if (progress || (dispatcher->may_append && is_free_to_append)) return;
    uint64_t pause = pause_for_lanes(dispatcher, now, &window);
    /* An end is near. The watcher spins for it if it has work to do then, and else the loop polls. */
    if (window && dispatcher->needing_watcher) dispatcher->progress_at = now + window;
    else if (window) dispatcher->loop_polls_until = now + window;
    wake_loop_if_useful(dispatcher);
    if (dispatcher->may_append) pause = NAP / 10;
    uint64_t spin_for = 0;
    if (dispatcher->in_long_run) spin_for = SPIN_IN_LONG_RUN;
    else if (dispatcher->spare_cores && dispatcher->needing_watcher) spin_for = SPIN;
    if (spin_for && now < dispatcher->progress_at + spin_for) {
        spin(dispatcher, &dispatcher->changes, now + 4 * MICROSECOND);
    } else {
        dispatcher->watcher_appends = dispatcher->in_long_run = false;
        sleep_until(dispatcher, now + pause);
    }
}

static void *watch(void *argument) {
    struct aioze_dispatcher *dispatcher = argument;
    prctl(PR_SET_TIMERSLACK, 5 * MICROSECOND);
    lock(dispatcher);
    while (!dispatcher->ending) {
        uint64_t now = now_ns();
        bool loop_polls = !dispatcher->loop_sleeps && now < dispatcher->polled_at + NAP;
        if (dispatcher->stopped) sleep_until(dispatcher, UINT64_MAX);
        else if (dispatcher->in_long_run || (needs_watcher(dispatcher) && !loop_polls))
            watch_once(dispatcher);
        else if (needs_watcher(dispatcher) || now < dispatcher->needed_at + NAPPING_TIME)
            sleep_until(dispatcher, now + NAP);
        else sleep_until(dispatcher, UINT64_MAX);
    }
    unlock(dispatcher);
    return NULL;
}

/* ---- The loop ---- */

static struct gate *_Atomic driver_gate;

void aioze_heed_gate(void *gate) { driver_gate = gate; }

/* Says whether the loop may call the drivers. Pass `gate` to end_calls() afterwards in any case. */
static bool begin_calls(struct gate **gate) {
    if (!(*gate = driver_gate) || enter_gate(*gate)) return true;
    *gate = NULL;
    return false;
}

static void end_calls(struct gate *gate) {
    if (gate) leave_gate(gate);
}

/* Moves news out to Python, and unlocks. A step with a report stays until that is taken. */
static int collect_and_leave(struct aioze_dispatcher *dispatcher) {
    struct step *unused[AIOZE_NEWS];
    int count = 0, unused_count = 0;
    if (dispatcher->has_device_news) dispatcher->news_out[count++] = AIOZE_DEVICE_NEWS;
    dispatcher->has_device_news = false;
    for (struct step *step; count < AIOZE_NEWS && (step = list_first(&dispatcher->news));) {
        if (step == dispatcher->queried) break;
        bool has_report = step->state != AIOZE_SUCCEEDED || step->started;
        list_remove(&step->link);
        dispatcher->uncollected--;
        dispatcher->news_out[count++] = (int32_t)(2 * step->number + has_report);
        if (has_report) continue;
        dispatcher->steps[step->number] = NULL;
        unused[unused_count++] = step;
    }
    if (count) dispatcher->loop_polls_until = 0;
    leave(dispatcher);
    while (unused_count) free_step(unused[--unused_count]);
    return count;
}

/* Unlocks. The loop polls and appends once. With `patience` it goes on until there is news, or
 * until nothing has happened for that long. */
static void advance(struct aioze_dispatcher *dispatcher, uint64_t patience) {
    uint64_t now = now_ns(), deadline = now + SLICE, gives_up_at = now + patience;
    dispatcher->loop_sleeps = false;
    dispatcher->polled_at = now;
    hasten_batches(dispatcher);
    for (;;) {
        bool progress = poll_events(dispatcher);
        bool has_work = dispatcher->may_append || dispatcher->needs_tending;
        if (has_work && (patience || !dispatcher->watcher_appends))
            progress |= append_pieces(dispatcher, deadline, true);
        if (patience && !progress && !has_news(dispatcher)) progress = help_to_copy(dispatcher);
        dispatcher->polled_at = now = now_ns();
        if (progress) dispatcher->progress_at = now;
        if (progress || dispatcher->copying || dispatcher->expects_end) gives_up_at = now + patience;
        if (!patience || has_news(dispatcher) || now >= gives_up_at || now >= deadline) return;
        /* While other threads are at work, they need the mutex more than this one does. */
        if (!progress && (dispatcher->busy_workers || !is_quiet(dispatcher))) {
            spin(dispatcher, &dispatcher->jobs_posted, now + MICROSECOND / 2);
        } else if (!progress && dispatcher->needing_watcher) {
            unlock(dispatcher);
            lock(dispatcher);
        }
    }
}

int aioze_poll(struct aioze_dispatcher *dispatcher, uint32_t patience) {
    struct gate *gate;
    lock(dispatcher);
    if (begin_calls(&gate)) advance(dispatcher, patience);
    end_calls(gate);
    return collect_and_leave(dispatcher);
}

/* Counts one more step of a run, and says whether the watcher is to append it. */
static bool is_left_to_watcher(struct aioze_dispatcher *dispatcher, uint64_t now) {
    bool piles_up = dispatcher->uncollected >= PILE;
    if (now > dispatcher->published_at + PAUSE_IN_RUN) dispatcher->run_length = 0;
    dispatcher->published_at = dispatcher->progress_at = now;
    if (piles_up && dispatcher->run_length < LONG_RUN + 4 * PILE) dispatcher->run_length++;
    if (!piles_up && dispatcher->run_length) dispatcher->run_length--;
    dispatcher->in_long_run = dispatcher->spare_cores && dispatcher->run_length >= LONG_RUN;
    dispatcher->watcher_appends &= dispatcher->in_long_run;
    return dispatcher->watcher_appends && piles_up;
}

int aioze_publish(struct aioze_device *device, uint32_t number, const char *program, size_t size,
                  const uint32_t *after, uint32_t count, uint32_t patience, int may_be_recalled) {
    struct aioze_dispatcher *dispatcher = device->dispatcher;
    struct step *step = new_step(device, number, program, size, count);
    if (!step) return -1;
    step->may_be_recalled = may_be_recalled;
    uint64_t now = now_ns();
    lock(dispatcher);
    if (!enter_step(step, after)) {
        unlock(dispatcher);
        free_step(step);
        return -1;
    }
    dispatcher->loop_sleeps = false;
    bool appends = !is_left_to_watcher(dispatcher, now) && dispatcher->may_append;
    struct gate *gate = NULL;
    if ((appends || patience) && begin_calls(&gate)) {
        if (appends) append_pieces(dispatcher, now + SLICE, false);
        if (patience) advance(dispatcher, patience);
    }
    end_calls(gate);
    if (patience) return collect_and_leave(dispatcher);
    pass_on(dispatcher, dispatcher->in_long_run ? 0 : 2 * NAP);
    unlock(dispatcher);
    return 0;
}

int aioze_run_ahead(struct aioze_device *device, uint32_t number) {
    lock(device->dispatcher);
    struct step *step = device->dispatcher->steps[number];
    bool is_next = step && step->state == AIOZE_STARTED && step->position &&
                   step->position == step->lane->head + 1 && step->position == step->lane->sent &&
                   !device->arrival;
    if (is_next) device->arrival = step;
    unlock(device->dispatcher);
    return is_next;
}

void aioze_await_arrival(struct aioze_device *device) {
    struct aioze_dispatcher *dispatcher = device->dispatcher;
    lock(dispatcher);
    while (device->arrival && !dispatcher->stopped)
        if (!poll_events(dispatcher)) spin(dispatcher, &dispatcher->changes, now_ns() + MICROSECOND);
    leave(dispatcher);
}

int aioze_event_of(struct aioze_dispatcher *dispatcher, uint32_t number, ze_event_handle_t *event) {
    lock(dispatcher);
    const struct step *step = dispatcher->steps[number];
    bool has_succeeded = !step || step->state == AIOZE_SUCCEEDED;
    bool is_sent = step && step->state == AIOZE_STARTED && step->position &&
                   step->position <= step->lane->sent &&
                   step->lane->route->device == step->device && /* or its driver may differ */
                   step->program->kind != AIOZE_DO_SMALL_DOWNLOAD;
    *event = is_sent ? piece_at(step->lane, step->position - 1)->event : NULL;
    unlock(dispatcher);
    return has_succeeded || is_sent;
}

int aioze_hand_over(struct aioze_dispatcher *dispatcher) {
    lock(dispatcher);
    /* With a pile of work, the device stays busy however late the loop hears of an end. */
    bool polls_on = dispatcher->uncollected < PILE && runs_short_piece(dispatcher);
    bool sleeps = dispatcher->loop_sleeps = !polls_on && !has_use_for_loop(dispatcher);
    leave(dispatcher);
    return sleeps;
}

static bool is_queried(const struct aioze_dispatcher *dispatcher, const uint32_t *numbers,
                       uint32_t count) {
    for (uint32_t i = 0; dispatcher->queried && i < count; i++)
        if (dispatcher->queried->number == numbers[i]) return true;
    return false;
}

int aioze_withdraw(struct aioze_dispatcher *dispatcher, const uint32_t *numbers, uint32_t count) {
    lock(dispatcher);
    /* The caller may destroy a watched event or semaphore as soon as this returns. */
    while (is_queried(dispatcher, numbers, count)) {
        unlock(dispatcher);
        sched_yield();
        lock(dispatcher);
    }
    bool may_withdraw = true;
    for (uint32_t i = 0; i < count; i++) {
        const struct step *step =
            numbers[i] < dispatcher->step_room ? dispatcher->steps[numbers[i]] : NULL;
        may_withdraw &= step && (step->state <= AIOZE_READY || step->state == AIOZE_RETURNED);
    }
    for (uint32_t i = 0; may_withdraw && i < count; i++)
        if (dispatcher->steps[numbers[i]]->state <= AIOZE_READY)
            return_step(dispatcher->steps[numbers[i]]);
    leave(dispatcher);
    return may_withdraw;
}

void aioze_take_report(struct aioze_dispatcher *dispatcher, uint32_t number,
                       struct aioze_report *report) {
    lock(dispatcher);
    struct step *step = dispatcher->steps[number];
    dispatcher->steps[number] = NULL;
    unlock(dispatcher);
    report->state = step->state;
    report->lane = step->timing_lane;
    report->started = step->started;
    report->ended = step->ended;
    report->first_tick = step->first_tick;
    report->last_tick = step->last_tick;
    if (step->state == AIOZE_FAILED) fill_report(report, &step->failure);
    free_step(step);
}

/* ---- Starting and stopping ---- */

bool is_quiet(const struct aioze_dispatcher *dispatcher) {
    return !dispatcher->has_poller && !dispatcher->has_appender &&
           !(dispatcher->stopped && dispatcher->busy_workers);
}

void wait_until_quiet(struct aioze_dispatcher *dispatcher) {
    while (!is_quiet(dispatcher)) pthread_cond_wait(&dispatcher->quiet, &dispatcher->mutex);
}

void aioze_dispatcher_stop(struct aioze_dispatcher *dispatcher, int waits) {
    lock(dispatcher);
    dispatcher->stopped = true;
    pthread_cond_broadcast(&dispatcher->quiet);
    if (waits) wait_until_quiet(dispatcher);
    unlock(dispatcher);
}

void free_pieces(struct link *line) {
    for (struct link *at = line->next, *next; at != line; at = next) {
        next = at->next;
        free(at);
    }
    list_init(line);
}

void aioze_dispatcher_end(struct aioze_dispatcher *dispatcher) {
    lock(dispatcher);
    dispatcher->stopped = dispatcher->ending = true;
    unlock(dispatcher);
    pthread_cond_broadcast(&dispatcher->for_watcher);
    pthread_cond_broadcast(&dispatcher->for_workers);
    if (dispatcher->has_watcher) pthread_join(dispatcher->watcher, NULL);
    for (uint32_t i = 0; i < dispatcher->worker_count; i++)
        pthread_join(dispatcher->workers[i], NULL);
}

void aioze_dispatcher_free(struct aioze_dispatcher *dispatcher) {
    for (uint32_t number = 0; number < dispatcher->step_room; number++)
        free_step(dispatcher->steps[number]);
    free(dispatcher->steps);
    free_pieces(&dispatcher->spare_pieces);
    free_pieces(&dispatcher->copies);
    free_pieces(&dispatcher->slow_appends);
    free(dispatcher);
}

struct aioze_dispatcher *aioze_dispatcher_new(int wake_fd, int32_t *news, uint32_t copy_threads,
                                              int spare_cores) {
    struct aioze_dispatcher *dispatcher = malloc(sizeof *dispatcher);
    if (!dispatcher) return NULL;
    *dispatcher = (struct aioze_dispatcher){.wake_fd = wake_fd, .news_out = news,
                                            .copy_threads = copy_threads, .spare_cores = spare_cores};
    pthread_mutex_init(&dispatcher->mutex, NULL);
    init_condition(&dispatcher->for_watcher);
    init_condition(&dispatcher->for_workers);
    init_condition(&dispatcher->quiet);
    struct link *lists[] = {&dispatcher->news,     &dispatcher->watched,      &dispatcher->unasked,
                            &dispatcher->settling, &dispatcher->spare_pieces, &dispatcher->copies,
                            &dispatcher->slow_appends};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) list_init(lists[i]);
    init_route(&dispatcher->host);
    /* With one worker from the start, no copy can ever be left without a thread. */
    lock(dispatcher);
    dispatcher->has_watcher = !start_thread(&dispatcher->watcher, "aioze-watcher", watch, dispatcher);
    bool started = dispatcher->has_watcher && start_worker(dispatcher);
    unlock(dispatcher);
    if (started) return dispatcher;
    aioze_dispatcher_end(dispatcher);
    aioze_dispatcher_free(dispatcher);
    return NULL;
}
