/* Modules from PTX or a cubin, and their kernels.
 *
 * A PTX parameter with ".shared" in its text is local memory: the launch adds its size to dynamic
 * shared memory, and passes its offset there. A last one named OFFSET_PARAMETER gets the global
 * offset. aioze/_programs/ptx.py makes kernels expect both. A cubin shows neither, so the native
 * binary of a module from PTX is its cubin, PTX_SEPARATOR, and that PTX. */
#include "bridge.h"

static const char OFFSET_PARAMETER[] = "aioze_offset";
static const char PTX_SEPARATOR[] = "\0aioze PTX\n";

/* CUjitInputType, CUjit_option and CUfunction_attribute */
enum {
    JIT_INPUT_PTX = 1,
    JIT_MAX_REGISTERS = 0,
    JIT_INFO_LOG = 3,
    JIT_INFO_LOG_SIZE = 4,
    JIT_ERROR_LOG = 5,
    JIT_ERROR_LOG_SIZE = 6,
    JIT_OPTIMIZATION_LEVEL = 7,
    FUNCTION_MAX_THREADS = 0,
    FUNCTION_STATIC_SHARED = 1,
    FUNCTION_LOCAL_SIZE = 3,
    FUNCTION_MAX_DYNAMIC_SHARED = 8,
};

struct _ze_module_handle_t {
    struct module module;
    struct gpu *gpu;
    void *cuda;
    char *binary; /* the native binary, with a NUL after it */
    size_t size;
    const char *text; /* the PTX in `binary`; empty if the module came from a bare cubin */
    void **variables; /* the globals that have been given to add_variable() */
    size_t variable_count;
};

static ze_result_t list_kernels(ze_module_handle_t module) {
    unsigned count;
    TRY(CU(module->gpu, ModuleGetFunctionCount, &count, module->cuda));
    if (!count) return ZE_RESULT_SUCCESS;
    void **functions = calloc(count, sizeof *functions);
    ALLOCATED(functions);
    ze_result_t result = CU(module->gpu, ModuleEnumerateFunctions, functions, count, module->cuda);
    for (unsigned i = 0; i < count && !result; i++) {
        const char *name;
        result = CU(module->gpu, FuncGetName, &name, functions[i]);
        /* CUDA would otherwise load the kernel at its first use, and later launches would then wait
         * for all earlier ones. */
        if (!result) result = CU(module->gpu, FuncLoad, functions[i]);
        if (!result) result = module_add_name(&module->module, name, strlen(name));
    }
    free(functions);
    return result;
}

static ze_result_t extend_binary(ze_module_handle_t module, const void *data, size_t size) {
    char *binary = realloc(module->binary, module->size + size + 1);
    ALLOCATED(binary);
    module->binary = binary;
    memcpy(binary + module->size, data, size);
    binary[module->size += size] = 0;
    return ZE_RESULT_SUCCESS;
}

/* If `flags` has `flag`, writes the assembler's `option` with the number that follows the flag.
 * Returns how many options it wrote. */
static unsigned add_option(const char *flags, const char *flag, int option, int *options,
                           void **values) {
    const char *found = strstr(flags, flag);
    if (!found) return 0;
    *options = option;
    *values = (void *)(uintptr_t)strtoul(found + strlen(flag), NULL, 10);
    return 1;
}

/* Compiles the PTX inputs into the module's binary. This goes through the linker, because loading
 * PTX directly compiles it under a lock that every launch and query needs. */
