/* Allocations, kept in a search tree by address. */
#include <search.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "../common/external.h"
#include "../memfd.h"
#include "cpu.h"

enum { HUGE_PAGE = 2 << 20 };
enum { DMA_BUF_FILE_SYSTEM = 0x444d4142 }; /* the type that fstatfs() reports for a dma-buf */
/* An imitated GPU fills new memory with this byte, up to the limit, so that nothing can rely on
 * finding zeros. */
enum { POISON = 0xa5, POISON_LIMIT = 16 << 20 };

uint64_t allocated_bytes, memory_limit;
size_t allocation_count;
/* Modules' globals have a tree of their own. They lie in the OpenCL runtime's heap, so one may be
 * on a page that the client imports, and no two ranges of a tree may overlap. */
static void *tree, *globals;
static uint64_t last_sequence;

/* Ranges that overlap compare equal, so a one-byte key finds the allocation around it. */
static int compare_ranges(const void *left, const void *right) {
    const struct allocation *a = left, *b = right;
    uintptr_t x = (uintptr_t)a->address, y = (uintptr_t)b->address;
    return x + a->size <= y ? -1 : y + b->size <= x;
}

static struct allocation *find_in(void *const *root, const void *address, size_t size) {
    struct allocation key = {.address = (char *)address, .size = size};
    struct allocation **found = tfind(&key, root, compare_ranges);
    return found ? *found : NULL;
}

struct allocation *find_allocation(const void *address) {
    struct allocation *global = find_in(&globals, address, 1);
    return global ? global : find_in(&tree, address, 1);
}

static size_t whole_pages(size_t size) { return size + -size % (size_t)getpagesize(); }

/* Returns address space that costs nothing until it is touched, or null. */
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

/* Whether the host must be unable to read the memory at the address that the client knows. */
static bool is_hidden(const struct allocation *allocation) {
    return allocation->kind == MEMORY_DEVICE && !allocation->is_variable &&
           !(allocation->device->properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED);
}

static void free_allocation(struct allocation *allocation) {
    bool hidden = is_hidden(allocation);
    if (hidden && allocation->address) munmap(allocation->address, allocation->size);
    if (allocation->backing && !allocation->imported) {
        if (allocation->oversized || allocation->is_file_backed)
            munmap(allocation->backing, allocation->size);
        else free(allocation->backing);
    }
    if (allocation->descriptor >= 0) close(allocation->descriptor);
    free(allocation);
}

/* Allocates whole pages. The client may import any page that holds some of its own heap memory, and
 * that page must not overlap an allocation. */
static char *take_from_heap(size_t size, size_t alignment) {
    size_t least = size >= 2 * HUGE_PAGE ? HUGE_PAGE : (size_t)getpagesize();
    void *backing;
    if (posix_memalign(&backing, alignment > least ? alignment : least, whole_pages(size)))
        return NULL;
    if (least == HUGE_PAGE) madvise(backing, size, MADV_HUGEPAGE);
    if (imitates_gpu) memset(backing, POISON, size < POISON_LIMIT ? size : POISON_LIMIT);
    return backing;
}

