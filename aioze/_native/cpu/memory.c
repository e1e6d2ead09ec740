/* Allocations, kept in a search tree by address. */
#include <search.h>
#include <sys/mman.h>

#include "cpu.h"

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, POISON_LIMIT = 16 << 20 };

uint64_t allocated_bytes, memory_limit;
size_t allocation_count;
static void *tree;
static uint64_t last_serial;

/* Ranges that overlap compare equal, so a one-byte key finds the allocation around it. */
static int compare(const void *left, const void *right) {
    const struct allocation *a = left, *b = right;
    uintptr_t x = (uintptr_t)a->address, y = (uintptr_t)b->address;
    return x + a->size <= y ? -1 : y + b->size <= x;
}

struct allocation *find_allocation(const void *address) {
    struct allocation key = {.address = (char *)address, .size = 1};
    struct allocation **found = tfind(&key, &tree, compare);
    return found ? *found : NULL;
}

static void destroy(struct allocation *allocation) {
    if (allocation->address && allocation->address != allocation->backing)
        munmap(allocation->address, allocation->size);
    free(allocation->backing);
    free(allocation);
}

static bool provide(struct allocation *allocation, size_t alignment) {
    size_t size = allocation->size;
    size_t least = size >= 2 * HUGE_PAGE ? HUGE_PAGE : 128;
    void *backing;
    if (posix_memalign(&backing, alignment > least ? alignment : least, size)) return false;
    allocation->address = allocation->backing = backing;
    if (least == HUGE_PAGE) madvise(backing, size, MADV_HUGEPAGE);
    if (!imitating) return true;
    memset(backing, 0xa5, size < POISON_LIMIT ? size : POISON_LIMIT);
    if (allocation->kind != MEMORY_DEVICE ||
        allocation->device->properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED)
        return true;
    void *decoy = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    allocation->address = decoy == MAP_FAILED ? NULL : decoy;
    return allocation->address;
}

static bool record(struct allocation *allocation) {
    LOCKED(&state);
    if (memory_limit && allocated_bytes + allocation->size > memory_limit) return false;
    if (!tsearch(allocation, &tree, compare)) return false;
    allocated_bytes += allocation->size;
    allocation->serial = ++last_serial;
    allocation_count++;
    allocation->context->handle.children++;
    return true;
}

ze_result_t backend_allocate(ze_context_handle_t context, ze_device_handle_t device,
                             enum memory_kind kind, size_t size, size_t alignment, void **out) {
    REQUIRE(alignment <= PAGE, UNSUPPORTED_ALIGNMENT, "the alignment is over a page");
    struct allocation *allocation = malloc(sizeof *allocation);
    HAVE(allocation);
    *allocation =
        (struct allocation){.size = size, .kind = kind, .context = context, .device = device};
    if (!provide(allocation, alignment) || !record(allocation)) {
        destroy(allocation);
        return refuse(kind == MEMORY_HOST ? ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
                                          : ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY,
                      "no room for %zu bytes", size);
    }
    *out = allocation->address;
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER(context, CONTEXT);
    struct allocation *allocation;
    {
        LOCKED(&state);
        allocation = find_allocation(address);
        REQUIRE(allocation && allocation->address == address && allocation->context == context,
                INVALID_ARGUMENT, "%p is not an allocation of this context", address);
        REQUIRE(!allocation->users, HANDLE_OBJECT_IN_USE, "a pending command uses this memory");
        tdelete(allocation, &tree, compare);
        allocated_bytes -= allocation->size;
        allocation_count--;
        context->handle.children--;
    }
    destroy(allocation);
    return ZE_RESULT_SUCCESS;
}
