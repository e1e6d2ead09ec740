/* The CUDA bridge: Level Zero on NVIDIA's driver, which it loads at run time.
 * A queue or an immediate list is a stream, an event or a fence is a CUDA event, and every context
 * is the device's primary one. A stream is always in order, which Level Zero allows of any list. */
#pragma once
#include "../common/driver.h"
#include "api.h"

extern struct cuda cu;

/* What the bridge keeps for each device, for the life of the process. */
struct gpu {
    int ordinal;
    void *context, *fill, *copy_region;
    bool faults_pages; /* so the host may touch managed memory while a kernel runs */
    bool pins;         /* it reaches registered host memory at the host's address */
    atomic_bool started, lost;
    _Atomic uint64_t peers; /* a bit for each device whose memory it has been given access to */
    void *base; /* an event that has fired, at `base_ticks` on the device's clock */
    uint64_t base_ticks;
    void *probe, *probe_stream; /* for reading that clock */
    int holds, draining_calls;  /* see holds.c */
};

/* ---- threads.c ---- */

/* What a call has changed in its thread's CUDA state, which other libraries share. */
struct visit {
    void *context;
    int capture_mode;
    bool restores_context, restores_mode;
};

struct visit enter_gpu(const struct gpu *gpu, bool ignores_captures);
void leave_gpu(const struct visit *visit);

/* Until the end of the block, the GPU's context is current, and no other library's capture of a
 * graph forbids a call. A capture never forbids submitting work, so that spares itself two calls. */
#define VISIT(gpu, ignores_captures)                                                               \
    __attribute__((cleanup(leave_gpu))) struct visit visit_ = enter_gpu(gpu, ignores_captures)
#define ON(gpu) VISIT(gpu, true)

/* ---- library.c ---- */

struct _ze_context_handle_t {
    struct handle handle;
    _Atomic(ze_device_handle_t) device; /* of its latest list; host memory is pinned through it */
};

ze_result_t translate(struct gpu *gpu, CUresult result, const char *call);
#define CU(gpu, name, ...) translate(gpu, cu.name(__VA_ARGS__), "cu" #name)

struct gpu *gpu_of(ze_device_handle_t device);
/* Starts the device on first use. A null device stands for any that has been started. */
ze_result_t start_gpu(ze_device_handle_t device, struct gpu **out);

/* ---- holds.c ---- */

struct gpu *begin_draining_call(struct gpu *gpu);
void end_draining_call(struct gpu **gpu);

/* For a block with a CUDA call that waits for all of the GPU's kernels. Such blocks do not nest. */
#define DRAINING(which)                                                                            \
    __attribute__((cleanup(end_draining_call))) struct gpu *draining_ = begin_draining_call(which)

/* ---- foreign.c ---- */

bool is_managed(struct gpu *gpu, const void *address);

/* ---- builtins.c ---- */

ze_result_t load_builtins(struct gpu *gpu);
ze_result_t fill(struct gpu *gpu, void *stream, void *dst, const void *pattern, size_t pattern_size,
                 size_t size);
ze_result_t copy_region(struct gpu *gpu, void *stream, const struct pitched *dst,
                        const struct pitched *src, const ze_copy_region_t *extent);

/* ---- events.c ---- */

enum { DISABLE_TIMING = 2, CUDA_NOT_READY = 600 };
enum event_state { EVENT_RESET, EVENT_RECORDED, EVENT_SIGNALLED };

struct _ze_event_handle_t {
    struct event event;
    struct gpu *gpu;
    void *cuda, *stream;
    _Atomic enum event_state state;
    uint64_t promised; /* the latest submission that was found to signal it */
    void *start;       /* in a pool with timestamps: recorded before the command */
    bool measured;     /* `ticks` is of the latest command */
    ze_kernel_timestamp_data_t ticks;
};

/* Repeats `query` until it stops answering "not ready", or the timeout ends. */
ze_result_t poll_for(struct gpu *gpu, CUresult (*query)(void *), void *subject, uint64_t timeout);

/* ---- programs.c ---- */

