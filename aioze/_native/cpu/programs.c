/* Modules and kernels, on the OpenCL runtime.
 *
 * The "native" format is OpenCL C source after SOURCE_MARK, for runtimes that take no SPIR-V. Level
 * Zero has no call that describes arguments, so the build log of such a module does, in lines of
 * "@argument<tab>kernel<tab>name<tab>type<tab>address space<tab>qualifier". */
#include "opencl.h"

static const char SOURCE_MARK[] = "// aioze: OpenCL C\n";
static const char WIDE_OFFSETS[] = "-ze-opt-greater-than-4GB-buffer-required";

struct _ze_module_handle_t {
    struct module module;
    void *program;
    struct spirv spirv; /* empty if built from source */
    bool wide_offsets;
};

static ze_result_t create_from_spirv(ze_module_handle_t module, const ze_module_desc_t *desc,
                                     ze_module_build_log_handle_t log) {
    struct spirv *spirv = &module->spirv;
    HAVE(spirv->words = malloc(desc->inputSize));
    memcpy(spirv->words, desc->pInputModule, desc->inputSize);
    spirv->count = desc->inputSize / 4;
    const char *fault = desc->inputSize % 4 ? "it ends inside a word" : spirv_fault(spirv);
    if (fault) {
        log_add(log, "the SPIR-V module is invalid: %s", fault);
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    }
    if (!cl.takes_spirv) {
        log_add(log, "this OpenCL runtime takes no SPIR-V");
        return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    }
    int error;
    module->program = cl.CreateProgramWithIL(cl.context, spirv->words, desc->inputSize, &error);
    if (!module->program) {
        log_add(log, "the OpenCL runtime rejects the module with error %d", error);
        return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
    }
    const ze_module_constants_t *constants = desc->pConstants;
    for (uint32_t i = 0; constants && i < constants->numConstants; i++) {
        uint32_t id = constants->pConstantIds[i];
        size_t size = spirv_constant_size(spirv, id);
        if (!size || cl.SetProgramSpecializationConstant(module->program, id, size,
                                                         constants->pConstantValues[i])) {
            log_add(log, "cannot set specialization constant %u", id);
            return ZE_RESULT_ERROR_MODULE_BUILD_FAILURE;
        }
    }
    return spirv_list_kernels(spirv, &module->module);
}

static ze_result_t create_from_source(ze_module_handle_t module, const ze_module_desc_t *desc,
                                      ze_module_build_log_handle_t log) {
    size_t mark = sizeof SOURCE_MARK - 1;
    if (desc->inputSize <= mark || memcmp(desc->pInputModule, SOURCE_MARK, mark)) {
        log_add(log, "this is not a binary for the CPU driver");
        return ZE_RESULT_ERROR_INVALID_NATIVE_BINARY;
    }
    const char *source = (const char *)desc->pInputModule + mark;
    size_t size = desc->inputSize - mark;
    int error;
    HAVE(module->program = cl.CreateProgramWithSource(cl.context, 1, &source, &size, &error));
    return ZE_RESULT_SUCCESS;
}

/* Level Zero's -ze-* flags are hints for Intel's GPU compiler, and OpenCL would refuse them. */
static char *opencl_options(const char *flags) {
    char *options = strdup(flags ? flags : "");
    for (char *at = options; at && (at = strstr(at, "-ze-")); at++)
        if (at == options || at[-1] == ' ') memset(at, ' ', strcspn(at, " "));
    return options;
}

static ze_result_t build(void *program, const char *flags, ze_module_build_log_handle_t log) {
    char *options = opencl_options(flags);
    HAVE(options);
    int error = cl.BuildProgram(program, 1, &cl.device, options, NULL, NULL);
    free(options);
    size_t size = 0;
    cl.GetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *text = calloc(1, size + 1);
    HAVE(text);
    cl.GetProgramBuildInfo(program, cl.device, CL_PROGRAM_BUILD_LOG, size, text, NULL);
    log_add(log, "%s", text);
    free(text);
    if (error) log_add(log, "the OpenCL runtime failed the build with error %d", error);
    return error ? ZE_RESULT_ERROR_MODULE_BUILD_FAILURE : ZE_RESULT_SUCCESS;
}

