/* Level Zero has no descriptor to wait on, and its own waits spin. This thread polls instead, with
 * pauses that grow with the time already waited, and needs no GIL. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "api.h"

/* A completion is noticed at most 1/LATENESS of its running time late. */
enum { LATENESS = 64 };
#define SHORTEST_PAUSE (20 * MICROSECOND)
#define LONGEST_PAUSE (5 * MILLISECOND)

struct aioze_waiter {
    pthread_mutex_t mutex; /* held while the thread looks at rings */
    pthread_cond_t changed;
    pthread_t thread;
    int wake_fd;
    bool stopping;
    struct aioze_ring **rings;
    uint32_t count;
};

/* Returns how long to pause, or zero if there is news. */
static uint64_t sweep(const struct aioze_waiter *waiter, uint64_t now) {
    uint64_t pause = LONGEST_PAUSE;
    for (uint32_t i = 0; i < waiter->count; i++) {
        struct aioze_ring *ring = waiter->rings[i];
        if (query_head(ring, now) != ZE_RESULT_NOT_READY) return 0;
        uint64_t share = (now - ring->since) / LATENESS;
        if (share < pause) pause = share;
    }
    return pause > SHORTEST_PAUSE ? pause : SHORTEST_PAUSE;
}

static void *watch(void *argument) {
    struct aioze_waiter *waiter = argument;
    prctl(PR_SET_TIMERSLACK, 5 * MICROSECOND);
    pthread_mutex_lock(&waiter->mutex);
    while (!waiter->stopping) {
        if (!waiter->count) {
            pthread_cond_wait(&waiter->changed, &waiter->mutex);
            continue;
        }
        uint64_t now = now_ns(), pause = sweep(waiter, now);
        if (pause) {
            struct timespec until = as_timespec(now + pause);
            pthread_cond_timedwait(&waiter->changed, &waiter->mutex, &until);
        } else {
            waiter->count = 0;
            pthread_mutex_unlock(&waiter->mutex);
            eventfd_write(waiter->wake_fd, 1);
            pthread_mutex_lock(&waiter->mutex);
        }
    }
    pthread_mutex_unlock(&waiter->mutex);
    return NULL;
}

struct aioze_waiter *aioze_waiter_new(int wake_fd) {
    struct aioze_waiter *waiter = calloc(1, sizeof *waiter);
    if (!waiter) return NULL;
    waiter->wake_fd = wake_fd;
    pthread_mutex_init(&waiter->mutex, NULL);
    init_condition(&waiter->changed);
    if (!start_thread(&waiter->thread, "aioze-waiter", watch, waiter)) return waiter;
    free(waiter);
    return NULL;
}

void aioze_waiter_free(struct aioze_waiter *waiter) {
    pthread_mutex_lock(&waiter->mutex);
    waiter->stopping = true;
    pthread_mutex_unlock(&waiter->mutex);
    pthread_cond_signal(&waiter->changed);
    pthread_join(waiter->thread, NULL);
    free(waiter);
}

void aioze_waiter_arm(struct aioze_waiter *waiter, struct aioze_ring **rings, uint32_t count) {
    pthread_mutex_lock(&waiter->mutex);
    waiter->rings = rings;
    waiter->count = count;
    pthread_mutex_unlock(&waiter->mutex);
    pthread_cond_signal(&waiter->changed);
}

void aioze_waiter_disarm(struct aioze_waiter *waiter) {
    pthread_mutex_lock(&waiter->mutex);
    waiter->count = 0;
    pthread_mutex_unlock(&waiter->mutex);
}
