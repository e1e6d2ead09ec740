/* The dispatcher runs the steps of all of one event loop's devices. Python plans a step and hears
 * of its end; everything in between happens here. cffi reads this file too.
 *
 * A STEP is one command's device work. It names the steps that it follows, and holds a program of
 * PHASES, which run one after another. A phase is cut into PIECES: one append or one host copy
 * each. A LANE is one command list, and a ROUTE is the lanes among which a phase may choose.
 *
 * The states of a step:
 *
 *     publish --> WAITING <--> READY --> STARTED --> SUCCEEDED
 *                    |           |          |------> FAILED  the driver or a file refused a call
 *                    v           v          '------> LOST    one of its devices is lost
 *                    RETURNED  it was withdrawn or recalled, or a predecessor did not succeed
 *
 * A step is WAITING while a predecessor is in its way, and READY while it is in line for a lane. A
 * step that does not succeed starts nothing: all that follows it is returned to Python, which
 * decides what becomes of it.
 *
 * The threads:
 *
 *     the loop      publishes, withdraws and collects. While it is here, it polls and appends.
 *     the watcher   polls and appends whenever there is work and the loop has stopped looking.
 *     the workers   make the large host copies, file reads and writes, and appends that may block.
 *
 * steps.c says when a step may start, placing.c which piece goes next and onto which lane, and
 * lanes.c makes the driver's calls. dispatcher.c has the loop's side and the watcher.
 *
 * One mutex guards all state, and nobody holds it during a driver call or a copy. Two roles may be
 * taken by any of those threads, one thread at a time: the POLLER queries events and commits small
 * downloads, and the APPENDER calls the lists. The loop only tries to take a role, and never waits
 * for one. A worker that makes an append owns that lane meanwhile. Whoever appends a launch owns
 * the device's kernel handles. No thread here takes the GIL. */
#pragma once

struct aioze_dispatcher;
struct aioze_device;
struct aioze_route;
struct aioze_staging;

/* ---- Programs ---- */

enum aioze_kind {
    AIOZE_DO_LAUNCH,         /* `dst` is the kernel. The tail is the grid, the layout, the values. */
    AIOZE_DO_EXECUTE,        /* `dst` is a closed regular list that begins and ends with a barrier. */
    AIOZE_DO_COPY,           /* Both sides are the device's own memory. */
    AIOZE_DO_PULL,           /* The source is memory of the aioze_device in `other`. */
    AIOZE_DO_FILL,           /* The tail is the pattern, and `other` is its size. */
    AIOZE_DO_PREFETCH,
    AIOZE_DO_ADVISE,         /* `other` is the advice. */
    AIOZE_DO_SMALL_UPLOAD,   /* These two pass through the lane's strip of pinned memory. */
    AIOZE_DO_SMALL_DOWNLOAD,
    AIOZE_DO_UPLOAD,         /* These two pass through chunks of the aioze_staging in `other`. The */
    AIOZE_DO_DOWNLOAD,       /* tiling's offsets on the host side count bytes of the packed array. */
    AIOZE_DO_HOST_COPY,      /* It has no route. */
    AIOZE_DO_WATCH           /* It has no route, and ends when the event in `dst` has fired, or
                              * when a semaphore has a value (see semaphores.h). */
};

enum aioze_flag {
    /* The shape of the phase. */
    AIOZE_TILED = 0x1,   /* An aioze_tiling comes before the tail. */
    AIOZE_PLANNED = 0x2, /* The tail is the plan for the host's side of the copy. */

    /* The host's side of a copy. */
    AIOZE_UNCACHED = 0x4,     /* A copy without a plan writes past the host's cache. */
    AIOZE_SLOW_MEMORY = 0x8,  /* The host's memory may block the thread that touches it. */
    AIOZE_READS_FILE = 0x10,  /* `src` is an offset in the aioze_file that is the tail. */
    AIOZE_WRITES_FILE = 0x20, /* So is `dst`. A phase with a file is its program's only one. */

    /* The device's side of a copy. */
    AIOZE_TO_IMAGE = 0x40,   /* `dst` is the address of an aioze_image_box. */
    AIOZE_FROM_IMAGE = 0x80, /* `src` is the address of an aioze_image_box. */

