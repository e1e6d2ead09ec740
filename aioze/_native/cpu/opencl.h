/* The OpenCL CPU runtime, reached through its dispatch table so that no ICD loader is needed. */
#pragma once
#include "cpu.h"

/* X(name, position in the ICD dispatch table, result, parameters) */
#define OPENCL_FUNCTIONS(X)                                                                        \
    X(GetDeviceIDs, 2, int, (void *, uint64_t, uint32_t, void **, uint32_t *))                     \
    X(GetDeviceInfo, 3, int, (void *, uint32_t, size_t, void *, size_t *))                         \
    X(CreateContext, 4, void *, (void *, uint32_t, void **, void *, void *, int *))                \
    X(CreateCommandQueue, 9, void *, (void *, void *, uint64_t, int *))                            \
    X(ReleaseCommandQueue, 11, int, (void *))                                                      \
    X(ReleaseMemObject, 18, int, (void *))                                                         \
    X(CreateSampler, 22, void *, (void *, uint32_t, uint32_t, uint32_t, int *))                    \
    X(CreateProgramWithSource, 26, void *, (void *, uint32_t, const char **, size_t *, int *))     \
    X(CreateProgramWithBinary, 27, void *,                                                         \
      (void *, uint32_t, void **, const size_t *, const uint8_t **, int *, int *))                 \
    X(ReleaseProgram, 29, int, (void *))                                                           \
    X(BuildProgram, 30, int, (void *, uint32_t, void **, const char *, void *, void *))            \
    X(GetProgramInfo, 32, int, (void *, uint32_t, size_t, void *, size_t *))                       \
    X(GetProgramBuildInfo, 33, int, (void *, void *, uint32_t, size_t, void *, size_t *))          \
    X(CreateKernel, 34, void *, (void *, const char *, int *))                                     \
    X(ReleaseKernel, 37, int, (void *))                                                            \
    X(SetKernelArg, 38, int, (void *, uint32_t, size_t, const void *))                             \
    X(GetKernelInfo, 39, int, (void *, uint32_t, size_t, void *, size_t *))                        \
    X(GetKernelWorkGroupInfo, 40, int, (void *, void *, uint32_t, size_t, void *, size_t *))       \
    X(Finish, 47, int, (void *))                                                                   \
    X(EnqueueNDRangeKernel, 59, int,                                                               \
      (void *, void *, uint32_t, const size_t *, const size_t *, const size_t *, uint32_t, void *, \
       void *))                                                                                    \
    X(CreateImage, 96, void *, (void *, uint64_t, const void *, const void *, void *, int *))      \
    X(CompileProgram, 98, int,                                                                     \
      (void *, uint32_t, void **, const char *, uint32_t, void *, void *, void *, void *))         \
    X(LinkProgram, 99, void *,                                                                     \
      (void *, uint32_t, void **, const char *, uint32_t, void **, void *, void *, int *))         \
    X(GetKernelArgInfo, 101, int, (void *, uint32_t, uint32_t, size_t, void *, size_t *))          \
    X(SetKernelArgSVMPointer, 134, int, (void *, uint32_t, const void *))                          \
    X(CreateProgramWithIL, 138, void *, (void *, const void *, size_t, int *))                     \
    X(SetProgramSpecializationConstant, 145, int, (void *, uint32_t, size_t, const void *))

