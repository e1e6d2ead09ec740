/* The functions of sycl.h. They are reached only through a loader. */
#include "sycl.h"

#include "opencl.h"

#define FUNCTION TABLE_ENTRY
const struct table_entry backend_entries[] = {SYCL_FUNCTIONS{0}};
#undef FUNCTION

ze_result_t zeCommandListAppendSignalEvent(ze_command_list_handle_t list,
                                           ze_event_handle_t signal) {
    HANDLE(signal, EVENT);
    return zeCommandListAppendBarrier(list, signal, 0, NULL);
}

ze_result_t zeCommandListAppendWaitOnEvents(ze_command_list_handle_t list, uint32_t wait_count,
                                            ze_event_handle_t *waits) {
    POINTER(waits);
    return wait_count ? zeCommandListAppendBarrier(list, NULL, wait_count, waits)
                      : ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelSuggestGroupSize(ze_kernel_handle_t kernel, uint32_t x, uint32_t y, uint32_t z,
                                     uint32_t *group_x, uint32_t *group_y, uint32_t *group_z) {
    ENTER(kernel, KERNEL);
    REQUIRE(x && y && z, INVALID_GLOBAL_WIDTH_DIMENSION, "a size is zero");
    uint32_t sizes[] = {x, y, z}, *groups[] = {group_x, group_y, group_z};
    uint32_t room = kernel->kernel.max_group;
    for (int i = 0; i < 3; i++) {
        POINTER(groups[i]);
        uint32_t divisor = room;
        while (sizes[i] % divisor) divisor--;
        *groups[i] = kernel->kernel.required_group[i] ? kernel->kernel.required_group[i] : divisor;
        room /= divisor;
    }
    return ZE_RESULT_SUCCESS;
}

ze_result_t zeKernelGetName(ze_kernel_handle_t kernel, size_t *size, char *name) {
    ENTER(kernel, KERNEL);
    POINTER(size);
    char *listed = name_in_runtime(kernel);
    ALLOCATED(listed);
    const char *own = name_in_source(listed);
    ze_result_t result = copy_out(own, strlen(own) + 1, size, name && *size ? name : NULL);
    free(listed);
    return result;
}

ze_result_t zeDeviceGetP2PProperties(ze_device_handle_t device, ze_device_handle_t peer,
                                     ze_device_p2p_properties_t *out) {
    STRUCTURE(out, DEVICE_P2P_PROPERTIES);
    uint8_t reaches;
    TRY(zeDeviceCanAccessPeer(device, peer, &reaches));
    out->flags = reaches ? ZE_DEVICE_P2P_PROPERTY_FLAG_ACCESS : 0;
    return ZE_RESULT_SUCCESS;
}

static ze_context_handle_t default_context;

static void make_default_context(void) {
    const ze_context_desc_t desc = {.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC};
    if (zeContextCreate(&the_driver, &desc, &default_context)) default_context = NULL;
}

/* Only a lenient driver has a default context. Tests need a context of their own each, because a
 * hang ends a context for good, and because each context's leaks are counted. */
ze_context_handle_t zeDriverGetDefaultContext(ze_driver_handle_t driver) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (driver != &the_driver || !lenient || the_driver.version < API(14)) return NULL;
    pthread_once(&once, make_default_context);
    return default_context;
}

ze_result_t zeMemGetAddressRange(ze_context_handle_t context, const void *address, void **base,
                                 size_t *size) {
    ENTER(context, CONTEXT);
    POINTER(address);
    LOCKED(&driver_mutex);
    const struct allocation *found = find_allocation(address);
    REQUIRE(found && found->context == context, INVALID_ARGUMENT,
            "%p is not in an allocation of this context", address);
    if (base) *base = found->address;
    if (size) *size = found->size;
    return ZE_RESULT_SUCCESS;
}

/* No module has unresolved imports, because such a module does not build here. */
ze_result_t zeModuleGetProperties(ze_module_handle_t module, ze_module_properties_t *out) {
    ENTER(module, MODULE);
    STRUCTURE(out, MODULE_PROPERTIES);
    out->flags = 0;
    return ZE_RESULT_SUCCESS;
}
