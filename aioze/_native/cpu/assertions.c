/* Device assertions. Intel's GPU compiler supplies __assert_fail, and the CPU runtime does not, so
 * the driver links one in. That function cannot stop a work-item, so it leaves a note in a global,
 * which fails the launch afterwards. */
#include "opencl.h"

/* The note, as the host reads the four words of `aioze_assertion`. */
struct assertion {
    const char *condition, *file;
    uint64_t line, failed;
};

static const char SUPPORT[] =
    "global volatile ulong aioze_assertion[4];\n"
    "void __assert_fail(constant char *condition, constant char *file, int line,\n"
    "                   constant char *function) {\n"
    "    if (atomic_xchg((global volatile int *)&aioze_assertion[3], 1)) return;\n"
    "    aioze_assertion[0] = (ulong)condition;\n"
    "    aioze_assertion[1] = (ulong)file;\n"
    "    aioze_assertion[2] = line;\n"
    "}\n";

const char *assertion_support(ze_module_handle_t module) {
    for (uint32_t i = 0; cl.GetGlobalPointer && i < module->part_count; i++)
        if (spirv_imports(&module->parts[i], "__assert_fail")) return SUPPORT;
    return NULL;
}

void locate_assertion_note(ze_module_handle_t module) {
    size_t size;
    void *address = NULL;
    if (assertion_support(module) &&
        !cl.GetGlobalPointer(cl.device, module->program, "aioze_assertion", &size, &address))
        module->assertion = address;
}

ze_result_t check_assertion(ze_module_handle_t module) {
    volatile struct assertion *note = module->assertion;
    if (!note || !note->failed) return ZE_RESULT_SUCCESS;
    ze_result_t result = refuse(
        ZE_RESULT_ERROR_DEVICE_LOST, "%s:%d: the device assertion `%s` failed",
        note->file ? note->file : "?", (int)note->line, note->condition ? note->condition : "?");
    fprintf(stderr, "%s\n", last_description());
    return result;
}
