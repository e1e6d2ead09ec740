/* What the bundled drivers share: handles, argument checks and the objects that need no hardware. A
 * driver supplies the backend_* functions, and the ze* functions that common/ lacks.
 *
 * REQUIRE and the macros built on it check arguments, and return an error from their caller. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include "../clock.h"
#include "../ze.h"

#define EXPORT __attribute__((visibility("default")))
#define PRINTF(n) __attribute__((format(printf, n, n + 1)))
#define API(minor) (0x10000u | (minor)) /* the number of API version 1.minor */
#define COUNT(array) (sizeof(array) / sizeof(array)[0])

/* ---- handles.c ---- */

/* The values are unusual, so that a stray pointer is unlikely to pass for a handle. */
enum handle_kind {
    HANDLE_DRIVER = 0x5ae00001,
    HANDLE_DEVICE,
    HANDLE_CONTEXT,
    HANDLE_LIST,
    HANDLE_QUEUE,
    HANDLE_FENCE,
    HANDLE_POOL,
    HANDLE_EVENT,
    HANDLE_MODULE,
    HANDLE_LOG,
    HANDLE_KERNEL,
    HANDLE_IMAGE,
    HANDLE_SAMPLER,
};

/* The first member of every object that a ze_*_handle_t points to. */
struct handle {
    uint32_t kind;       /* zero once destroyed */
    pid_t pid;           /* of the process that made it; it is void in a forked child */
    atomic_bool busy;    /* a thread is inside a call that must not overlap another */
    atomic_int children; /* the live objects that were made from it */
    atomic_int holders;  /* references that keep its memory from being freed */
    struct handle *parent;
};

extern atomic_long live_handles;
extern pid_t current_pid;

void handle_init(struct handle *handle, enum handle_kind kind, void *parent);
/* Allocates a zeroed object of `size` bytes that begins with a handle. Returns null on failure. */
void *handle_new(size_t size, enum handle_kind kind, void *parent);
void handle_delete(void *handle);

/* These two take and drop a reference. A held handle can be destroyed, but stays readable, so that
 * its holder can tell. Both ignore null. */
void handle_hold(void *handle);
void handle_drop(void *handle);

/* Both set this thread's error description and return `code`. refuse() is for what a correct
 * client can meet, such as exhausted memory; misuse() is for the client's bugs, and keeps count. */
ze_result_t refuse(ze_result_t code, const char *format, ...) PRINTF(2);
ze_result_t misuse(ze_result_t code, const char *format, ...) PRINTF(2);
const char *last_description(void);
/* Returns the number of misuses since the last call, and writes the description of the first. */
uint32_t take_misuses(char *first, size_t size);

/* While a test wants calls to fail, each ze* function first asks this hook. Otherwise it is
 * null. */
extern ze_result_t (*_Atomic intercept)(const char *function);

#define TRY(call)                                                                                  \
    do {                                                                                           \
        ze_result_t tried_ = (call);                                                               \
        if (tried_) return tried_;                                                                 \
    } while (0)

/* Unless the condition holds, returns ZE_RESULT_ERROR_<code> as a misuse. */
#define REQUIRE(condition, code, format, ...)                                                      \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return misuse(ZE_RESULT_ERROR_##code, "%s: " format, __func__, ##__VA_ARGS__);         \
    } while (0)

/* Returns "out of host memory" if an allocation gave null. */
#define ALLOCATED(allocated)                                                                       \
    do {                                                                                           \
        if (!(allocated)) return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;                               \
    } while (0)

#define POINTER(pointer) REQUIRE(pointer, INVALID_NULL_POINTER, #pointer " is null")

