/* The CUDA bridge: Level Zero on NVIDIA's driver, which it loads at run time.
 *
 * A queue or an immediate list is a stream, an event or a fence is a CUDA event, and every context
 * is the device's primary one. A stream is always in order, which Level Zero allows of any list. */
#pragma once
#include "../common/images.h"
#include "api.h"

enum { WARP_SIZE = 32 };

extern struct cuda cu;

/* What the bridge keeps for each device, for the life of the process. */
struct gpu {
    int ordinal;
    void *context;                          /* the primary one, once the GPU has been started */
    void *fill_kernel, *copy_region_kernel; /* see builtins.c */
    bool has_page_faults;     /* the host may touch managed memory while a kernel runs */
    bool can_register_memory; /* the GPU reaches registered host memory at the host's address */
    atomic_bool started, lost;
    _Atomic uint64_t peers; /* a bit for each device whose memory this one has access to */
    void *base_event;       /* has fired at `base_ticks` on the device's clock; see timestamps.c */
    uint64_t base_ticks;
    void *probe_event, *probe_stream; /* for reading that clock */
    int holds, stalling_calls;        /* see holds.c */
};

/* ---- threads.c ---- */

/* The CUDA state that a thread had before it entered the bridge, and must get back. */
struct thread_state {
    void *context;
    int capture_mode;
    bool restores_context, restores_mode;
};

struct thread_state enter_gpu(const struct gpu *gpu, bool ignores_captures);
void leave_gpu(const struct thread_state *before);

/* Makes the GPU's context current until the end of the block. With `ignores_captures`, no other
 * library's capture of a graph forbids a call meanwhile. That costs two more calls to CUDA, which a
 * block can spare if it only submits work: a capture never forbids that. */
#define ENTER_GPU(gpu, ignores_captures)                                                           \
    __attribute__((cleanup(leave_gpu))) struct thread_state before_ =                              \
        enter_gpu(gpu, ignores_captures)
#define ON_GPU(gpu) ENTER_GPU(gpu, true)

/* ---- library.c ---- */

struct _ze_context_handle_t {
    struct handle handle;
    /* The device of the context's latest list. Host memory is pinned through that device. */
    _Atomic(ze_device_handle_t) device;
};

/* Returns Level Zero's code for CUDA's result, and describes an error as one of `call`. An error
 * that ends the CUDA context marks `gpu`, which may be null, as lost. */
ze_result_t translate(struct gpu *gpu, CUresult result, const char *call);
/* Calls a function of CUDA's, and returns its result as Level Zero's. */
#define CU(gpu, name, ...) translate(gpu, cu.name(__VA_ARGS__), "cu" #name)

struct gpu *gpu_of(ze_device_handle_t device);
/* Returns the device's GPU in `out`, and starts it on first use. A null device stands for a GPU
 * that is already running or, if none is, for the first. */
ze_result_t start_gpu(ze_device_handle_t device, struct gpu **out);

/* ---- holds.c ---- */

struct gpu *begin_stalling_call(struct gpu *gpu);
void end_stalling_call(struct gpu **gpu);

/* Opens a block with a stalling call: one that waits for all of the GPU's kernels. It first waits
 * until the GPU has no holds. Such blocks do not nest. */
#define STALLING(which)                                                                            \
    __attribute__((cleanup(end_stalling_call))) struct gpu *stalling_ = begin_stalling_call(which)

/* ---- foreign.c ---- */

/* Whether CUDA knows the address as managed memory, whichever library allocated it. */
bool is_managed(struct gpu *gpu, const void *address);

/* ---- builtins.c ---- */

ze_result_t load_builtins(struct gpu *gpu);
ze_result_t issue_fill(struct gpu *gpu, void *stream, void *dst, const void *pattern,
                       size_t pattern_size, size_t size);
ze_result_t issue_region_copy(struct gpu *gpu, void *stream, const struct pitched *dst,
                              const struct pitched *src, const ze_copy_region_t *extent);

/* ---- events.c ---- */

enum event_state {
    EVENT_RESET,     /* pending, and no stream has been given its signal */
    EVENT_RECORDED,  /* a stream has been given its signal, so the CUDA event tells its status */
    EVENT_SIGNALLED, /* by the host */
};

