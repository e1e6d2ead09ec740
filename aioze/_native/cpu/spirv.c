/* Reads what the driver must know of a SPIR-V module. OpenCL runtimes crash on a truncated module,
 * and tell nothing about its kernels' arguments. The positions of words are those of the
 * specification's tables, where word 0 holds an instruction's length and opcode. */
#include "cpu.h"

enum {
    MAGIC = 0x07230203,
    HEADER_WORDS = 5,
    ID_BOUND = 3, /* the word of the header that is greater than every id */
    MAX_ID_BOUND = 1 << 22,
    OP_MEMORY_MODEL = 14,
    OP_ENTRY_POINT = 15,
    OP_TYPE_BOOL = 20,
    OP_TYPE_INT = 21,
    OP_TYPE_FLOAT = 22,
    OP_TYPE_VECTOR = 23,
    OP_TYPE_IMAGE = 25,
    OP_TYPE_SAMPLER = 26,
    OP_TYPE_POINTER = 32,
    OP_SPEC_CONSTANT_TRUE = 48,
    OP_SPEC_CONSTANT = 50,
    OP_FUNCTION = 54,
    OP_FUNCTION_PARAMETER = 55,
    OP_FUNCTION_END = 56,
    OP_FUNCTION_CALL = 57,
    OP_DECORATE = 71,
    DECORATION_SPEC_ID = 1,
    DECORATION_LINKAGE = 41,
    LINKAGE_IMPORT = 1,
    STORAGE_WORKGROUP = 4,
    STORAGE_FUNCTION = 7,
    PHYSICAL_64 = 2,
    MEMORY_MODEL_OPENCL = 2,
};

static uint32_t opcode(const uint32_t *instruction) { return *instruction & 0xffff; }
static uint32_t length(const uint32_t *instruction) { return *instruction >> 16; }

/* Returns word `n` of an instruction, or zero past its end or if there is no instruction. */
static uint32_t word(const uint32_t *instruction, uint32_t n) {
    return instruction && n < length(instruction) ? instruction[n] : 0;
}

static const char *entry_point_name(const uint32_t *instruction) {
    return (const char *)(instruction + 3);
}

#define EACH_INSTRUCTION(instruction, module)                                                      \
    for (const uint32_t *instruction = (module)->words + HEADER_WORDS;                             \
         instruction < (module)->words + (module)->count; instruction += length(instruction))

/* Returns the first instruction with an opcode in [low, high] whose word `n` is `id`, or null. */
static const uint32_t *find(const struct spirv *module, uint32_t low, uint32_t high, uint32_t n,
                            uint32_t id) {
    EACH_INSTRUCTION(instruction, module)
        if (opcode(instruction) >= low && opcode(instruction) <= high && word(instruction, n) == id)
            return instruction;
    return NULL;
}

static const uint32_t *find_type(const struct spirv *module, uint32_t id) {
    return find(module, OP_TYPE_BOOL, OP_TYPE_POINTER, 1, id);
}

/* Returns a fault if the module names a function that it lacks. `defined` has a flag for each
 * id. */
static const char *missing_function(const struct spirv *module, bool *defined) {
    uint32_t bound = module->words[ID_BOUND];
    EACH_INSTRUCTION(instruction, module)
        if (opcode(instruction) == OP_FUNCTION && word(instruction, 2) < bound)
            defined[word(instruction, 2)] = true;
    EACH_INSTRUCTION(instruction, module) {
        uint32_t op = opcode(instruction), id = word(instruction, op == OP_ENTRY_POINT ? 2 : 3);
        if ((op == OP_ENTRY_POINT || op == OP_FUNCTION_CALL) && (id >= bound || !defined[id]))
            return "it names a function that it does not hold";
    }
    return NULL;
}

const char *spirv_fault(const struct spirv *module) {
    if (module->count <= HEADER_WORDS || module->words[0] != MAGIC)
        return "it has no SPIR-V header";
    if (module->words[ID_BOUND] > MAX_ID_BOUND)
        return "its id bound is over the limit of SPIR-V";
    bool in_function = false, is_for_opencl = false;
    EACH_INSTRUCTION(instruction, module) {
        size_t left = (size_t)(module->words + module->count - instruction);
        if (!length(instruction) || length(instruction) > left) return "an instruction is cut off";
        if (opcode(instruction) == OP_FUNCTION) in_function = true;
        if (opcode(instruction) == OP_FUNCTION_END) in_function = false;
        if (opcode(instruction) == OP_MEMORY_MODEL)
            is_for_opencl = word(instruction, 1) == PHYSICAL_64 &&
                     word(instruction, 2) == MEMORY_MODEL_OPENCL;
        if (opcode(instruction) == OP_ENTRY_POINT &&
            (length(instruction) < 4 || !memchr(instruction + 3, 0, (length(instruction) - 3) * 4)))
            return "an entry point has no name";
    }
    if (in_function) return "a function is cut off";
    if (!is_for_opencl) return "it is not for OpenCL with 64-bit addresses";
    bool *defined = calloc(module->words[ID_BOUND] + 1, sizeof *defined);
    const char *fault = defined ? missing_function(module, defined) : "out of memory";
    free(defined);
    return fault;
}

