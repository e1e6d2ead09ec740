/* The threads that make large host copies, and the appends that may block. */
#include "state.h"

/* How long an idle worker looks for more before it sleeps. That spans the gap between the upload of a
 * request and its download, which would take twice as long if the workers had to be woken. */
#define SPIN (250 * MICROSECOND)

/* Threads beyond those for copies, so that an append which blocks holds up no copy. */
enum { APPEND_THREADS = 4 };
/* The bytes of the largest piece that a waiting loop copies itself. */
enum { MOST_FOR_THE_LOOP = 256 << 10 };

static bool may_copy(const struct aioze_dispatcher *dispatcher) {
    return dispatcher->copies_waiting && dispatcher->copying < dispatcher->copy_threads;
}

/* Wakes or starts one worker if those that are awake are too few. That worker wakes the next. */
static void find_worker(struct aioze_dispatcher *dispatcher) {
    uint32_t jobs = may_copy(dispatcher) ? dispatcher->copies_waiting : 0;
    jobs += !list_is_empty(&dispatcher->slow_appends);
    if (jobs <= dispatcher->spinning_workers) return;
    if (dispatcher->busy_workers + dispatcher->spinning_workers < dispatcher->worker_count)
        dispatcher->wake_worker = true;
    else if (!dispatcher->stopped &&
             dispatcher->worker_count < dispatcher->copy_threads + APPEND_THREADS)
        start_worker(dispatcher); /* If that fails, the job waits for one of the others. */
}

void give_to_workers(struct link *line, struct piece *piece) {
    struct aioze_dispatcher *dispatcher = piece->step->device->dispatcher;
    list_move(line, &piece->link);
    dispatcher->copies_waiting += line == &dispatcher->copies;
    dispatcher->jobs_posted++;
    find_worker(dispatcher);
}

static void take_copy(struct aioze_dispatcher *dispatcher, struct piece *piece) {
    list_remove(&piece->link);
    dispatcher->copies_waiting--;
}

/* Unlocks. Does the host's part of a piece. An upload then waits for its lane, and others end. */
static void make_copy(struct aioze_dispatcher *dispatcher, struct piece *piece) {
    const struct step *step = piece->step;
    if (has_file(piece->phase)) {
        copy_with_file(piece);
    } else if (!step->failure.result && !step->is_lost) {
        unlock(dispatcher);
        copy_on_host(piece);
        lock(dispatcher);
    }
    dispatcher->may_append = true;
    dispatcher->progress_at = now_ns();
    if (piece->phase->kind == AIOZE_DO_UPLOAD && !step->failure.result && !step->is_lost)
        list_move(&piece->lane->packed, &piece->link);
    else end_piece(piece);
}

bool help_to_copy(struct aioze_dispatcher *dispatcher) {
    struct piece *piece = list_first(&dispatcher->copies);
    /* While the loop copies, nobody polls. So it leaves the job to a worker that is awake. */
    if (dispatcher->copies_waiting <= dispatcher->spinning_workers) return false;
    if (dispatcher->stopped || bytes_of(&piece->box) > MOST_FOR_THE_LOOP ||
        piece->phase->flags & (AIOZE_SLOW_MEMORY | AIOZE_PLANNED))
        return false;
    take_copy(dispatcher, piece);
    make_copy(dispatcher, piece);
    return true;
}

/* Unlocks. Makes one slow append or one copy, and then any appends that this has made possible. */
static bool do_job(struct aioze_dispatcher *dispatcher) {
    struct piece *piece = list_first(&dispatcher->slow_appends);
    if (dispatcher->stopped || !(piece || may_copy(dispatcher))) return false;
    dispatcher->busy_workers++;
    if (piece) {
        list_remove(&piece->link);
        find_worker(dispatcher);
        append_owned(piece, true);
    } else {
        take_copy(dispatcher, piece = list_first(&dispatcher->copies));
        dispatcher->copying++;
        find_worker(dispatcher);
        make_copy(dispatcher, piece);
        dispatcher->copying--;
    }
    /* From here this worker counts as looking for work, so that no other is woken in its place. */
    dispatcher->busy_workers--;
    dispatcher->spinning_workers++;
    pthread_cond_broadcast(&dispatcher->quiet);
    append_pieces(dispatcher, now_ns() + SPIN, true);
    dispatcher->spinning_workers--;
    pass_on(dispatcher, 0);
    return true;
}

static void *work(void *argument) {
    struct aioze_dispatcher *dispatcher = argument;
    uint64_t spin_until = 0;
    lock(dispatcher);
    while (!dispatcher->ending) {
        if (do_job(dispatcher)) {
            spin_until = dispatcher->spare_cores ? now_ns() + SPIN : 0;
        } else if (now_ns() < spin_until) {
            dispatcher->spinning_workers++;
            spin(dispatcher, &dispatcher->jobs_posted, spin_until);
            dispatcher->spinning_workers--;
        } else if (dispatcher->wake_watcher || dispatcher->wake_worker || dispatcher->wake_loop) {
            unlock(dispatcher);
            lock(dispatcher);
        } else {
            pthread_cond_wait(&dispatcher->for_workers, &dispatcher->mutex);
        }
    }
    unlock(dispatcher);
    return NULL;
}

bool start_worker(struct aioze_dispatcher *dispatcher) {
    pthread_t *thread = &dispatcher->workers[dispatcher->worker_count];
    if (dispatcher->worker_count == MOST_WORKERS) return false;
    if (start_thread(thread, "aioze-worker", work, dispatcher)) return false;
    dispatcher->worker_count++;
    return true;
}
