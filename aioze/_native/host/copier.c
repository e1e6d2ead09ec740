/* The threads that run host copies. They start as they are needed, and never take the GIL. */
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "api.h"

struct job {
    struct job *next;
    uint64_t ticket, first, count;
    const char *plan;
    uintptr_t dst, src;
};

struct jobs {
    struct job *head, *tail;
};

struct aioze_copier {
    pthread_mutex_t mutex;
    pthread_cond_t work, quiet;
    struct jobs waiting, ended;
    int wake_fd;
    bool stopping;
    uint32_t unfinished, thread_count, max_threads;
    pthread_t threads[];
};

static void push(struct jobs *jobs, struct job *job) {
    job->next = NULL;
    *(jobs->head ? &jobs->tail->next : &jobs->head) = job;
    jobs->tail = job;
}

static struct job *pop(struct jobs *jobs) {
    struct job *job = jobs->head;
    if (job) jobs->head = job->next;
    return job;
}

static void *work(void *argument) {
    struct aioze_copier *copier = argument;
    pthread_mutex_lock(&copier->mutex);
    while (!copier->stopping) {
        struct job *job = pop(&copier->waiting);
        if (!job) {
            pthread_cond_wait(&copier->work, &copier->mutex);
            continue;
        }
        pthread_mutex_unlock(&copier->mutex);
        aioze_copy(job->plan, job->dst, job->src, job->first, job->count);
        pthread_mutex_lock(&copier->mutex);
        bool announced = copier->ended.head; /* The loop takes every ticket when it wakes. */
        push(&copier->ended, job);
        if (!--copier->unfinished) pthread_cond_broadcast(&copier->quiet);
        if (announced) continue;
        pthread_mutex_unlock(&copier->mutex);
        eventfd_write(copier->wake_fd, 1);
        pthread_mutex_lock(&copier->mutex);
    }
    pthread_mutex_unlock(&copier->mutex);
    return NULL;
}

struct aioze_copier *aioze_copier_new(int wake_fd, uint32_t max_threads) {
    struct aioze_copier *copier = calloc(1, sizeof *copier + max_threads * sizeof(pthread_t));
    if (!copier) return NULL;
    pthread_mutex_init(&copier->mutex, NULL);
    init_condition(&copier->work);
    init_condition(&copier->quiet);
    copier->wake_fd = wake_fd;
    copier->max_threads = max_threads;
    return copier;
}

void aioze_copier_wait(struct aioze_copier *copier) {
    pthread_mutex_lock(&copier->mutex);
    while (copier->unfinished) pthread_cond_wait(&copier->quiet, &copier->mutex);
    pthread_mutex_unlock(&copier->mutex);
}

void aioze_copier_free(struct aioze_copier *copier) {
    aioze_copier_wait(copier);
    pthread_mutex_lock(&copier->mutex);
    copier->stopping = true;
    pthread_mutex_unlock(&copier->mutex);
    pthread_cond_broadcast(&copier->work);
    for (uint32_t i = 0; i < copier->thread_count; i++) pthread_join(copier->threads[i], NULL);
    while (aioze_copier_take(copier)) continue;
    free(copier);
}

int aioze_copier_start(struct aioze_copier *copier, uint64_t ticket, const char *plan,
                       uintptr_t dst, uintptr_t src, uint64_t first, uint64_t count) {
    struct job *job = malloc(sizeof *job);
    if (!job) return ENOMEM;
    *job = (struct job){NULL, ticket, first, count, plan, dst, src};
    pthread_mutex_lock(&copier->mutex);
    int error = 0;
    if (copier->unfinished >= copier->thread_count && copier->thread_count < copier->max_threads) {
        error = start_thread(&copier->threads[copier->thread_count], "aioze-copier", work, copier);
        copier->thread_count += !error;
    }
    if (copier->thread_count) {
        error = 0;
        push(&copier->waiting, job);
        copier->unfinished++;
    }
    pthread_mutex_unlock(&copier->mutex);
    if (error) free(job);
    else pthread_cond_signal(&copier->work);
    return error;
}

uint64_t aioze_copier_take(struct aioze_copier *copier) {
    pthread_mutex_lock(&copier->mutex);
    struct job *job = pop(&copier->ended);
    pthread_mutex_unlock(&copier->mutex);
    uint64_t ticket = job ? job->ticket : 0;
    free(job);
    return ticket;
}