static ze_result_t link_binary(ze_module_handle_t module, const ze_module_desc_t *desc,
                               uint32_t count, void *link) {
    for (uint32_t i = 0; i < count; i++) {
        struct input input = input_of(desc, i);
        char *text = strndup((const char *)input.data, input.size), name[32];
        ALLOCATED(text);
        snprintf(name, sizeof name, "program%u", i);
        int options[2];
        void *values[2];
        unsigned added =
            add_option(input.flags, "-maxrregcount=", JIT_MAX_REGISTERS, options, values);
        added += add_option(input.flags, "-cl-nv-opt-level=", JIT_OPTIMIZATION_LEVEL,
                            options + added, values + added);
        CUresult result = cu.LinkAddData(link, JIT_INPUT_PTX, text, strlen(text) + 1, name, added,
                                         added ? options : NULL, added ? values : NULL);
        free(text);
        TRY(translate(module->gpu, result, "cuLinkAddData"));
    }
    void *cubin;
    size_t size;
    TRY(CU(module->gpu, LinkComplete, link, &cubin, &size));
    TRY(extend_binary(module, cubin, size));
    TRY(extend_binary(module, PTX_SEPARATOR, sizeof PTX_SEPARATOR - 1));
    for (uint32_t i = 0; i < count; i++) {
        struct input input = input_of(desc, i);
        TRY(extend_binary(module, input.data, strnlen((const char *)input.data, input.size)));
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t load_module(ze_module_handle_t module, const ze_module_desc_t *desc,
                               uint32_t count, ze_module_build_log_handle_t log) {
    char errors[16384] = "", notes[4096] = "";
    int options[] = {JIT_ERROR_LOG, JIT_ERROR_LOG_SIZE, JIT_INFO_LOG, JIT_INFO_LOG_SIZE};
    void *values[] = {errors, (void *)(sizeof errors - 1), notes, (void *)(sizeof notes - 1)};
    void *link;
    TRY(CU(module->gpu, LinkCreate, COUNT(options), options, values, &link));
    struct input first = input_of(desc, 0);
    bool is_cubin = count == 1 && first.size >= 4 && !memcmp(first.data, "\177ELF", 4);
    ze_result_t result = is_cubin ? extend_binary(module, first.data, first.size)
                                  : link_binary(module, desc, count, link);
    STALLING(module->gpu);
    if (!result) {
        const char *separator =
            memmem(module->binary, module->size, PTX_SEPARATOR, sizeof PTX_SEPARATOR - 1);
        module->text = separator ? separator + sizeof PTX_SEPARATOR - 1 : "";
        result = CU(module->gpu, ModuleLoadDataEx, &module->cuda, module->binary, 0, NULL, NULL);
    }
    cu.LinkDestroy(link);
    if (strstr(notes, "warning")) add_to_log(log, "%s", notes);
    if (!result) return list_kernels(module);
    module->cuda = NULL;
    add_to_log(log, "%s\n%s", errors, last_description());
    bool is_bad_binary =
        result == ZE_RESULT_ERROR_UNKNOWN || result == ZE_RESULT_ERROR_INVALID_ARGUMENT;
    return is_bad_binary ? ZE_RESULT_ERROR_MODULE_BUILD_FAILURE : result;
}

static void destroy_module(ze_module_handle_t module) {
    for (size_t i = 0; i < module->variable_count; i++) remove_variable(module->variables[i]);
    free(module->variables);
    if (module->cuda) {
        STALLING(module->gpu);
        cu.ModuleUnload(module->cuda);
    }
    free(module->binary);
    module_delete(&module->module);
}

ze_result_t backend_create_module(ze_context_handle_t context, ze_device_handle_t device,
                                  const ze_module_desc_t *desc, uint32_t count,
                                  ze_module_build_log_handle_t log, ze_module_handle_t *out) {
    if (desc->format != ZE_MODULE_FORMAT_NATIVE)
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
                      "NVIDIA's driver takes no SPIR-V; compile the source instead");
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    ze_module_handle_t module = handle_new(sizeof *module, HANDLE_MODULE, context);
    ALLOCATED(module);
    module->module.device = device;
    module->gpu = gpu;
    ON_GPU(gpu);
    ze_result_t result = load_module(module, desc, count, log);
    if (result) destroy_module(module);
    else *out = module;
    return result;
}

ze_result_t zeModuleDestroy(ze_module_handle_t module) {
    ENTER(module, MODULE);
    CHILDLESS(module);
    ON_GPU(module->gpu);
    destroy_module(module);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeModuleGetNativeBinary(ze_module_handle_t module, size_t *size, uint8_t *out) {
    ENTER(module, MODULE);
    return copy_out(module->binary, module->size, size, out);
}

ze_result_t zeModuleGetGlobalPointer(ze_module_handle_t module, const char *name, size_t *size,
                                     void **address) {
    ENTER(module, MODULE);
    POINTER(name);
    ON_GPU(module->gpu);
    void *found;
    size_t length;
    CUresult result = cu.ModuleGetGlobal(&found, &length, module->cuda, name);
    if (result == CUDA_ERROR_NOT_FOUND || (!result && !length))
        return refuse(ZE_RESULT_ERROR_INVALID_GLOBAL_NAME, "no global is named %s", name);
    TRY(translate(module->gpu, result, "cuModuleGetGlobal"));
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    LOCKED(&mutex);
    size_t at = 0;
    while (at < module->variable_count && module->variables[at] != found) at++;
    if (at == module->variable_count) {
        void **variables = realloc(module->variables, (at + 1) * sizeof *variables);
        ALLOCATED(variables);
        module->variables = variables;
        ALLOCATED(add_variable(module->gpu, found, length));
        variables[module->variable_count++] = found;
    }
    if (size) *size = length;
    if (address) *address = found;
    return ZE_RESULT_SUCCESS;
}

/* Returns the text after the parenthesis of ".entry name(", or null. */
static const char *find_parameters(const char *ptx, const char *name) {
    static const char space[] = " \t\r\n";
    size_t length = strlen(name);
    for (const char *at = ptx; (at = strstr(at, ".entry"));) {
        at += strlen(".entry");
        at += strspn(at, space);
        if (strncmp(at, name, length)) continue;
        at += length;
        at += strspn(at, space);
        if (*at == '(') return at + 1;
    }
    return NULL;
}

/* Finds the kind and size of each argument. `text` is the kernel's parameters in PTX, or null. */
static ze_result_t read_arguments(ze_kernel_handle_t kernel, const char *text) {
    struct kernel *common = &kernel->kernel;
    size_t offset, size;
    /* CUDA has no call for the count: the first index past the end is refused. */
    while (!cu.FuncGetParamInfo(kernel->function, common->argument_count, &offset, &size)) {
        if (common->argument_count == MAX_ARGUMENTS)
            return refuse(ZE_RESULT_ERROR_UNSUPPORTED_SIZE,
                          "the kernel has too many arguments; the limit is %d", MAX_ARGUMENTS);
        /* A cubin does not tell a pointer from a number of its size. */
        enum argument_kind kind = size == sizeof(void *) ? ARGUMENT_POINTER : ARGUMENT_VALUE;
        if (text && *text) {
            size_t length = strcspn(text, ",)");
            kernel->takes_offset = memmem(text, length, OFFSET_PARAMETER, strlen(OFFSET_PARAMETER));
            if (kernel->takes_offset) break;
            if (memmem(text, length, ".shared", strlen(".shared"))) kind = ARGUMENT_LOCAL;
            text += length + (text[length] != 0);
        }
        common->arguments[common->argument_count++] =
            (struct argument){.kind = kind, .size = (uint32_t)size};
    }
    return lay_out_arguments(common);
}

static ze_result_t describe_kernel(ze_kernel_handle_t kernel, ze_module_handle_t module,
                                   const char *name) {
    struct gpu *gpu = kernel->gpu = module->gpu;
    struct kernel *common = &kernel->kernel;
    common->device = module->module.device;
    ON_GPU(gpu);
    TRY(CU(gpu, ModuleGetFunction, &kernel->function, module->cuda, name));
    int threads, shared, private;
    TRY(CU(gpu, FuncGetAttribute, &threads, FUNCTION_MAX_THREADS, kernel->function));
    TRY(CU(gpu, FuncGetAttribute, &shared, FUNCTION_STATIC_SHARED, kernel->function));
    TRY(CU(gpu, FuncGetAttribute, &private, FUNCTION_LOCAL_SIZE, kernel->function));
    TRY(CU(gpu, FuncSetAttribute, kernel->function, FUNCTION_MAX_DYNAMIC_SHARED,
           (int)common->device->compute.maxSharedLocalMemory - shared));
    reserve_stack(gpu, (size_t)private);
    common->max_group = (uint32_t)threads;
    common->subgroup = threads % WARP_SIZE ? 1 : WARP_SIZE;
    common->static_local = (uint32_t)shared;
    common->private_size = (uint32_t)private;
    return read_arguments(kernel, find_parameters(module->text, name));
}

ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *desc,
                           ze_kernel_handle_t *out) {
    ENTER(module, MODULE);
    TRY(check_kernel_name(&module->module, desc));
    POINTER(out);
    ze_kernel_handle_t kernel = handle_new(sizeof *kernel, HANDLE_KERNEL, module);
    ALLOCATED(kernel);
    ze_result_t result = describe_kernel(kernel, module, desc->pKernelName);
    if (result) kernel_delete(&kernel->kernel);
    else *out = kernel;
    return result;
}

ze_result_t zeKernelDestroy(ze_kernel_handle_t kernel) {
    ENTER(kernel, KERNEL);
    kernel_delete(&kernel->kernel);
    return ZE_RESULT_SUCCESS;
}
