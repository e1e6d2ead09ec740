/* The dispatcher's state, and what its files call in each other. dispatcher.h has the overview.
 * Every function here is called with the mutex held. Those marked "unlocks" let go of it meanwhile,
 * and those marked "unlocked" are called without it. */
#pragma once
#include <stddef.h>

#include "api.h"

/* ---- Circular lists, whose items begin with their link ---- */

struct link {
    struct link *next, *previous;
};

static inline void list_init(struct link *list) { list->next = list->previous = list; }
static inline bool list_is_empty(const struct link *list) { return list->next == list; }
static inline void *list_first(const struct link *list) {
    return list_is_empty(list) ? NULL : list->next;
}

static inline void list_remove(struct link *item) {
    item->previous->next = item->next;
    item->next->previous = item->previous;
    list_init(item);
}

/* Takes the item out of whatever list it is in, and puts it at the end of this one. */
static inline void list_move(struct link *list, struct link *item) {
    list_remove(item);
    *item = (struct link){list, list->previous};
    list->previous = list->previous->next = item;
}

/* Moves all items of a list, which must have some, into an empty list. */
static inline void list_move_all(struct link *empty, struct link *list) {
    *empty = *list;
    empty->next->previous = empty->previous->next = empty;
    list_init(list);
}

/* ---- Steps and their pieces. Times are nanoseconds of now_ns(). ---- */

/* A driver call, or a call on a file, that has failed. A zero `result` means that none has. */
struct failure {
    ze_result_t result;
    const char *call;
    char *description; /* the driver's message, or null */
};

/* One step's wait for another. It lies in the later step, and is among the earlier's successors. */
struct edge {
    struct link link;
    struct step *earlier, *later; /* `earlier` is null once either step has ended */
    bool needs_end;               /* Being behind `earlier` on a list is not enough. */
};

struct step {
    struct link link; /* in a line for a lane, among the watched steps, or in the news */
    struct link successors;
    struct aioze_device *device;
    const struct aioze_phase *program; /* null for a step that only waits */
    const struct aioze_phase *phase;   /* the current phase, or null when none is left */
    uint64_t next_piece, piece_count;  /* of `phase` */
    uint32_t number;
    uint32_t in_flight;  /* its pieces that have begun and not ended */
    uint32_t unended;    /* its predecessors that have not ended */
    uint32_t in_the_way; /* those of them that it cannot get behind on a list */
    enum aioze_state state;
    bool is_single;     /* The step is one append, so it can follow and be followed on a list. */
    bool needs_watcher; /* The host has something left to do for it, other than to see it end. */
    bool is_lost, may_be_recalled;
    struct lane *lane; /* where a single step is, or where it is in line to follow */
    uint64_t position; /* the lane's `tail` just after a single step was appended; else zero */
    struct failure failure;
    int32_t timing_lane; /* This and the next four are for the step's aioze_report. */
    uint64_t started, ended, first_tick, last_tick;
    uint32_t edge_count;
    struct edge edges[]; /* The step's copy of its program follows these. */
};

/* The bytes that one piece moves. The offsets count from the phase's two addresses. */
struct box {
    uint64_t dst, src, width, height, depth;
};

/* One append or one host copy of a phase. A staged piece is both, one after the other. */
struct piece {
    struct link link; /* in a line of the workers or of a lane, or among the spare pieces */
    struct step *step;
    const struct aioze_phase *phase;
    struct lane *lane; /* null for a host copy */
    struct box box;
    uintptr_t pinned;                   /* its chunk of staging, or its part of the lane's strip */
    uint64_t strip_head, ring_position; /* how far the strip and the ring are free once it ends */
    uint64_t appended_at;
    ze_event_handle_t event;
    uint64_t alike, same; /* keys to the durations of earlier pieces: see hash_launch() */
    uint64_t expected;    /* how long the piece is likely to take */
    bool is_tiny;         /* It is known to be so short that unrelated work may queue behind it. */
    bool is_parked;       /* It is a copy or a fill that waits behind a kernel on its lane. */
    bool is_first;        /* of its step */
    struct failure failure;
    ze_kernel_timestamp_result_t ticks;
};

