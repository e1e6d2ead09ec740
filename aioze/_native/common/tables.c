/* The dispatch tables through which a Level Zero loader reaches the driver. */
#include "driver.h"

static const struct table_entry entries[] = {
#define FUNCTION TABLE_ENTRY
#include "../functions.h"
#undef FUNCTION
    {0}};

extern const struct table_entry backend_entries[] __attribute__((weak, visibility("hidden")));

/* Writes the entries of the table `name`, as far as the loader's `version` knows them. The loader's
 * table has the size of that version, so newer positions lie outside it. */
static void add_entries(const struct table_entry *entry, const char *name, uint32_t version,
                        entry_point *table) {
    for (; entry && entry->function; entry++)
        if (!strcmp(entry->table, name) && API(entry->minor) <= version)
            table[entry->position] = entry->function;
}

static ze_result_t fill_table(const char *name, uint32_t version, entry_point *table) {
    POINTER(table);
    if (version >> 16 != 1) return ZE_RESULT_ERROR_UNSUPPORTED_VERSION;
    add_entries(entries, name, version, table);
    add_entries(backend_entries, name, version, table);
    return ZE_RESULT_SUCCESS;
}

#define GETTER(getter, name)                                                                       \
    EXPORT ze_result_t getter##ProcAddrTable(uint32_t version, entry_point *table) {               \
        return fill_table(name, version, table);                                                   \
    }
#define TABLE(name) GETTER(zeGet##name, #name)
#define EMPTY(getter) GETTER(getter, "")

TABLE(CommandList) TABLE(Context) TABLE(Device) TABLE(Driver) TABLE(Event) TABLE(EventPool)
TABLE(Global) TABLE(Kernel) TABLE(Mem) TABLE(Module) TABLE(ModuleBuildLog)
TABLE(CommandListExp) TABLE(CommandQueue) TABLE(Fence) TABLE(KernelExp)
TABLE(Image) TABLE(ImageExp) TABLE(Sampler)

/* These tables stay empty, but old loaders drop a driver that lacks any of them. */
EMPTY(zeGetDeviceExp) EMPTY(zeGetEventExp)
EMPTY(zeGetPhysicalMem) EMPTY(zeGetVirtualMem) EMPTY(zeGetFabricVertexExp) EMPTY(zeGetFabricEdgeExp)
EMPTY(zetGetDevice) EMPTY(zetGetContext) EMPTY(zetGetCommandList) EMPTY(zetGetModule)
EMPTY(zetGetKernel) EMPTY(zetGetMetricGroup) EMPTY(zetGetMetricGroupExp) EMPTY(zetGetMetric)
EMPTY(zetGetMetricStreamer) EMPTY(zetGetMetricQueryPool) EMPTY(zetGetMetricQuery)
EMPTY(zetGetTracerExp) EMPTY(zetGetDebug) EMPTY(zesGetDriver) EMPTY(zesGetDevice)
EMPTY(zesGetScheduler) EMPTY(zesGetPerformanceFactor) EMPTY(zesGetPower) EMPTY(zesGetFrequency)
EMPTY(zesGetEngine) EMPTY(zesGetStandby) EMPTY(zesGetFirmware) EMPTY(zesGetMemory)
EMPTY(zesGetFabricPort) EMPTY(zesGetTemperature) EMPTY(zesGetPsu) EMPTY(zesGetFan) EMPTY(zesGetLed)
EMPTY(zesGetRas) EMPTY(zesGetDiagnostics)
