/* The dispatcher alone, on a driver that is a few threads. Each seed makes a random graph of steps,
 * with refused appends, withdrawals and a loop that stalls, and checks what ran and in which order.
 *
 * Steps pass values on through plain memory, so ThreadSanitizer reports a missing order as a race.
 *
 *     dispatcher_alone FIRST_SEED SEEDS */
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "host/api.h"

enum { STEPS = 300, LISTS = 5, DEPTH = 8, EVENTS = DEPTH + 4, WORDS = 1024, CHUNK = 1024 };
enum { STRIP = 2 * 4 * WORDS, CHUNKS = 3 };

static unsigned seed;

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (condition) break;                                                                      \
        fprintf(stderr, "seed %u, line %d: %s\n", seed, __LINE__, #condition);                     \
        _exit(1);                                                                                  \
    } while (0)

static void dawdle(unsigned *state) {
    unsigned chance = (unsigned)rand_r(state) % 64;
    if (chance < 8) sched_yield();
    if (chance == 8) usleep((unsigned)rand_r(state) % 600);
}

/* ---- The steps, as the test knows them ---- */

enum outcome { UNPUBLISHED, PENDING, SUCCEEDED, FAILED, RETURNED };

static struct task {
    int source; /* the step whose words it reads, or -1 */
    int earlier[3], earlier_count;
    bool is_launch, is_exclusive, is_withdrawn;
    enum outcome outcome;
    uint32_t words[WORDS];
} tasks[STEPS];
static uint32_t ones[WORDS];
static _Atomic int kernels_running;

/* ---- The driver ---- */

struct event {
    _Atomic bool fired;
};

struct work {
    struct event *signal;
    void *dst;
    const void *src;
    size_t size;
    struct task *kernel;
};

static struct list {
    pthread_t thread;
    struct work works[EVENTS];
    struct event events[EVENTS];
    _Atomic uint32_t given, done;
    unsigned appender_state; /* Plain, so that two appenders at once are a race. */
} lists[LISTS];
static _Atomic bool engines_stop;
static struct task *kernel_argument; /* the state of the one kernel handle */

static const uint32_t *input_of(const struct task *task) {
    return task->source < 0 ? ones : tasks[task->source].words;
}

static void *run_engine(void *argument) {
    struct list *list = argument;
    unsigned state = seed + (unsigned)(list - lists);
    while (!engines_stop) {
        if (list->done == list->given) {
            usleep(20);
            continue;
        }
        struct work work = list->works[list->done % EVENTS];
        int beside = work.kernel ? kernels_running++ : 0;
        dawdle(&state);
        if (work.kernel) {
            CHECK(!work.kernel->is_exclusive || (!beside && kernels_running == 1));
            for (int i = 0; i < WORDS; i++) work.kernel->words[i] = input_of(work.kernel)[i] + 1;
            kernels_running--;
        } else if (work.size) {
            memcpy(work.dst, work.src, work.size);
        }
        list->done++;
        work.signal->fired = true;
    }
    return NULL;
}

static ze_result_t give(ze_command_list_handle_t handle, struct work work, bool may_refuse) {
    struct list *list = (struct list *)handle;
    dawdle(&list->appender_state);
    if (may_refuse && rand_r(&list->appender_state) % 150 == 0) return ZE_RESULT_ERROR_UNKNOWN;
    CHECK(list->given - list->done < EVENTS && !work.signal->fired);
    list->works[list->given % EVENTS] = work;
    list->given++;
    return ZE_RESULT_SUCCESS;
}

#define EVENT_PARAMETERS                                                                           \
    ze_event_handle_t signal, __attribute__((unused)) uint32_t count,                              \
        __attribute__((unused)) ze_event_handle_t *waits
#define UNUSED __attribute__((unused))

static ze_result_t copy(ze_command_list_handle_t list, void *dst, const void *src, size_t size,
                        EVENT_PARAMETERS) {
    return give(list, (struct work){(struct event *)signal, dst, src, size, NULL}, true);
}

static ze_result_t launch(ze_command_list_handle_t list, UNUSED ze_kernel_handle_t kernel,
                          UNUSED const ze_group_count_t *groups, EVENT_PARAMETERS) {
    return give(list, (struct work){(struct event *)signal, .kernel = kernel_argument}, true);
}

static ze_result_t barrier(ze_command_list_handle_t list, EVENT_PARAMETERS) {
    return give(list, (struct work){.signal = (struct event *)signal}, false);
}

static ze_result_t set_group(UNUSED ze_kernel_handle_t kernel, UNUSED uint32_t x, UNUSED uint32_t y,
                             UNUSED uint32_t z) {
    return ZE_RESULT_SUCCESS;
}