#define HANDLE(object, KIND)                                                                       \
    do {                                                                                           \
        const struct handle *checked_ = (const struct handle *)(object);                           \
        REQUIRE(checked_ && checked_->kind == HANDLE_##KIND, INVALID_NULL_HANDLE,                  \
                #object " is null, destroyed or of another type");                                 \
        REQUIRE(checked_->pid == current_pid, UNINITIALIZED, #object " is from before a fork");    \
    } while (0)

#define INTERCEPT()                                                                                \
    do {                                                                                           \
        ze_result_t (*hook_)(const char *) = intercept;                                            \
        if (hook_) TRY(hook_(__func__));                                                           \
    } while (0)

/* The first line of a ze* function. */
#define ENTER(object, KIND)                                                                        \
    HANDLE(object, KIND);                                                                          \
    INTERCEPT()

/* Requires the driver to report at least API version 1.minor. */
#define SINCE(minor)                                                                               \
    REQUIRE(the_driver.version >= API(minor), UNSUPPORTED_FEATURE, "needs API version 1." #minor)

/* Checks the type of a structure that extensions may be chained to. */
#define EXTENSIBLE(pointer, TYPE)                                                                  \
    do {                                                                                           \
        POINTER(pointer);                                                                          \
        REQUIRE((pointer)->stype == ZE_STRUCTURE_TYPE_##TYPE, INVALID_ENUMERATION,                 \
                "stype is not " #TYPE);                                                            \
    } while (0)

/* Checks the type of a structure, and that nothing is chained to it. */
#define STRUCTURE(pointer, TYPE)                                                                   \
    do {                                                                                           \
        EXTENSIBLE(pointer, TYPE);                                                                 \
        REQUIRE(!(pointer)->pNext, UNSUPPORTED_ENUMERATION, "pNext of " #TYPE " is not null");     \
    } while (0)

#define CHILDLESS(object)                                                                          \
    REQUIRE(!((struct handle *)(object))->children, HANDLE_OBJECT_IN_USE,                          \
            #object " is destroyed before what was made from it")

static inline void leave_handle(struct handle **handle) {
    if (*handle) atomic_store_explicit(&(*handle)->busy, false, memory_order_release);
}

/* Marks the object as in use by this thread until the function returns. */
#define EXCLUSIVE(object)                                                                          \
    __attribute__((cleanup(leave_handle))) struct handle *entered_##object =                       \
        atomic_exchange(&((struct handle *)(object))->busy, true) ? NULL                           \
                                                                  : (struct handle *)(object);     \
    REQUIRE(entered_##object, HANDLE_OBJECT_IN_USE, "two threads are inside one " #object)

static inline void unlock_mutex(pthread_mutex_t **mutex) { pthread_mutex_unlock(*mutex); }

/* Holds the mutex to the end of the block. */
#define LOCKED(mutex)                                                                              \
    __attribute__((cleanup(unlock_mutex))) pthread_mutex_t *locked_ = (mutex);                     \
    pthread_mutex_lock(locked_)

#include "devices.h"
#include "kernels.h"

/* ---- tables.c ---- */

typedef void (*entry_point)(void);

/* One function in a dispatch table. A driver with functions that ze.h lacks lists them in
 * `backend_entries`, with a null one last. */
struct table_entry {
    entry_point function;
    const char *table;
    uint32_t position, minor;
};

#define TABLE_ENTRY(name, table, position, minor) {(entry_point)name, #table, position, minor},

/* ---- memory.c ---- */

enum memory_kind { MEMORY_DEVICE, MEMORY_HOST, MEMORY_SHARED };

/* Allocates memory for zeMemAlloc*, whose arguments have been checked. Host memory has no
 * device. */
ze_result_t backend_allocate(ze_context_handle_t context, ze_device_handle_t device,
                             enum memory_kind kind, size_t size, size_t alignment, void **out);
/* Makes whole pages of the client's into a host allocation, until zeMemFree. */
ze_result_t backend_import(ze_context_handle_t context, void *address, size_t size);

ze_result_t check_advice(ze_device_handle_t device, ze_memory_advice_t advice);

/* One side of a region copy. */
struct pitched {
    char *address;
    size_t pitch, slice_pitch;
    size_t span; /* from the first byte to just past the last */
};

ze_result_t check_fill(const ze_command_queue_group_properties_t *group, const void *dst,
                       const void *pattern, size_t pattern_size, size_t size);
/* Checks one side of a region copy against the `other` side's extent, and describes it in `out`. */
ze_result_t check_region(const void *base, const ze_copy_region_t *region,
                         const ze_copy_region_t *other, uint32_t pitch, uint32_t slice_pitch,
                         struct pitched *out);

/* ---- lists.c ---- */

/* Where commands run: a device of a context, and the ordinal of one of its queue groups. */
struct place {
    ze_context_handle_t context;
    ze_device_handle_t device;
    uint32_t ordinal;
};

enum list_state { LIST_IMMEDIATE, LIST_OPEN, LIST_CLOSED }; /* A regular list is open or closed. */

/* The first member of a driver's command list. */
struct list {
    struct handle handle;
    struct place place;
    enum list_state state;
    bool in_order;
};

static inline const ze_command_queue_group_properties_t *group_of(const struct list *list) {
    return &list->place.device->groups[list->place.ordinal];
}

/* The first member of a driver's queue. */
struct queue {
    struct handle handle;
    struct place place;
};

/* Each *_new function checks a descriptor, and allocates the driver's object of `size` bytes with
 * its first member filled in. */
ze_result_t regular_list_new(ze_context_handle_t context, ze_device_handle_t device,
                             const ze_command_list_desc_t *desc, size_t size,
                             ze_command_list_handle_t *out);
ze_result_t immediate_list_new(ze_context_handle_t context, ze_device_handle_t device,
                               const ze_command_queue_desc_t *desc, size_t size,
                               ze_command_list_handle_t *out);
ze_result_t queue_new(ze_context_handle_t context, ze_device_handle_t device,
                      const ze_command_queue_desc_t *desc, size_t size,
                      ze_command_queue_handle_t *out);
ze_result_t fence_new(ze_command_queue_handle_t queue, const ze_fence_desc_t *desc, size_t size,
                      ze_fence_handle_t *out);

/* Checks that these lists, and the fence if there is one, may be given to `queue` at `place`. */
ze_result_t check_submission(const struct place *place, uint32_t count,
                             ze_command_list_handle_t *lists, ze_command_queue_handle_t queue,
                             ze_fence_handle_t fence);
/* Checks that an event or a kernel which a list recorded, and holds, still exists. Null passes. */
ze_result_t check_recorded(const void *handle);

#define IMMEDIATE(object)                                                                          \
    REQUIRE((object)->list.state == LIST_IMMEDIATE, INVALID_ARGUMENT, "the list is not immediate")

#define NOT_CLOSED(object)                                                                         \
    REQUIRE((object)->list.state != LIST_CLOSED, INVALID_ARGUMENT, "the list is closed")

#define OPEN(object)                                                                               \
    REQUIRE((object)->list.state == LIST_OPEN, INVALID_ARGUMENT, "the list is immediate or closed")

/* ---- events.c ---- */

/* A pool has no events of its own. It only keeps their flags, and which indices are taken. */
struct _ze_event_pool_handle_t {
    struct handle handle;
    ze_device_handle_t device; /* null if the pool is for several devices, or for all */
    uint32_t flags, count;
    atomic_bool *taken; /* for each index, whether an event has it */
};

/* The first member of a driver's event. */
struct event {
    struct handle handle;
    uint32_t index, signal_scope;
};

static inline ze_event_pool_handle_t pool_of(const struct event *event) {
    return (ze_event_pool_handle_t)event->handle.parent;
}

ze_result_t event_new(ze_event_pool_handle_t pool, const ze_event_desc_t *desc, size_t size,
                      ze_event_handle_t *out);
void event_delete(struct event *event);

static inline bool is_timed(const struct event *event) {
    return pool_of(event)->flags & ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP;
}

/* Returns the host's side of a pair of timestamps: CLOCK_MONOTONIC_RAW, as on Intel's driver. */
uint64_t raw_ns(void);
