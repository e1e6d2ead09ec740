/* Stalling calls, and the two defences against them.
 *
 * A stalling call of CUDA's, such as a free, waits for every running kernel of its GPU, and stops
 * all launches of the process meanwhile. The gate of gate.h keeps event loops from being stopped
 * with it. If one of those kernels waits for the host, the call could last for good. So a client
 * takes a hold on the GPU for as long as such a kernel may run, and no stalling call begins there.
 *
 * Each defence counts the calls for itself. The gate counts those of the whole process, since any
 * of them stops a loop, and loops read it without a lock. A hold needs the count of one GPU, which
 * changes under the same mutex as the holds. With one count for both, either a hold would stop the
 * frees of every GPU, or frees on other GPUs could keep it from ever becoming ready. */
#include "../gate.h"
#include "bridge.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct gate gate;

EXPORT struct gate *aiozeCudaGate(void) { return &gate; }

/* Whether a stalling call is under way on any GPU. This takes no lock. */
EXPORT bool aiozeCudaIsStalled(void) { return gate.closers; }

struct gpu *begin_stalling_call(struct gpu *gpu) {
    pthread_mutex_lock(&mutex);
    while (gpu->holds) pthread_cond_wait(&changed, &mutex);
    gpu->stalling_calls++;
    pthread_mutex_unlock(&mutex);
    close_gate(&gate);
    return gpu;
}

void end_stalling_call(struct gpu **gpu) {
    open_gate(&gate);
    LOCKED(&mutex);
    if (!--(*gpu)->stalling_calls) pthread_cond_broadcast(&changed);
}

/* Adds `change` to the GPU's holds, and returns how many stalling calls are still under way on it.
 * This never waits for those. */
EXPORT int aiozeCudaHold(ze_device_handle_t device, int change) {
    struct gpu *gpu = gpu_of(device);
    LOCKED(&mutex);
    if (!(gpu->holds += change)) pthread_cond_broadcast(&changed);
    return gpu->stalling_calls;
}

/* Blocks until no stalling call is under way on the GPU. */
EXPORT void aiozeCudaAwaitHold(ze_device_handle_t device) {
    struct gpu *gpu = gpu_of(device);
    LOCKED(&mutex);
    while (gpu->stalling_calls) pthread_cond_wait(&changed, &mutex);
}
