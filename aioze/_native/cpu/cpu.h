/* The CPU driver: engines are threads, and kernels run on an OpenCL CPU runtime.
 * Whatever the specification leaves undefined, or Intel's driver punishes, is an error here. */
#pragma once
#include "../common/driver.h"
#include "controls.h"

/* One mutex guards all mutable state that this file declares. Nothing slow runs under it. */
extern pthread_mutex_t driver_mutex;
/* Broadcast whenever a command ends or an event is signalled. */
extern pthread_cond_t progress;

/* ---- shapes.c ---- */

/* Set in every shape but "host". Those add the checks that cost time or memory. */
extern bool imitates_gpu;
/* Set by AIOZE_CPU_LENIENT=1, for other clients than aioze. It permits what the specification
 * allows and aioze must avoid, such as appends that wait. Otherwise those things are errors. */
extern bool lenient;

/* Returns the imitated chip's architecture and release: its IP version without the revision. */
static inline uint32_t release_of(ze_device_handle_t device) { return device->ip_version >> 14; }
enum { XE_HPG = 12 << 8 | 55, XE_HPC = 12 << 8 | 60 }; /* the first release of each family */

/* ---- memory.c ---- */

/* An allocation, or a module's global. It cannot be freed while it has users. */
struct allocation {
    char *address; /* as the client knows it; unreadable for a discrete shape's device memory */
    char *backing; /* where the engines read and write it */
    size_t size;
    uint64_t sequence; /* tells it from a later allocation at the same address */
    enum memory_kind kind;
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t users, writers; /* the unfinished commands that use it, and those that write it */
    bool imported;           /* the pages are the client's */
    bool is_file_backed;     /* the pages are a file's, and other processes may have them too */
    int descriptor;          /* of that file, if it was allocated for export; or else -1 */
    bool oversized;          /* over maxMemAllocSize, which the relaxed limits allow */
    uint64_t resident;       /* a bit for each device where it was made resident, by index */
    uint64_t prefetched;     /* bytes, over all prefetches that have run */
    int32_t advice;          /* the last that has run, or -1 */
    bool is_variable;        /* it is a module's global */
    struct allocation *next; /* the next global of that module */
};

extern uint64_t allocated_bytes, memory_limit;
extern size_t allocation_count;

/* Returns the allocation around the address, or null. Needs `driver_mutex` held. */
struct allocation *find_allocation(const void *address);
/* Lets commands use a module's global, and adds it to that module's list. */
ze_result_t add_variable(struct allocation **list, const struct module *module, void *address,
                         size_t size);
ze_result_t remove_variables(struct allocation **list);
/* Between these two, kernels can follow pointers into a discrete shape's device memory. */
void expose_device_memory(void);
void hide_device_memory(void);

/* ---- loans.c ---- */

/* The one allocation that commands name for any range which another library has lent. */
extern struct allocation lent_memory;

/* Whether a loan holds the whole range, and the context has not allocated that memory itself. Needs
 * `driver_mutex` held. */
bool is_lent(ze_context_handle_t context, const char *address, size_t span);

/* ---- placement.c ---- */

extern bool peers_allowed;

/* Finds the context's allocation that holds the range, which the device must reach. Needs
 * `driver_mutex` held. */
ze_result_t find_range(ze_context_handle_t context, ze_device_handle_t device, const char *address,
                       size_t span, struct allocation **out);

/* ---- contexts.c ---- */

/* A context. Once it hangs, none of its commands starts or signals again. */
struct _ze_context_handle_t {
    struct handle handle;
    ze_context_handle_t next; /* in `contexts` */
    bool hung;
    char cause[512]; /* of the hang, if a command failed; written once, before `hung` is set */
};

extern ze_context_handle_t contexts;

/* Returns "device lost", with the cause of the context's hang. */
ze_result_t refuse_as_lost(ze_context_handle_t context);

/* Waits until `ready(subject)`. Returns "not ready" after `timeout` nanoseconds, or "device lost"
 * if the context hangs. Needs `driver_mutex` held, and releases it while it waits. */
ze_result_t wait_until(bool (*ready)(void *), void *subject, ze_context_handle_t context,
                       uint64_t timeout);

/* ---- engines.c ---- */

/* A thread that runs the commands of its lanes, one at a time. A command stays in the engine's list
 * until it has ended. */