static uint32_t count_arguments(void *kernel) {
    uint32_t count = 0;
    cl.GetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL);
    return count;
}

static const char *address_space(void *kernel, uint32_t index) {
    uint32_t space = 0;
    cl.GetKernelArgInfo(kernel, index, CL_KERNEL_ARG_ADDRESS_QUALIFIER, sizeof space, &space, NULL);
    return space == CL_KERNEL_ARG_ADDRESS_GLOBAL     ? "global"
           : space == CL_KERNEL_ARG_ADDRESS_LOCAL    ? "local"
           : space == CL_KERNEL_ARG_ADDRESS_CONSTANT ? "constant"
                                                     : "private";
}

static void log_arguments(void *program, const char *name, ze_module_build_log_handle_t log) {
    int error;
    void *kernel = cl.CreateKernel(program, name, &error);
    if (!kernel) return;
    for (uint32_t i = 0; i < count_arguments(kernel); i++) {
        char parameter[256] = "", type[256] = "";
        uint64_t qualifiers = 0;
        cl.GetKernelArgInfo(kernel, i, CL_KERNEL_ARG_NAME, sizeof parameter - 1, parameter, NULL);
        cl.GetKernelArgInfo(kernel, i, CL_KERNEL_ARG_TYPE_NAME, sizeof type - 1, type, NULL);
        cl.GetKernelArgInfo(kernel, i, CL_KERNEL_ARG_TYPE_QUALIFIER, sizeof qualifiers, &qualifiers,
                            NULL);
        log_add(log, "@argument\t%s\t%s\t%s\t%s\t%s", name, parameter, type,
                address_space(kernel, i), qualifiers & CL_KERNEL_ARG_TYPE_CONST ? "const" : "");
    }
    cl.ReleaseKernel(kernel);
}

static ze_result_t list_source_kernels(ze_module_handle_t module,
                                       ze_module_build_log_handle_t log) {
    size_t size = 0;
    cl.GetProgramInfo(module->program, CL_PROGRAM_KERNEL_NAMES, 0, NULL, &size);
    char *names = calloc(1, size + 1), *rest;
    HAVE(names);
    cl.GetProgramInfo(module->program, CL_PROGRAM_KERNEL_NAMES, size, names, NULL);
    ze_result_t result = ZE_RESULT_SUCCESS;
    for (char *name = strtok_r(names, ";", &rest); name && !result;
         name = strtok_r(NULL, ";", &rest)) {
        result = module_add_name(&module->module, name, strlen(name));
        log_arguments(module->program, name, log);
    }
    free(names);
    return result;
}

static void destroy_module(ze_module_handle_t module) {
    if (module->program) cl.ReleaseProgram(module->program);
    free(module->spirv.words);
    module_delete(&module->module);
}

ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device,
                           const ze_module_desc_t *desc, ze_module_handle_t *out,
                           ze_module_build_log_handle_t *log_out) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    STRUCTURE(desc, MODULE_DESC);
    POINTER(out);
    POINTER(desc->pInputModule);
    REQUIRE(desc->inputSize, INVALID_SIZE, "the module is empty");
    REQUIRE(desc->format <= ZE_MODULE_FORMAT_NATIVE, INVALID_ENUMERATION, "unknown format");
    TRY(log_new(log_out));
    ze_module_build_log_handle_t log = log_out ? *log_out : NULL;
    KEEP_SIGNALS();
    TRY(start_opencl(log));
    ze_module_handle_t module = handle_new(sizeof *module, HANDLE_MODULE, context);
    HAVE(module);
    module->module.device = device;
    module->wide_offsets = desc->pBuildFlags && strstr(desc->pBuildFlags, WIDE_OFFSETS);
    bool from_source = desc->format == ZE_MODULE_FORMAT_NATIVE;
    ze_result_t result = (from_source ? create_from_source : create_from_spirv)(module, desc, log);
    if (!result) result = build(module->program, desc->pBuildFlags, log);
    if (!result && from_source) result = list_source_kernels(module, log);
    if (result) destroy_module(module);
    else *out = module;
    return result;
}