    /* Where and when the phase runs. */
    AIOZE_MAY_BLOCK = 0x100,     /* The append may block, so a worker makes it. */
    AIOZE_CROSSES_BUS = 0x200,   /* The phase takes turns with other transfers, piece by piece. */
    AIOZE_FITS_COMPUTE = 0x400,  /* It may follow its predecessor to another route's compute lane. */
    AIOZE_FITS_COPY = 0x800,     /* It may follow its predecessor to another route's copy lane. */
    AIOZE_FIRST_LANE = 0x1000,   /* It takes its route's first lane, so no two such run at once. */
    AIOZE_EXCLUSIVE = 0x2000,    /* No kernel of its priority runs beside it. It needs FIRST_LANE. */
    AIOZE_IN_LIST_ORDER = 0x4000, /* It may start once the phase before it is on the same list. */
    AIOZE_DETOUR = 0x8000,        /* It is staged, and has to go by a lane that kernels use. */

    /* Launches. */
    AIOZE_COOPERATIVE = 0x10000,
    AIOZE_OFFSET = 0x20000,    /* The global offset is `src`, `width` and `other`. */
    AIOZE_CLUSTERED = 0x40000, /* After the values come the call that appends, and the cluster. */
    AIOZE_MAY_WAIT = 0x80000   /* The kernel may wait for the host: nothing unrelated follows it. */
};

struct aioze_phase {
    uint32_t kind, flags;
    uint64_t next; /* the bytes from here to the next phase, a multiple of eight; zero in the last */
    struct aioze_route *route;
    uint64_t dst, src, width, other;
};

/* The first piece is a box of `width`, `height` and `depth`. The others repeat it until `extent` is
 * covered in the dimension `cut` (0, 1 or 2), and all of that repeats along the axes, in C order.
 * Each axis is three 64-bit words after this struct: its extent and its two strides. */
struct aioze_tiling {
    uint64_t height, depth, dst_pitch, src_pitch, dst_slice, src_slice;
    uint64_t cut, extent, axis_count;
};

/* The file of a phase. A path follows this struct, and is empty if Python gives an open descriptor.
 * Otherwise `descriptor` is -1, the first piece opens the path, and the last piece closes it. The
 * other fields start at zero. */
struct aioze_file {
    int32_t descriptor;
    uint32_t users; /* the workers that are reading or writing the file */
    uint64_t pieces_done;
};

/* When a call on its file fails, a step's result is this plus errno. Zero means the file's end. */
enum { AIOZE_FILE_FAULT = 65536 };

/* Appends a program of one piece to a ring that encodes. Returns the driver's result. */
uint32_t aioze_encode(struct aioze_ring *ring, const char *program);

/* ---- The dispatcher ---- */

enum { AIOZE_NEWS = 64 };
/* An item of news is twice a step's number, plus one if the step has a report to take. This other
 * item says that a device was lost or wants a lane, and comes before the steps that it affects. */
enum { AIOZE_DEVICE_NEWS = -1 };

/* `news` has room for AIOZE_NEWS items. With `spare_cores`, threads spin for a moment before they
 * sleep, and the watcher takes over the appends of a long run. Null if no thread can be started. */
struct aioze_dispatcher *aioze_dispatcher_new(int wake_fd, int32_t *news, uint32_t copy_threads,
                                              int spare_cores);
/* Starts nothing from now on. With `waits`, blocks until no thread is in a driver or a copy. */
void aioze_dispatcher_stop(struct aioze_dispatcher *dispatcher, int waits);
/* Stops the dispatcher, and ends its threads. Calls are harmless after that, until it is freed. */
void aioze_dispatcher_end(struct aioze_dispatcher *dispatcher);
void aioze_dispatcher_free(struct aioze_dispatcher *dispatcher);

/* Takes one step, and appends it at once if it may run.
 * Python chooses the `number`, and may use it again once it has the step's news and report. Each
 * item of `after` is twice a predecessor's number, plus one if that step must have ended, and not
 * merely be ahead on the same list. An empty program only waits. With `patience`, this goes on as
 * aioze_poll() does. Returns the number of items of news, or -1 if memory is short. */
int aioze_publish(struct aioze_device *device, uint32_t number, const char *program, size_t size,
                  const uint32_t *after, uint32_t count, uint32_t patience, int may_be_recalled);
/* Advances the steps until there is news, or nothing has happened for `patience` nanoseconds.
 * Returns the number of items of news. */
int aioze_poll(struct aioze_dispatcher *dispatcher, uint32_t patience);
/* Says whether this step is on a list with nothing ahead of it, and so is moments from its end. If
 * so, the step becomes the device's "arrival": an upload that `from_host` does not wait for. */
