/* Launches: what an append captures from its kernel, and how that is given to a stream. */
#include "bridge.h"

enum { LOCAL_ALIGNMENT = 128 }; /* that of OpenCL's widest vector */
enum { STACK_SIZE = 0 };
enum { FUNCTION_REQUIRED_CLUSTER_WIDTH = 11, FUNCTION_ALLOWS_LARGE_CLUSTERS = 14 };
enum { LAUNCH_COOPERATIVE = 2, LAUNCH_CLUSTER = 4, LARGEST_PORTABLE_CLUSTER = 8 };

static bool has_stack(size_t bytes) {
    size_t limit;
    return cu.CtxGetLimit(&limit, STACK_SIZE) || limit >= bytes;
}

/* Otherwise the first launch enlarges the stack, and for that waits for all earlier work. If there
 * is no room, that launch reports it: the module's other kernels may still fit. */
void reserve_stack(struct gpu *gpu, size_t bytes) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (has_stack(bytes)) return;
    DRAINING(gpu);
    LOCKED(&mutex);
    if (!has_stack(bytes)) cu.CtxSetLimit(STACK_SIZE, bytes);
}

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

ze_result_t backend_cooperative_groups(ze_kernel_handle_t kernel, uint32_t *out) {
    const struct kernel *facts = &kernel->kernel;
    void *arguments[MAX_ARGUMENTS];
    int each, items = (int)(facts->group[0] * facts->group[1] * facts->group[2]);
    ON(kernel->gpu);
    TRY(CU(kernel->gpu, OccupancyMaxActiveBlocksPerMultiprocessor, &each, kernel->function, items,
           lay_out(facts, arguments)));
    *out = (uint32_t)each * facts->device->properties.numSubslicesPerSlice;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t allow_large_clusters(ze_kernel_handle_t kernel) {
    return CU(kernel->gpu, FuncSetAttribute, kernel->function, FUNCTION_ALLOWS_LARGE_CLUSTERS, 1);
}

/* Tells the most groups in one cluster, for this group size and dynamic shared memory, and the
 * three extents of the cluster that the kernel declares, or zeros. It reads none of the state of
 * the handle, so another thread may be appending a launch. */
EXPORT ze_result_t aiozeCudaClusterLimits(ze_kernel_handle_t kernel, const uint32_t *group,
                                          uint32_t shared, uint32_t *most, uint32_t *required) {
    ENTER(kernel, KERNEL);
    ON(kernel->gpu);
    cuda_launch shape = {.group = {group[0], group[1], group[2]}, .shared = shared};
    int value = 0;
    for (int i = 0; i < 3; i++) {
        TRY(CU(kernel->gpu, FuncGetAttribute, &value, FUNCTION_REQUIRED_CLUSTER_WIDTH + i,
               kernel->function));
        required[i] = (uint32_t)value;
        shape.groups[i] = value ? (uint32_t)value : 1;
    }
    TRY(allow_large_clusters(kernel));
    TRY(CU(kernel->gpu, OccupancyMaxPotentialClusterSize, &value, kernel->function, &shape));
    *most = (uint32_t)value;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t append_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                                 const ze_group_count_t *groups, const uint32_t *cluster,
                                 bool cooperative, ze_event_handle_t signal, uint32_t wait_count,
                                 ze_event_handle_t *waits) {
    EXCLUSIVE(list);
    HANDLE(kernel, KERNEL);
    EXCLUSIVE(kernel);
    const struct kernel *facts = &kernel->kernel;
    REQUIRE(kernel->gpu == list->gpu, INVALID_ARGUMENT, "the kernel is of another device");
    TRY(check_launch(facts, groups));
    if (cooperative) TRY(check_cooperative(kernel, groups));
    if (!kernel->takes_offset && (facts->offset[0] | facts->offset[1] | facts->offset[2]))
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE, "the kernel takes no global offset");
    void *arguments[MAX_ARGUMENTS + 1];
    arguments[facts->argument_count] = kernel->kernel.offset;
    struct launch launch = {
        .kernel = kernel,
        .groups = {groups->groupCountX, groups->groupCountY, groups->groupCountZ},
        .group = {facts->group[0], facts->group[1], facts->group[2]},
        .shared = lay_out(facts, arguments),
        .cache = facts->cache,
        .cluster = {cluster[0], cluster[1], cluster[2]},
        .cooperative = cooperative,
        .arguments = arguments,
    };
    return append(list, &(struct command){LAUNCH, signal, wait_count, waits, .launch = launch});
}

