/* devices.c: the driver and its devices. Part of driver.h. */

enum { MAX_DEVICES = 64, MAX_GROUPS = 3, MAX_CACHES = 3, MAX_EXTENSIONS = 24 };

#define GLOBAL_OFFSET_EXTENSION "ZE_experimental_global_offset"
#define IMMEDIATE_APPEND_EXTENSION "ZE_experimental_immediate_command_list_append"
#define IP_VERSION_EXTENSION "ZE_extension_device_ip_version"
#define MODULE_PROGRAM_EXTENSION "ZE_experimental_module_program"
#define PCI_EXTENSION "ZE_extension_pci_properties"
#define RELAXED_LIMITS_EXTENSION "ZE_experimental_relaxed_allocation_limits"
#define SYSMEM_EXTENSION "ZE_extension_external_memmap_sysmem"

/* What a device reports. backend_start() fills it in, and it never changes afterwards. */
struct _ze_device_handle_t {
    struct handle handle;
    uint32_t index;            /* in the_driver.devices */
    ze_device_handle_t parent; /* null for a root */
    ze_device_properties_t properties;
    ze_device_compute_properties_t compute;
    ze_device_module_properties_t modules;
    ze_command_queue_group_properties_t groups[MAX_GROUPS];
    uint32_t group_count;
    uint64_t memory; /* in bytes */
    uint32_t memory_clock; /* in MHz */
    size_t caches[MAX_CACHES];
    uint32_t cache_count;
    uint64_t ticks_per_second;
    uint32_t ip_version;
    ze_pci_address_ext_t pci;
    uint32_t local_rounding_mask; /* local arguments take a multiple of this plus one, in sum */
    bool concurrent_shared; /* the host may touch shared memory while a kernel runs */
    bool host_atomics; /* atomics of the host and of the device see each other */
};

/* What the driver reports. There is one, `the_driver`, which never changes once it has started. */
struct _ze_driver_handle_t {
    struct handle handle;
    uint32_t version; /* of the API */
    uint32_t release; /* driverVersion: 8 bits major, 8 minor, 16 build */
    ze_driver_extension_properties_t extensions[MAX_EXTENSIONS];
    uint32_t extension_count;
    struct _ze_device_handle_t devices[MAX_DEVICES]; /* the roots, then their sub-devices */
    uint32_t device_count, sub_device_count;
};

extern struct _ze_driver_handle_t the_driver;

/* Fills in the_driver, once per process. */
ze_result_t backend_start(void);

/* Adds to the list of extensions. The first one that is added identifies the driver. */
void add_extension(const char *name);
bool has_extension(const char *name);
void add_cache(ze_device_handle_t device, size_t size);
void add_queue_group(ze_device_handle_t device, bool computes, uint32_t queues, size_t max_pattern);

/* Serves Level Zero's two-call enumeration: updates `count`, and returns how many of the available
 * items to write to `out`. */
uint32_t enumerate(uint32_t *count, const void *out, uint32_t available);
