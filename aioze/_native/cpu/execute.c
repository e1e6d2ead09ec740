/* What an engine does with a command. None of it holds the driver's mutex. */
#include "../pattern.h"
#include "cpu.h"

uint64_t checksum(const char *bytes, size_t size) {
    uint64_t sum = 0;
    for (size_t i = 0; i < size; i++) sum = sum * 31 + (unsigned char)bytes[i];
    return sum;
}

static ze_result_t run_copy(const struct command *command) {
    const struct pitched *dst = &command->dst, *src = &command->src;
    if (command->has_checksum)
        REQUIRE(checksum(src->address, src->span) == command->checksum, INVALID_ARGUMENT,
                "the host changed the source of a pending copy");
    for (size_t z = 0; z < command->depth; z++)
        for (size_t y = 0; y < command->height; y++)
            memcpy(dst->address + z * dst->slice_pitch + y * dst->pitch,
                   src->address + z * src->slice_pitch + y * src->pitch, command->width);
    return ZE_RESULT_SUCCESS;
}

ze_result_t execute(struct engine *engine, const struct command *command) {
    switch (command->kind) {
    case AIOZE_COPY:
        return run_copy(command);
    case AIOZE_FILL:
        repeat_pattern(command->dst.address, command->width, command->data, command->data_size);
        return ZE_RESULT_SUCCESS;
    case AIOZE_LAUNCH:
        return run_kernel(engine, command);
    default:
        return ZE_RESULT_SUCCESS;
    }
}
