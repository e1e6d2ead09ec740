/* The CPU driver: engines are threads, and kernels run on an OpenCL CPU runtime.
 * Whatever the specification leaves undefined, or Intel's driver punishes, is an error here. */
#pragma once
#include "../common/driver.h"
#include "controls.h"

/* One mutex guards all mutable state below. Nothing slow runs under it. */
extern pthread_mutex_t state;
/* Broadcast whenever a command ends or an event is signalled. */
extern pthread_cond_t progress;

/* ---- shapes.c ---- */

/* Set in the shapes that imitate a GPU, which add the checks that cost time or memory. */
extern bool imitating;

/* ---- memory.c ---- */

struct allocation {
    char *address; /* as the client knows it; unreadable for a discrete shape's device memory */
    char *backing;
    size_t size;
    uint64_t serial; /* tells it from a later allocation at the same address */
    enum memory_kind kind;
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t users, writers; /* unfinished commands */
    bool imported;           /* the pages are the client's */
    bool mapped;             /* the pages are a file's, and other processes may have them too */
    int descriptor;          /* of that file, if it was allocated for export; or else -1 */
    bool oversized;          /* over its device's limit, by the relaxed one */
    uint64_t resident;       /* a bit for each device, by its index */
    uint64_t prefetched;
    int32_t advice;
    bool variable;           /* a module's global */
    struct allocation *next; /* of that module */
};

extern uint64_t allocated_bytes, memory_limit;
extern size_t allocation_count;

struct allocation *find_allocation(const void *address);
/* Lets commands use a module's global, and adds it to that module's list. */
ze_result_t add_variable(struct allocation **list, const struct module *module, void *address,
                         size_t size);
ze_result_t remove_variables(struct allocation **list);
/* Between these two, kernels can follow pointers into a discrete shape's device memory. */
void expose_device_memory(void);
void hide_device_memory(void);

/* ---- loans.c ---- */

/* Stands for all ranges that other libraries have lent, at their own addresses. */
extern struct allocation lent_memory;

/* Whether one of them holds this range, which the context does not own. Needs `state` held. */
bool is_lent(ze_context_handle_t context, const char *address, size_t span);

/* ---- placement.c ---- */

extern bool peers_allowed;

/* Finds the context's allocation that holds the range, which the device must reach. Needs `state`
 * held. */
ze_result_t find_range(ze_context_handle_t context, ze_device_handle_t device, const char *address,
                       size_t span, struct allocation **out);

/* ---- contexts.c ---- */

struct _ze_context_handle_t {
    struct handle handle;
    ze_context_handle_t next;
    bool hung;
    char cause[512]; /* of the hang, if a command failed; written once, before `hung` is set */
};

extern ze_context_handle_t contexts;

/* What a hung context answers. */
ze_result_t refuse_as_lost(ze_context_handle_t context);

/* Needs `state` held. */
ze_result_t wait_until(bool (*ready)(void *), void *subject, ze_context_handle_t context,
                       uint64_t timeout);

/* ---- engines.c ---- */

struct engine {
    struct engine *next;
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t ordinal, index, twin; /* See open_lane(). */
    struct command *head, *tail, *running;
    uint32_t queued[3]; /* commands of each priority */
    atomic_uint nudges;
    bool stopping;
    bool stuck; /* a hang kept it from signalling the end of a command */
    pthread_t thread;
    pthread_cond_t wake;
    void *opencl_queue, *solo_queue;
};

/* A queue, or the part of an immediate list that acts as one. A barrier orders one lane. */
struct lane {
    struct engine *engine;
    ze_command_queue_priority_t priority;
    uint32_t pending;
};

struct _ze_command_list_handle_t {
    struct list list;
    struct lane lane;            /* of an immediate list */
    struct command *head, *tail; /* what a regular list has recorded */
    uint32_t pending, patterns;
};

struct _ze_fence_handle_t {
    struct handle handle;
    atomic_bool signalled;
    uint32_t pending;
};

struct _ze_event_handle_t {
    struct event event;
    atomic_bool signalled;
    atomic_bool stale; /* signalled with data that the host cannot see yet */
    atomic_bool failed;
    struct command *signaller;
    uint32_t waiters;
    bool stamped; /* `ticks` is of a command since the last reset */
    ze_kernel_timestamp_data_t ticks;
};

struct use {
    struct allocation *allocation;
    bool writes;
    const char *address; /* with `serial`, finds the allocation again if it still exists */
    uint64_t serial;
};

struct command {
    struct command *next;
    uint64_t id, rank;
    uint32_t kind;
    const char *call;    /* the function that appended it */
    uint64_t plans_seen; /* how many planned failures there had been at that call */
    bool held;
    ze_command_list_handle_t list;
    struct lane *lane;
    ze_fence_handle_t fence;
    ze_event_handle_t replay; /* the signal of the append that executes its list */
    bool borrows; /* its arrays belong to the recorded command that it is a copy of */
    ze_event_handle_t signal, *waits;
    struct use *uses;
    uint32_t wait_count, use_count;

