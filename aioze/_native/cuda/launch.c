/* Launches: what an append captures from its kernel, and how that is given to a stream. */
#include "bridge.h"

enum { LOCAL_ALIGNMENT = 128 }; /* that of OpenCL's widest vector */

/* Points `arguments` at the kernel's values, and returns the size of dynamic shared memory. */
static uint32_t lay_out(const struct kernel *kernel, void **arguments) {
    uint64_t shared = 0;
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        const struct argument *argument = &kernel->arguments[i];
        arguments[i] = kernel->values + argument->offset;
        if (argument->kind != ARGUMENT_LOCAL) continue;
        shared = (shared + LOCAL_ALIGNMENT - 1) / LOCAL_ALIGNMENT * LOCAL_ALIGNMENT;
        memcpy(arguments[i], &shared, sizeof shared);
        shared += argument->given;
    }
    return (uint32_t)shared;
}

ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t list,
                                            ze_kernel_handle_t kernel,
                                            const ze_group_count_t *groups,
                                            ze_event_handle_t signal, uint32_t wait_count,
                                            ze_event_handle_t *waits) {
    APPEND();
    HANDLE(kernel, KERNEL);
    EXCLUSIVE(kernel);
    const struct kernel *facts = &kernel->kernel;
    REQUIRE(kernel->gpu == list->gpu, INVALID_ARGUMENT, "the kernel is of another device");
    TRY(check_launch(facts, groups));
    void *arguments[MAX_ARGUMENTS];
    struct launch launch = {
        .kernel = kernel,
        .groups = {groups->groupCountX, groups->groupCountY, groups->groupCountZ},
        .group = {facts->group[0], facts->group[1], facts->group[2]},
        .shared = lay_out(facts, arguments),
        .arguments = arguments,
    };
    return append(list, &(struct command){LAUNCH, signal, wait_count, waits, .launch = launch});
}

ze_result_t keep_launch(struct launch *launch) {
    const struct kernel *facts = &launch->kernel->kernel;
    void **arguments = malloc(facts->argument_count * sizeof *arguments + facts->values_size + 1);
    HAVE(arguments);
    char *values = memcpy(arguments + facts->argument_count, facts->values, facts->values_size);
    for (uint32_t i = 0; i < facts->argument_count; i++)
        arguments[i] = values + facts->arguments[i].offset;
    launch->arguments = arguments;
    handle_hold(launch->kernel);
    return ZE_RESULT_SUCCESS;
}

void forget_launch(struct launch *launch) {
    handle_drop(launch->kernel);
    free(launch->arguments);
}

ze_result_t issue_launch(const struct launch *launch, void *stream) {
    const uint32_t *groups = launch->groups, *group = launch->group;
    TRY(check_recorded(launch->kernel));
    return CU(launch->kernel->gpu, LaunchKernel, launch->kernel->function, groups[0], groups[1],
              groups[2], group[0], group[1], group[2], launch->shared, stream, launch->arguments,
              NULL);
}