enum {
    CL_DEVICE_TYPE_CPU = 2,
    CL_DEVICE_OPENCL_C_VERSION = 0x103d,
    CL_DEVICE_IL_VERSION = 0x105b,
    CL_DEVICE_OPENCL_C_ALL_VERSIONS = 0x1066,
    CL_PROGRAM_BINARY_SIZES = 0x1165,
    CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_KERNEL_NAMES = 0x1168,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_KERNEL_FUNCTION_NAME = 0x1190,
    CL_KERNEL_NUM_ARGS = 0x1191,
    CL_KERNEL_ARG_ADDRESS_QUALIFIER = 0x1196,
    CL_KERNEL_ARG_ACCESS_QUALIFIER = 0x1197,
    CL_KERNEL_ARG_TYPE_NAME = 0x1198,
    CL_KERNEL_ARG_TYPE_QUALIFIER = 0x1199,
    CL_KERNEL_ARG_NAME = 0x119a,
    CL_KERNEL_ARG_ADDRESS_GLOBAL = 0x119b,
    CL_KERNEL_ARG_ADDRESS_LOCAL = 0x119c,
    CL_KERNEL_ARG_ADDRESS_CONSTANT = 0x119d,
    CL_KERNEL_ARG_ACCESS_READ_ONLY = 0x11a0,
    CL_KERNEL_ARG_ACCESS_NONE = 0x11a3,
    CL_KERNEL_ARG_TYPE_CONST = 1,
    CL_KERNEL_ARG_TYPE_VOLATILE = 4,
    CL_KERNEL_ARG_TYPE_PIPE = 8,
    CL_KERNEL_WORK_GROUP_SIZE = 0x11b0,
    CL_KERNEL_COMPILE_WORK_GROUP_SIZE = 0x11b1,
    CL_KERNEL_LOCAL_MEM_SIZE = 0x11b2,
    CL_KERNEL_PRIVATE_MEM_SIZE = 0x11b4,
};

/* The runtime. start_opencl() fills this in once, and it never changes afterwards. */
extern struct opencl {
#define X(name, position, result, parameters) result(*name) parameters;
    OPENCL_FUNCTIONS(X)
#undef X
    /* Intel's extension for finding a module's globals; null on other runtimes. */
    int (*GetGlobalPointer)(void *, void *, const char *, size_t *, void **);
    void *device, *context;
    bool takes_spirv;
    const char *standard; /* the option that source is built with, unless it names a version */
} cl;

/* Loads the runtime on first use, or writes to the log why there is none. */
ze_result_t start_opencl(ze_module_build_log_handle_t log);

/* Whether the runtime that is loaded, or would be loaded, is Intel's. */
bool is_intels_runtime(void);

/* ---- programs.c ---- */

/* A module is one built program of the runtime, with the SPIR-V that it came from. */
struct _ze_module_handle_t {
    struct module module;
    void *program;
    struct spirv *parts; /* none if it was built from source */
    uint32_t part_count;
    bool wide_offsets; /* built to address more than 4 GiB */
    struct allocation *variables;
    volatile struct assertion *assertion; /* null unless a kernel may fail one */
};

/* Adds a checked copy of a SPIR-V module to `parts`. */
ze_result_t add_part(ze_module_handle_t module, const void *data, size_t size,
                     ze_module_build_log_handle_t log);

/* ---- binaries.c ---- */

/* Whether the input is what zeModuleGetNativeBinary has written. */
bool is_saved_binary(const struct input *input);
ze_result_t restore_binary(ze_module_handle_t module, const struct input *input,
                           ze_module_build_log_handle_t log);

/* ---- assertions.c ---- */

/* Returns OpenCL C that defines __assert_fail if the module needs that linked in, or else null. */
const char *assertion_support(ze_module_handle_t module);
void locate_assertion_note(ze_module_handle_t module);
/* Fails if a work-item of the module has failed an assertion. An engine calls it after a launch. */
ze_result_t check_assertion(ze_module_handle_t module);

/* ---- images.c ---- */

/* Notes the use of an image, and puts the runtime's object in place of an image's or a sampler's
 * handle in the command's values. Needs `driver_mutex` held. */
ze_result_t capture_image_argument(struct command *command, const struct kernel *kernel,
                                   uint32_t index);

/* ---- kernels.c ---- */

/* Returns a kernel's name as its source has it, given the name that the runtime lists. */
const char *name_in_source(const char *name);
/* Returns the name that the runtime lists for the kernel, as a string to be freed, or null. */
char *name_in_runtime(ze_kernel_handle_t kernel);
/* Writes the "@argument" lines of one kernel, which programs.c describes. */
void log_arguments(void *program, const char *name, ze_module_build_log_handle_t log);

/* ---- signals.c ---- */

enum { STANDARD_SIGNALS = 32 };

struct signals {
    struct sigaction actions[STANDARD_SIGNALS];
};

struct signals save_signals(void);
void restore_signals(const struct signals *saved);

/* Undoes, at the end of the block, what the runtime did to the process's signal handlers. */
#define PRESERVE_SIGNAL_HANDLERS()                                                                 \
    __attribute__((cleanup(restore_signals))) const struct signals signals_ = save_signals()
