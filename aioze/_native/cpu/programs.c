/* Modules, on the OpenCL runtime.
 *
 * The "native" format is that of binaries.c or, for runtimes that take no SPIR-V, OpenCL C source
 * after SOURCE_PREFIX. Level Zero has no call that describes arguments, so the build log of a
 * module from source does: "@argument<tab>kernel<tab>name<tab>type<tab>address
 * space<tab>qualifiers". An image's address space is given as "image", and it is "const" if it is
 * read-only. */
#include "opencl.h"

#include <fcntl.h>
#include <unistd.h>

static const char SOURCE_PREFIX[] = "// aioze: OpenCL C\n";
static const char WIDE_OFFSETS[] = "-ze-opt-greater-than-4GB-buffer-required";

enum { LINK_OPTIONS_SIZE = 128 };

ze_result_t add_part(ze_module_handle_t module, const void *data, size_t size,
                     ze_module_build_log_handle_t log) {
    struct spirv *parts = realloc(module->parts, (module->part_count + 1) * sizeof *parts);
    ALLOCATED(parts);
    module->parts = parts;
    struct spirv *spirv = &parts[module->part_count];
    ALLOCATED(spirv->words = malloc(size + 1));
    module->part_count++;
    memcpy(spirv->words, data, size);
    spirv->count = size / 4;
    const char *fault = size % 4 ? "it ends inside a word" : spirv_fault(spirv);
    if (fault) {
        add_to_log(log, "the SPIR-V module is invalid: %s", fault);
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    }
    return spirv_list_kernels(spirv, &module->module);
}