/* ---- Devices ---- */

enum { MOST_DEPTH = 256, SIZE_CLASSES = 5, TRANSFER_LINES = 2 * SIZE_CLASSES, PRIORITIES = 3 };
/* Each fill leaves a pattern behind in Intel's driver, until its list is synchronized. */
enum { MOST_PATTERNS = 128 };

struct lane {
    struct lane *next; /* of its route */
    struct aioze_route *route;
    struct aioze_ring *ring;
    int32_t number;
    uint32_t depth;        /* the most appends that the list may hold */
    bool batches;          /* The lane runs regular lists on a queue. */
    bool is_owned;         /* A thread is calling the list, without the mutex. */
    bool has_batch_room;   /* A batch is open, or one may be opened. */
    struct link followers; /* steps that may go behind the lane's last piece */
    struct link packed;    /* pieces of uploads whose chunks are filled */

    /* Pieces before `head` have ended, those before `sent` have reached the device, and those
     * before `tail` are appended. The poller reads those from `head` to `sent` unlocked. */
    uint64_t head, sent, tail;
    uint64_t ring_head, ring_tail; /* the same in events, of which a refused append takes two */
    uint64_t send_at;              /* when the open batch is due */

    /* Sums over the lane's pieces, which count_piece() keeps. */
    uint64_t queued_time, bus_bytes;
    uint32_t not_tiny, kernels, waiting_kernels, parked;
    uint32_t patterns; /* the fills since the list was last synchronized */

    /* The strip is used as a circle. Its head and tail count bytes since the lane was last empty. */
    uintptr_t strip;
    uint64_t strip_size, strip_head, strip_tail;

    /* What durations.c knows about the piece at the head. */
    uint64_t head_since;      /* when the piece became the head */
    uint64_t seen_running_at; /* when the piece was last seen running */
    uint64_t pauses_from;     /* The watcher's pauses grow with the time since this moment. */
    uint64_t due;             /* from when the piece may end; zero if that is unknown or past */
    uint64_t steady_duration; /* the piece's duration, if that has been the same twice */
    uint64_t ends_by;         /* when it should have ended, if it is short enough to poll for */
    struct piece *pieces[MOST_DEPTH];
};

struct aioze_route {
    struct aioze_route *next; /* of its device */
    struct aioze_device *device;
    bool computes, wants_lane, may_have_followers;
    ze_command_queue_priority_t priority;
    uint32_t lane_count, most_lanes;
    struct lane *lanes;
    struct link ready;      /* single steps that may take any lane */
    struct link first_only; /* single steps that must take the first lane */
    /* Steps that go piece by piece, in one line for each direction and class of size. The lines
     * take turns, so a small transfer passes a large one. */
    struct link transfers[TRANSFER_LINES];
    uint32_t turn;       /* the line whose turn came last */
    uint32_t used_lines; /* a bit for each line that may have a step */
};

struct aioze_staging {
    struct aioze_staging *next; /* of its device */
    uint32_t chunks, free_count;
    uintptr_t free[]; /* the addresses of the chunks that no piece has */
};

/* How long the latest piece with this key took. */
struct duration {
    uint64_t key, at_least;
    bool is_tiny, is_steady;
};