struct engine {
    struct engine *next; /* in `engines` */
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t ordinal, index;
    uint32_t twin; /* tells apart engines of one ordinal and index; see open_lane() */
    struct command *head, *tail, *running;
    uint32_t queued[3];     /* how many commands of each priority it has */
    atomic_uint wake_count; /* an idle engine spins on this before it sleeps on `wakeup` */
    bool stopping;
    bool is_stuck; /* a hang kept it from signalling the end of a command */
    pthread_t thread;
    pthread_cond_t wakeup;
    void *opencl_queue, *inline_queue; /* see queue_for() in launch.c */
};

/* What feeds an engine: a queue, or an immediate list. A barrier orders only its own lane. */
struct lane {
    struct engine *engine;
    ze_command_queue_priority_t priority;
    uint32_t pending; /* its unfinished commands */
};

struct _ze_command_list_handle_t {
    struct list list;
    struct lane lane;             /* of an immediate list */
    struct command *head, *tail;  /* what a regular list has recorded */
    uint32_t pending;             /* its unfinished commands */
    uint32_t unreleased_patterns; /* of fills; Intel's driver keeps each until a synchronization */
    bool is_synchronous;          /* an append returns only when its command has ended */
};

struct _ze_fence_handle_t {
    struct handle handle;
    atomic_bool signalled;
    uint32_t pending; /* the unfinished commands of its execution */
};

struct _ze_event_handle_t {
    struct event event;
    atomic_bool signalled;
    atomic_bool is_stale;      /* its command wrote host memory, but it has no host scope */
    atomic_bool failed;        /* its command failed, so it will never be signalled */
    struct command *signaller; /* the unfinished command that signals it */
    uint32_t waiters;          /* the unfinished commands that wait for it */
    bool has_ticks;            /* a command has started since the last reset, and set `ticks` */
    ze_kernel_timestamp_data_t ticks;
};

/* One command's use of one allocation. */
struct use {
    struct allocation *allocation;
    bool writes;
    const char *address; /* with `sequence`, finds the allocation again if it still exists */
    uint64_t sequence;
};

/* An appended command. A regular list keeps it, and gives the engine a copy at each execution. */
struct command {
    struct command *next;   /* in its engine, or in its regular list */
    uint64_t id;            /* see aioze_cpu_command */
    uint64_t rank;          /* random; in a shuffle, the lowest that may start goes first */
    uint32_t kind;          /* AIOZE_COPY, or another of controls.h */
    const char *call;       /* the function that appended it */
    uint64_t faults_before; /* `fault_count` at that call */
    bool held;              /* by aiozeCpuHold */
    ze_command_list_handle_t list;
    struct lane *lane;
    ze_fence_handle_t fence;
    ze_event_handle_t replay_signal; /* the signal of the append that executes its list */
    bool borrows_arrays; /* its arrays belong to the recorded command that it is a copy of */
    ze_event_handle_t signal, *waits;
    struct use *uses; /* a copy has two: the destination, and then the source */
    uint32_t wait_count, use_count;

    struct pitched dst, src; /* copies and fills, in backing memory */
    size_t width, height, depth; /* bytes in a row, rows in a slice, and slices */
    ze_memory_advice_t advice;
    bool has_checksum;
    uint64_t checksum; /* of a copy's source, when the copy reached its engine */

    ze_kernel_handle_t kernel;
    size_t group[3], size[3], offset[3]; /* in work-items */
    bool follows_pointers; /* the kernel may reach device memory that is not an argument */
    struct argument *arguments;

    char *data; /* a fill's pattern, or a launch's argument values */
    size_t data_size;
};

extern struct engine *engines;
extern uint32_t held_kinds;    /* see aiozeCpuHold */
extern uint64_t shuffle_state; /* of the random numbers; zero while there is no shuffle */
extern uint64_t appended_count, executed_count;

/* Stops and frees the context's engines. */
void stop_engines(ze_context_handle_t context);
void command_free(struct command *command);

/* The rest of this section needs `driver_mutex` held. */
ze_result_t open_lane(struct lane *lane, const struct place *place,
                      const ze_command_queue_desc_t *desc);
/* Gives the command to its lane's engine, and counts it as a user of all that it names. */
void enqueue(struct command *command);
/* Undoes enqueue(), and frees the command. */
void dequeue(struct command *command);
/* If the context hangs, drops the commands that name this list, lane or fence. */
void discard_if_hung(ze_context_handle_t context, const void *owner);
void wake_engines(void);

/* ---- events.c ---- */

ze_result_t enter_event(ze_event_handle_t event, struct handle **entered);

/* Intel's driver changes an event without a lock: in a query, in a reset, and in the append that
 * signals it. This marks the event, which may be null, as this thread's until the function ends. */