struct _ze_kernel_handle_t {
    struct kernel kernel;
    struct gpu *gpu;
    void *function;
    bool takes_offset; /* as one more parameter, after its arguments */
};

/* ---- memory.c ---- */

/* Checks that one allocation holds the whole range, and says of which kind it is. */
ze_result_t find_range(const void *address, size_t size, enum memory_kind *kind);
/* Makes a module's global known to find_range(), and unknown again. */
bool add_variable(struct gpu *gpu, void *address, size_t size);
void remove_variable(void *address);

/* ---- placement.c ---- */

/* A prefetch, or advice. */
struct hint {
    const void *address;
    size_t size;
    cuda_location location;
    int advice;
};

/* ---- images.c ---- */

struct image_copy {
    struct image_side {
        const void *place; /* a CUDA array, or the address of packed pixels */
        uint32_t x, y, z;
        bool is_array;
    } dst, src;
    uint32_t width, height, depth, pixel_size;
};

ze_result_t issue_image_copy(struct gpu *gpu, void *stream, const struct image_copy *copy);

/* ---- launch.c ---- */

struct launch {
    ze_kernel_handle_t kernel;
    uint32_t groups[3], group[3], shared, cache;
    uint32_t cluster[3]; /* zeros if the launch names none */
    bool cooperative;
    void **arguments;
};

/* Call it with the GPU's context current, when a kernel that needs this much stack is created. */
void reserve_stack(struct gpu *gpu, size_t bytes);
/* Gives the launch its own copy of the arguments, and takes that back. */
ze_result_t keep_launch(struct launch *launch);
void forget_launch(struct launch *launch);
ze_result_t issue_launch(const struct launch *launch, void *stream);

/* ---- commands.c ---- */

enum command_kind { BARRIER, COPY, COPY_REGION, COPY_IMAGE, FILL, LAUNCH, PREFETCH, ADVISE };

/* An append makes one on its stack. An immediate list issues it, and a regular one keeps a copy. */
struct command {
    enum command_kind kind;
    ze_event_handle_t signal;
    uint32_t wait_count;
    ze_event_handle_t *waits;
    union {
        struct {
            void *dst;
            const void *src;
            size_t size;
        } copy;
        struct {
            struct pitched dst, src;
            ze_copy_region_t extent;
        } region;
        struct {
            void *dst;
            size_t size, pattern_size;
            char pattern[16];
        } fill;
        struct image_copy image;
        struct launch launch;
        struct hint hint;
    };
};

struct _ze_command_list_handle_t {
    struct list list;
    struct gpu *gpu;
    void *stream;             /* of an immediate list */
    struct command *commands; /* of a regular one */
    size_t count, capacity;
    void *graph; /* all of `commands`, ready to launch; or null */
};

/* Opens an append to `list`. */
#define APPEND()                                                                                   \
    ENTER(list, LIST);                                                                             \
    EXCLUSIVE(list)

ze_result_t check_events(const struct command *command);
ze_result_t append(ze_command_list_handle_t list, const struct command *command);
void forget_recorded(ze_command_list_handle_t list);

/* These need the GPU's context to be current. A prelude is the waits, and the start of timing. */
ze_result_t issue_prelude(struct gpu *gpu, void *stream, const struct command *command);
ze_result_t issue_signal(struct gpu *gpu, void *stream, ze_event_handle_t signal);
ze_result_t issue_recorded(ze_command_list_handle_t list, void *stream);
ze_result_t refuse_early_wait(void);

/* ---- graphs.c ---- */

/* Makes a graph of the list's commands, if they suit one. */
ze_result_t build_graph(ze_command_list_handle_t list);

/* ---- queues.c ---- */

struct _ze_command_queue_handle_t {
    struct handle handle;
    struct place place;
    struct gpu *gpu;
    void *stream;
    pthread_mutex_t submitting;
};

struct _ze_fence_handle_t {
    struct handle handle;
    struct gpu *gpu;
    void *cuda;
    atomic_bool recorded;
};

ze_result_t open_stream(struct gpu *gpu, ze_command_queue_priority_t priority, void **out);
/* Waits for the stream's work. */
void close_stream(struct gpu *gpu, void *stream);