ze_result_t zeModuleDestroy(ze_module_handle_t module) {
    ENTER(module, MODULE);
    CHILDLESS(module);
    destroy_module(module);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t describe_source_kernel(void *opencl, struct kernel *kernel) {
    kernel->argument_count = count_arguments(opencl);
    if (kernel->argument_count > MAX_ARGUMENTS)
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_SIZE, "the kernel has too many arguments");
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        const char *space = address_space(opencl, i);
        if (!strcmp(space, "private")) continue;
        kernel->arguments[i].kind = strcmp(space, "local") ? ARGUMENT_POINTER : ARGUMENT_LOCAL;
        kernel->arguments[i].size = sizeof(void *);
    }
    return ZE_RESULT_SUCCESS;
}

static void read_limits(void *opencl, struct kernel *kernel) {
    size_t most = 1, required[3] = {0};
    uint64_t local = 0;
    cl.GetKernelWorkGroupInfo(opencl, cl.device, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most,
                              NULL);
    cl.GetKernelWorkGroupInfo(opencl, cl.device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE, sizeof required,
                              required, NULL);
    cl.GetKernelWorkGroupInfo(opencl, cl.device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local, &local,
                              NULL);
    uint32_t device_most = kernel->device->compute.maxTotalGroupSize;
    kernel->max_group = most < device_most ? (uint32_t)most : device_most;
    kernel->subgroup = 1;
    kernel->static_local = (uint32_t)local;
    for (int i = 0; i < 3; i++) kernel->required[i] = (uint32_t)required[i];
}

static void destroy_kernel(ze_kernel_handle_t kernel) {
    if (kernel->opencl) cl.ReleaseKernel(kernel->opencl);
    pthread_mutex_destroy(&kernel->launching);
    kernel_delete(&kernel->kernel);
}

static ze_result_t prepare(ze_kernel_handle_t kernel, ze_module_handle_t module, const char *name) {
    int error;
    kernel->opencl = cl.CreateKernel(module->program, name, &error);
    if (!kernel->opencl)
        return refuse(ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED,
                      "the OpenCL runtime cannot create %s: error %d", name, error);
    read_limits(kernel->opencl, &kernel->kernel);
    TRY(module->spirv.words ? spirv_describe(&module->spirv, name, &kernel->kernel)
                            : describe_source_kernel(kernel->opencl, &kernel->kernel));
    return kernel_lay_out(&kernel->kernel);
}

ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *desc,
                           ze_kernel_handle_t *out) {
    ENTER(module, MODULE);
    TRY(check_kernel_name(&module->module, desc));
    POINTER(out);
    ze_kernel_handle_t kernel = handle_new(sizeof *kernel, HANDLE_KERNEL, module);
    HAVE(kernel);
    pthread_mutex_init(&kernel->launching, NULL);
    kernel->wide_offsets = module->wide_offsets;
    kernel->kernel.device = module->module.device;
    ze_result_t result = prepare(kernel, module, desc->pKernelName);
    if (result) destroy_kernel(kernel);
    else *out = kernel;
    return result;
}

ze_result_t zeKernelDestroy(ze_kernel_handle_t kernel) {
    ENTER(kernel, KERNEL);
    {
        LOCKED(&state);
        REQUIRE(!kernel->users, HANDLE_OBJECT_IN_USE, "a pending launch uses the kernel");
    }
    destroy_kernel(kernel);
    return ZE_RESULT_SUCCESS;
}
