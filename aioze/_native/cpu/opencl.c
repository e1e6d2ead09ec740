/* Finds and starts the OpenCL CPU runtime. */
#include "opencl.h"

#include <dlfcn.h>

struct opencl cl;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char suggested[4096] = "libpocl.so.2";

void aiozeCpuSetRuntime(const char *path) {
    LOCKED(&mutex);
    snprintf(suggested, sizeof suggested, "%s", path);
}

/* The run path of Intel's runtime has empty entries, which make the dynamic linker look for its
 * dependencies in the current directory. It does not look for what is already loaded. */
static void load_system_libraries(void) {
    static const char *const names[] = {"libdl.so.2",      "librt.so.1",    "libm.so.6",
                                        "libz.so.1",       "libgcc_s.so.1", "libpthread.so.0",
                                        "libstdc++.so.6"};
    for (size_t i = 0; i < COUNT(names); i++) dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
}

/* 2.0 where the device has it, since 3.0 makes its features optional. */
static const char *choose_standard(void) {
    struct {
        uint32_t version;
        char name[64];
    } all[16] = {0};
    char one[128] = "";
    cl.GetDeviceInfo(cl.device, CL_DEVICE_OPENCL_C_ALL_VERSIONS, sizeof all, all, NULL);
    cl.GetDeviceInfo(cl.device, CL_DEVICE_OPENCL_C_VERSION, sizeof one - 1, one, NULL);
    bool has_2 = strstr(one, "OpenCL C 2."), has_3 = false;
    for (size_t i = 0; i < COUNT(all); i++) {
        has_2 |= all[i].version >> 22 == 2;
        has_3 |= all[i].version >> 22 == 3;
    }
    return has_2 ? "-cl-std=CL2.0" : has_3 ? "-cl-std=CL3.0" : "-cl-std=CL1.2";
}

static const char *load(const char *path) {
    if (strstr(path, "intelocl")) load_system_libraries();
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
    void *(*look_up)(const char *) = dlsym(library, "clGetExtensionFunctionAddress");
    int (*get_platforms)(uint32_t, void **, uint32_t *) =
        look_up ? look_up("clIcdGetPlatformIDsKHR") : NULL;
    void *platform = NULL;
    if (!get_platforms || get_platforms(1, &platform, NULL) || !platform)
        return "it offers no OpenCL platform";
    void **table = *(void ***)platform;
    cl.GetDeviceIDs = table[2];
    if (cl.GetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &cl.device, NULL))
        return "it offers no CPU device";
#define X(name, slot, result, parameters) cl.name = table[slot];
    OPENCL_FUNCTIONS(X)
#undef X
    cl.GetGlobalPointer = look_up("clGetDeviceGlobalVariablePointerINTEL");
    char versions[512] = "";
    cl.GetDeviceInfo(cl.device, CL_DEVICE_IL_VERSION, sizeof versions - 1, versions, NULL);
    cl.takes_spirv = strstr(versions, "SPIR-V");
    cl.standard = choose_standard();
    int error;
    cl.context = cl.CreateContext(NULL, 1, &cl.device, NULL, NULL, &error);
    return cl.context ? NULL : "it cannot create a context";
}

/* A variable without the space around it, and with a leading "~/" as the home folder. */
static void read_path(const char *name, char *path, size_t room) {
    const char *text = getenv(name), *home = getenv("HOME");
    text = text ? text + strspn(text, " \t\r\n") : "";
    int at_home = home && !strncmp(text, "~/", 2);
    snprintf(path, room, "%s%s", at_home ? home : "", text + at_home);
    for (size_t n = strlen(path); n && strchr(" \t\r\n", path[n - 1]); n--) path[n - 1] = 0;
}

/* Both need `mutex` held. */
static bool loaded_is_intels;

static const char *runtime_path(char chosen[sizeof suggested]) {
    read_path("AIOZE_OPENCL_RUNTIME", chosen, sizeof suggested);
    return *chosen ? chosen : suggested;
}

bool is_intels_runtime(void) {
    LOCKED(&mutex);
    char chosen[sizeof suggested];
    return cl.context ? loaded_is_intels : strstr(runtime_path(chosen), "intelocl") != NULL;
}

ze_result_t start_opencl(ze_module_build_log_handle_t log) {
    LOCKED(&mutex);
    if (cl.context) return ZE_RESULT_SUCCESS;
    char chosen[sizeof suggested];
    const char *path = runtime_path(chosen);
    loaded_is_intels = strstr(path, "intelocl");
    const char *reason = load(path);
    if (!reason) return ZE_RESULT_SUCCESS;
    log_add(log, "the OpenCL runtime %s is unusable: %s", path, reason);
    return ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE;
}
