/* A closed list without events becomes a CUDA graph, so that executing it is one call. One with
 * events is a batch, which runs once: building a graph would cost more than it saves. */
#include "bridge.h"

enum { AUTO_FREE_ON_LAUNCH = 1 }; /* CUgraphInstantiate_flags */
enum { CAPTURE_ATTEMPTS = 3 };

static bool suits_a_graph(ze_command_list_handle_t list) {
    bool has_work = false;
    for (size_t i = 0; i < list->count; i++) {
        const struct command *command = &list->commands[i];
        if (command->signal || command->wait_count) return false;
        /* A graph has no nodes for hints. */
        if (command->kind == PREFETCH || command->kind == ADVISE) return false;
        has_work |= command->kind != BARRIER;
    }
    return has_work;
}

/* Captures the list's commands as a graph. Another thread spoils a capture if it synchronizes the
 * whole context meanwhile, so this tries several times. */
static ze_result_t capture(ze_command_list_handle_t list, void *stream, void **graph) {
    for (int attempt = 1;; attempt++) {
        TRY(CU(list->gpu, StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        ze_result_t issued = issue_recorded(list, stream);
        CUresult ended = cu.StreamEndCapture(stream, graph);
        if (ended == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED && attempt < CAPTURE_ATTEMPTS) continue;
        return issued ? issued : translate(list->gpu, ended, "cuStreamEndCapture");
    }
}

/* Makes the graph ready to launch, and gives it to the list. */
static ze_result_t instantiate(ze_command_list_handle_t list, void *graph, unsigned flags,
                               void *stream) {
    void *executable;
    TRY(CU(list->gpu, GraphInstantiateWithFlags, &executable, graph, flags));
    ze_result_t result = CU(list->gpu, GraphUpload, executable, stream);
    if (result) cu.GraphExecDestroy(executable);
    else list->graph = executable;
    return result;
}

ze_result_t build_graph(ze_command_list_handle_t list) {
    if (!suits_a_graph(list)) return ZE_RESULT_SUCCESS;
    struct gpu *gpu = list->gpu;
    void *stream, *graph = NULL;
    ON_GPU(gpu);
    TRY(open_stream(gpu, ZE_COMMAND_QUEUE_PRIORITY_NORMAL, &stream));
    ze_result_t result = capture(list, stream, &graph);
    if (!result) result = instantiate(list, graph, 0, stream);
    close_stream(gpu, stream);
    if (graph) cu.GraphDestroy(graph);
    return result;
}

/* Closes an empty list, so that executing it runs a graph that another library has captured. The
 * graph and the memory that it names stay that library's. */
EXPORT ze_result_t aiozeCudaCloseAsGraph(ze_command_list_handle_t list, uintptr_t graph) {
    ENTER(list, LIST);
    EXCLUSIVE(list);
    OPEN(list);
    REQUIRE(!list->count, INVALID_ARGUMENT, "the list has commands of its own");
    void *stream;
    ON_GPU(list->gpu);
    TRY(open_stream(list->gpu, ZE_COMMAND_QUEUE_PRIORITY_NORMAL, &stream));
    /* The flag lets a graph run again although it allocates memory and does not free it. */
    ze_result_t result = instantiate(list, (void *)graph, AUTO_FREE_ON_LAUNCH, stream);
    close_stream(list->gpu, stream);
    if (!result) list->list.state = LIST_CLOSED;
    return result;
}
