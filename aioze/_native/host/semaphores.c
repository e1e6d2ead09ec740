/* aioze's own semaphores, and one try at a wait or a signal of either kind. */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "../memfd.h"
#include "api.h"

/* The whole file of one of aioze's own semaphores. */
struct contents {
    uint64_t counter;
    char signature[24];
};

static const struct contents initial = {.signature = "aioze semaphore 1"};

int aioze_semaphore_create(void) {
    int file = create_memfd("aioze-semaphore", sizeof initial);
    if (file < 0 || pwrite(file, &initial, sizeof initial, 0) == sizeof initial) return file;
    close(file);
    errno = ENOMEM;
    return -1;
}

int aioze_semaphore_is_own(int descriptor) {
    struct stat file;
    struct contents found;
    return is_memfd(descriptor) && !fstat(descriptor, &file) && file.st_size == sizeof found &&
           pread(descriptor, &found, sizeof found, 0) == sizeof found &&
           !memcmp(found.signature, initial.signature, sizeof found.signature);
}

int aioze_semaphore_map(int descriptor, struct aioze_semaphore *out) {
    void *page = mmap(NULL, sizeof initial, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (page == MAP_FAILED) return -1;
    *out = (struct aioze_semaphore){.counter = page};
    return 0;
}

void aioze_semaphore_release(const struct aioze_semaphore *semaphore) {
    if (semaphore->counter) munmap(semaphore->counter, sizeof initial);
    else if (semaphore->vulkan) aioze_vulkan_destroy(semaphore);
}

/* The counter is the only state, so a process that dies at any moment leaves nothing half done. */
static uint64_t advance_own(uint64_t *counter, bool signals, uint64_t value) {
    uint64_t current = __atomic_load_n(counter, __ATOMIC_ACQUIRE);
    while (signals && current < value)
        if (__atomic_compare_exchange_n(counter, &current, value, true, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE))
            return value;
    return current;
}

uint32_t aioze_semaphore_try(const struct aioze_semaphore *semaphore, uint64_t action,
                             uint64_t value) {
    bool signals = action == AIOZE_SEMAPHORE_SIGNAL;
    uint64_t current;
    if (semaphore->counter) current = advance_own(semaphore->counter, signals, value);
    else if (aioze_vulkan_read(semaphore, &current)) return ZE_RESULT_ERROR_UNKNOWN;
    if (current >= value) return ZE_RESULT_SUCCESS; /* Vulkan forbids a signal that does not raise. */
    if (!signals) return ZE_RESULT_NOT_READY;
    return aioze_vulkan_signal(semaphore, value) ? ZE_RESULT_ERROR_UNKNOWN : ZE_RESULT_SUCCESS;
}
