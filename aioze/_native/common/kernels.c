/* What both drivers do with modules, build logs and kernels, and the state that a launch captures
 * from its kernel. */
#include <stdarg.h>

#include "images.h"

struct _ze_module_build_log_handle_t {
    struct handle handle;
    char *text;
};

void add_to_log(ze_module_build_log_handle_t log, const char *format, ...) {
    if (!log) return;
    char *line, *joined;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&line, format, arguments);
    va_end(arguments);
    if (length < 0) return;
    if (asprintf(&joined, "%s%s\n", log->text ? log->text : "", line) >= 0) {
        free(log->text);
        log->text = joined;
    }
    free(line);
}

ze_result_t zeModuleBuildLogDestroy(ze_module_build_log_handle_t log) {
    ENTER(log, LOG);
    free(log->text);
    handle_delete(log);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeModuleBuildLogGetString(ze_module_build_log_handle_t log, size_t *size, char *text) {
    ENTER(log, LOG);
    const char *whole = log->text ? log->text : "";
    return copy_out(whole, strlen(whole) + 1, size, text);
}

/* Checks the descriptor, and counts its inputs. There are several if they are to be linked. */
static ze_result_t count_inputs(const ze_module_desc_t *desc, uint32_t *count) {
    EXTENSIBLE(desc, MODULE_DESC);
    REQUIRE(desc->format <= ZE_MODULE_FORMAT_NATIVE, INVALID_ENUMERATION, "unknown format");
    const ze_module_program_exp_desc_t *linked = desc->pNext;
    if (linked) {
        STRUCTURE(linked, MODULE_PROGRAM_EXP_DESC);
        POINTER(linked->inputSizes);
        POINTER(linked->pInputModules);
        REQUIRE(linked->count, INVALID_SIZE, "there is nothing to link");
    }
    *count = linked ? linked->count : 1;
    for (uint32_t i = 0; i < *count; i++) {
        struct input input = input_of(desc, i);
        POINTER(input.data);
        REQUIRE(input.size, INVALID_SIZE, "the module is empty");
    }
    return ZE_RESULT_SUCCESS;
}

struct input input_of(const ze_module_desc_t *desc, uint32_t index) {
    const ze_module_program_exp_desc_t *linked = desc->pNext;
    const char *flags = linked && linked->pBuildFlags ? linked->pBuildFlags[index]
                                                        : desc->pBuildFlags;
    if (!flags) flags = "";
    if (!linked)
        return (struct input){desc->pInputModule, desc->inputSize, flags, desc->pConstants};
    return (struct input){linked->pInputModules[index], linked->inputSizes[index], flags,
                          linked->pConstants ? linked->pConstants[index] : NULL};
}

ze_result_t zeModuleCreate(ze_context_handle_t context, ze_device_handle_t device,
                           const ze_module_desc_t *desc, ze_module_handle_t *out,
                           ze_module_build_log_handle_t *log) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    POINTER(out);
    uint32_t count = 0;
    TRY(count_inputs(desc, &count));
    if (log) ALLOCATED(*log = handle_new(sizeof **log, HANDLE_LOG, NULL));
    return backend_create_module(context, device, desc, count, log ? *log : NULL, out);
}

ze_result_t copy_out(const void *bytes, size_t length, size_t *size, void *out) {
    POINTER(size);
    if (out) {
        REQUIRE(*size >= length, INVALID_SIZE, "the buffer is shorter than %zu bytes", length);
        memcpy(out, bytes, length);
    }
    *size = length;
    return ZE_RESULT_SUCCESS;
}

ze_result_t module_add_name(struct module *module, const char *name, size_t length) {
    char **names = realloc(module->names, (module->name_count + 1) * sizeof *names);
    ALLOCATED(names);
    module->names = names;
    ALLOCATED(names[module->name_count] = strndup(name, length));
    module->name_count++;
    return ZE_RESULT_SUCCESS;
}

void module_delete(struct module *module) {
    for (uint32_t i = 0; i < module->name_count; i++) free(module->names[i]);
    free(module->names);
    handle_delete(module);
}

