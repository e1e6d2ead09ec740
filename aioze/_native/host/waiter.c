/* Level Zero has no descriptor to wait on, and its own waits spin. This thread polls instead, with
 * pauses that grow with the time already waited, and needs no GIL. */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "api.h"

#define SHORTEST_PAUSE (20 * MICROSECOND)
#define USUAL_PAUSE (2 * MILLISECOND)
#define LONGEST_PAUSE (5 * MILLISECOND)

/* Each look costs the thread a wake-up, and each pause delays a completion by half its length on
 * average. From 200 ms on, that delay is under one percent. */
static uint64_t pause_after(uint64_t waited) {
    if (waited / 16 < USUAL_PAUSE) return waited / 16;
    return waited / 128 > USUAL_PAUSE ? waited / 128 : USUAL_PAUSE;
}

struct aioze_waiter {
    pthread_mutex_t mutex; /* held while the thread looks at rings */
    pthread_cond_t changed;
    pthread_t thread;
    int wake_fd;
    bool stopping;
    struct aioze_ring **rings;
    uint32_t count;
};

/* Returns how long to pause, or zero if there is news for the loop. */
static uint64_t sweep(const struct aioze_waiter *waiter, uint64_t now, eventfd_t *news) {
    uint64_t pause = LONGEST_PAUSE;
    for (uint32_t i = 0; i < waiter->count; i++) {
        struct aioze_ring *ring = waiter->rings[i];
        if (query_head(ring, now) != ZE_RESULT_NOT_READY) return 0;
        if (ring->due && ring->due <= now) {
            ring->due = 0;
            ring->origin = now;
            if (ring->window) {
                *news = ring->window << 32;
                return 0;
            }
        }
        /* While the end is not expected, it is looked for less often. */
        uint64_t waited = now - ring->origin, share = ring->due ? waited / 8 : pause_after(waited);
        if (ring->due && ring->due - now < share) share = ring->due - now;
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
        eventfd_t news = 1;
        uint64_t now = now_ns(), pause = sweep(waiter, now, &news);
        if (pause) {
            struct timespec until = as_timespec(now + pause);
            pthread_cond_timedwait(&waiter->changed, &waiter->mutex, &until);
        } else {
            waiter->count = 0;
            pthread_mutex_unlock(&waiter->mutex);
            eventfd_write(waiter->wake_fd, news);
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
