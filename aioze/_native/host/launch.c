/* Sets a kernel up, and appends its launch. host.h describes the grid, the layout and the values. */
#include <stdio.h>
#include <string.h>

#include "api.h"

enum { GRID_WORDS = 6 };

static uint32_t word(const char *words, size_t index) {
    uint32_t value;
    memcpy(&value, words + 4 * index, sizeof value);
    return value;
}

static const char *grid_of(const struct aioze_phase *phase) { return (const char *)(phase + 1); }

static const char *layout_of(const struct aioze_phase *phase) {
    return grid_of(phase) + 4 * GRID_WORDS;
}

static uint32_t argument_count(const char *layout) { return word(layout, 1); }
static uint32_t argument_kind(const char *layout, uint32_t i) { return word(layout, 2 + 2 * i); }
static uint32_t argument_size(const char *layout, uint32_t i) { return word(layout, 3 + 2 * i); }

static const char *values_after(const char *layout) {
    return layout + 8 + 8 * argument_count(layout);
}

bool launch_prints(const struct aioze_phase *phase) { return word(layout_of(phase), 0); }

void hash_launch(const struct aioze_phase *phase, uint64_t *alike, uint64_t *same) {
    const char *layout = layout_of(phase), *values = values_after(layout);
    uint64_t hash = phase->dst;
    for (int i = 0; i < GRID_WORDS; i++) hash = hash * 31 + word(grid_of(phase), i);
    *alike = hash++;
    for (uint32_t i = 0; i < argument_count(layout); i++) {
        uint32_t size = argument_size(layout, i);
        if (argument_kind(layout, i) != AIOZE_ARGUMENT_POINTER)
            for (uint32_t at = 0; at < size; at++) hash = hash * 1000003 + (uint8_t)values[at];
        values += size;
    }
    *same = hash;
}

static ze_result_t set_arguments(struct aioze_ring *ring, ze_kernel_handle_t kernel,
                                 const char *layout) {
    const char *values = values_after(layout);
    for (uint32_t i = 0; i < argument_count(layout); i++) {
        uint32_t kind = argument_kind(layout, i), size = argument_size(layout, i);
        uint64_t number = 0; /* Drivers expect a value of up to eight bytes to be aligned. */
        if (size <= sizeof number) memcpy(&number, values, size);
        if (kind == AIOZE_ARGUMENT_LOCAL) CALL(zeKernelSetArgumentValue, kernel, i, number, NULL);
        else if (kind == AIOZE_ARGUMENT_POINTER)
            CALL(zeKernelSetArgumentValue, kernel, i, size, number ? &number : NULL);
        else
            CALL(zeKernelSetArgumentValue, kernel, i, size,
                 size <= sizeof number ? (const void *)&number : values);
        values += size;
    }
    return ZE_RESULT_SUCCESS;
}

/* Level Zero has no clusters, so the program brings the driver's own call along. */
struct cluster {
    ze_result_t (*append)(ze_command_list_handle_t, ze_kernel_handle_t, const ze_group_count_t *,
                          const uint32_t *, bool, ze_event_handle_t, uint32_t, ze_event_handle_t *);
    uint32_t extents[3];
};

static ze_result_t append_in_clusters(struct aioze_ring *ring, const struct aioze_phase *phase,
                                      ze_kernel_handle_t kernel, const ze_group_count_t *counts) {
    const char *layout = layout_of(phase), *tail = values_after(layout);
    for (uint32_t i = 0; i < argument_count(layout); i++) tail += argument_size(layout, i);
    struct cluster cluster;
    memcpy(&cluster, tail, sizeof cluster);
    struct append_events events;
    TRY(begin_append(ring, &events));
    ze_result_t result =
        cluster.append(ring->list, kernel, counts, cluster.extents,
                       phase->flags & AIOZE_COOPERATIVE, events.signal, events.count, events.waits);
    if (result) return fail(ring, result, "aiozeCudaAppendClusterLaunch");
    end_append(ring);
    return ZE_RESULT_SUCCESS;
}

ze_result_t append_launch(struct aioze_ring *ring, const struct aioze_phase *phase) {
    ze_kernel_handle_t kernel = (ze_kernel_handle_t)(uintptr_t)phase->dst;
    const char *grid = grid_of(phase);
    if (phase->flags & AIOZE_OFFSET) /* The offset stays in the kernel's handle. */
        CALL(zeKernelSetGlobalOffsetExp, kernel, (uint32_t)phase->src, (uint32_t)phase->width,
             (uint32_t)phase->other);
    CALL(zeKernelSetGroupSize, kernel, word(grid, 0), word(grid, 1), word(grid, 2));
    TRY(set_arguments(ring, kernel, layout_of(phase)));
    ze_group_count_t counts = {word(grid, 3), word(grid, 4), word(grid, 5)};
    if (phase->flags & AIOZE_CLUSTERED) return append_in_clusters(ring, phase, kernel, &counts);
    if (phase->flags & AIOZE_COOPERATIVE)
        APPEND(zeCommandListAppendLaunchCooperativeKernel, kernel, &counts);
    else APPEND(zeCommandListAppendLaunchKernel, kernel, &counts);
    return ZE_RESULT_SUCCESS;
}

void aioze_flush_output(void) { fflush(stdout); }