ze_result_t backend_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                           const ze_group_count_t *groups, bool cooperative,
                           ze_event_handle_t signal, uint32_t wait_count,
                           ze_event_handle_t *waits) {
    static const uint32_t none[3];
    return append_launch(list, kernel, groups, none, cooperative, signal, wait_count, waits);
}

/* As zeCommandListAppendLaunchKernel. The three extents of `cluster` count groups. */
EXPORT ze_result_t aiozeCudaAppendClusterLaunch(ze_command_list_handle_t list,
                                                ze_kernel_handle_t kernel,
                                                const ze_group_count_t *groups,
                                                const uint32_t *cluster, bool cooperative,
                                                ze_event_handle_t signal, uint32_t wait_count,
                                                ze_event_handle_t *waits) {
    ENTER(list, LIST);
    POINTER(cluster);
    REQUIRE(cluster[0] && cluster[1] && cluster[2], INVALID_ARGUMENT, "the cluster is empty");
    return append_launch(list, kernel, groups, cluster, cooperative, signal, wait_count, waits);
}

ze_result_t keep_launch(struct launch *launch) {
    const struct kernel *facts = &launch->kernel->kernel;
    uint32_t count = facts->argument_count;
    void **arguments =
        malloc((count + 1) * sizeof *arguments + facts->values_size + sizeof facts->offset);
    HAVE(arguments);
    char *values = memcpy(arguments + count + 1, facts->values, facts->values_size);
    for (uint32_t i = 0; i < count; i++) arguments[i] = values + facts->arguments[i].offset;
    arguments[count] = memcpy(values + facts->values_size, facts->offset, sizeof facts->offset);
    launch->arguments = arguments;
    handle_hold(launch->kernel);
    return ZE_RESULT_SUCCESS;
}

void forget_launch(struct launch *launch) {
    handle_drop(launch->kernel);
    free(launch->arguments);
}

static ze_result_t start_in_clusters(const struct launch *launch, void *stream) {
    const uint32_t *groups = launch->groups, *group = launch->group, *cluster = launch->cluster;
    ze_kernel_handle_t kernel = launch->kernel;
    /* The limits may have been asked of another build of the kernel. */
    if (cluster[0] * cluster[1] * cluster[2] > LARGEST_PORTABLE_CLUSTER)
        TRY(allow_large_clusters(kernel));
    cuda_launch_attribute attributes[] = {
        {LAUNCH_CLUSTER, {cluster[0], cluster[1], cluster[2]}},
        {LAUNCH_COOPERATIVE, {1}},
    };
    cuda_launch shape = {
        .groups = {groups[0], groups[1], groups[2]},
        .group = {group[0], group[1], group[2]},
        .shared = launch->shared,
        .stream = stream,
        .attributes = attributes,
        .attribute_count = launch->cooperative ? 2 : 1,
    };
    return CU(kernel->gpu, LaunchKernelEx, &shape, kernel->function, launch->arguments, NULL);
}

static ze_result_t start(const struct launch *launch, void *stream) {
    const uint32_t *groups = launch->groups, *group = launch->group;
    ze_kernel_handle_t kernel = launch->kernel;
    if (launch->cluster[0]) return start_in_clusters(launch, stream);
    if (launch->cooperative)
        return CU(kernel->gpu, LaunchCooperativeKernel, kernel->function, groups[0], groups[1],
                  groups[2], group[0], group[1], group[2], launch->shared, stream,
                  launch->arguments);
    return CU(kernel->gpu, LaunchKernel, kernel->function, groups[0], groups[1], groups[2],
              group[0], group[1], group[2], launch->shared, stream, launch->arguments, NULL);
}

ze_result_t issue_launch(const struct launch *launch, void *stream) {
    ze_kernel_handle_t kernel = launch->kernel;
    TRY(check_recorded(kernel));
    if (!launch->cache) return start(launch, stream);
    /* CUDA has the same numbers for preferences, but keeps one for all of a kernel's handles. */
    TRY(CU(kernel->gpu, FuncSetCacheConfig, kernel->function, (int)launch->cache));
    ze_result_t result = start(launch, stream);
    cu.FuncSetCacheConfig(kernel->function, 0);
    return result;
}
