/* Some of CUDA's calls, such as a free, wait for every running kernel, and stop all launches of the
 * process meanwhile. A gate keeps event loops from being stopped with them.
 *
 * With a kernel that waits for the host, such a call could last for good. So a client holds those
 * calls back for as long as such a kernel may run. */
#include "../gate.h"
#include "bridge.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct gate gate;

EXPORT struct gate *aiozeCudaGate(void) { return &gate; }

struct gpu *begin_draining_call(struct gpu *gpu) {
    pthread_mutex_lock(&mutex);
    while (gpu->holds) pthread_cond_wait(&changed, &mutex);
    gpu->draining_calls++;
    pthread_mutex_unlock(&mutex);
    close_gate(&gate);
    return gpu;
}

void end_draining_call(struct gpu **gpu) {
    open_gate(&gate);
    LOCKED(&mutex);
    if (!--(*gpu)->draining_calls) pthread_cond_broadcast(&changed);
}

/* Adds to the holds, and never blocks. Returns how many such calls are still under way. */
EXPORT int aiozeCudaHold(ze_device_handle_t device, int change) {
    struct gpu *gpu = gpu_of(device);
    LOCKED(&mutex);
    if (!(gpu->holds += change)) pthread_cond_broadcast(&changed);
    return gpu->draining_calls;
}

/* Blocks until none is under way. */
EXPORT void aiozeCudaAwaitHold(ze_device_handle_t device) {
    struct gpu *gpu = gpu_of(device);
    LOCKED(&mutex);
    while (gpu->draining_calls) pthread_cond_wait(&changed, &mutex);
}
