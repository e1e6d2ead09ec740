/* The LLVM inside an OpenCL runtime installs handlers for most signals when it first builds. They
 * swallow SIGUSR1, and on SIGINT or SIGTERM they undo handlers that the application set since. */
#include <dlfcn.h>

#include "opencl.h"

struct signals save_signals(void) {
    struct signals saved = {0};
    for (int number = 1; number < STANDARD_SIGNALS; number++)
        sigaction(number, NULL, &saved.actions[number]);
    return saved;
}

static void *library_of(void *function) {
    Dl_info found;
    return dladdr(function, &found) ? found.dli_fbase : NULL;
}

void restore_signals(const struct signals *saved) {
    void *python = library_of(dlsym(RTLD_DEFAULT, "Py_Initialize"));
    for (int number = 1; number < STANDARD_SIGNALS; number++) {
        struct sigaction now;
        if (sigaction(number, NULL, &now) || now.sa_handler == saved->actions[number].sa_handler)
            continue;
        /* What the application changed meanwhile, on another thread, must stay. */
        void *owner = library_of((void *)now.sa_handler);
        if (owner && owner != python) sigaction(number, &saved->actions[number], NULL);
    }
}