static ze_result_t set_argument(UNUSED ze_kernel_handle_t kernel, UNUSED uint32_t index, size_t size,
                                const void *value) {
    memcpy(&kernel_argument, value, size);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t query(ze_event_handle_t event) {
    return ((struct event *)event)->fired ? ZE_RESULT_SUCCESS : ZE_RESULT_NOT_READY;
}

static ze_result_t reset(ze_event_handle_t event) {
    ((struct event *)event)->fired = false;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t status(UNUSED ze_device_handle_t device) { return ZE_RESULT_SUCCESS; }

static const struct aioze_api api = {
    .zeCommandListAppendMemoryCopy = copy,
    .zeCommandListAppendLaunchKernel = launch,
    .zeCommandListAppendBarrier = barrier,
    .zeKernelSetGroupSize = set_group,
    .zeKernelSetArgumentValue = set_argument,
    .zeEventQueryStatus = query,
    .zeEventHostReset = reset,
    .zeDeviceGetStatus = status,
};

/* ---- The loop ---- */

static struct aioze_dispatcher *dispatcher;
static struct aioze_device *device;
static struct aioze_route *routes[3]; /* compute, up and down */
static struct aioze_staging *stagings[2];
static struct aioze_ring *rings[LISTS];
static char strips[LISTS][STRIP], chunks[2][CHUNKS * CHUNK];
static int32_t news[AIOZE_NEWS];
static int lanes_opened, pending, wake_fd;

static void open_lane(struct aioze_route *route) {
    int at = lanes_opened++;
    ze_event_handle_t events[EVENTS];
    for (int i = 0; i < EVENTS; i++) events[i] = (ze_event_handle_t)&lists[at].events[i];
    rings[at] = aioze_ring_new(&api, NULL, (ze_command_list_handle_t)&lists[at], events, EVENTS);
    CHECK(aioze_route_add_lane(route, rings[at], DEPTH, (uintptr_t)strips[at], STRIP, at));
}

static void take_news(int count) {
    CHECK(count >= 0);
    for (int i = 0; i < count; i++) {
        if (news[i] == AIOZE_DEVICE_NEWS) {
            if (aioze_route_wants_lane(routes[0])) open_lane(routes[0]);
            continue;
        }
        struct task *task = &tasks[news[i] / 2];
        struct aioze_report report = {.state = AIOZE_SUCCEEDED};
        if (news[i] % 2) aioze_take_report(dispatcher, (uint32_t)news[i] / 2, &report);
        CHECK(task->outcome == PENDING);
        task->outcome = report.state == AIOZE_SUCCEEDED ? SUCCEEDED
                        : report.state == AIOZE_FAILED  ? FAILED
                                                        : RETURNED;
        pending--;
        bool may_run = !task->is_withdrawn;
        for (int k = 0; k < task->earlier_count; k++) {
            enum outcome before = tasks[task->earlier[k]].outcome;
            CHECK(before != PENDING || task->outcome != SUCCEEDED);
            may_run &= before == SUCCEEDED || before == PENDING;
        }
        CHECK(may_run == (task->outcome != RETURNED));
        for (int k = 0; k < WORDS; k++)
            CHECK(task->outcome == FAILED ||
                  task->words[k] == (may_run ? input_of(task)[k] + task->is_launch : 0));
    }
}

struct program {
    struct aioze_phase phase;
    union {
        struct aioze_tiling tiling;
        struct {
            uint32_t grid[6], layout[4];
            struct task *task;
        } launch;
    };
};

static struct program plan(struct task *task, unsigned *state) {
    static const uint16_t kinds[] = {
        AIOZE_DO_LAUNCH,       AIOZE_DO_LAUNCH,         AIOZE_DO_LAUNCH, AIOZE_DO_COPY,
        AIOZE_DO_SMALL_UPLOAD, AIOZE_DO_SMALL_DOWNLOAD, AIOZE_DO_UPLOAD, AIOZE_DO_DOWNLOAD,
        AIOZE_DO_HOST_COPY};
    uint32_t kind = kinds[rand_r(state) % 9], flags = rand_r(state) % 12 ? 0 : AIOZE_MAY_BLOCK;
    bool down = kind == AIOZE_DO_DOWNLOAD || kind == AIOZE_DO_SMALL_DOWNLOAD;
    struct program program = {.phase = {kind, flags, 0, routes[1 + down], (uintptr_t)task->words,
                                        (uintptr_t)input_of(task), sizeof task->words, 0}};
    if ((task->is_launch = kind == AIOZE_DO_LAUNCH)) {
        task->is_exclusive = rand_r(state) % 20 == 0;
        program.phase.route = routes[0];
        program.phase.flags |= task->is_exclusive ? AIOZE_EXCLUSIVE | AIOZE_FIRST_LANE : 0;
        memcpy(program.launch.layout, (uint32_t[]){0, 1, AIOZE_ARGUMENT_POINTER, 8}, 16);
        program.launch.task = task;
    } else if (kind >= AIOZE_DO_UPLOAD) {
        program.phase.flags |= AIOZE_TILED;
        program.phase.width = CHUNK;
        program.phase.other = (uintptr_t)stagings[down];
        program.tiling = (struct aioze_tiling){1, 1, .extent = sizeof task->words};
        if (kind == AIOZE_DO_HOST_COPY) program.phase.route = NULL;
    } else {
        program.phase.flags |= AIOZE_FITS_COMPUTE | AIOZE_FITS_COPY;
    }
    return program;
}

static void publish(int number, unsigned *state) {
    static uint16_t kinds[STEPS];
    struct task *task = &tasks[number];
    uint32_t after[3], count = 0;
    task->source = -1;
    for (int tries = rand_r(state) % 4; number && tries--;) {
        int other = number - 1 - rand_r(state) % (number < 12 ? number : 12);
        if (tasks[other].outcome > SUCCEEDED || tasks[other].is_withdrawn) continue;
        task->source = task->earlier[task->earlier_count++] = other;
    }
    struct program program = plan(task, state);
    kinds[number] = program.phase.kind;
    for (int k = 0; k < task->earlier_count; k++) {
        int other = task->earlier[k];
        /* The host reads a small upload's source at the append, and writes a download's later. */
        bool needs_end =
            kinds[number] == AIOZE_DO_SMALL_UPLOAD || kinds[other] == AIOZE_DO_SMALL_DOWNLOAD;
        if (tasks[other].outcome == PENDING) after[count++] = 2 * (uint32_t)other + needs_end;
    }
    task->outcome = PENDING;
    pending++;
    take_news(aioze_publish(device, (uint32_t)number, (const char *)&program, sizeof program, after,
                            count, rand_r(state) % 16 ? 0 : 20000, true));
}

static void sleep_for_news(void) {
    eventfd_t value;
    if (aioze_hand_over(dispatcher)) {
        CHECK(poll(&(struct pollfd){wake_fd, POLLIN, 0}, 1, 20000) == 1);
        eventfd_read(wake_fd, &value);
    }
    take_news(aioze_poll(dispatcher, 0));
}

static void run_seed(void) {
    unsigned state = seed;
    memset(tasks, 0, sizeof tasks);
    memset(lists, 0, sizeof lists);
    engines_stop = false;
    lanes_opened = 0;
    for (int i = 0; i < LISTS; i++) {
        lists[i].appender_state = seed * LISTS + (unsigned)i;
        pthread_create(&lists[i].thread, NULL, run_engine, &lists[i]);
    }
    dispatcher = aioze_dispatcher_new(wake_fd, news, 1 + seed % 3, seed % 2);
    device = aioze_device_new(dispatcher, &api, NULL, NULL, NULL, false);
    for (int i = 0; i < 3; i++) {
        routes[i] = aioze_route_new(device, !i, ZE_COMMAND_QUEUE_PRIORITY_NORMAL, i ? 1 : LISTS - 2);
        open_lane(routes[i]);
    }
    for (int i = 0; i < 2; i++)
        aioze_staging_fill(stagings[i] = aioze_staging_new(device, CHUNKS), (uintptr_t)chunks[i], CHUNK);
    aioze_device_attach(device);
    for (int number = 0; number < STEPS; number++) {
        publish(number, &state);
        unsigned chance = (unsigned)rand_r(&state) % 100;
        uint32_t victim = (uint32_t)(number - rand_r(&state) % (number < 5 ? number + 1 : 5));
        if (chance < 15) take_news(aioze_poll(dispatcher, chance < 5 ? 30000 : 0));
        else if (chance < 17 && pending) sleep_for_news();
        else if (chance < 19) usleep((unsigned)rand_r(&state) % 2000);
        else if (chance < 22 && tasks[victim].outcome == PENDING)
            tasks[victim].is_withdrawn |= aioze_withdraw(dispatcher, &victim, 1);
    }
    while (pending) sleep_for_news();
    aioze_device_detach(device);
    aioze_dispatcher_end(dispatcher);
    aioze_device_free(device);
    aioze_dispatcher_free(dispatcher);
    engines_stop = true;
    for (int i = 0; i < LISTS; i++) pthread_join(lists[i].thread, NULL);
    for (int i = 0; i < lanes_opened; i++) aioze_ring_free(rings[i]);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    for (int i = 0; i < WORDS; i++) ones[i] = 1;
    wake_fd = eventfd(0, EFD_NONBLOCK);
    unsigned first = (unsigned)atoi(arguments[1]), ends[RETURNED + 1] = {0};
    for (seed = first; seed < first + (unsigned)atoi(arguments[2]); seed++) {
        run_seed();
        for (int i = 0; i < STEPS; i++) ends[tasks[i].outcome]++;
    }
    printf("%u succeeded, %u failed, %u returned\n", ends[SUCCEEDED], ends[FAILED], ends[RETURNED]);
    return 0;
}
