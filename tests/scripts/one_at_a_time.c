/* Stands in for the loader at LOADER, and passes it one call at a time. Its checkers keep their
 * state in maps without locks, and aioze calls from several threads, as the specification allows.
 *
 * Every argument of these functions is an integer or a pointer, and none has more than twelve. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PARAMETERS                                                                                 \
    uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g,     \
        uintptr_t h, uintptr_t i, uintptr_t j, uintptr_t k, uintptr_t l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l

typedef uint32_t function(PARAMETERS);
enum { INVALID_NULL_HANDLE = 0x78000005 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *loader;

__attribute__((constructor)) static void load(void) {
    if ((loader = dlopen(LOADER, RTLD_NOW | RTLD_LOCAL))) return;
    fprintf(stderr, "%s\n", dlerror());
    abort();
}

/* Returns the driver's own function if the loader has wrongly refused a call, and otherwise NULL.
 * The lifetime checker refuses the log of a build that failed, although it is a valid handle. */
static function *past_the_loader(const char *name, uint32_t result) {
    if (result != INVALID_NULL_HANDLE || !strstr(name, "BuildLog")) return NULL;
    const char *driver = getenv("ZE_ENABLE_ALT_DRIVERS");
    return driver ? dlsym(dlopen(driver, RTLD_NOW), name) : NULL;
}

#define FUNCTION(name, table, slot, minor)                                                         \
    uint32_t name(PARAMETERS) {                                                                    \
        static function *real;                                                                     \
        pthread_mutex_lock(&mutex);                                                                \
        if (!real) real = dlsym(loader, #name);                                                    \
        uint32_t result = real(ARGUMENTS);                                                         \
        pthread_mutex_unlock(&mutex);                                                              \
        function *direct = past_the_loader(#name, result);                                         \
        return direct ? direct(ARGUMENTS) : result;                                                \
    }
#include "../../aioze/_native/functions.h"
