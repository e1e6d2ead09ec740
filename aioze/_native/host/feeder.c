/* A thread that appends a long run of launches, so that the loop need not wait for the driver. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api.h"

#define SPIN (200 * MICROSECOND) /* how long it looks for more before it sleeps */
enum { GRID = 24, CACHE_LINE = 64 };

struct feeder {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_t thread;
    pid_t process;
    ze_driver_handle_t driver;
    char description[512]; /* of the latest refusal */
    _Atomic bool sleeping, stopping, refused;
    _Alignas(CACHE_LINE) _Atomic uint64_t given; /* moved by the loop */
    _Alignas(CACHE_LINE) _Atomic uint64_t taken; /* moved by the thread, after an append */
    _Alignas(CACHE_LINE) char launches[][AIOZE_MAX_FED_BYTES];
};

static bool has_work(const struct feeder *feeder) {
    return !feeder->refused && feeder->taken != feeder->given;
}

static void nudge(struct feeder *feeder) {
    pthread_mutex_lock(&feeder->mutex);
    pthread_cond_signal(&feeder->changed);
    pthread_mutex_unlock(&feeder->mutex);
}

static void wait_for_work(struct feeder *feeder) {
    for (uint64_t began = now_ns(); now_ns() - began < SPIN; sched_yield())
        if (has_work(feeder) || feeder->stopping) return;
    pthread_mutex_lock(&feeder->mutex);
    feeder->sleeping = true;
    while (!has_work(feeder) && !feeder->stopping)
        pthread_cond_wait(&feeder->changed, &feeder->mutex);
    feeder->sleeping = false;
    pthread_mutex_unlock(&feeder->mutex);
}

/* A driver keeps its last message for each thread. */
static void keep_description(const struct aioze_api *api, struct feeder *feeder) {
    const char *text = NULL;
    bool told = api->zeDriverGetLastErrorDescription &&
                !api->zeDriverGetLastErrorDescription(feeder->driver, &text) && text;
    snprintf(feeder->description, sizeof feeder->description, "%s", told ? text : "");
}

static void *feed(void *argument) {
    struct aioze_ring *ring = argument;
    struct feeder *feeder = ring->feeder;
    while (!feeder->stopping) {
        if (!has_work(feeder)) {
            wait_for_work(feeder);
            continue;
        }
        const char *launch = feeder->launches[feeder->taken % ring->size];
        ze_kernel_handle_t kernel;
        memcpy(&kernel, launch, sizeof kernel);
        const char *grid = launch + sizeof kernel, *layout = grid + GRID;
        if (launch_uncounted(ring, kernel, layout, grid, layout + layout_size(layout))) {
            keep_description(ring->api, feeder);
            feeder->refused = true;
        } else {
            ring->appended++;
            feeder->taken++;
        }
    }
    return NULL;
}

int aioze_feeder_start(struct aioze_ring *ring, ze_driver_handle_t driver) {
    struct feeder *feeder =
        aligned_alloc(CACHE_LINE, sizeof *feeder + ring->size * sizeof *feeder->launches);
    if (!feeder) return false;
    *feeder = (struct feeder){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                              .process = getpid(), .driver = driver};
    ring->feeder = feeder;
    if (!start_thread(&feeder->thread, "aioze-feeder", feed, ring)) return true;
    feeder->stopping = true;
    return false;
}

void aioze_feeder_give(struct aioze_ring *ring, const char *launches, size_t size) {
    struct feeder *feeder = ring->feeder;
    uint64_t given = feeder->given;
    for (const char *end = launches + size; launches < end; launches += size) {
        const char *layout = launches + sizeof(ze_kernel_handle_t) + GRID;
        size = (size_t)(layout - launches) + layout_size(layout) + values_size(layout);
        memcpy(feeder->launches[given++ % ring->size], launches, size);
    }
    feeder->given = given;
    if (feeder->sleeping) nudge(feeder);
}

int aioze_feeder_is_idle(const struct aioze_ring *ring) {
    return ring->feeder->taken == ring->feeder->given;
}

int aioze_feeder_was_refused(const struct aioze_ring *ring) {
    return ring->feeder && ring->feeder->refused && ring->retired == ring->appended;
}

const char *aioze_feeder_description(const struct aioze_ring *ring) {
    return ring->feeder->description;
}

void aioze_feeder_forget(struct aioze_ring *ring) {
    ring->feeder->given = ring->feeder->taken;
    ring->feeder->refused = false;
}

void aioze_feeder_wait(const struct aioze_ring *ring) {
    const struct timespec pause = as_timespec(50 * MICROSECOND);
    const struct feeder *feeder = ring->feeder;
    while (feeder && has_work(feeder) && !feeder->stopping) nanosleep(&pause, NULL);
}

void aioze_feeder_stop(struct aioze_ring *ring) {
    struct feeder *feeder = ring->feeder;
    if (!feeder || feeder->process != getpid() || atomic_exchange(&feeder->stopping, true)) return;
    nudge(feeder);
    pthread_join(feeder->thread, NULL);
}