ze_result_t zeModuleGetKernelNames(ze_module_handle_t module, uint32_t *count, const char **names) {
    ENTER(module, MODULE);
    POINTER(count);
    const struct module *self = (struct module *)module;
    uint32_t wanted = enumerate(count, names, self->name_count);
    for (uint32_t i = 0; i < wanted; i++) names[i] = self->names[i];
    return ZE_RESULT_SUCCESS;
}

ze_result_t check_kernel_name(const struct module *module, const ze_kernel_desc_t *desc) {
    STRUCTURE(desc, KERNEL_DESC);
    POINTER(desc->pKernelName);
    for (uint32_t i = 0; i < module->name_count; i++)
        if (!strcmp(module->names[i], desc->pKernelName)) return ZE_RESULT_SUCCESS;
    return refuse(ZE_RESULT_ERROR_INVALID_KERNEL_NAME, "no kernel is named %s", desc->pKernelName);
}

ze_result_t lay_out_arguments(struct kernel *kernel) {
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        struct argument *argument = &kernel->arguments[i];
        argument->offset = kernel->values_size;
        kernel->values_size += ((argument->size ? argument->size : MAX_UNSIZED_VALUE) + 7) & ~7u;
    }
    ALLOCATED(kernel->values = calloc(1, kernel->values_size + 1));
    return ZE_RESULT_SUCCESS;
}

void kernel_delete(struct kernel *kernel) {
    free(kernel->values);
    handle_delete(kernel);
}