int aioze_run_ahead(struct aioze_device *device, uint32_t number);
/* Spins until the device's arrival has ended. Any thread may call this. */
void aioze_await_arrival(struct aioze_device *device);
/* Says whether work outside the lists can be queued behind this step. Then `event` is null if the
 * step has succeeded, and else fires at its end. The event is good only for the moment. */
int aioze_event_of(struct aioze_dispatcher *dispatcher, uint32_t number, ze_event_handle_t *event);
/* Leaves the polling to the watcher, which writes to the descriptor when there is news or a step is
 * about to end. Returns false if that is so already, and then the loop must go on polling. */
int aioze_hand_over(struct aioze_dispatcher *dispatcher);
/* Puts all of these steps in the state RETURNED unless one has started, and says whether it did. */
int aioze_withdraw(struct aioze_dispatcher *dispatcher, const uint32_t *numbers, uint32_t count);
/* From now on, every loop leaves its work to its watcher while this gate of gate.h is closed. */
void aioze_heed_gate(void *gate);
/* For aioze.testing, which must see held kernels in the driver. While the sum of all changes is
 * above zero, no dispatcher keeps kernels back from a list. */
void aioze_allow_deep_lists(int change);

enum aioze_state {
    AIOZE_WAITING,
    AIOZE_READY,
    AIOZE_STARTED,
    AIOZE_SUCCEEDED,
    AIOZE_FAILED,
    AIOZE_LOST,
    AIOZE_RETURNED
};

/* Why a device counts as lost. */
enum aioze_loss {
    AIOZE_NOT_LOST,
    AIOZE_LOST_BY_PYTHON, /* Python has lost or detached the device, so it knows why. */
    AIOZE_CALL_FAILED,    /* A call failed that no single step can answer for. */
    AIOZE_BATCH_REFUSED,  /* A queue refused a batch, whose steps others may count on. */
    AIOZE_UNRESPONSIVE    /* After a failed append, the list refused even a barrier. */
};

/* How a step ended, or why a device is lost. */
struct aioze_report {
    uint32_t state; /* an aioze_state for a step, and an aioze_loss for a device */
    uint32_t result;
    const char *call;
    char description[512];
    int32_t lane;            /* the lane whose events timed the step, or -1 */
    uint64_t started, ended; /* nanoseconds of CLOCK_MONOTONIC; zero if the step never started */
    uint64_t first_tick, last_tick;
};

void aioze_take_report(struct aioze_dispatcher *dispatcher, uint32_t number,
                       struct aioze_report *report);

/* ---- Devices. A device owns its routes, lanes and staging. Null means that memory is short. ---- */

struct aioze_device *aioze_device_new(struct aioze_dispatcher *dispatcher,
                                      const struct aioze_api *api, ze_driver_handle_t driver,
                                      ze_device_handle_t handle, ze_context_handle_t context,
                                      int timed);
/* A device may have steps only between these two calls. Detaching gives those steps up, and blocks
 * until no thread is at work for the device. */
void aioze_device_attach(struct aioze_device *device);
void aioze_device_detach(struct aioze_device *device);
void aioze_device_free(struct aioze_device *device);
/* Returns every step of the device that has not started, and that may be recalled. */
void aioze_device_recall(struct aioze_device *device);
void aioze_device_lose(struct aioze_device *device);
void aioze_device_report(struct aioze_device *device, struct aioze_report *report);
/* Between these two calls, the caller owns the device's kernel handles. Borrowing blocks. */
void aioze_borrow_kernels(struct aioze_device *device);
void aioze_return_kernels(struct aioze_device *device);

struct aioze_route *aioze_route_new(struct aioze_device *device, int computes,
                                    ze_command_queue_priority_t priority, uint32_t most_lanes);
/* The ring has four events more than `depth`. `number` stands for the lane in reports. */
int aioze_route_add_lane(struct aioze_route *route, struct aioze_ring *ring, uint32_t depth,
                         uintptr_t strip, uint32_t strip_size, int32_t number);
/* Whether a step waits for one more lane. Python then adds a lane, or stops the route's growth. */
int aioze_route_wants_lane(struct aioze_route *route);
void aioze_route_stop_growing(struct aioze_route *route);

/* No step may use a staging before aioze_staging_fill() has given it its memory. */
struct aioze_staging *aioze_staging_new(struct aioze_device *device, uint32_t chunks);
void aioze_staging_fill(struct aioze_staging *staging, uintptr_t address, size_t chunk_size);
