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
    enum memory_kind kind;
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t users, writers; /* unfinished commands */
};

extern uint64_t allocated_bytes, memory_limit;
extern size_t allocation_count;

struct allocation *find_allocation(const void *address);

/* ---- engines.c ---- */

struct _ze_context_handle_t {
    struct handle handle;
    ze_context_handle_t next;
    bool hung;
};

struct engine {
    struct engine *next;
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t ordinal, index;
    struct command *head, *tail, *running;
    atomic_uint nudges;
    bool stopping;
    bool stuck; /* a hang kept it from signalling the end of a command */
    pthread_t thread;
    pthread_cond_t wake;
    void *opencl_queue;
};

struct _ze_command_list_handle_t {
    struct handle handle;
    struct engine *engine;
    bool in_order;
    uint32_t pending, patterns;
};

struct _ze_event_handle_t {
    struct event event;
    atomic_bool signalled;
    atomic_bool stale; /* signalled with data that the host cannot see yet */
    _Atomic ze_result_t failure;
    struct command *signaller;
    uint32_t waiters;
};

struct use {
    struct allocation *allocation;
    bool writes;
};

struct command {
    struct command *next;
    uint64_t id, rank;
    uint32_t kind;
    bool held;
    ze_command_list_handle_t list;
    ze_event_handle_t signal, *waits;
    struct use *uses;
    uint32_t wait_count, use_count;

    struct pitched dst, src; /* copies and fills, in backing memory */
    size_t width, height, depth;
    bool checksummed;
    uint64_t checksum;

    ze_kernel_handle_t kernel;
    size_t group[3], size[3];
    struct argument *arguments;

    char *data; /* a fill's pattern, or a launch's argument values */
    size_t data_size;
};

extern ze_context_handle_t contexts;
extern struct engine *engines;
extern uint32_t held_kinds;
extern uint64_t shuffle_state, appended_count;

/* All of these need `state` held. */
ze_result_t find_engine(ze_context_handle_t context, ze_device_handle_t device, uint32_t ordinal,
                        uint32_t index, struct engine **out);
void enqueue(struct command *command);
void discard_commands(ze_command_list_handle_t list);
void nudge_engines(void);
ze_result_t wait_until(bool (*ready)(void *), void *subject, ze_context_handle_t context,
                       uint64_t timeout);

void command_free(struct command *command);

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
ze_result_t spirv_describe(const struct spirv *module, const char *name, struct kernel *out);
/* Zero if there is no such specialization constant. */
size_t spirv_constant_size(const struct spirv *module, uint32_t id);

/* ---- programs.c ---- */

struct _ze_kernel_handle_t {
    struct kernel kernel;
    void *opencl;
    pthread_mutex_t launching;
    uint32_t users;
};

ze_result_t run_kernel(struct engine *engine, const struct command *command);
void release_opencl_queue(struct engine *engine);