ze_result_t zeKernelSetGroupSize(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z) {
    ENTER(kernel, KERNEL);
    EXCLUSIVE(kernel);
    struct kernel *self = (struct kernel *)kernel;
    const ze_device_compute_properties_t *limits = &self->device->compute;
    uint32_t group[3] = {x, y, z};
    REQUIRE(x && y && z && x <= limits->maxGroupSizeX && y <= limits->maxGroupSizeY &&
                z <= limits->maxGroupSizeZ && (uint64_t)x * y * z <= self->max_group,
            INVALID_GROUP_SIZE_DIMENSION, "%u x %u x %u is not a legal group", x, y, z);
    REQUIRE(!self->required_group[0] || !memcmp(group, self->required_group, sizeof group),
            INVALID_GROUP_SIZE_DIMENSION, "the kernel requires another group size");
    memcpy(self->group, group, sizeof group);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t kernel, uint32_t index, size_t size,
                                     const void *value) {
    ENTER(kernel, KERNEL);
    EXCLUSIVE(kernel);
    struct kernel *self = (struct kernel *)kernel;
    REQUIRE(index < self->argument_count, INVALID_KERNEL_ARGUMENT_INDEX, "no argument %u", index);
    struct argument *argument = &self->arguments[index];
    if (argument->kind == ARGUMENT_LOCAL) {
        REQUIRE(size && !value, INVALID_ARGUMENT, "argument %u takes a size and no value", index);
    } else {
        REQUIRE(argument->size ? size == argument->size : size && size <= MAX_UNSIZED_VALUE,
                INVALID_KERNEL_ARGUMENT_SIZE, "argument %u is not %zu bytes long", index, size);
        REQUIRE(value || argument->kind == ARGUMENT_POINTER, INVALID_ARGUMENT,
                "argument %u needs a value", index);
        if (takes_handle(argument)) TRY(check_image_argument(self, index, value));
        if (value) memcpy(self->values + argument->offset, value, size);
        else memset(self->values + argument->offset, 0, size);
    }
    argument->set_size = size;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelSetCacheConfig(ze_kernel_handle_t kernel, uint32_t flags) {
    ENTER(kernel, KERNEL);
    EXCLUSIVE(kernel);
    REQUIRE(flags <= ZE_CACHE_CONFIG_FLAG_LARGE_DATA, INVALID_ENUMERATION, "no such preference");
    ((struct kernel *)kernel)->cache_flags = flags;
    return ZE_RESULT_SUCCESS;
}

/* As on Intel's driver, a flag that was once set can never be cleared. */
ze_result_t zeKernelSetIndirectAccess(ze_kernel_handle_t kernel, uint32_t flags) {
    ENTER(kernel, KERNEL);
    EXCLUSIVE(kernel);
    REQUIRE(flags < 2 * ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED, INVALID_ENUMERATION, "no such flag");
    ((struct kernel *)kernel)->indirect_flags |= flags;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelSetGlobalOffsetExp(ze_kernel_handle_t kernel, uint32_t x, uint32_t y,
                                       uint32_t z) {
    ENTER(kernel, KERNEL);
    EXCLUSIVE(kernel);
    memcpy(((struct kernel *)kernel)->offset, (uint32_t[]){x, y, z}, 3 * sizeof x);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t cooperative_groups(ze_kernel_handle_t kernel, uint32_t *out) {
    const struct kernel *self = (struct kernel *)kernel;
    REQUIRE(self->device->groups[0].flags &
                ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS,
            UNSUPPORTED_FEATURE, "the device runs no cooperative kernels");
    REQUIRE(self->group[0], INVALID_GROUP_SIZE_DIMENSION, "the group size was never set");
    return backend_cooperative_groups(kernel, out);
}

ze_result_t zeKernelSuggestMaxCooperativeGroupCount(ze_kernel_handle_t kernel, uint32_t *count) {
    ENTER(kernel, KERNEL);
    EXCLUSIVE(kernel);
    POINTER(count);
    return cooperative_groups(kernel, count);
}

ze_result_t check_cooperative(ze_kernel_handle_t kernel, const ze_group_count_t *groups) {
    uint32_t most;
    TRY(cooperative_groups(kernel, &most));
    REQUIRE((double)groups->groupCountX * groups->groupCountY * groups->groupCountZ <= most,
            INVALID_ARGUMENT, "a cooperative launch of this kernel has at most %u groups", most);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelGetProperties(ze_kernel_handle_t kernel, ze_kernel_properties_t *out) {
    ENTER(kernel, KERNEL);
    STRUCTURE(out, KERNEL_PROPERTIES);
    const struct kernel *self = (struct kernel *)kernel;
    *out = (ze_kernel_properties_t){
        .stype = out->stype,
        .numKernelArgs = self->argument_count,
        .requiredGroupSizeX = self->required_group[0],
        .requiredGroupSizeY = self->required_group[1],
        .requiredGroupSizeZ = self->required_group[2],
        .maxSubgroupSize = self->subgroup,
        .maxNumSubgroups = self->max_group / self->subgroup,
        .localMemSize = self->static_local,
        .privateMemSize = self->private_size,
    };
    return ZE_RESULT_SUCCESS;
}

ze_result_t check_launch(const struct kernel *kernel, const ze_group_count_t *groups) {
    POINTER(groups);
    const ze_device_compute_properties_t *limits = &kernel->device->compute;
    REQUIRE(kernel->group[0], INVALID_GROUP_SIZE_DIMENSION, "the group size was never set");
    REQUIRE(groups->groupCountX && groups->groupCountX <= limits->maxGroupCountX &&
                groups->groupCountY && groups->groupCountY <= limits->maxGroupCountY &&
                groups->groupCountZ && groups->groupCountZ <= limits->maxGroupCountZ,
            INVALID_GLOBAL_WIDTH_DIMENSION, "a group count is zero or over the limit");
    size_t local = 0, mask = kernel->device->local_rounding_mask;
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        const struct argument *argument = &kernel->arguments[i];
        REQUIRE(argument->set_size, INVALID_ARGUMENT, "argument %u was never set", i);
        if (argument->kind == ARGUMENT_LOCAL) local += argument->set_size;
    }
    local = ((local + mask) & ~mask) + kernel->static_local;
    REQUIRE(local <= limits->maxSharedLocalMemory, OUT_OF_DEVICE_MEMORY,
            "%zu bytes of local memory is over the limit", local);
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list,
                                            ze_kernel_handle_t kernel,
                                            const ze_group_count_t *groups,
                                            ze_event_handle_t signal, uint32_t wait_count,
                                            ze_event_handle_t *waits) {
    ENTER(list, LIST);
    return backend_launch(list, kernel, groups, false, signal, wait_count, waits);
}

ze_result_t zeCommandListAppendLaunchCooperativeKernel(ze_command_list_handle_t list,
                                                       ze_kernel_handle_t kernel,
                                                       const ze_group_count_t *groups,
                                                       ze_event_handle_t signal,
                                                       uint32_t wait_count,
                                                       ze_event_handle_t *waits) {
    ENTER(list, LIST);
    return backend_launch(list, kernel, groups, true, signal, wait_count, waits);
}
