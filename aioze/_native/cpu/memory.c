/* Allocations, kept in a search tree by address. */
#include <linux/memfd.h>
#include <search.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cpu.h"

enum { HUGE_PAGE = 2 << 20, POISON_LIMIT = 16 << 20 };

uint64_t allocated_bytes, memory_limit;
size_t allocation_count;
/* Globals lie in the OpenCL runtime's heap, so they may be on a page that the client imports. */
static void *tree, *globals;
static uint64_t last_serial;

/* Ranges that overlap compare equal, so a one-byte key finds the allocation around it. */
static int compare(const void *left, const void *right) {
    const struct allocation *a = left, *b = right;
    uintptr_t x = (uintptr_t)a->address, y = (uintptr_t)b->address;
    return x + a->size <= y ? -1 : y + b->size <= x;
}

static struct allocation *find_in(void *const *root, const void *address, size_t size) {
    struct allocation key = {.address = (char *)address, .size = size};
    struct allocation **found = tfind(&key, root, compare);
    return found ? *found : NULL;
}

struct allocation *find_allocation(const void *address) {
    struct allocation *global = find_in(&globals, address, 1);
    return global ? global : find_in(&tree, address, 1);
}

static size_t whole_pages(size_t size) { return size + -size % (size_t)getpagesize(); }

/* Address space that costs nothing until it is touched. */
static char *reserve(size_t size, size_t alignment, int protection) {
    size_t page = (size_t)getpagesize(), slack = alignment > page ? alignment : 0;
    size = whole_pages(size);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *base = mmap(NULL, size + slack, protection, flags, -1, 0);
    if (base == MAP_FAILED) return NULL;
    if (!slack) return base;
    size_t before = -(uintptr_t)base % alignment;
    if (before) munmap(base, before);
    munmap(base + before + size, slack - before);
    return base + before;
}

/* Whether the host cannot read it at the address that the client knows. */
static bool is_hidden(const struct allocation *allocation) {
    return allocation->kind == MEMORY_DEVICE && !allocation->variable &&
           !(allocation->device->properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED);
}

static void destroy(struct allocation *allocation) {
    bool hidden = is_hidden(allocation);
    if (hidden && allocation->address) munmap(allocation->address, allocation->size);
    if (allocation->backing && !allocation->imported) {
        if (allocation->oversized || hidden) munmap(allocation->backing, allocation->size);
        else free(allocation->backing);
    }
    free(allocation);
}

/* Whole pages, because the client may import the rest of any page that it has a part of. */
static char *take_from_heap(size_t size, size_t alignment) {
    size_t least = size >= 2 * HUGE_PAGE ? HUGE_PAGE : (size_t)getpagesize();
    void *backing;
    if (posix_memalign(&backing, alignment > least ? alignment : least, whole_pages(size)))
        return NULL;
    if (least == HUGE_PAGE) madvise(backing, size, MADV_HUGEPAGE);
    if (imitating) memset(backing, 0xa5, size < POISON_LIMIT ? size : POISON_LIMIT);
    return backing;
}

/* Two views of the same pages, so that the client's can be opened for a kernel that follows
 * pointers. */
static bool provide_hidden(struct allocation *allocation, size_t alignment) {
    size_t size = allocation->size;
    allocation->backing = reserve(size, alignment, PROT_NONE);
    allocation->address = reserve(size, alignment, PROT_NONE);
    /* The wheel runs on glibc 2.17, which has no function for this call. */
    int file = (int)syscall(SYS_memfd_create, "aioze-device", MFD_CLOEXEC);
    int flags = MAP_SHARED | MAP_FIXED;
    if (file < 0) return false;
    bool mapped =
        allocation->backing && allocation->address && !ftruncate(file, (off_t)size) &&
        mmap(allocation->backing, size, PROT_READ | PROT_WRITE, flags, file, 0) != MAP_FAILED &&
        mmap(allocation->address, size, PROT_NONE, flags, file, 0) != MAP_FAILED;
    close(file);
    if (mapped && !allocation->oversized)
        memset(allocation->backing, 0xa5, size < POISON_LIMIT ? size : POISON_LIMIT);
    return mapped;
}

static bool provide(struct allocation *allocation, size_t alignment) {
    if (is_hidden(allocation)) return provide_hidden(allocation, alignment);
    size_t size = allocation->size;
    allocation->address = allocation->backing =
        allocation->oversized ? reserve(size, alignment, PROT_READ | PROT_WRITE)
                              : take_from_heap(size, alignment);
    return allocation->address;
}

static uint32_t exposures;

