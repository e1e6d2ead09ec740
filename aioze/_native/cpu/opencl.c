/* Finds and starts the OpenCL CPU runtime. */
#include "opencl.h"

#include <dlfcn.h>

enum { MAJOR_SHIFT = 22 }; /* where a cl_version has its major number */

struct opencl cl;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char default_path[4096] = "libpocl.so.2";

void aiozeCpuSetRuntime(const char *path) {
    LOCKED(&mutex);
    snprintf(default_path, sizeof default_path, "%s", path);
}

/* Loads what Intel's runtime depends on. The run path of that runtime has empty entries, which make
 * the dynamic linker look in the current directory for any library that is not yet loaded. */
static void load_system_libraries(void) {
    static const char *const names[] = {"libdl.so.2",      "librt.so.1",    "libm.so.6",
                                        "libz.so.1",       "libgcc_s.so.1", "libpthread.so.0",
                                        "libstdc++.so.6"};
    for (size_t i = 0; i < COUNT(names); i++) dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
}

/* Returns the option for the version of OpenCL C to build with. That is 2.0 where the device has
 * it, since 3.0 makes the features of 2.0 optional. */
static const char *choose_standard(void) {
    struct {
        uint32_t version;
        char name[64];
    } versions[16] = {0};
    char version_text[128] = "";
    cl.GetDeviceInfo(cl.device, CL_DEVICE_OPENCL_C_ALL_VERSIONS, sizeof versions, versions, NULL);
    cl.GetDeviceInfo(cl.device, CL_DEVICE_OPENCL_C_VERSION, sizeof version_text - 1,
                     version_text, NULL);
    bool has_2 = strstr(version_text, "OpenCL C 2."), has_3 = false;
    for (size_t i = 0; i < COUNT(versions); i++) {
        has_2 |= versions[i].version >> MAJOR_SHIFT == 2;
        has_3 |= versions[i].version >> MAJOR_SHIFT == 3;
    }
    return has_2 ? "-cl-std=CL2.0" : has_3 ? "-cl-std=CL3.0" : "-cl-std=CL1.2";
}

/* Loads the runtime, and fills in `cl`. Returns why the runtime is unusable, or null. */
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
#define X(name, position, result, parameters) cl.name = table[position];
    OPENCL_FUNCTIONS(X)
#undef X
    cl.GetGlobalPointer = look_up("clGetDeviceGlobalVariablePointerINTEL");
    char languages[512] = "";
    cl.GetDeviceInfo(cl.device, CL_DEVICE_IL_VERSION, sizeof languages - 1, languages, NULL);
    cl.takes_spirv = strstr(languages, "SPIR-V");
    cl.standard = choose_standard();
    int error;
    cl.context = cl.CreateContext(NULL, 1, &cl.device, NULL, NULL, &error);
    return cl.context ? NULL : "it cannot create a context";
}

/* Reads a path from an environment variable. It drops the space around the path, and takes a
 * leading "~/" for the home folder. */
static void read_path(const char *name, char *path, size_t room) {
    const char *text = getenv(name), *home = getenv("HOME");
    text = text ? text + strspn(text, " \t\r\n") : "";
    int at_home = home && !strncmp(text, "~/", 2);
    snprintf(path, room, "%s%s", at_home ? home : "", text + at_home);
    for (size_t n = strlen(path); n && strchr(" \t\r\n", path[n - 1]); n--) path[n - 1] = 0;
}

/* `mutex` guards this flag, and must be held for runtime_path(). */
static bool loaded_is_intels;

static const char *runtime_path(char chosen[sizeof default_path]) {
    read_path("AIOZE_OPENCL_RUNTIME", chosen, sizeof default_path);
    return *chosen ? chosen : default_path;
}

bool is_intels_runtime(void) {
    LOCKED(&mutex);
    char chosen[sizeof default_path];
    return cl.context ? loaded_is_intels : strstr(runtime_path(chosen), "intelocl") != NULL;
}

ze_result_t start_opencl(ze_module_build_log_handle_t log) {
    LOCKED(&mutex);
    if (cl.context) return ZE_RESULT_SUCCESS;
    char chosen[sizeof default_path];
    const char *path = runtime_path(chosen);
    loaded_is_intels = strstr(path, "intelocl");
    const char *reason = load(path);
    if (!reason) return ZE_RESULT_SUCCESS;
    add_to_log(log, "the OpenCL runtime %s is unusable: %s", path, reason);
    return ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE;
}
