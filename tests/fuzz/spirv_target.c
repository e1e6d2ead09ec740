/* Runs every function of the CPU driver's SPIR-V reader on one input. The input ends where an
 * unreadable page begins, so that reading past it is a crash even without a sanitizer. */
#include "../../aioze/_native/cpu/spirv.c"

#include <sys/mman.h>

enum { ROOM = 1 << 20, GUARD = 1 << 18 };

static struct spirv input;

/* The reader calls these two functions of the driver, so they have stand-ins here. */
ze_result_t refuse(ze_result_t code, const char *format, ...) {
    (void)format;
    return code;
}

ze_result_t module_add_name(struct module *module, const char *name, size_t length) {
    (void)module, (void)length;
    struct kernel kernel = {0};
    if (!spirv_has_kernel(&input, name)) abort();
    return spirv_describe(&input, name, &kernel);
}

/* Returns whether the reader takes the module. */
__attribute__((visibility("default"))) int read_spirv(const char *data, size_t size) {
    static char *pages;
    if (!pages) {
        pages = mmap(NULL, ROOM + GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages == MAP_FAILED || mprotect(pages, ROOM, PROT_READ | PROT_WRITE)) abort();
    }
    size = size > ROOM ? ROOM : size / 4 * 4;
    input = (struct spirv){memcpy(pages + ROOM - size, data, size), size / 4};
    if (spirv_fault(&input)) return 0;
    spirv_list_kernels(&input, NULL);
    spirv_imports(&input, "__assert_fail");
    for (uint32_t id = 0; id < 4; id++)
        if (spirv_constant_size(&input, id) > 8) abort();
    return 1;
}