struct aioze_device {
    struct aioze_device *next;
    struct aioze_dispatcher *dispatcher;
    const struct aioze_api *api;
    ze_driver_handle_t driver;
    ze_device_handle_t handle;
    ze_context_handle_t context;
    struct aioze_route *routes;
    struct aioze_staging *stagings;
    bool timed, is_attached, has_urgent_route;
    bool kernels_are_owned;            /* by whoever appends a launch */
    bool kernels_are_borrowed;         /* by a thread of Python's */
    uint32_t borrowers;                /* that thread, and those that wait for their turn */
    uint32_t exclusive[PRIORITIES];    /* the exclusive steps that are ready or running */
    uint32_t beside_first[PRIORITIES]; /* the kernels on lanes other than a route's first */
    uint32_t parking_lanes;            /* the lanes that have a parked piece */
    uint64_t checked_at;               /* when the driver was last asked whether it is alive */
    struct step *arrival;              /* the step that aioze_run_ahead() accepted, until it ends */
    enum aioze_loss loss;
    struct failure failure;         /* the call that showed the loss */
    struct duration durations[256]; /* a hash table, in which a new key replaces an old one */
};

enum { MOST_WORKERS = 32 };

struct aioze_dispatcher {
    pthread_mutex_t mutex;
    pthread_cond_t for_watcher, for_workers;
    pthread_cond_t quiet; /* A role, a worker or a device's kernel handles have become free. */
    int wake_fd;
    int32_t *news_out;
    bool spare_cores, stopped, ending;

    /* The steps. */
    struct step **steps; /* by number */
    uint32_t step_room, unfinished;
    uint32_t uncollected;     /* the unfinished steps, and those in the news */
    uint32_t needing_watcher; /* the steps with `needs_watcher`, and the open batches */
    struct link news;
    struct link settling; /* steps that have ended, and whose successors have not been told */
    struct link spare_pieces;
    struct link watched, unasked; /* steps that watch an event, and those left in this round */
    bool has_device_news;
    struct aioze_device *devices;
    struct aioze_route host; /* the route of host copies, which has no lanes */
    uint32_t host_pieces;    /* the pieces of host copies that are in flight */

    /* The two roles. */
    bool has_poller, has_appender;
    bool may_append;      /* Something has changed since the appender last looked. */
    bool needs_tending;   /* Some lane has batches, or fill patterns to release. */
    bool expects_end;     /* The poller last saw a piece running whose end is moments away. */
    bool awaits_fence;    /* A lane has no room for a batch, and no event will tell when it has. */
    uint32_t pausing;     /* the threads that keep both roles free, to take a device away */
    struct step *queried; /* the watched step whose event the poller is asking about */
    uint64_t watched_since;

    /* The loop. */
    bool loop_sleeps;                 /* The loop has handed the polling over. */
    uint64_t loop_polls_until;        /* A step is about to end, so the loop may not sleep. */
    uint64_t polled_at, published_at; /* when the loop last did either */
    uint32_t run_length;              /* the count that is_left_to_watcher() keeps */

    /* The watcher. */
    uint64_t progress_at; /* the latest progress or publishing, or later to prolong a spin */
    uint64_t needed_at;   /* when a step last needed the watcher */
    pthread_t watcher;
    uint64_t watcher_wakes_at; /* zero while the watcher is awake */
    bool has_watcher;
    bool in_long_run;
    bool watcher_appends; /* In a long run, the watcher is awake and has taken over the appends. */

    bool wake_watcher, wake_worker, wake_loop; /* The next unlock() wakes these threads. */
    _Atomic uint32_t changes, jobs_posted;     /* what the watcher and the workers spin on */

    /* The workers. */
    struct link copies, slow_appends; /* the pieces that wait for a worker */
    uint32_t copies_waiting;
    uint32_t copying, copy_threads; /* how many workers are copying, and how many may */
    uint32_t busy_workers, spinning_workers, worker_count;
    pthread_t workers[MOST_WORKERS];
};

#define EACH_ROUTE(route, dispatcher)                                                              \
    for (struct aioze_device *device_ = (dispatcher)->devices; device_; device_ = device_->next)   \
        for (struct aioze_route *route = device_->routes; route; route = route->next)
#define EACH_LANE(lane, route) for (struct lane *lane = (route)->lanes; lane; lane = lane->next)

static inline bool is_empty(const struct lane *lane) { return lane->head == lane->tail; }
static inline struct piece *piece_at(const struct lane *lane, uint64_t position) {
    return lane->pieces[position % MOST_DEPTH];
}

