/* What Python calls in the extension. cffi reads this file too, without the preprocessor lines. */
#pragma once

/* ---- ring.c, appends.c: a command list with a ring of events ----
 *
 * Each append signals the next event of the ring and waits for the one before it. The caller keeps
 * at least four slots unused, so an event comes round only after its one waiter has ended.
 *
 * A ring with no events records a regular list, with a barrier before each command. */

struct aioze_ring;

struct aioze_ring *aioze_ring_new(const struct aioze_api *api, ze_device_handle_t device,
                                  ze_command_list_handle_t list, ze_event_handle_t *events,
                                  uint32_t size);
void aioze_ring_free(struct aioze_ring *ring);

/* Beside a busy Python thread, every call costs a whole switch interval to get the GIL back. With
 * `patience` set, the next append to an empty list also waits that long for its command. If that
 * has ended, `retired` says so, and the caller clears that before it retires any more. */
struct aioze_linger {
    uint32_t patience, retired;
};

struct aioze_linger *aioze_ring_linger(struct aioze_ring *ring);

/* Appends return a ze_result_t. */
uint32_t aioze_ring_copy(struct aioze_ring *ring, uintptr_t dst, uintptr_t src, size_t size);
/* The source is memory of another context. */
uint32_t aioze_ring_copy_from(struct aioze_ring *ring, uintptr_t dst, ze_context_handle_t context,
                              uintptr_t src, size_t size);
/* Copies `src` to the pinned block `staging` at once, then appends a copy from there. */
uint32_t aioze_ring_upload(struct aioze_ring *ring, uintptr_t dst, uintptr_t staging, uintptr_t src,
                           size_t size);
uint32_t aioze_ring_copy_region(struct aioze_ring *ring, uintptr_t dst, uintptr_t src,
                                uint32_t width, uint32_t height, uint32_t depth, uint32_t dst_pitch,
                                uint32_t src_pitch, uint32_t dst_slice, uint32_t src_slice);
uint32_t aioze_ring_fill(struct aioze_ring *ring, uintptr_t dst, const char *pattern,
                         size_t pattern_size, size_t size);
uint32_t aioze_ring_prefetch(struct aioze_ring *ring, uintptr_t address, size_t size);
uint32_t aioze_ring_advise(struct aioze_ring *ring, uintptr_t address, size_t size,
                           ze_memory_advice_t advice);
/* Runs a closed regular list, which begins and ends with a barrier and is not running. With a
 * queue, no batch may be open. */
uint32_t aioze_ring_execute(struct aioze_ring *ring, ze_command_list_handle_t list);
/* Counts the next slot's event as pending: other code signals it. */
void aioze_ring_expect(struct aioze_ring *ring);
/* After a failed append, which may have left part of its work on the list: gives up that slot, and
 * appends a barrier in the next. Both count as ended once the barrier has. */
uint32_t aioze_ring_fence(struct aioze_ring *ring);

/* Retires ended commands, up to `pending`, and returns how many; -1 if the device has failed.
 * If none has ended it keeps asking for `patience` nanoseconds. */
int aioze_ring_retire(struct aioze_ring *ring, uint32_t pending, uint32_t patience);
/* Retires what has ended, and returns whether the list is empty or the device lost. */
bool aioze_ring_drain(struct aioze_ring *ring);
/* The event of the append with this number, counted from zero. */
ze_event_handle_t aioze_ring_event(struct aioze_ring *ring, uint64_t position);
/* The result and the name of the call that last failed. */
uint32_t aioze_ring_failure(const struct aioze_ring *ring);
const char *aioze_ring_failed_call(const struct aioze_ring *ring);

/* ---- batches.c: regular lists on a queue, in place of a ring's immediate list ---- */

enum { AIOZE_BATCHES = 16 };

void aioze_ring_use_queue(struct aioze_ring *ring, ze_command_queue_handle_t queue,
                          ze_command_list_handle_t *lists, ze_fence_handle_t *fences);
/* Ask before each append. It answers NOT_READY while too many batches are running. */
uint32_t aioze_ring_make_room(struct aioze_ring *ring);
/* Hands the open batch to the queue. If that fails, its commands no longer count as appended. */
uint32_t aioze_ring_send(struct aioze_ring *ring);

/* ---- waiter.c: the thread that watches list heads while the loop sleeps ---- */

struct aioze_waiter;

struct aioze_waiter *aioze_waiter_new(int wake_fd);
void aioze_waiter_free(struct aioze_waiter *waiter);
/* Writes to the descriptor once any of these rings has news. If the news is that a command is about
 * to end, the value's upper half is how many nanoseconds to poll for. Until aioze_waiter_disarm()
 * returns, the caller retires nothing from the rings, and keeps the array alive. */
void aioze_waiter_arm(struct aioze_waiter *waiter, struct aioze_ring **rings, uint32_t count);
void aioze_waiter_disarm(struct aioze_waiter *waiter);

/* ---- copy.c, copier.c: host copies, on the caller's thread or on a pool's ----
 *
 * A `plan` is 64-bit words: the item size, the number of dimensions, the number of parts, and
 * whether to write past the cache; for each dimension its extent and its two strides (destination
 * first); for each part its offset, its length and the width of the numbers whose bytes are
 * reversed. With no parts, items are copied whole. A copy takes `count` items from the `first` in C
 * order. */

struct aioze_copier;

void aioze_memcpy(uintptr_t dst, uintptr_t src, size_t size);
void aioze_copy(const char *plan, uintptr_t dst, uintptr_t src, uint64_t first, uint64_t count);

struct aioze_copier *aioze_copier_new(int wake_fd, uint32_t max_threads);
/* Waits for the copies that were started. Not for the loop. */
void aioze_copier_wait(struct aioze_copier *copier);
void aioze_copier_free(struct aioze_copier *copier);
/* Returns an errno value. The descriptor is written when the copy has ended. */
int aioze_copier_start(struct aioze_copier *copier, uint64_t ticket, const char *plan,
                       uintptr_t dst, uintptr_t src, uint64_t first, uint64_t count);
/* The ticket of one ended copy, or zero. */
uint64_t aioze_copier_take(struct aioze_copier *copier);

/* ---- library.c ---- */

/* dlopen without the GIL: a driver can take a second to load. */
void *aioze_library_open(const char *path, char *error, size_t size);
void *aioze_library_symbol(void *library, const char *name);
/* The minor API version that introduced one of the functions of ze.h. */
uint32_t aioze_function_since(const char *name);