static void protect(const void *node, VISIT visit, int depth) {
    (void)depth;
    const struct allocation *allocation = *(struct allocation *const *)node;
    if ((visit == leaf || visit == postorder) && is_hidden(allocation))
        mprotect(allocation->address, allocation->size,
                 exposures ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void expose_device_memory(void) {
    LOCKED(&state);
    exposures++;
    twalk(tree, protect);
}

void hide_device_memory(void) {
    LOCKED(&state);
    if (!--exposures) twalk(tree, protect);
}

static struct allocation *allocation_new(ze_context_handle_t context, ze_device_handle_t device,
                                         enum memory_kind kind, size_t size) {
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation) return NULL;
    *allocation = (struct allocation){
        .size = size,
        .kind = kind,
        .context = context,
        .device = device,
        .oversized = size > (device ? device : the_driver.devices)->properties.maxMemAllocSize,
        .advice = -1,
    };
    return allocation;
}

static bool record(struct allocation *allocation) {
    LOCKED(&state);
    if (memory_limit && allocated_bytes + allocation->size > memory_limit) return false;
    struct allocation **entry = tsearch(allocation, &tree, compare);
    if (!entry || *entry != allocation) return false;
    allocated_bytes += allocation->size;
    allocation->serial = ++last_serial;
    allocation_count++;
    allocation->context->handle.children++;
    return true;
}

ze_result_t backend_allocate(ze_context_handle_t context, ze_device_handle_t device,
                             enum memory_kind kind, size_t size, size_t alignment, void **out) {
    struct allocation *allocation = allocation_new(context, device, kind, size);
    HAVE(allocation);
    if (!provide(allocation, alignment) || !record(allocation)) {
        destroy(allocation);
        return refuse(kind == MEMORY_HOST ? ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
                                          : ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY,
                      "no room for %zu bytes", size);
    }
    *out = allocation->address;
    return ZE_RESULT_SUCCESS;
}

ze_result_t add_variable(struct allocation **list, const struct module *module, void *address,
                         size_t size) {
    LOCKED(&state);
    if (find_in(&globals, address, 1)) return ZE_RESULT_SUCCESS;
    struct allocation *variable = allocation_new((ze_context_handle_t)module->handle.parent,
                                                 module->device, MEMORY_DEVICE, size);
    HAVE(variable);
    variable->address = variable->backing = address;
    variable->variable = true;
    variable->serial = ++last_serial;
    if (!tsearch(variable, &globals, compare)) {
        free(variable);
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    }
    variable->next = *list;
    *list = variable;
    return ZE_RESULT_SUCCESS;
}

ze_result_t remove_variables(struct allocation **list) {
    LOCKED(&state);
    for (const struct allocation *variable = *list; variable; variable = variable->next)
        REQUIRE(!variable->users, HANDLE_OBJECT_IN_USE, "a pending command uses a global");
    while (*list) {
        struct allocation *variable = *list;
        *list = variable->next;
        tdelete(variable, &globals, compare);
        free(variable);
    }
    return ZE_RESULT_SUCCESS;
}

static bool is_mapped(void *address, size_t size) { return !msync(address, size, MS_ASYNC); }

static bool overlaps(void *address, size_t size) {
    LOCKED(&state);
    return find_in(&tree, address, size);
}

ze_result_t backend_import(ze_context_handle_t context, void *address, size_t size) {
    REQUIRE(is_mapped(address, size), INVALID_ARGUMENT, "the pages are not mapped");
    REQUIRE(!overlaps(address, size), INVALID_ARGUMENT, "the pages overlap an allocation");
    struct allocation *allocation = allocation_new(context, NULL, MEMORY_HOST, size);
    HAVE(allocation);
    allocation->address = allocation->backing = address;
    allocation->imported = true;
    if (record(allocation)) return ZE_RESULT_SUCCESS;
    destroy(allocation);
    return refuse(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, "no room to pin %zu bytes", size);
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER(context, CONTEXT);
    struct allocation *allocation;
    {
        LOCKED(&state);
        allocation = find_in(&tree, address, 1);
        REQUIRE(allocation || !find_allocation(address), INVALID_ARGUMENT,
                "the memory is a module's global");
        REQUIRE(allocation && allocation->address == address && allocation->context == context,
                INVALID_ARGUMENT, "%p is not an allocation of this context", address);
        REQUIRE(!allocation->users, HANDLE_OBJECT_IN_USE, "a pending command uses this memory");
        tdelete(allocation, &tree, compare);
        allocated_bytes -= allocation->size;
        allocation_count--;
        context->handle.children--;
    }
    bool vanished = allocation->imported && !is_mapped(address, allocation->size);
    destroy(allocation);
    REQUIRE(!vanished, INVALID_ARGUMENT, "imported pages were unmapped before their release");
    return ZE_RESULT_SUCCESS;
}