/* How long the lane's head is known to have run. */
static inline uint64_t head_run_time(const struct lane *lane) {
    return lane->seen_running_at - lane->head_since;
}

static inline bool is_kernel(const struct aioze_phase *phase) {
    return phase->kind == AIOZE_DO_LAUNCH || phase->kind == AIOZE_DO_EXECUTE;
}

static inline bool may_wait(const struct aioze_phase *phase) {
    return phase->flags & AIOZE_MAY_WAIT;
}

static inline bool is_staged(const struct aioze_phase *phase) {
    return phase->kind == AIOZE_DO_UPLOAD || phase->kind == AIOZE_DO_DOWNLOAD;
}

static inline bool uses_strip(const struct aioze_phase *phase) {
    return phase->kind == AIOZE_DO_SMALL_UPLOAD || phase->kind == AIOZE_DO_SMALL_DOWNLOAD;
}

static inline bool has_file(const struct aioze_phase *phase) {
    return phase->flags & (AIOZE_READS_FILE | AIOZE_WRITES_FILE);
}

static inline struct aioze_staging *staging_of(const struct aioze_phase *phase) {
    return (struct aioze_staging *)(uintptr_t)phase->other;
}

static inline uint64_t bytes_of(const struct box *box) {
    return box->width * box->height * box->depth;
}

/* ---- phases.c: what a program says. None of it needs the mutex. ---- */

const struct aioze_phase *next_phase(const struct aioze_phase *phase);
const char *tail_of(const struct aioze_phase *phase);
uint64_t count_pieces(const struct aioze_phase *phase);
struct box box_of(const struct aioze_phase *phase, uint64_t index);
/* Unlocked. Makes the driver's calls for one piece. */
ze_result_t append_piece(struct aioze_ring *ring, const struct piece *piece);
/* In images.c. Of `dst` and `src`, it uses the one that is not the image's side. */
ze_result_t append_image_copy(struct aioze_ring *ring, const struct piece *piece, void *dst,
                              const void *src);
/* Unlocked. The host's part of a piece: packing, unpacking, or all of a host copy. */
void copy_on_host(const struct piece *piece);

/* ---- steps.c: who waits for whom ---- */

/* Unlocked. Returns null if memory is short. */
struct step *new_step(struct aioze_device *device, uint32_t number, const char *program,
                      size_t size, uint32_t edge_count);
/* Links a new step to its predecessors, and lines it up if it may start. False without memory. */
bool enter_step(struct step *step, const uint32_t *after);
/* Unlocked. */
void free_step(struct step *step);
/* A follower that has lost its place on a lane waits for its predecessors to end. */
void wait_for_end(struct step *step);
/* Whether the lane's last piece is that of one of the step's predecessors. */
bool follows_last(const struct step *step, const struct lane *lane);
/* Returns the step's next piece, or null if memory is short, and then the step has failed. */
struct piece *begin_piece(struct step *step, struct lane *lane);
/* Notes that a piece is on its lane, so that the next phase or a successor may follow it. */
void note_appended(struct piece *piece);
void end_piece(struct piece *piece);
void end_watch(struct step *step, struct failure failure);
/* The step begins no more pieces. It keeps the first failure, and frees a later one. */
void fail_step(struct step *step, struct failure failure);
/* Ends a step that has not started, as RETURNED. */
void return_step(struct step *step);
/* Makes a step that has started end as LOST, once its pieces in flight have ended. */
void lose_step(struct step *step);
/* Whether the step belongs to the device, or some phase of it uses the device. */
bool involves(const struct step *step, const struct aioze_device *device);

/* ---- placing.c: which piece goes next, and onto which lane ---- */

/* Puts a ready step in the line that its phase needs. `behind` is its predecessors' lane. */
void line_up(struct step *step, struct lane *behind);
/* Begins a piece that its lane has room for. Pieces that start on the host go to the workers. */
struct piece *choose_piece(struct aioze_dispatcher *dispatcher);

