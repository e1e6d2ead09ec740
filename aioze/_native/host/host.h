/* What Python calls in the extension, apart from the dispatcher. cffi reads this file too, without
 * the preprocessor lines. */
#pragma once

/* ---- ring.c: a command list with a ring of events ----
 *
 * Each append signals the next event of the ring and waits for the one before it. The caller keeps
 * at least four events unused, so an event comes round only after its one waiter has ended.
 *
 * A ring with no events encodes a regular list, with a barrier before each command. */

struct aioze_ring;

struct aioze_ring *aioze_ring_new(const struct aioze_api *api, ze_device_handle_t device,
                                  ze_command_list_handle_t list, ze_event_handle_t *events,
                                  uint32_t size);
void aioze_ring_free(struct aioze_ring *ring);
/* For a ring that the dispatcher has let go of. Returns success if the list is empty or the device
 * is lost, NOT_READY if work is running, and else the error that keeps the driver from telling. */
uint32_t aioze_ring_drain(struct aioze_ring *ring);
/* Returns the name of the call that last failed. */
const char *aioze_ring_failed_call(const struct aioze_ring *ring);

/* ---- batches.c: regular lists on a queue, in place of a ring's immediate list ---- */

enum { AIOZE_BATCHES = 16 };

void aioze_ring_use_queue(struct aioze_ring *ring, ze_command_queue_handle_t queue,
                          ze_command_list_handle_t *lists, ze_fence_handle_t *fences);

/* ---- launch.c ----
 *
 * A launch's `layout` is 32-bit words: whether the kernel prints, the number of arguments, then the
 * kind and size of each. Its `grid` is six such words: group size, then group counts. Its `values`
 * have no padding; a pointer, or a size of local memory, takes eight bytes. */

enum { AIOZE_ARGUMENT_VALUE = 0, AIOZE_ARGUMENT_POINTER = 1, AIOZE_ARGUMENT_LOCAL = 2 };

/* Drivers print through C's stdout, which keeps text back unless it is a terminal. */
void aioze_flush_output(void);

/* ---- copy.c: one host copy ----
 *
 * A `plan` is 64-bit words: the item size, the number of dimensions, the number of parts, and
 * whether to write past the cache; for each dimension its extent and its two strides (destination
 * first); for each part its offset, its length and the width of the numbers whose bytes are
 * reversed. With no parts, items are copied whole. A copy takes `count` items from the `first` in C
 * order. */

void aioze_memcpy(uintptr_t dst, uintptr_t src, size_t size);
void aioze_copy(const char *plan, uintptr_t dst, uintptr_t src, uint64_t first, uint64_t count);

/* ---- library.c ---- */

/* dlopen without the GIL: a driver can take a second to load. */
void *aioze_library_open(const char *path, char *error, size_t size);
void *aioze_library_symbol(void *library, const char *name);
/* The minor API version that introduced one of the functions of ze.h. */
uint32_t aioze_function_since(const char *name);
