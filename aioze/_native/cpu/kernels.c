/* Kernels, and what the OpenCL runtime tells about them. */
#include "opencl.h"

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

static uint64_t type_qualifiers(void *kernel, uint32_t index) {
    uint64_t all = 0;
    cl.GetKernelArgInfo(kernel, index, CL_KERNEL_ARG_TYPE_QUALIFIER, sizeof all, &all, NULL);
    return all;
}

/* Returns the access qualifier of an argument that is an image, and zero for any other. A pipe has
 * an access qualifier too, so that alone does not tell an image. */
static uint32_t image_access(void *kernel, uint32_t index) {
    uint32_t access = CL_KERNEL_ARG_ACCESS_NONE;
    cl.GetKernelArgInfo(kernel, index, CL_KERNEL_ARG_ACCESS_QUALIFIER, sizeof access, &access,
                        NULL);
    bool is_pipe = type_qualifiers(kernel, index) & CL_KERNEL_ARG_TYPE_PIPE;
    return access == CL_KERNEL_ARG_ACCESS_NONE || is_pipe ? 0 : access;
}

/* PoCL puts this before the name of a kernel that has the name of a built-in, such as `mix`. */
#define POCL_PREFIX "_cl_"

const char *name_in_source(const char *name) {
    return strncmp(name, POCL_PREFIX, strlen(POCL_PREFIX)) ? name : name + strlen(POCL_PREFIX);
}

char *name_in_runtime(ze_kernel_handle_t kernel) {
    size_t size = 0;
    if (cl.GetKernelInfo(kernel->opencl, CL_KERNEL_FUNCTION_NAME, 0, NULL, &size)) return NULL;
    char *name = malloc(size);
    if (name && !cl.GetKernelInfo(kernel->opencl, CL_KERNEL_FUNCTION_NAME, size, name, NULL))
        return name;
    free(name);
    return NULL;
}

static void *create_kernel(void *program, const char *name, int *error) {
    void *kernel = cl.CreateKernel(program, name, error);
    if (kernel) return kernel;
    char renamed[256];
    snprintf(renamed, sizeof renamed, POCL_PREFIX "%s", name);
    return cl.CreateKernel(program, renamed, &(int){0});
}

void log_arguments(void *program, const char *name, ze_module_build_log_handle_t log) {
    int error;
    void *kernel = create_kernel(program, name, &error);
    if (!kernel) return;
    for (uint32_t i = 0; i < count_arguments(kernel); i++) {
        char parameter[256] = "", type[256] = "";
        uint64_t qualifiers = type_qualifiers(kernel, i);
        uint32_t access = image_access(kernel, i);
        cl.GetKernelArgInfo(kernel, i, CL_KERNEL_ARG_NAME, sizeof parameter - 1, parameter, NULL);
        cl.GetKernelArgInfo(kernel, i, CL_KERNEL_ARG_TYPE_NAME, sizeof type - 1, type, NULL);
        bool is_const = access ? access == CL_KERNEL_ARG_ACCESS_READ_ONLY
                               : qualifiers & CL_KERNEL_ARG_TYPE_CONST;
        add_to_log(log, "@argument\t%s\t%s\t%s\t%s\t%s%s%s", name, parameter, type,
                   access ? "image" : address_space(kernel, i), is_const ? "const " : "",
                   qualifiers & CL_KERNEL_ARG_TYPE_VOLATILE ? "volatile " : "",
                   qualifiers & CL_KERNEL_ARG_TYPE_PIPE ? "pipe" : "");
    }
    cl.ReleaseKernel(kernel);
}

static struct argument describe_source_argument(void *opencl, uint32_t index) {
    const char *space = address_space(opencl, index);
    char type[256] = "";
    cl.GetKernelArgInfo(opencl, index, CL_KERNEL_ARG_TYPE_NAME, sizeof type - 1, type, NULL);
    uint32_t access = image_access(opencl, index);
    enum argument_kind kind = access                       ? ARGUMENT_IMAGE
                              : !strcmp(type, "sampler_t") ? ARGUMENT_SAMPLER
                              : !strcmp(space, "private")  ? ARGUMENT_VALUE
                              : !strcmp(space, "local")    ? ARGUMENT_LOCAL
                                                           : ARGUMENT_POINTER;
    return (struct argument){.kind = kind,
                             .size = kind == ARGUMENT_VALUE ? 0 : sizeof(void *),
                             .writes = access && access != CL_KERNEL_ARG_ACCESS_READ_ONLY};
}