static ze_result_t create_from_spirv(ze_module_handle_t module, const struct input *input,
                                     void **out, ze_module_build_log_handle_t log) {
    TRY(add_part(module, input->data, input->size, log));
    const struct spirv *spirv = &module->parts[module->part_count - 1];
    if (!cl.takes_spirv) {
        add_to_log(log, "this OpenCL runtime takes no SPIR-V; compile the source instead");
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    }
    int error;
    if (!(*out = cl.CreateProgramWithIL(cl.context, spirv->words, input->size, &error))) {
        add_to_log(log, "the OpenCL runtime rejects the module with error %d", error);
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    }
    const ze_module_constants_t *constants = input->constants;
    for (uint32_t i = 0; constants && i < constants->numConstants; i++) {
        uint32_t id = constants->pConstantIds[i];
        size_t size = spirv_constant_size(spirv, id);
        if (!size ||
            cl.SetProgramSpecializationConstant(*out, id, size, constants->pConstantValues[i])) {
            add_to_log(log, "cannot set specialization constant %u", id);
            return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
        }
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t create_from_source(const struct input *input, void **out,
                                      ze_module_build_log_handle_t log) {
    size_t prefix = sizeof SOURCE_PREFIX - 1;
    if (input->size <= prefix || memcmp(input->data, SOURCE_PREFIX, prefix)) {
        add_to_log(log, "this is not a binary for the CPU driver; compile the source again");
        return ZE_RESULT_ERROR_INVALID_NATIVE_BINARY;
    }
    const char *source = (const char *)input->data + prefix;
    size_t size = input->size - prefix;
    int error;
    ALLOCATED(*out = cl.CreateProgramWithSource(cl.context, 1, &source, &size, &error));
    return ZE_RESULT_SUCCESS;
}

/* Returns OpenCL's options for Level Zero's flags, as a string to be freed. The -ze-* flags are
 * dropped: they are hints for Intel's GPU compiler, and OpenCL would refuse them. A -cl-std is
 * added even for SPIR-V, or the runtime would map its atomics to those of OpenCL 1.2. */
static char *opencl_options(const char *flags, bool is_source) {
    char *options;
    const char *standard = strstr(flags, "-cl-std=") ? "" : cl.standard;
    if (asprintf(&options, "%s %s", flags, standard) < 0) return NULL;
    /* A runtime without OpenCL C 2.0 refuses the option for it, but does take such SPIR-V. */
    char *named = is_source ? NULL : strstr(options, "-cl-std=CL2.0");
    if (named) memcpy(named, cl.standard, strlen("-cl-std=CL2.0"));
    for (char *at = options; (at = strstr(at, "-ze-")); at++)
        if (at == options || at[-1] == ' ') memset(at, ' ', strcspn(at, " "));
    return options;
}

/* Returns the result of one compilation or link. It copies the runtime's log if that has errors or
 * warnings, and not if it only tells of progress. */
static ze_result_t report_build(void *program, int error, ze_module_build_log_handle_t log) {
    size_t size = 0;
    if (program) cl.GetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *text = calloc(1, size + 1);
    ALLOCATED(text);
    if (size) cl.GetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, size, text, NULL);
    if (error || strcasestr(text, "warning")) add_to_log(log, "%s", text);
    free(text);
    if (error) add_to_log(log, "the OpenCL runtime failed the build with error %d", error);
    return error ? ZE_RESULT_ERROR_MODULE_BUILD_FAILURE : ZE_RESULT_SUCCESS;
}

/* PoCL 3 finds no folder with a space in its path. So this opens the folder of each `-I "path"` in
 * the options, and names it by its descriptor instead. Returns how many folders it opened. */
static size_t open_folders(char **options, int *descriptors, size_t room) {
    size_t count = 0;
    for (char *at, *end; count < room && (at = strstr(*options, "-I \"")) &&
                         (end = strchr(at + 4, '"'));) {
        *at = *end = 0;
        int descriptor = descriptors[count++] = open(at + 4, O_PATH | O_CLOEXEC);
        char *renamed;
        if (asprintf(&renamed, "%s-I/proc/self/fd/%d%s", *options, descriptor, end + 1) < 0) {
            *at = '-', *end = '"';
            break;
        }
        free(*options);
        *options = renamed;
    }
    return count;
}

static ze_result_t compile(void *program, const char *flags, bool is_source, bool links_too,
                           ze_module_build_log_handle_t log) {
    char *options = opencl_options(flags, is_source);
    ALLOCATED(options);
    int folders[64];
    size_t opened = open_folders(&options, folders, COUNT(folders));
    int error =
        links_too ? cl.BuildProgram(program, 1, &cl.device, options, NULL, NULL)
              : cl.CompileProgram(program, 1, &cl.device, options, 0, NULL, NULL, NULL, NULL);
    free(options);
    while (opened--)
        if (folders[opened] >= 0) close(folders[opened]);
    return report_build(program, error, log);
}

/* Writes the options for a link: those that a linker takes and that every input has. The link makes
 * the machine code of all inputs, and would not see the options that they were compiled with. */
static void link_options(const ze_module_desc_t *desc, uint32_t count,
                         char out[LINK_OPTIONS_SIZE]) {
    static const char *const options[] = {"-cl-denorms-are-zero", "-cl-unsafe-math-optimizations",
                                          "-cl-finite-math-only", "-cl-fast-relaxed-math"};
    *out = 0;
    for (size_t i = 0; i < COUNT(options); i++) {
        uint32_t agreeing = 0;
        while (agreeing < count && strstr(input_of(desc, agreeing).flags, options[i])) agreeing++;
        if (agreeing == count) out = stpcpy(stpcpy(out, options[i]), " ");
    }
}

/* Compiles the inputs, and links them if there are several or they need assertion_support().
 * `programs` has room for one more than the inputs, and the caller releases what is left in it. */
static ze_result_t build_inputs(ze_module_handle_t module, const ze_module_desc_t *desc,
                                uint32_t count, void **programs, ze_module_build_log_handle_t log) {
    for (uint32_t i = 0; i < count; i++) {
        struct input input = input_of(desc, i);
        module->wide_offsets |= strstr(input.flags, WIDE_OFFSETS) != NULL;
        TRY(desc->format == ZE_MODULE_FORMAT_NATIVE
                ? create_from_source(&input, &programs[i], log)
                : create_from_spirv(module, &input, &programs[i], log));
    }
    const char *support = assertion_support(module);
    bool links_too = count == 1 && !support;
    for (uint32_t i = 0; i < count; i++)
        TRY(compile(programs[i], input_of(desc, i).flags, !module->part_count, links_too, log));
    if (links_too) {
        module->program = programs[0];
        programs[0] = NULL;
        return ZE_RESULT_SUCCESS;
    }
    int error;
    char options[LINK_OPTIONS_SIZE];
    link_options(desc, count, options);
    if (support) {
        programs[count] = cl.CreateProgramWithSource(cl.context, 1, &support, NULL, &error);
        ALLOCATED(programs[count]);
        TRY(compile(programs[count++], "", true, false, log));
    }
    /* PoCL describes the arguments of source only if its link has no options at all. */
    module->program = cl.LinkProgram(cl.context, 1, &cl.device, module->part_count ? options : NULL,
                                     count, programs, NULL, NULL, &error);
    return report_build(module->program, error, log);
}

static ze_result_t build(ze_module_handle_t module, const ze_module_desc_t *desc, uint32_t count,
                         ze_module_build_log_handle_t log) {
    struct input first = input_of(desc, 0);
    if (desc->format == ZE_MODULE_FORMAT_NATIVE && count == 1 && is_saved_binary(&first)) {
        TRY(restore_binary(module, &first, log));
        const char *flags = module->part_count ? "" : "-cl-kernel-arg-info";
        return compile(module->program, flags, false, true, log);
    }
    void **programs = calloc(count + 1, sizeof *programs);
    ALLOCATED(programs);
    ze_result_t result = build_inputs(module, desc, count, programs, log);
    for (uint32_t i = 0; i <= count; i++)
        if (programs[i]) cl.ReleaseProgram(programs[i]);
    free(programs);
    return result;
}

static ze_result_t list_source_kernels(ze_module_handle_t module,
                                       ze_module_build_log_handle_t log) {
    size_t size = 0;
    cl.GetProgramInfo(module->program, CL_PROGRAM_KERNEL_NAMES, 0, NULL, &size);
    char *names = calloc(1, size + 1), *rest;
    ALLOCATED(names);
    cl.GetProgramInfo(module->program, CL_PROGRAM_KERNEL_NAMES, size, names, NULL);
    ze_result_t result = ZE_RESULT_SUCCESS;
    for (char *listed = strtok_r(names, ";", &rest); listed && !result;
         listed = strtok_r(NULL, ";", &rest)) {
        const char *name = name_in_source(listed);
        result = module_add_name(&module->module, name, strlen(name));
        log_arguments(module->program, name, log);
    }
    free(names);
    return result;
}

static void destroy_module(ze_module_handle_t module) {
    if (module->program) cl.ReleaseProgram(module->program);
    for (uint32_t i = 0; i < module->part_count; i++) free(module->parts[i].words);
    free(module->parts);
    module_delete(&module->module);
}

ze_result_t backend_create_module(ze_context_handle_t context, ze_device_handle_t device,
                                  const ze_module_desc_t *desc, uint32_t count,
                                  ze_module_build_log_handle_t log, ze_module_handle_t *out) {
    PRESERVE_SIGNAL_HANDLERS();
    TRY(start_opencl(log));
    ze_module_handle_t module = handle_new(sizeof *module, HANDLE_MODULE, context);
    ALLOCATED(module);
    module->module.device = device;
    ze_result_t result = build(module, desc, count, log);
    if (!result && !module->part_count) result = list_source_kernels(module, log);
    if (!result) locate_assertion_note(module);
    if (result) destroy_module(module);
    else *out = module;
    return result;
}

ze_result_t zeModuleDestroy(ze_module_handle_t module) {
    ENTER(module, MODULE);
    CHILDLESS(module);
    TRY(remove_variables(&module->variables));
    destroy_module(module);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeModuleGetGlobalPointer(ze_module_handle_t module, const char *name, size_t *size,
                                     void **address) {
    ENTER(module, MODULE);
    POINTER(name);
    if (!cl.GetGlobalPointer)
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
                      "this OpenCL runtime shows no globals, such as %s; Intel's does", name);
    size_t length = 0;
    void *found = NULL;
    if (cl.GetGlobalPointer(cl.device, module->program, name, &length, &found) || !length)
        return refuse(ZE_RESULT_ERROR_INVALID_GLOBAL_NAME, "no global is named %s", name);
    TRY(add_variable(&module->variables, &module->module, found, length));
    if (size) *size = length;
    if (address) *address = found;
    return ZE_RESULT_SUCCESS;
}
