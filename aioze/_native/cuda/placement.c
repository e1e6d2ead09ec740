/* Peer access, residency, and hints on where managed memory should live. */
#include "bridge.h"

/* CUmem_advise */
enum { SET_READ_MOSTLY = 1, UNSET_READ_MOSTLY, SET_PREFERRED_LOCATION, UNSET_PREFERRED_LOCATION };

/* Level Zero has no call that enables access to a peer, so this enables it before it says yes. */
ze_result_t zeDeviceCanAccessPeer(ze_device_handle_t device, ze_device_handle_t peer,
                                  uint8_t *out) {
    ENTER(device, DEVICE);
    HANDLE(peer, DEVICE);
    POINTER(out);
    if ((*out = device == peer)) return ZE_RESULT_SUCCESS;
    struct gpu *gpu, *other;
    TRY(start_gpu(device, &gpu));
    TRY(start_gpu(peer, &other));
    uint64_t bit = UINT64_C(1) << peer->index;
    if (!(gpu->peers & bit)) {
        int possible;
        TRY(CU(gpu, DeviceCanAccessPeer, &possible, gpu->ordinal, other->ordinal));
        if (!possible) return ZE_RESULT_SUCCESS;
        ON_GPU(gpu);
        CUresult result = cu.CtxEnablePeerAccess(other->context, 0);
        if (result == CUDA_ERROR_TOO_MANY_PEERS) return ZE_RESULT_SUCCESS;
        if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
            TRY(translate(gpu, result, "cuCtxEnablePeerAccess"));
        gpu->peers |= bit;
    }
    *out = true;
    return ZE_RESULT_SUCCESS;
}

/* A CUDA kernel reaches every allocation at all times, so these two only check their arguments. */
ze_result_t zeContextMakeMemoryResident(ze_context_handle_t context, ze_device_handle_t device,
                                        void *address, size_t size) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    enum memory_kind kind;
    return find_range(address, size, &kind);
}

ze_result_t zeContextEvictMemory(ze_context_handle_t context, ze_device_handle_t device,
                                 void *address, size_t size) {
    ENTER(context, CONTEXT);
    HANDLE(device, DEVICE);
    enum memory_kind kind;
    return find_range(address, size, &kind);
}

/* Level Zero lets a driver ignore a hint. CUDA refuses one for memory that is not managed, and on a
 * device that cannot fault pages in. */
static ze_result_t append_hint(ze_command_list_handle_t list, ze_device_handle_t device,
                               enum command_kind kind, struct hint hint) {
    enum memory_kind memory = MEMORY_SHARED; /* Another library may have allocated it. */
    if (!is_managed(list->gpu, hint.address)) TRY(find_range(hint.address, hint.size, &memory));
    bool is_ignored =
        memory != MEMORY_SHARED || !device->concurrent_shared || (kind == ADVISE && !hint.advice);
    return append(list, &(struct command){.kind = is_ignored ? BARRIER : kind, .hint = hint});
}

ze_result_t zeCommandListAppendMemoryPrefetch(ze_command_list_handle_t list, const void *address,
                                              size_t size) {
    APPEND();
    struct hint hint = {address, size, {CU_MEM_LOCATION_TYPE_DEVICE, list->gpu->ordinal}, 0};
    return append_hint(list, list->list.place.device, PREFETCH, hint);
}

ze_result_t zeCommandListAppendMemAdvise(ze_command_list_handle_t list, ze_device_handle_t device,
                                         const void *address, size_t size,
                                         ze_memory_advice_t advice) {
    static const int counterparts[] = {
        [ZE_MEMORY_ADVICE_SET_READ_MOSTLY] = SET_READ_MOSTLY,
        [ZE_MEMORY_ADVICE_CLEAR_READ_MOSTLY] = UNSET_READ_MOSTLY,
        [ZE_MEMORY_ADVICE_SET_PREFERRED_LOCATION] = SET_PREFERRED_LOCATION,
        [ZE_MEMORY_ADVICE_CLEAR_PREFERRED_LOCATION] = UNSET_PREFERRED_LOCATION,
        [ZE_MEMORY_ADVICE_SET_SYSTEM_MEMORY_PREFERRED_LOCATION] = SET_PREFERRED_LOCATION,
        [ZE_MEMORY_ADVICE_CLEAR_SYSTEM_MEMORY_PREFERRED_LOCATION] = UNSET_PREFERRED_LOCATION,
    };
    APPEND();
    TRY(check_advice(device, advice));
    struct gpu *gpu;
    TRY(start_gpu(device, &gpu));
    cuda_location on_device = {CU_MEM_LOCATION_TYPE_DEVICE, gpu->ordinal};
    struct hint hint = {address, size, on_device, counterparts[advice]};
    if (advice >= ZE_MEMORY_ADVICE_SET_SYSTEM_MEMORY_PREFERRED_LOCATION)
        hint.location = (cuda_location){CU_MEM_LOCATION_TYPE_HOST, 0};
    return append_hint(list, device, ADVISE, hint);
}