struct _ze_event_handle_t {
    struct event event;
    struct gpu *gpu;
    void *cuda;
    void *stream; /* where an append recorded it; that stream need not wait for it */
    _Atomic enum event_state state;
    uint64_t signalled_by_submission; /* see check_command() in queues.c */
    void *start;    /* in a pool with timestamps: a CUDA event that precedes the command */
    bool has_ticks; /* `ticks` holds the times of the latest command */
    ze_kernel_timestamp_data_t ticks;
};

/* Repeats `query` until it stops answering "not ready", or the timeout ends. */
ze_result_t poll_for(struct gpu *gpu, CUresult (*query)(void *), void *subject, uint64_t timeout);

/* ---- programs.c ---- */

struct _ze_kernel_handle_t {
    struct kernel kernel;
    struct gpu *gpu;
    void *function;
    bool takes_offset; /* the global offset is one more parameter, after its arguments */
};

/* ---- memory.c ---- */

/* Checks that one allocation holds the whole range, and says of which kind it is. */
ze_result_t find_range(const void *address, size_t size, enum memory_kind *kind);
/* These two make a module's global known to find_range(), and unknown again. */
bool add_variable(struct gpu *gpu, void *address, size_t size);
void remove_variable(void *address);

/* ---- placement.c ---- */

/* A prefetch, or advice, for a range of managed memory. */
struct hint {
    const void *address;
    size_t size;
    cuda_location location;
    int advice; /* a CUmem_advise, or zero for advice that CUDA does not have */
};

/* ---- images.c ---- */

ze_result_t issue_image_copy(struct gpu *gpu, void *stream, const struct image_copy *copy);

/* ---- launch.c ---- */

/* A launch, with all that its append captured from the kernel's handle. */
struct launch {
    ze_kernel_handle_t kernel;
    uint32_t groups[3], group[3]; /* the number of groups, and the size of one */
    uint32_t shared;              /* bytes of dynamic shared memory */
    uint32_t cache_flags;
    uint32_t cluster[3]; /* zeros if the launch names none */
    bool cooperative;
    void **arguments;
};

/* Enlarges each GPU thread's stack to at least `bytes`. The GPU's context must be current. */
void reserve_stack(struct gpu *gpu, size_t bytes);
/* A launch points at its kernel's argument values. One that a list records needs a copy of them,
 * and holds the kernel's handle until that copy is freed. */
ze_result_t copy_launch_arguments(struct launch *launch);
void free_launch_arguments(struct launch *launch);
ze_result_t issue_launch(const struct launch *launch, void *stream);

/* ---- commands.c ---- */

enum { MAX_PATTERN = 16 }; /* the longest pattern of a fill, in bytes */

enum command_kind { BARRIER, COPY, COPY_REGION, COPY_IMAGE, FILL, LAUNCH, PREFETCH, ADVISE };

/* One appended command. It is built on the append's stack: an immediate list issues it to its
 * stream at once, and a regular list keeps a copy. */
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
            char pattern[MAX_PATTERN];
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

/* The first line of an append to `list`. */
#define APPEND()                                                                                   \
    ENTER(list, LIST);                                                                             \
    EXCLUSIVE(list)

ze_result_t check_events(const struct command *command);
/* Issues the command if the list is immediate, and otherwise records it. */
ze_result_t append(ze_command_list_handle_t list, const struct command *command);
/* Frees the commands that a regular list has recorded, and its graph. */
void forget_recorded(ze_command_list_handle_t list);

/* To issue is to give work to a stream. These three need the GPU's context to be current. */
ze_result_t issue_waits_and_start(struct gpu *gpu, void *stream, const struct command *command);
ze_result_t issue_signal(struct gpu *gpu, void *stream, ze_event_handle_t signal);
ze_result_t issue_recorded(ze_command_list_handle_t list, void *stream);

/* Returns the error for a wait on an event whose signal has not been submitted. */
ze_result_t refuse_early_wait(void);

/* ---- graphs.c ---- */

/* Makes a graph of the list's commands, if they suit one. */
ze_result_t build_graph(ze_command_list_handle_t list);

/* ---- queues.c ---- */

struct _ze_command_queue_handle_t {
    struct queue queue;
    struct gpu *gpu;
    void *stream;
    pthread_mutex_t submitting;
};

struct _ze_fence_handle_t {
    struct handle handle;
    struct gpu *gpu;
    void *cuda;
    atomic_bool recorded; /* an execution has been given the fence since its last reset */
};

ze_result_t open_stream(struct gpu *gpu, ze_command_queue_priority_t priority, void **out);
/* Waits for the stream's work, and destroys the stream. */
void close_stream(struct gpu *gpu, void *stream);
