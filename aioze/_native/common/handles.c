/* The life of handles, and error descriptions. */
#include <stdarg.h>
#include <unistd.h>

#include "driver.h"

atomic_long live_handles;
pid_t current_pid;
ze_result_t (*_Atomic intercept)(const char *function);

static _Thread_local char description[512];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint32_t misuse_count;
static char first_misuse[sizeof description];

/* Destroyed handles stay readable for a while, so that using one is an error and not a crash. */
static void *quarantine[2048];
static size_t quarantine_next;

/* Runs at load, and in the child of each fork, where the mutex's holder may no longer exist. */
static void note_process(void) {
    current_pid = getpid();
    pthread_mutex_init(&mutex, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    note_process();
    pthread_atfork(NULL, NULL, note_process);
}

void handle_init(struct handle *handle, enum handle_kind kind, void *parent) {
    handle->kind = kind;
    handle->pid = current_pid;
    handle->parent = parent;
    if (parent) handle->parent->children++;
}

void *handle_new(size_t size, enum handle_kind kind, void *parent) {
    struct handle *handle = calloc(1, size);
    if (!handle) return NULL;
    handle_init(handle, kind, parent);
    handle->holders = 1;
    live_handles++;
    return handle;
}

void handle_hold(void *object) {
    if (object) ((struct handle *)object)->holders++;
}

void handle_drop(void *object) {
    if (object && !--((struct handle *)object)->holders) free(object);
}

void handle_delete(void *object) {
    struct handle *handle = object;
    handle->kind = 0;
    if (handle->parent) handle->parent->children--;
    live_handles--;
    LOCKED(&mutex);
    void **oldest = &quarantine[quarantine_next++ % COUNT(quarantine)];
    handle_drop(*oldest);
    *oldest = handle;
}

ze_result_t refuse(ze_result_t code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
    return code;
}

ze_result_t misuse(ze_result_t code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
    LOCKED(&mutex);
    if (!misuse_count++) memcpy(first_misuse, description, sizeof description);
    return code;
}

const char *last_description(void) { return description; }

uint32_t take_misuses(char *first, size_t size) {
    LOCKED(&mutex);
    uint32_t count = misuse_count;
    snprintf(first, size, "%s", count ? first_misuse : "");
    misuse_count = 0;
    return count;
}
