/* The benchmark's floor: the same work in C, straight on a vendor's driver, with no events to
 * pool and no hazards to track. cffi reads this file too, without the preprocessor lines. */
#pragma once

struct aioze_floor;

/* One command: a copy if `size` is not zero, and otherwise a launch of one work-item. The launch
 * runs the kernel `work` on `dst` for `iterations` or, if there is no `dst`, the kernel `empty`. */
typedef struct {
    uint32_t lane; /* 0 computes, 1 uploads, 2 downloads */
    uintptr_t dst, src;
    size_t size;
    int64_t iterations;
} aioze_floor_step;

/* These two create a floor, or return null on failure. The one on CUDA runs in the device's primary
 * context. The one on Level Zero borrows its handles, and takes a list for each lane. */
struct aioze_floor *aioze_floor_on_cuda(int ordinal, const char *ptx);
struct aioze_floor *aioze_floor_on_level_zero(const struct aioze_api *api,
                                              ze_command_list_handle_t *lists,
                                              ze_event_handle_t event, ze_kernel_handle_t empty,
                                              ze_kernel_handle_t work);
void aioze_floor_free(struct aioze_floor *floor);

/* Takes `samples` timings, each of submitting the steps `repeats` times and waiting for them all.
 * Returns the driver's result. */
int aioze_floor_run(struct aioze_floor *floor, const aioze_floor_step *steps, uint32_t count,
                    uint32_t repeats, double *seconds, uint32_t samples);