#define EXCLUSIVE_EVENT_AS(name, event)                                                            \
    __attribute__((cleanup(leave_handle))) struct handle *name = NULL;                             \
    TRY(enter_event(event, &name))
#define EXCLUSIVE_EVENT(event) EXCLUSIVE_EVENT_AS(entered_event, event)

/* ---- commands.c: all of it needs `driver_mutex` held ---- */

/* Checks an append's list and events, and allocates its command. Even after a failure `out` may
 * hold the command, which COMMAND() then frees. */
ze_result_t new_command(struct command **out, ze_command_list_handle_t list, uint32_t kind,
                        uint32_t max_uses, ze_event_handle_t signal, uint32_t wait_count,
                        ze_event_handle_t *waits);
/* Notes that the command uses `span` bytes at `*address`, and points it at the backing memory. */
ze_result_t use_memory(struct command *command, char **address, size_t span, bool writes);
/* As use_memory(), for memory of another context than the list's. */
ze_result_t use_memory_of(ze_context_handle_t context, struct command *command, char **address,
                          size_t span, bool writes);
/* submit() gives the command to the lane's engine. commit() does the same on an immediate list, and
 * records the command on a regular one. On success they take the command over, and set the caller's
 * pointer to null. */
ze_result_t submit(struct command **command, struct lane *lane);
ze_result_t commit(struct command **command);
/* Submits a copy of each command that a regular list has recorded. */
ze_result_t submit_recorded(ze_command_list_handle_t list, struct lane *lane,
                            ze_fence_handle_t fence, ze_event_handle_t replay_signal);
/* Frees the commands that a regular list has recorded. */
void forget_recorded(ze_command_list_handle_t list);

static inline void drop_command(struct command **command) {
    if (*command) command_free(*command);
}

/* Declares a command that is freed at the end of the block, unless it has been taken. */
#define COMMAND(name) __attribute__((cleanup(drop_command))) struct command *name = NULL

/* Opens an append to `list`: takes the mutex, and declares `command`. */
#define APPEND(kind, max_uses, signal, wait_count, waits)                                          \
    EXCLUSIVE(list);                                                                               \
    EXCLUSIVE_EVENT(signal);                                                                       \
    LOCKED(&driver_mutex);                                                                         \
    COMMAND(command);                                                                              \
    TRY(new_command(&command, list, kind, max_uses, signal, wait_count, waits));                   \
    command->call = __func__

/* ---- lists.c: both need `driver_mutex` held ---- */

ze_result_t wait_if_synchronous(ze_command_list_handle_t list);
/* Ends what APPEND() has opened: commits the command, and waits for it on a synchronous list. */
ze_result_t end_append(struct command **command);

/* ---- controls.c ---- */

extern _Atomic uint64_t fault_count; /* how many faults aiozeCpuFail has ever planned */

/* Fails if a test has planned a fault for this execution of a recorded command. Needs
 * `driver_mutex` held. */
ze_result_t inject_into_replay(struct command *recorded);

/* ---- timestamps.c ---- */

/* Both need `driver_mutex` held, and do nothing with an event that is null or untimed. */
void stamp_start(ze_event_handle_t event, ze_device_handle_t device);
void stamp_end(ze_event_handle_t event, ze_device_handle_t device);

/* ---- execute.c ---- */

uint64_t checksum(const char *bytes, size_t size);
ze_result_t execute(struct engine *engine, const struct command *command);

/* ---- spirv.c ---- */

/* A SPIR-V module, as `count` words. */
struct spirv {
    uint32_t *words;
    size_t count;
};

/* Returns what is wrong with the module's structure, or null. The functions after this one may only
 * be given a module that it has accepted. */
const char *spirv_fault(const struct spirv *module);
ze_result_t spirv_list_kernels(const struct spirv *module, struct module *out);
bool spirv_has_kernel(const struct spirv *module, const char *name);
bool spirv_imports(const struct spirv *module, const char *name);
ze_result_t spirv_describe(const struct spirv *module, const char *name, struct kernel *out);
/* Returns the size of a specialization constant, or zero if there is no such constant. */
size_t spirv_constant_size(const struct spirv *module, uint32_t id);

/* ---- kernels.c ---- */

struct _ze_kernel_handle_t {
    struct kernel kernel;
    void *opencl;
    pthread_mutex_t launching; /* guards the arguments of `opencl` */
    uint32_t users; /* its unfinished launches */
};

/* ---- launch.c ---- */

ze_result_t run_kernel(struct engine *engine, const struct command *command);
void release_opencl_queue(struct engine *engine);
