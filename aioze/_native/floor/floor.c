/* The benchmark's floor, which floor.h describes. */
#include <dlfcn.h>
#include <stdlib.h>

#include "../cuda/api.h"
#include "../host/api.h"
#include "floor.h"

enum { LANES = 3 };

/* The handles are CUDA's or Level Zero's. `empty` and `work` are kernels. */
struct aioze_floor {
    const struct aioze_api *ze; /* null on CUDA */
    struct cuda cu;
    void *context, *module, *event, *empty, *work, *lanes[LANES];
};

static int start_cuda(struct aioze_floor *floor, int ordinal, const char *ptx) {
    struct cuda *cu = &floor->cu;
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library || load_cuda(cu, library)) return -1;
    TRY(cu->DevicePrimaryCtxRetain(&floor->context, ordinal));
    TRY(cu->CtxSetCurrent(floor->context));
    TRY(cu->ModuleLoadDataEx(&floor->module, ptx, 0, NULL, NULL));
    TRY(cu->ModuleGetFunction(&floor->empty, floor->module, "empty"));
    TRY(cu->ModuleGetFunction(&floor->work, floor->module, "work"));
    for (int i = 0; i < LANES; i++) TRY(cu->StreamCreate(&floor->lanes[i], CU_STREAM_NON_BLOCKING));
    return 0;
}

struct aioze_floor *aioze_floor_on_cuda(int ordinal, const char *ptx) {
    struct aioze_floor *floor = calloc(1, sizeof *floor);
    if (!floor || !start_cuda(floor, ordinal, ptx)) return floor;
    aioze_floor_free(floor);
    return NULL;
}

struct aioze_floor *aioze_floor_on_level_zero(const struct aioze_api *api,
                                              ze_command_list_handle_t *lists,
                                              ze_event_handle_t event, ze_kernel_handle_t empty,
                                              ze_kernel_handle_t work) {
    if (api->zeKernelSetGroupSize(empty, 1, 1, 1) || api->zeKernelSetGroupSize(work, 1, 1, 1))
        return NULL;
    struct aioze_floor *floor = malloc(sizeof *floor);
    if (floor)
        *floor = (struct aioze_floor){.ze = api, .event = event, .empty = empty, .work = work,
                                      .lanes = {lists[0], lists[1], lists[2]}};
    return floor;
}

void aioze_floor_free(struct aioze_floor *floor) {
    for (int i = 0; !floor->ze && i < LANES; i++)
        if (floor->lanes[i]) floor->cu.StreamDestroy(floor->lanes[i]);
    if (floor->module) floor->cu.ModuleUnload(floor->module);
    free(floor);
}

static int submit(const struct aioze_floor *floor, aioze_floor_step step) {
    const struct aioze_api *ze = floor->ze;
    void *lane = floor->lanes[step.lane], *dst = (void *)step.dst, *src = (void *)step.src;
    void *kernel = dst ? floor->work : floor->empty, *arguments[] = {&dst, &step.iterations};
    if (!ze && step.size) return floor->cu.MemcpyAsync(dst, src, step.size, lane);
    if (!ze) return floor->cu.LaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, lane, arguments, NULL);
    if (step.size)
        return ze->zeCommandListAppendMemoryCopy(lane, dst, src, step.size, NULL, 0, NULL);
    for (uint32_t i = 0; dst && i < 2; i++)
        TRY(ze->zeKernelSetArgumentValue(kernel, i, sizeof(uint64_t), arguments[i]));
    return ze->zeCommandListAppendLaunchKernel(lane, kernel, &(ze_group_count_t){1, 1, 1}, NULL, 0,
                                               NULL);
}

static int wait_for_lane(const struct aioze_floor *floor, void *lane) {
    const struct aioze_api *ze = floor->ze;
    if (!ze) return floor->cu.StreamSynchronize(lane);
    TRY(ze->zeCommandListAppendBarrier(lane, floor->event, 0, NULL));
    ze_result_t result;
    while ((result = ze->zeEventQueryStatus(floor->event)) == ZE_RESULT_NOT_READY) sched_yield();
    return result ? result : ze->zeEventHostReset(floor->event);
}

int aioze_floor_run(struct aioze_floor *floor, const aioze_floor_step *steps, uint32_t count,
                    uint32_t repeats, double *seconds, uint32_t samples) {
    if (!floor->ze) TRY(floor->cu.CtxSetCurrent(floor->context));
    for (uint32_t sample = 0; sample < samples; sample++) {
        uint64_t began = now_ns();
        for (uint32_t repeat = 0; repeat < repeats; repeat++)
            for (uint32_t i = 0; i < count; i++) TRY(submit(floor, steps[i]));
        for (uint32_t i = 0; i < count; i++) TRY(wait_for_lane(floor, floor->lanes[steps[i].lane]));
        seconds[sample] = (double)(now_ns() - began) / SECOND;
    }
    return 0;
}