static char *map_file(int file, size_t size, size_t alignment, int protection) {
    char *address = reserve(size, alignment, PROT_NONE);
    if (!address || mmap(address, size, protection, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED)
        return address;
    munmap(address, size);
    return NULL;
}

/* Maps the file as the allocation's memory. Hidden memory gets two views of the same pages, so that
 * the client's view can be made readable for a kernel that follows pointers. */
static bool back_with_file(int file, struct allocation *allocation, size_t alignment) {
    size_t size = allocation->size;
    allocation->is_file_backed = true;
    allocation->backing = map_file(file, size, alignment, PROT_READ | PROT_WRITE);
    allocation->address =
        is_hidden(allocation) ? map_file(file, size, alignment, PROT_NONE) : allocation->backing;
    return allocation->address && allocation->backing;
}

static bool back_with_new_file(struct allocation *allocation, size_t alignment, bool exports) {
    size_t size = allocation->size;
    int file = create_memfd("aioze-device", size);
    if (file < 0) return false;
    bool mapped = back_with_file(file, allocation, alignment);
    if (exports) allocation->descriptor = file;
    else close(file);
    if (mapped && imitates_gpu && !allocation->oversized)
        memset(allocation->backing, POISON, size < POISON_LIMIT ? size : POISON_LIMIT);
    return mapped;
}

static bool back_with_memory(struct allocation *allocation, size_t alignment) {
    if (is_hidden(allocation)) return back_with_new_file(allocation, alignment, false);
    size_t size = allocation->size;
    allocation->address = allocation->backing =
        allocation->oversized ? reserve(size, alignment, PROT_READ | PROT_WRITE)
                              : take_from_heap(size, alignment);
    return allocation->address;
}

static uint32_t exposures; /* the running launches that follow pointers */

/* For twalk(), which calls it once for a leaf and three times for any other node. */
static void update_protection(const void *node, VISIT visit, int depth) {
    (void)depth;
    const struct allocation *allocation = *(struct allocation *const *)node;
    if ((visit == leaf || visit == postorder) && is_hidden(allocation))
        mprotect(allocation->address, allocation->size,
                 exposures ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void expose_device_memory(void) {
    LOCKED(&driver_mutex);
    exposures++;
    twalk(tree, update_protection);
}

void hide_device_memory(void) {
    LOCKED(&driver_mutex);
    if (!--exposures) twalk(tree, update_protection);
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
        .descriptor = -1,
    };
    return allocation;
}

/* Returns false if the allocation would pass the memory limit, or cannot be added. */
static bool add_to_tree(struct allocation *allocation) {
    LOCKED(&driver_mutex);
    if (memory_limit && allocated_bytes + allocation->size > memory_limit) return false;
    struct allocation **entry = tsearch(allocation, &tree, compare_ranges);
    if (!entry || *entry != allocation) return false;
    allocated_bytes += allocation->size;
    allocation->sequence = ++last_sequence;
    allocation_count++;
    allocation->context->handle.children++;
    return true;
}

/* Gives the allocation's address to the client. If it has no memory or is over the limit, this
 * frees it and returns the error. */
static ze_result_t hand_out(struct allocation *allocation, bool is_backed, void **out) {
    if (is_backed && add_to_tree(allocation)) {
        *out = allocation->address;
        return ZE_RESULT_SUCCESS;
    }
    size_t size = allocation->size;
    ze_result_t code = allocation->kind == MEMORY_HOST ? ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
                                                       : ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    free_allocation(allocation);
    return refuse(code, "no room for %zu bytes", size);
}

ze_result_t backend_allocate(ze_context_handle_t context, ze_device_handle_t device,
                             enum memory_kind kind, size_t size, size_t alignment, void **out) {
    struct allocation *allocation = allocation_new(context, device, kind, size);
    ALLOCATED(allocation);
    return hand_out(allocation, back_with_memory(allocation, alignment), out);
}

/* As on Intel's driver, older releases know only DMA_BUF. */
uint32_t backend_external_types(ze_device_handle_t device) {
    (void)device;
    bool is_recent = the_driver.version >= API(14);
    return ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF |
           (is_recent ? ZE_EXTERNAL_MEMORY_TYPE_FLAG_OPAQUE_FD : 0);
}

ze_result_t backend_allocate_exported(ze_context_handle_t context, ze_device_handle_t device,
                                      enum memory_kind kind, size_t size, size_t alignment,
                                      void **out) {
    struct allocation *allocation = allocation_new(context, device, kind, size);
    ALLOCATED(allocation);
    return hand_out(allocation, back_with_new_file(allocation, alignment, true), out);
}

static ze_result_t check_memory_file(int descriptor, size_t size) {
    struct stat file;
    struct statfs system;
    REQUIRE(!fstat(descriptor, &file) && !fstatfs(descriptor, &system), INVALID_ARGUMENT,
            "the descriptor is not open");
    bool is_writable = (fcntl(descriptor, F_GETFL) & O_ACCMODE) == O_RDWR;
    if (!is_writable || !(is_memfd(descriptor) || system.f_type == DMA_BUF_FILE_SYSTEM))
        return refuse(ZE_RESULT_ERROR_INVALID_ARGUMENT,
                      "the descriptor is not a writable memfd or dma-buf");
    /* Intel's driver ignores the size, and the device would then fault past the end. */
    REQUIRE(size <= (size_t)file.st_size, INVALID_SIZE, "the memory is shorter than the size");
    return ZE_RESULT_SUCCESS;
}

ze_result_t backend_open(ze_context_handle_t context, ze_device_handle_t device,
                         enum memory_kind kind, int descriptor, size_t size, void **out) {
    TRY(check_memory_file(descriptor, size));
    struct allocation *allocation = allocation_new(context, device, kind, size);
    ALLOCATED(allocation);
    TRY(hand_out(allocation, back_with_file(descriptor, allocation, 0), out));
    /* Recent releases of Intel's driver close the descriptor. Older ones leave it to the client. */
    if (the_driver.version >= API(14)) close(descriptor);
    return ZE_RESULT_SUCCESS;
}

bool backend_describe(ze_context_handle_t context, const void *address,
                      struct allocation_facts *out) {
    LOCKED(&driver_mutex);
    const struct allocation *found = find_allocation(address);
    if (!found || found->context != context) return false;
    *out = (struct allocation_facts){found->kind, found->device, found->sequence, found->descriptor};
    return true;
}

ze_result_t add_variable(struct allocation **list, const struct module *module, void *address,
                         size_t size) {
    LOCKED(&driver_mutex);
    if (find_in(&globals, address, 1)) return ZE_RESULT_SUCCESS;
    struct allocation *variable = allocation_new((ze_context_handle_t)module->handle.parent,
                                                 module->device, MEMORY_DEVICE, size);
    ALLOCATED(variable);
    variable->address = variable->backing = address;
    variable->is_variable = true;
    variable->sequence = ++last_sequence;
    if (!tsearch(variable, &globals, compare_ranges)) {
        free(variable);
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    }
    variable->next = *list;
    *list = variable;
    return ZE_RESULT_SUCCESS;
}

ze_result_t remove_variables(struct allocation **list) {
    LOCKED(&driver_mutex);
    for (const struct allocation *variable = *list; variable; variable = variable->next)
        REQUIRE(!variable->users, HANDLE_OBJECT_IN_USE, "a pending command uses a global");
    while (*list) {
        struct allocation *variable = *list;
        *list = variable->next;
        tdelete(variable, &globals, compare_ranges);
        free(variable);
    }
    return ZE_RESULT_SUCCESS;
}

static bool is_mapped(void *address, size_t size) { return !msync(address, size, MS_ASYNC); }

static bool overlaps(void *address, size_t size) {
    LOCKED(&driver_mutex);
    return find_in(&tree, address, size);
}

ze_result_t backend_import(ze_context_handle_t context, void *address, size_t size) {
    REQUIRE(is_mapped(address, size), INVALID_ARGUMENT, "the pages are not mapped");
    REQUIRE(!overlaps(address, size), INVALID_ARGUMENT, "the pages overlap an allocation");
    struct allocation *allocation = allocation_new(context, NULL, MEMORY_HOST, size);
    ALLOCATED(allocation);
    allocation->address = allocation->backing = address;
    allocation->imported = true;
    if (add_to_tree(allocation)) return ZE_RESULT_SUCCESS;
    free_allocation(allocation);
    return refuse(ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY, "no room to pin %zu bytes", size);
}

ze_result_t zeMemFree(ze_context_handle_t context, void *address) {
    ENTER(context, CONTEXT);
    struct allocation *allocation;
    {
        LOCKED(&driver_mutex);
        allocation = find_in(&tree, address, 1);
        REQUIRE(allocation || !find_allocation(address), INVALID_ARGUMENT,
                "the memory is a module's global");
        REQUIRE(allocation && allocation->address == address && allocation->context == context,
                INVALID_ARGUMENT, "%p is not an allocation of this context", address);
        REQUIRE(!allocation->users, HANDLE_OBJECT_IN_USE, "a pending command uses this memory");
        tdelete(allocation, &tree, compare_ranges);
        allocated_bytes -= allocation->size;
        allocation_count--;
        context->handle.children--;
    }
    bool was_unmapped = allocation->imported && !is_mapped(address, allocation->size);
    free_allocation(allocation);
    REQUIRE(!was_unmapped, INVALID_ARGUMENT, "imported pages were unmapped before their release");
    return ZE_RESULT_SUCCESS;
}
