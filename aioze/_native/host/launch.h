/* launch.c, as Python calls it. cffi reads this file after host.h. */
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
/* Drivers print through C's stdout, which keeps text back unless it is a terminal. */
void aioze_flush_output(void);