static ze_result_t describe_source_kernel(void *opencl, struct kernel *kernel) {
    kernel->argument_count = count_arguments(opencl);
    if (kernel->argument_count > MAX_ARGUMENTS)
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_SIZE,
                      "the kernel has too many arguments; the limit is %d", MAX_ARGUMENTS);
    for (uint32_t i = 0; i < kernel->argument_count; i++)
        kernel->arguments[i] = describe_source_argument(opencl, i);
    return ZE_RESULT_SUCCESS;
}

static void read_limits(void *opencl, struct kernel *kernel) {
    size_t most = 1, required[3] = {0};
    uint64_t local = 0, private = 0;
    cl.GetKernelWorkGroupInfo(opencl, cl.device, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most,
                              NULL);
    cl.GetKernelWorkGroupInfo(opencl, cl.device, CL_KERNEL_COMPILE_WORK_GROUP_SIZE, sizeof required,
                              required, NULL);
    cl.GetKernelWorkGroupInfo(opencl, cl.device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local, &local,
                              NULL);
    cl.GetKernelWorkGroupInfo(opencl, cl.device, CL_KERNEL_PRIVATE_MEM_SIZE, sizeof private,
                              &private, NULL);
    kernel->private_size = (uint32_t)private;
    uint32_t device_most = kernel->device->compute.maxTotalGroupSize;
    kernel->max_group = most < device_most ? (uint32_t)most : device_most;
    kernel->subgroup = 1;
    kernel->static_local = (uint32_t)local;
    for (int i = 0; i < 3; i++) kernel->required_group[i] = (uint32_t)required[i];
}

static void destroy_kernel(ze_kernel_handle_t kernel) {
    if (kernel->opencl) cl.ReleaseKernel(kernel->opencl);
    pthread_mutex_destroy(&kernel->launching);
    kernel_delete(&kernel->kernel);
}

static ze_result_t describe_kernel(ze_kernel_handle_t kernel, ze_module_handle_t module,
                                   const char *name) {
    int error;
    kernel->opencl = create_kernel(module->program, name, &error);
    if (!kernel->opencl)
        return refuse(ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED,
                      "the OpenCL runtime cannot create %s: error %d", name, error);
    read_limits(kernel->opencl, &kernel->kernel);
    const struct spirv *part = module->parts, *end = part + module->part_count;
    while (part < end && !spirv_has_kernel(part, name)) part++;
    TRY(part < end ? spirv_describe(part, name, &kernel->kernel)
                   : describe_source_kernel(kernel->opencl, &kernel->kernel));
    return lay_out_arguments(&kernel->kernel);
}

ze_result_t zeKernelCreate(ze_module_handle_t module, const ze_kernel_desc_t *desc,
                           ze_kernel_handle_t *out) {
    ENTER(module, MODULE);
    /* The specification lets several threads create kernels of one module at once, but Intel's
     * driver is not safe against that. A lenient driver marks a dummy handle instead. */
    struct handle unshared = {0}, *busy_module = lenient ? &unshared : &module->module.handle;
    EXCLUSIVE(busy_module);
    TRY(check_kernel_name(&module->module, desc));
    POINTER(out);
    ze_kernel_handle_t kernel = handle_new(sizeof *kernel, HANDLE_KERNEL, module);
    ALLOCATED(kernel);
    pthread_mutex_init(&kernel->launching, NULL);
    kernel->kernel.device = module->module.device;
    ze_result_t result = describe_kernel(kernel, module, desc->pKernelName);
    if (result) destroy_kernel(kernel);
    else *out = kernel;
    return result;
}

ze_result_t zeKernelDestroy(ze_kernel_handle_t kernel) {
    ENTER(kernel, KERNEL);
    {
        LOCKED(&driver_mutex);
        REQUIRE(!kernel->users, HANDLE_OBJECT_IN_USE, "a pending launch uses the kernel");
    }
    destroy_kernel(kernel);
    return ZE_RESULT_SUCCESS;
}