ze_result_t spirv_list_kernels(const struct spirv *module, struct module *out) {
    EACH_INSTRUCTION(instruction, module)
        if (opcode(instruction) == OP_ENTRY_POINT) {
            const char *name = entry_point_name(instruction);
            TRY(module_add_name(out, name, strlen(name)));
        }
    return ZE_RESULT_SUCCESS;
}

bool spirv_has_kernel(const struct spirv *module, const char *name) {
    EACH_INSTRUCTION(instruction, module)
        if (opcode(instruction) == OP_ENTRY_POINT && !strcmp(entry_point_name(instruction), name))
            return true;
    return false;
}

bool spirv_imports(const struct spirv *module, const char *name) {
    size_t size = strlen(name) + 1, last = 3 + (size + 3) / 4;
    EACH_INSTRUCTION(instruction, module)
        if (opcode(instruction) == OP_DECORATE && word(instruction, 2) == DECORATION_LINKAGE &&
            length(instruction) == last + 1 && instruction[last] == LINKAGE_IMPORT &&
            !memcmp(instruction + 3, name, size))
            return true;
    return false;
}

static uint32_t scalar_size(const uint32_t *type) {
    if (!type) return 0;
    if (opcode(type) == OP_TYPE_BOOL) return 1;
    bool number = opcode(type) == OP_TYPE_INT || opcode(type) == OP_TYPE_FLOAT;
    return number && word(type, 2) <= 64 ? word(type, 2) / 8 : 0;
}

static struct argument describe_type(const struct spirv *module, const uint32_t *type) {
    if (type && opcode(type) == OP_TYPE_POINTER) {
        if (word(type, 2) == STORAGE_FUNCTION) /* a struct by value: the runtime checks its size */
            return (struct argument){.kind = ARGUMENT_VALUE};
        bool local = word(type, 2) == STORAGE_WORKGROUP;
        return (struct argument){.kind = local ? ARGUMENT_LOCAL : ARGUMENT_POINTER, .size = 8};
    }
    if (type && opcode(type) == OP_TYPE_SAMPLER)
        return (struct argument){.kind = ARGUMENT_SAMPLER, .size = 8};
    /* Word 3 of an image's type is its dimensions less one, and word 9 is zero if it is
     * read-only. */
    if (type && opcode(type) == OP_TYPE_IMAGE)
        return (struct argument){.kind = ARGUMENT_IMAGE,
                                 .size = 8,
                                 .dimensions = (uint8_t)(word(type, 3) + 1),
                                 .writes = word(type, 9)};
    uint32_t size = scalar_size(type);
    if (type && opcode(type) == OP_TYPE_VECTOR && word(type, 3) <= 16)
        size = scalar_size(find_type(module, word(type, 2))) *
               (word(type, 3) == 3 ? 4 : word(type, 3));
    return (struct argument){.kind = ARGUMENT_VALUE, .size = size};
}

ze_result_t spirv_describe(const struct spirv *module, const char *name, struct kernel *out) {
    uint32_t function = 0;
    bool inside = false;
    EACH_INSTRUCTION(instruction, module) {
        uint32_t op = opcode(instruction);
        if (op == OP_ENTRY_POINT && !strcmp(entry_point_name(instruction), name))
            function = word(instruction, 2);
        if (op == OP_FUNCTION) inside = word(instruction, 2) == function;
        if (op != OP_FUNCTION_PARAMETER || !inside) continue;
        if (out->argument_count == MAX_ARGUMENTS)
            return refuse(ZE_RESULT_ERROR_UNSUPPORTED_SIZE,
                          "%s has too many arguments; the limit is %d", name, MAX_ARGUMENTS);
        out->arguments[out->argument_count++] =
            describe_type(module, find_type(module, word(instruction, 1)));
    }
    return ZE_RESULT_SUCCESS;
}

size_t spirv_constant_size(const struct spirv *module, uint32_t id) {
    EACH_INSTRUCTION(instruction, module)
        if (opcode(instruction) == OP_DECORATE && word(instruction, 2) == DECORATION_SPEC_ID &&
            word(instruction, 3) == id) {
            const uint32_t *constant =
                find(module, OP_SPEC_CONSTANT_TRUE, OP_SPEC_CONSTANT, 2, word(instruction, 1));
            return constant ? scalar_size(find_type(module, word(constant, 1))) : 0;
        }
    return 0;
}
