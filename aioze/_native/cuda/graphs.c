/* A closed list without events becomes a CUDA graph, so that executing it is one call. One with
 * events is a batch, which runs once: building a graph would cost more than it saves. */
#include "bridge.h"

enum { CAPTURE_THREAD_LOCAL = 1, CAPTURE_INVALIDATED = 901, AUTO_FREE_ON_LAUNCH = 1, ATTEMPTS = 3 };

static bool suits_a_graph(ze_command_list_handle_t list) {
    bool works = false;
    for (size_t i = 0; i < list->count; i++) {
        const struct command *command = &list->commands[i];
        if (command->signal || command->wait_count) return false;
        if (command->kind == PREFETCH || command->kind == ADVISE) return false; /* no such nodes */
        works |= command->kind != BARRIER;
    }
    return works;
}

/* Another thread spoils a capture if it synchronizes the whole context meanwhile. */
static ze_result_t capture(ze_command_list_handle_t list, void *stream, void **graph) {
    for (int attempt = 1;; attempt++) {
        TRY(CU(list->gpu, StreamBeginCapture, stream, CAPTURE_THREAD_LOCAL));
        ze_result_t issued = issue_recorded(list, stream);
        CUresult ended = cu.StreamEndCapture(stream, graph);
        if (ended == CAPTURE_INVALIDATED && attempt < ATTEMPTS) continue;
        return issued ? issued : translate(list->gpu, ended, "cuStreamEndCapture");
    }
}

static ze_result_t instantiate(ze_command_list_handle_t list, void *graph, unsigned flags,
                               void *stream) {
    void *ready;
    TRY(CU(list->gpu, GraphInstantiateWithFlags, &ready, graph, flags));
    ze_result_t result = CU(list->gpu, GraphUpload, ready, stream);
    if (result) cu.GraphExecDestroy(ready);
    else list->graph = ready;
    return result;
}

ze_result_t build_graph(ze_command_list_handle_t list) {
    if (!suits_a_graph(list)) return ZE_RESULT_SUCCESS;
    struct gpu *gpu = list->gpu;
    void *stream, *graph = NULL;
    ON(gpu);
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
    ON(list->gpu);
    TRY(open_stream(list->gpu, ZE_COMMAND_QUEUE_PRIORITY_NORMAL, &stream));
    /* The flag lets a graph run again although it allocates memory and does not free it. */
    ze_result_t result = instantiate(list, (void *)graph, AUTO_FREE_ON_LAUNCH, stream);
    close_stream(list->gpu, stream);
    if (!result) list->list.state = LIST_CLOSED;
    return result;
}
