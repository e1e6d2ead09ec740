/* devices.c: the driver and its devices. Part of driver.h. */

enum { MAX_DEVICES = 64, MAX_GROUPS = 3 };

struct _ze_device_handle_t {
    struct handle handle;
    uint32_t index;
    ze_device_properties_t properties;
    ze_device_compute_properties_t compute;
    ze_device_module_properties_t modules;
    ze_command_queue_group_properties_t groups[MAX_GROUPS];
    uint32_t group_count;
    uint64_t memory;
    bool concurrent_shared;
};

struct _ze_driver_handle_t {
    struct handle handle;
    uint32_t version;
    ze_driver_extension_properties_t extensions[2];
    struct _ze_device_handle_t devices[MAX_DEVICES];
    uint32_t device_count;
};

extern struct _ze_driver_handle_t the_driver;

/* Fills in the_driver, once per process. */
ze_result_t backend_start(void);

void add_queue_group(ze_device_handle_t device, bool compute, uint32_t queues, size_t pattern);
ze_result_t check_queue(ze_device_handle_t device, const ze_command_queue_desc_t *desc);

/* Level Zero's two-call enumeration: says how many items the caller wants written. */
uint32_t enumerate(uint32_t *count, const void *out, uint32_t available);
