/* launch.c and feeder.c, as Python calls them. cffi reads this file after host.h. */
#pragma once

enum { AIOZE_ARGUMENT_VALUE = 0, AIOZE_ARGUMENT_POINTER = 1, AIOZE_ARGUMENT_LOCAL = 2 };

/* `layout` is 32-bit words: whether the kernel prints, the number of arguments, then the kind and
 * size of each. `grid` is six such words: group size, then group counts. `values` has no padding;
 * a pointer, or a size of local memory, takes eight bytes. */
uint32_t aioze_ring_launch(struct aioze_ring *ring, ze_kernel_handle_t kernel, const char *layout,
                           const char *grid, const char *values);
/* `offset` is null, or three such words. It stays in the kernel's handle. */
uint32_t aioze_ring_launch_special(struct aioze_ring *ring, ze_kernel_handle_t kernel,
                                   const char *layout, const char *grid, const char *values,
                                   const char *offset, int cooperative);

/* ---- feeder.c: a thread that appends launches to a ring's immediate list ----
 *
 * Until it is idle, nobody else appends to that list or sets up a kernel of that device. */

enum { AIOZE_MAX_FED_BYTES = 512 };

/* Returns whether the thread has started. Call it once, and the next four only after that. */
int aioze_feeder_start(struct aioze_ring *ring, ze_driver_handle_t driver);
/* Each launch is a kernel's handle, a grid, a layout and values, and counts as one of the ring's
 * pending commands at once. The list is not empty. */
void aioze_feeder_give(struct aioze_ring *ring, const char *launches, size_t size);
int aioze_feeder_is_idle(const struct aioze_ring *ring);
/* After a refusal, the driver's message about it; it may be empty. */
const char *aioze_feeder_description(const struct aioze_ring *ring);
/* After a refusal, drops that launch and all behind it. */
void aioze_feeder_forget(struct aioze_ring *ring);
/* The thread halts at a refusal, and retiring fails once it has got that far. This tells it from
 * a failure of the device. */
int aioze_feeder_was_refused(const struct aioze_ring *ring);
/* Sleeps until the thread is idle or has halted. Not for the loop. */
void aioze_feeder_wait(const struct aioze_ring *ring);
/* Ends the thread after its current append. */
void aioze_feeder_stop(struct aioze_ring *ring);

/* Drivers print through C's stdout, which keeps text back unless it is a terminal. */
void aioze_flush_output(void);
