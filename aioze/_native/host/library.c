/* Loads drivers, and says which API version has which function. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "api.h"

void *aioze_library_open(const char *path, char *error, size_t size) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) snprintf(error, size, "%s", dlerror());
    return library;
}

void *aioze_library_symbol(void *library, const char *name) { return dlsym(library, name); }

uint32_t aioze_function_since(const char *name) {
#define FUNCTION(function, table, slot, minor)                                                     \
    if (!strcmp(name, #function)) return minor;
#include "../functions.h"
#undef FUNCTION
    return UINT32_MAX;
}