/* ---- lanes.c: appending and polling ---- */

/* Unlocks. Takes the appender's role if it is free, until nothing is left or the deadline has
 * passed. With `sends`, the batches that it adds to go to the device at once. */
bool append_pieces(struct aioze_dispatcher *dispatcher, uint64_t deadline, bool sends);
/* Makes every open batch due. */
void hasten_batches(struct aioze_dispatcher *dispatcher);
/* Unlocks. The caller owns the piece's lane, and gives it up here. */
void append_owned(struct piece *piece, bool sends);
/* Unlocks. Takes the poller's role if it is free, and looks once at everything that runs. */
bool poll_events(struct aioze_dispatcher *dispatcher);

/* ---- durations.c: how long pieces take, and when to look at them ---- */

/* Sets how long a piece is expected to take, and whether it is tiny. */
void predict(struct piece *piece);
/* Sets when to look for the end of the piece that has just become the lane's head. */
void start_head(struct lane *lane, uint64_t now);
/* Notes how long the first `count` pieces of the lane took, which have just been seen to end. */
void record_durations(const struct lane *lane, uint64_t count, uint64_t now);
/* Whether the lane's head, which is running, is likely to end within a few hundred microseconds. */
bool is_about_to_end(const struct lane *lane, uint64_t now);
/* Whether some lane's head is too short to be worth a sleep of the loop. */
bool runs_short_piece(const struct aioze_dispatcher *dispatcher);
/* Returns how long the watcher may sleep. If a step is about to end, `window` is how long to
 * poll for that end. */
uint64_t pause_for_lanes(struct aioze_dispatcher *dispatcher, uint64_t now, uint64_t *window);

/* ---- devices.c ---- */

/* Unlocked. Turns a result into a failure. Call this on the thread that got the result, since a
 * driver keeps its message for each thread. */
struct failure failure_of(const struct aioze_device *device, ze_result_t result, const char *call);
void fill_report(struct aioze_report *report, const struct failure *failure);
void lose_device(struct aioze_device *device, enum aioze_loss loss, struct failure failure);
void init_route(struct aioze_route *route);

/* ---- files.c ---- */

/* Unlocks. Reads or writes the piece's part of its file. If it cannot, the step has failed. */
void copy_with_file(struct piece *piece);
/* Unlocked. Closes what a step has opened, if it was cut short between two pieces. */
void close_leftover_file(const struct aioze_phase *phase);

/* ---- workers.c ---- */

bool start_worker(struct aioze_dispatcher *dispatcher);
void give_to_workers(struct link *line, struct piece *piece);
/* Unlocks. Makes one waiting copy that is short enough for the loop, if there is one. */
bool help_to_copy(struct aioze_dispatcher *dispatcher);

/* ---- dispatcher.c ---- */

void lock(struct aioze_dispatcher *dispatcher);
/* Also wakes the threads that have been asked for. */
void unlock(struct aioze_dispatcher *dispatcher);
/* Makes sure that the loop or the watcher carries on the caller's work, and then unlocks. */
void leave(struct aioze_dispatcher *dispatcher);
/* Does the same without unlocking. A watcher that is due to wake within `tolerance` sleeps on. */
void pass_on(struct aioze_dispatcher *dispatcher, uint64_t tolerance);
/* Whether both roles are free and, in a stopped dispatcher, no worker is at work. */
bool is_quiet(const struct aioze_dispatcher *dispatcher);
/* Unlocks. Blocks until is_quiet(). The dispatcher must be stopped or pausing. */
void wait_until_quiet(struct aioze_dispatcher *dispatcher);
void free_pieces(struct link *line);
/* Unlocks. Spins until the counter changes or the deadline passes. */
void spin(struct aioze_dispatcher *dispatcher, _Atomic uint32_t *counter, uint64_t deadline);
