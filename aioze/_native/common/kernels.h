/* kernels.c: modules, kernels and build logs. Part of driver.h. */

enum argument_kind {
    ARGUMENT_VALUE,
    ARGUMENT_POINTER,
    ARGUMENT_LOCAL,
    ARGUMENT_IMAGE,
    ARGUMENT_SAMPLER
};
enum { MAX_ARGUMENTS = 256, MAX_UNSIZED_VALUE = 1024 };

/* One argument of a kernel: what the module tells of it, and the size that the client gave it. */
struct argument {
    enum argument_kind kind;
    uint32_t size;      /* zero for a value whose size the module does not tell */
    uint32_t offset;    /* in the kernel's `values` */
    uint8_t dimensions; /* of an image, if the module tells */
    bool writes;        /* whether the kernel may write an image */
    size_t set_size;    /* from the last zeKernelSetArgumentValue; zero until then */
};

static inline bool takes_handle(const struct argument *argument) {
    return argument->kind == ARGUMENT_IMAGE || argument->kind == ARGUMENT_SAMPLER;
}

/* The first member of a driver's module. */
struct module {
    struct handle handle;
    ze_device_handle_t device;
    char **names; /* of its kernels */
    uint32_t name_count;
};

/* The first member of a driver's kernel. */
struct kernel {
    struct handle handle;
    ze_device_handle_t device;
    uint32_t argument_count, values_size;
    struct argument arguments[MAX_ARGUMENTS];
    char *values;                        /* of all arguments, as they were last set */
    uint32_t group[3];                   /* the group size that was last set; zeros until then */
    uint32_t required_group[3];          /* the one that the source demands, or zeros */
    uint32_t max_group, subgroup;        /* in work-items */
    uint32_t static_local, private_size; /* in bytes */
    uint32_t offset[3];                  /* the global offset */
    uint32_t indirect_flags, cache_flags;
};

/* One of the inputs that a module is made of: SPIR-V, source or a native binary. */
struct input {
    const uint8_t *data;
    size_t size;
    const char *flags; /* never null */
    const ze_module_constants_t *constants;
};

struct input input_of(const ze_module_desc_t *desc, uint32_t index);
/* Builds a module from a checked descriptor with `count` inputs. The log may be null. */
ze_result_t backend_create_module(ze_context_handle_t context, ze_device_handle_t device,
                                  const ze_module_desc_t *desc, uint32_t count,
                                  ze_module_build_log_handle_t log, ze_module_handle_t *out);
/* Serves Level Zero's two-call query for bytes: sets `size`, and copies them if there is an
 * `out`. */
ze_result_t copy_out(const void *bytes, size_t length, size_t *size, void *out);

ze_result_t module_add_name(struct module *module, const char *name, size_t length);
void module_delete(struct module *module);
ze_result_t check_kernel_name(const struct module *module, const ze_kernel_desc_t *desc);

/* Gives each argument its place in `values`. The kind and size of each must be known by then. */
ze_result_t lay_out_arguments(struct kernel *kernel);
void kernel_delete(struct kernel *kernel);
ze_result_t check_launch(const struct kernel *kernel, const ze_group_count_t *groups);
ze_result_t check_cooperative(ze_kernel_handle_t kernel, const ze_group_count_t *groups);
/* Appends a launch, for both zeCommandListAppendLaunchKernel and its cooperative form. */
ze_result_t backend_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                           const ze_group_count_t *groups, bool cooperative,
                           ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits);
/* Tells how many groups of the kernel, as it is set up now, can run at the same time. */
ze_result_t backend_cooperative_groups(ze_kernel_handle_t kernel, uint32_t *out);

/* Adds a line to the log. A null log means that the client asked for none. */
void add_to_log(ze_module_build_log_handle_t log, const char *format, ...) PRINTF(2);
