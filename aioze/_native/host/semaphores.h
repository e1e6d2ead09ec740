/* Timeline semaphores: counters that only grow. cffi reads this file too.
 *
 * A wait and a signal are steps of the dispatcher, which tries them on the host whenever it polls.
 * No engine ever waits for a semaphore, because that would hold up unrelated work. */
#pragma once

/* A step of the kind AIOZE_DO_WATCH has one of these in `src`, its semaphore in `dst` and its value
 * in `width`. With zero in `src` it watches an event. */
enum { AIOZE_SEMAPHORE_WAIT = 1, AIOZE_SEMAPHORE_SIGNAL = 2 };

struct aioze_vulkan;

struct aioze_semaphore {
    uint64_t *counter;           /* aioze's own, in memory that processes share; or else null */
    struct aioze_vulkan *vulkan; /* the device that an imported one lives on */
    uint64_t handle;
};

/* ---- semaphores.c ---- */

/* Returns the descriptor of a new semaphore of aioze's own, or -1 with errno set. */
int aioze_semaphore_create(void);
int aioze_semaphore_is_own(int descriptor);
/* Returns zero, or -1 with errno set. The descriptor stays the caller's. */
int aioze_semaphore_map(int descriptor, struct aioze_semaphore *out);
/* Releases a semaphore of either kind, which no step may be using. */
void aioze_semaphore_release(const struct aioze_semaphore *semaphore);

/* Success if the counter is at the value or above, NOT_READY if it is below, or else an error. A
 * signal first raises the counter. Any thread may call this. */
uint32_t aioze_semaphore_try(const struct aioze_semaphore *semaphore, uint64_t action,
                             uint64_t value);

/* ---- vulkan.c: where these return an int, it is a VkResult ---- */

int aioze_vulkan_is_installed(void);
/* Opens the GPU with this UUID, for the life of the process. With `any_of_vendor`, another GPU of
 * that vendor will do. `out` stays null if Vulkan has no such GPU. This blocks. */
int aioze_vulkan_open(uint32_t vendor, const char *uuid, int any_of_vendor,
                      struct aioze_vulkan **out);
/* The descriptor stays the caller's. */
int aioze_vulkan_import(struct aioze_vulkan *vulkan, int descriptor, struct aioze_semaphore *out);
int aioze_vulkan_read(const struct aioze_semaphore *semaphore, uint64_t *value);
int aioze_vulkan_signal(const struct aioze_semaphore *semaphore, uint64_t value);
void aioze_vulkan_destroy(const struct aioze_semaphore *semaphore);
