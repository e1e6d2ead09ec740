/* A closed list without events becomes a CUDA graph, so that executing it is one call. One with
 * events is a batch, which runs once: building a graph would cost more than it saves. */
#include "bridge.h"

enum { CAPTURE_THREAD_LOCAL = 1, CAPTURE_INVALIDATED = 901, ATTEMPTS = 3 };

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

ze_result_t build_graph(ze_command_list_handle_t list) {
    if (!suits_a_graph(list)) return ZE_RESULT_SUCCESS;
    struct gpu *gpu = list->gpu;
    void *stream, *graph = NULL, *ready = NULL;
    ON(gpu);
    TRY(open_stream(gpu, ZE_COMMAND_QUEUE_PRIORITY_NORMAL, &stream));
    ze_result_t result = capture(list, stream, &graph);
    if (!result) result = CU(gpu, GraphInstantiateWithFlags, &ready, graph, 0);
    if (!result) result = CU(gpu, GraphUpload, ready, stream);
    close_stream(gpu, stream);
    if (graph) cu.GraphDestroy(graph);
    if (!result) list->graph = ready;
    else if (ready) cu.GraphExecDestroy(ready);
    return result;
}
