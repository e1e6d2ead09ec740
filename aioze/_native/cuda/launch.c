/* Launches: what an append captures from its kernel, and how that is given to a stream. */
#include "bridge.h"

enum { LOCAL_ALIGNMENT = 128 }; /* that of OpenCL's widest vector */
enum { STACK_SIZE = 0 };        /* CUlimit */
enum { FUNCTION_REQUIRED_CLUSTER_WIDTH = 11, FUNCTION_ALLOWS_LARGE_CLUSTERS = 14 };
enum { LAUNCH_COOPERATIVE = 2, LAUNCH_CLUSTER = 4 }; /* CUlaunchAttributeID */
enum { LARGEST_PORTABLE_CLUSTER = 8 }; /* in groups; larger ones must be allowed first */

static bool has_stack(size_t bytes) {
    size_t limit;
    return cu.CtxGetLimit(&limit, STACK_SIZE) || limit >= bytes;
}

/* Without this, the first launch would enlarge the stack, and wait for all earlier work to do so. A
 * lack of room is left for that launch to report, because the module's other kernels may still
 * fit. */
void reserve_stack(struct gpu *gpu, size_t bytes) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (has_stack(bytes)) return;
    STALLING(gpu);
    LOCKED(&mutex);
    if (!has_stack(bytes)) cu.CtxSetLimit(STACK_SIZE, bytes);
}

/* Points `arguments` at the kernel's values, and returns the size of dynamic shared memory. The
 * value of each local argument becomes its offset in that memory. */
static uint32_t point_at_arguments(const struct kernel *kernel, void **arguments) {
    uint64_t shared = 0;
    for (uint32_t i = 0; i < kernel->argument_count; i++) {
        const struct argument *argument = &kernel->arguments[i];
        arguments[i] = kernel->values + argument->offset;
        if (argument->kind != ARGUMENT_LOCAL) continue;
        shared = (shared + LOCAL_ALIGNMENT - 1) / LOCAL_ALIGNMENT * LOCAL_ALIGNMENT;
        memcpy(arguments[i], &shared, sizeof shared);
        shared += argument->set_size;
    }
    return (uint32_t)shared;
}

ze_result_t backend_cooperative_groups(ze_kernel_handle_t kernel, uint32_t *out) {
    const struct kernel *common = &kernel->kernel;
    void *arguments[MAX_ARGUMENTS];
    int per_multiprocessor, items = (int)(common->group[0] * common->group[1] * common->group[2]);
    ON_GPU(kernel->gpu);
    TRY(CU(kernel->gpu, OccupancyMaxActiveBlocksPerMultiprocessor, &per_multiprocessor,
           kernel->function, items, point_at_arguments(common, arguments)));
    *out = (uint32_t)per_multiprocessor * common->device->properties.numSubslicesPerSlice;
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
    ON_GPU(kernel->gpu);
    cuda_launch config = {.group = {group[0], group[1], group[2]}, .shared = shared};
    int value = 0;
    for (int i = 0; i < 3; i++) {
        TRY(CU(kernel->gpu, FuncGetAttribute, &value, FUNCTION_REQUIRED_CLUSTER_WIDTH + i,
               kernel->function));
        required[i] = (uint32_t)value;
        config.groups[i] = value ? (uint32_t)value : 1;
    }
    TRY(allow_large_clusters(kernel));
    TRY(CU(kernel->gpu, OccupancyMaxPotentialClusterSize, &value, kernel->function, &config));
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
    const struct kernel *common = &kernel->kernel;
    REQUIRE(kernel->gpu == list->gpu, INVALID_ARGUMENT, "the kernel is of another device");
    TRY(check_launch(common, groups));
    if (cooperative) TRY(check_cooperative(kernel, groups));
    if (!kernel->takes_offset && (common->offset[0] | common->offset[1] | common->offset[2]))
        return refuse(ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
                      "the kernel takes no global offset; pass the offset as an argument");
    void *arguments[MAX_ARGUMENTS + 1];
    arguments[common->argument_count] = kernel->kernel.offset;
    struct launch launch = {
        .kernel = kernel,
        .groups = {groups->groupCountX, groups->groupCountY, groups->groupCountZ},
        .group = {common->group[0], common->group[1], common->group[2]},
        .shared = point_at_arguments(common, arguments),
        .cache_flags = common->cache_flags,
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
    static const uint32_t no_cluster[3];
    return append_launch(list, kernel, groups, no_cluster, cooperative, signal, wait_count, waits);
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

ze_result_t copy_launch_arguments(struct launch *launch) {
    const struct kernel *common = &launch->kernel->kernel;
    uint32_t count = common->argument_count;
    /* One block holds the pointers, then the values, and last the global offset. */
    void **arguments =
        malloc((count + 1) * sizeof *arguments + common->values_size + sizeof common->offset);
    ALLOCATED(arguments);
    char *values = memcpy(arguments + count + 1, common->values, common->values_size);
    for (uint32_t i = 0; i < count; i++) arguments[i] = values + common->arguments[i].offset;
    arguments[count] = memcpy(values + common->values_size, common->offset, sizeof common->offset);
    launch->arguments = arguments;
    handle_hold(launch->kernel);
    return ZE_RESULT_SUCCESS;
}

void free_launch_arguments(struct launch *launch) {
    handle_drop(launch->kernel);
    free(launch->arguments);
}

static ze_result_t start_in_clusters(const struct launch *launch, void *stream) {
    const uint32_t *groups = launch->groups, *group = launch->group, *cluster = launch->cluster;
    ze_kernel_handle_t kernel = launch->kernel;
    /* aiozeCudaClusterLimits allows large clusters too, but the client may have called it for
     * another build of the kernel. */
    if (cluster[0] * cluster[1] * cluster[2] > LARGEST_PORTABLE_CLUSTER)
        TRY(allow_large_clusters(kernel));
    cuda_launch_attribute attributes[] = {
        {LAUNCH_CLUSTER, {cluster[0], cluster[1], cluster[2]}},
        {LAUNCH_COOPERATIVE, {1}},
    };
    cuda_launch config = {
        .groups = {groups[0], groups[1], groups[2]},
        .group = {group[0], group[1], group[2]},
        .shared = launch->shared,
        .stream = stream,
        .attributes = attributes,
        .attribute_count = launch->cooperative ? 2 : 1,
    };
    return CU(kernel->gpu, LaunchKernelEx, &config, kernel->function, launch->arguments, NULL);
}

static ze_result_t start_launch(const struct launch *launch, void *stream) {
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
    if (!launch->cache_flags) return start_launch(launch, stream);
    /* CUDA numbers the cache preferences as Level Zero does. But it keeps one preference for all
     * handles of a kernel, so this sets it for the one launch. */
    TRY(CU(kernel->gpu, FuncSetCacheConfig, kernel->function, (int)launch->cache_flags));
    ze_result_t result = start_launch(launch, stream);
    cu.FuncSetCacheConfig(kernel->function, 0);
    return result;
}
