/* Launches: what an append captures from its kernel, and how an engine runs that. */
#include "opencl.h"

static ze_result_t capture_arguments(struct command *command, const struct kernel *kernel) {
    size_t size = kernel->argument_count * sizeof *kernel->arguments;
    ALLOCATED(command->arguments = malloc(size + 1));
    ALLOCATED(command->data = malloc(kernel->values_size + 1));
    memcpy(command->arguments, kernel->arguments, size);
    memcpy(command->data, kernel->values, kernel->values_size);
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        char **pointer = (char **)(command->data + kernel->arguments[i].offset);
        if (kernel->arguments[i].kind == ARGUMENT_POINTER && *pointer)
            TRY(use_memory(command, pointer, 1, true));
        if (takes_handle(&kernel->arguments[i])) TRY(capture_image_argument(command, kernel, i));
    }
    return ZE_RESULT_SUCCESS;
}

static ze_module_handle_t module_of(ze_kernel_handle_t kernel) {
    return (ze_module_handle_t)kernel->kernel.handle.parent;
}

ze_result_t backend_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                           const ze_group_count_t *groups, bool cooperative,
                           ze_event_handle_t signal, uint32_t wait_count,
                           ze_event_handle_t *waits) {
    HANDLE(kernel, KERNEL);
    EXCLUSIVE(kernel);
    const struct kernel *common = &kernel->kernel;
    APPEND(AIOZE_LAUNCH, common->argument_count, signal, wait_count, waits);
    REQUIRE(group_of(&list->list)->flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE,
            INVALID_COMMAND_LIST_TYPE, "a copy engine runs no kernels");
    REQUIRE(common->device == list->list.place.device &&
                common->handle.parent->parent == list->list.handle.parent,
            INVALID_ARGUMENT, "the kernel is of another context or device");
    REQUIRE(!(common->indirect_flags & ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED) || lenient ||
                common->device->concurrent_shared || list->list.state != LIST_IMMEDIATE,
            INVALID_ARGUMENT, "every later append to this list would move all shared memory");
    TRY(check_launch(common, groups));
    if (cooperative) TRY(check_cooperative(kernel, groups));
    TRY(capture_arguments(command, common));
    for (uint32_t i = 0; i < command->use_count; i++)
        REQUIRE(module_of(kernel)->wide_offsets || !command->uses[i].allocation->oversized,
                INVALID_ARGUMENT,
                "the kernel was built with 32-bit offsets, and an argument is too large for them");
    uint32_t counts[3] = {groups->groupCountX, groups->groupCountY, groups->groupCountZ};
    for (int i = 0; i < 3; i++) {
        command->group[i] = common->group[i];
        command->size[i] = command->group[i] * counts[i];
        command->offset[i] = common->offset[i];
    }
    command->follows_pointers = common->indirect_flags & ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE;
    command->kernel = kernel;
    command->call = cooperative ? "zeCommandListAppendLaunchCooperativeKernel"
                                : "zeCommandListAppendLaunchKernel";
    return end_append(&command);
}

/* Only one group is sure to be running, since the runtime may run groups one after the other. */
ze_result_t backend_cooperative_groups(ze_kernel_handle_t kernel, uint32_t *out) {
    (void)kernel;
    *out = 1;
    return ZE_RESULT_SUCCESS;
}

static int set_argument(void *kernel, uint32_t index, const struct argument *argument,
                        const char *values) {
    const char *value = values + argument->offset;
    if (argument->kind == ARGUMENT_POINTER)
        return cl.SetKernelArgSVMPointer(kernel, index, *(void *const *)value);
    return cl.SetKernelArg(kernel, index, argument->set_size,
                           argument->kind == ARGUMENT_LOCAL ? NULL : value);
}

static int enqueue_on(void *opencl, void *queue, const struct command *command) {
    for (uint32_t i = 0; i < command->kernel->kernel.argument_count; i++) {
        int error = set_argument(opencl, i, &command->arguments[i], command->data);
        if (error) return error;
    }
    /* Level Zero passes no number of dimensions. This is how Intel's driver derives it. */
    uint32_t dimensions = command->size[2] > 1 ? 3 : command->size[1] > 1 ? 2 : 1;
    for (uint32_t i = dimensions; i < 3; i++)
        /* OpenCL would ignore an offset beyond the dimensions. */
        if (command->offset[i]) dimensions = i + 1;
    return cl.EnqueueNDRangeKernel(queue, opencl, dimensions, command->offset, command->size,
                                   command->group, 0, NULL, NULL);
}

/* Returns another OpenCL kernel of the same function, with arguments of its own, or null. */
static void *copy_kernel(ze_kernel_handle_t kernel) {
    char *name = name_in_runtime(kernel);
    int error;
    void *copy = name ? cl.CreateKernel(module_of(kernel)->program, name, &error) : NULL;
    free(name);
    return copy;
}

/* Enqueues the launch in OpenCL. A launch of one group runs inside that call, so another engine may
 * hold the kernel's mutex for long. This then launches a copy of the kernel instead. */
static int enqueue_kernel(void *queue, const struct command *command) {
    ze_kernel_handle_t kernel = command->kernel;
    void *copy = NULL;
    if (pthread_mutex_trylock(&kernel->launching) && !(copy = copy_kernel(kernel)))
        pthread_mutex_lock(&kernel->launching);
    int error = enqueue_on(copy ? copy : kernel->opencl, queue, command);
    if (copy) cl.ReleaseKernel(copy); /* The queue keeps the copy until the launch has ended. */
    else pthread_mutex_unlock(&kernel->launching);
    return error;
}

/* Returns the engine's OpenCL queue for a launch. With one group there is no work to share, and
 * waking the runtime's threads costs more than a small kernel. Intel's runtime has a queue for that
 * case, which runs kernels on the caller's thread. Other runtimes refuse to create it. */
static void *queue_for(struct engine *engine, const struct command *command, int *error) {
    const uint64_t local_thread = UINT64_C(1) << 31; /* CL_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL */
    if (!engine->opencl_queue) {
        int refused;
        engine->opencl_queue = cl.CreateCommandQueue(cl.context, cl.device, 0, error);
        if (*error) return NULL;
        engine->inline_queue = cl.CreateCommandQueue(cl.context, cl.device, local_thread, &refused);
    }
    bool one_group = !memcmp(command->size, command->group, sizeof command->size);
    return one_group && engine->inline_queue ? engine->inline_queue : engine->opencl_queue;
}

ze_result_t run_kernel(struct engine *engine, const struct command *command) {
    int error = 0;
    void *queue = queue_for(engine, command, &error);
    if (command->follows_pointers) expose_device_memory();
    if (!error) error = enqueue_kernel(queue, command);
    if (!error) error = cl.Finish(queue);
    if (command->follows_pointers) hide_device_memory();
    REQUIRE(!error, UNKNOWN, "the OpenCL runtime failed a launch with error %d", error);
    return check_assertion(module_of(command->kernel));
}

void release_opencl_queue(struct engine *engine) {
    if (engine->opencl_queue) cl.ReleaseCommandQueue(engine->opencl_queue);
    if (engine->inline_queue) cl.ReleaseCommandQueue(engine->inline_queue);
}
