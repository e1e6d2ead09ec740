/* kernels.c: modules, kernels and build logs. Part of driver.h. */

enum argument_kind {
    ARGUMENT_VALUE,
    ARGUMENT_POINTER,
    ARGUMENT_LOCAL,
    ARGUMENT_IMAGE,
    ARGUMENT_SAMPLER
};
enum { MAX_ARGUMENTS = 256, MAX_UNSIZED_VALUE = 1024 };

struct argument {
    enum argument_kind kind;
    uint32_t size;   /* zero: a value whose size the module does not tell */
    uint32_t offset; /* in the kernel's `values` */
    uint8_t dimensions; /* of an image, if the module tells */
    bool writes;        /* whether the kernel may write an image */
    size_t given;    /* the size that was last set; zero until then */
};

static inline bool takes_handle(const struct argument *argument) {
    return argument->kind == ARGUMENT_IMAGE || argument->kind == ARGUMENT_SAMPLER;
}

/* The first member of a driver's module. */
struct module {
    struct handle handle;
    ze_device_handle_t device;
    char **names;
    uint32_t name_count;
};

/* The first member of a driver's kernel. */
struct kernel {
    struct handle handle;
    ze_device_handle_t device;
    uint32_t argument_count, values_size;
    struct argument arguments[MAX_ARGUMENTS];
    char *values;
    uint32_t group[3], required[3], max_group, subgroup, static_local, private_size;
    uint32_t offset[3], indirect, cache;
};

/* One of the programs that a module is made of. */
struct input {
    const uint8_t *data;
    size_t size;
    const char *flags; /* never null */
    const ze_module_constants_t *constants;
};

/* Checks the descriptor, and counts its programs: several if they are to be linked. */
ze_result_t count_inputs(const ze_module_desc_t *desc, uint32_t *count);
struct input input_of(const ze_module_desc_t *desc, uint32_t index);
/* Answers zeModuleGetNativeBinary. */
ze_result_t hand_over(const void *binary, size_t length, size_t *size, uint8_t *out);

ze_result_t module_add_name(struct module *module, const char *name, size_t length);
void module_delete(struct module *module);
ze_result_t check_kernel_name(const struct module *module, const ze_kernel_desc_t *desc);

/* Call once the kind and size of each argument are known. */
ze_result_t kernel_lay_out(struct kernel *kernel);
void kernel_delete(struct kernel *kernel);
ze_result_t check_launch(const struct kernel *kernel, const ze_group_count_t *groups);
ze_result_t check_cooperative(ze_kernel_handle_t kernel, const ze_group_count_t *groups);
ze_result_t backend_launch(ze_command_list_handle_t list, ze_kernel_handle_t kernel,
                           const ze_group_count_t *groups, bool cooperative,
                           ze_event_handle_t signal, uint32_t wait_count, ze_event_handle_t *waits);
/* How many groups of the kernel, as it is set up now, can run at the same time. */
ze_result_t backend_cooperative_groups(ze_kernel_handle_t kernel, uint32_t *out);

/* A log may be null: the caller asked for none. */
ze_result_t log_new(ze_module_build_log_handle_t *out);
void log_add(ze_module_build_log_handle_t log, const char *format, ...) PRINTF(2);