    struct pitched dst, src; /* copies and fills, in backing memory */
    size_t width, height, depth;
    ze_memory_advice_t advice;
    bool checksummed;
    uint64_t checksum;

    ze_kernel_handle_t kernel;
    size_t group[3], size[3], offset[3];
    bool follows_pointers;
    struct argument *arguments;

    char *data; /* a fill's pattern, or a launch's argument values */
    size_t data_size;
};

extern struct engine *engines;
extern uint32_t held_kinds;
extern uint64_t shuffle_state, appended_count, executed_count;

/* Stops and frees the context's engines. */
void stop_engines(ze_context_handle_t context);
void command_free(struct command *command);

/* All of these need `state` held. */
ze_result_t open_lane(struct lane *lane, const struct place *place,
                      const ze_command_queue_desc_t *desc);
void enqueue(struct command *command);
void dequeue(struct command *command);
/* If the context hangs, drops the commands that name this list, lane or fence. */
void discard_if_hung(ze_context_handle_t context, const void *owner);
void nudge_engines(void);

/* ---- events.c ---- */

ze_result_t enter_event(ze_event_handle_t event, struct handle **entered);

/* Intel's driver changes an event without a lock: in a query, in a reset, and in the append that
 * signals it. This marks the event, which may be null, as this thread's until the function ends. */
#define EXCLUSIVE_EVENT_AS(name, event)                                                            \
    __attribute__((cleanup(leave_handle))) struct handle *name = NULL;                             \
    TRY(enter_event(event, &name))
#define EXCLUSIVE_EVENT(event) EXCLUSIVE_EVENT_AS(entered_event, event)

/* ---- commands.c: all of it needs `state` held ---- */

ze_result_t begin(struct command **out, ze_command_list_handle_t list, uint32_t kind,
                  uint32_t max_uses, ze_event_handle_t signal, uint32_t wait_count,
                  ze_event_handle_t *waits);
/* Notes that the command uses `span` bytes at `*address`, and points it at the backing memory. */
ze_result_t use_memory(struct command *command, char **address, size_t span, bool writes);
ze_result_t use_memory_of(ze_context_handle_t context, struct command *command, char **address,
                          size_t span, bool writes);
/* These take the command if they succeed. submit() gives it to the lane's engine; commit() does
 * the same on an immediate list, and records it on a regular one. */
ze_result_t submit(struct command **command, struct lane *lane);
ze_result_t commit(struct command **command);
ze_result_t submit_recorded(ze_command_list_handle_t list, struct lane *lane,
                            ze_fence_handle_t fence, ze_event_handle_t replay);
void forget_recorded(ze_command_list_handle_t list);

static inline void drop_command(struct command **command) {
    if (*command) command_free(*command);
}

/* Declares a command that is freed at the end of the block, unless it has been taken. */
#define COMMAND(name) __attribute__((cleanup(drop_command))) struct command *name = NULL

/* Opens an append to `list`: declares `command`. */
#define APPEND(kind, max_uses, signal, wait_count, waits)                                          \
    EXCLUSIVE(list);                                                                               \
    EXCLUSIVE_EVENT(signal);                                                                       \
    LOCKED(&state);                                                                                \
    COMMAND(command);                                                                              \
    TRY(begin(&command, list, kind, max_uses, signal, wait_count, waits));                         \
    command->call = __func__

/* ---- controls.c ---- */

extern _Atomic uint64_t plan_count;

/* Fails if a test has planned that for this execution of the command. Needs `state` held. */
ze_result_t inject_into_replay(struct command *recorded);

/* ---- timestamps.c: both need `state` held, and pass over an event that is null or untimed ---- */

void stamp_start(ze_event_handle_t event, ze_device_handle_t device);
void stamp_end(ze_event_handle_t event, ze_device_handle_t device);

/* ---- execute.c ---- */

uint64_t checksum(const char *bytes, size_t size);
ze_result_t execute(struct engine *engine, const struct command *command);

/* ---- spirv.c ---- */

struct spirv {
    uint32_t *words;
    size_t count;
};

/* Returns what is wrong with the module's structure, or null. The others need a sound module. */
const char *spirv_fault(const struct spirv *module);
ze_result_t spirv_list_kernels(const struct spirv *module, struct module *out);
bool spirv_has_kernel(const struct spirv *module, const char *name);
bool spirv_imports(const struct spirv *module, const char *name);
ze_result_t spirv_describe(const struct spirv *module, const char *name, struct kernel *out);
/* Zero if there is no such specialization constant. */
size_t spirv_constant_size(const struct spirv *module, uint32_t id);

/* ---- kernels.c ---- */

struct _ze_kernel_handle_t {
    struct kernel kernel;
    void *opencl;
    pthread_mutex_t launching;
    uint32_t users;
};

/* ---- launch.c ---- */

ze_result_t run_kernel(struct engine *engine, const struct command *command);
void release_opencl_queue(struct engine *engine);
