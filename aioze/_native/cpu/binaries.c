/* The native binary of a module. It has a header, then each SPIR-V part, and last the OpenCL
 * runtime's own binary, each after its length. The parts come along because the runtime tells
 * nothing about arguments. There is a checksum because the runtime crashes on a damaged binary. */
#include "opencl.h"

#define MAGIC "aioze CPU code\n"

struct header {
    char magic[sizeof MAGIC];
    uint64_t size, checksum; /* of what follows */
    uint32_t part_count, wide_offsets;
};

static char *put_with_length(char *at, const void *data, size_t size) {
    return mempcpy(mempcpy(at, &size, sizeof size), data, size);
}

ze_result_t zeModuleGetNativeBinary(ze_module_handle_t module, size_t *size, uint8_t *binary) {
    ENTER(module, MODULE);
    PRESERVE_SIGNAL_HANDLERS();
    size_t length = 0;
    cl.GetProgramInfo(module->program, CL_PROGRAM_BINARY_SIZES, sizeof length, &length, NULL);
    struct header header = {MAGIC, sizeof length + length, 0, module->part_count,
                            module->wide_offsets};
    for (uint32_t i = 0; i < module->part_count; i++)
        header.size += sizeof length + 4 * module->parts[i].count;
    char *whole = malloc(sizeof header + header.size);
    ALLOCATED(whole);
    char *at = whole + sizeof header;
    for (uint32_t i = 0; i < module->part_count; i++)
        at = put_with_length(at, module->parts[i].words, 4 * module->parts[i].count);
    at = mempcpy(at, &length, sizeof length);
    ze_result_t result;
    if (!length || cl.GetProgramInfo(module->program, CL_PROGRAM_BINARIES, sizeof at, &at, NULL)) {
        result = refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, "the OpenCL runtime gives no binary");
    } else {
        header.checksum = checksum(whole + sizeof header, header.size);
        memcpy(whole, &header, sizeof header);
        result = copy_out(whole, sizeof header + header.size, size, binary);
    }
    free(whole);
    return result;
}

bool is_saved_binary(const struct input *input) {
    return input->size >= sizeof(struct header) && !memcmp(input->data, MAGIC, sizeof MAGIC);
}

static ze_result_t reject(ze_module_build_log_handle_t log, const char *reason) {
    add_to_log(log, "%s", reason);
    return ZE_RESULT_ERROR_INVALID_NATIVE_BINARY;
}

ze_result_t restore_binary(ze_module_handle_t module, const struct input *input,
                           ze_module_build_log_handle_t log) {
    static const char damaged[] = "the binary is cut off or damaged; compile the source again";
    struct header header;
    memcpy(&header, input->data, sizeof header);
    const uint8_t *at = input->data + sizeof header;
    if (header.size != input->size - sizeof header ||
        header.checksum != checksum((const char *)at, header.size))
        return reject(log, damaged);
    module->wide_offsets = header.wide_offsets;
    size_t left = header.size, size;
    for (uint32_t i = 0;; i++) {
        if (left < sizeof size) return reject(log, damaged);
        memcpy(&size, at, sizeof size);
        at += sizeof size;
        left -= sizeof size;
        if (size > left) return reject(log, damaged);
        if (i == header.part_count) break;
        TRY(add_part(module, at, size, log));
        at += size;
        left -= size;
    }
    if (size != left) return reject(log, damaged);
    int error;
    module->program =
        cl.CreateProgramWithBinary(cl.context, 1, &cl.device, &size, &at, NULL, &error);
    if (module->program) return ZE_RESULT_SUCCESS;
    return reject(log, "the binary is of another OpenCL runtime or processor; "
                       "compile the source again");
}
