/* Stands in front of the loader, and notes which of aioze's calls were made, with what result. */
#include <dlfcn.h>
#include <stdint.h>

/* No call has more arguments, and each is an integer or a pointer. */
#define TWELVE(T) T a, T b, T c, T d, T e, T f, T g, T h, T i, T j, T k, T l
enum { UNSUPPORTED_FEATURE = 0x78000003 };

/* `<name>_result` is -1 until the first call, and stays zero after one that succeeds. */
#define FUNCTION(name, table, slot, minor)                                                         \
    _Atomic int32_t name##_result = -1;                                                            \
    int32_t name(TWELVE(long)) {                                                                   \
        static int32_t (*_Atomic real)(TWELVE(long));                                              \
        if (!real) real = dlsym(dlopen("libze_loader.so.1", RTLD_NOW), #name);                     \
        if (!real) return UNSUPPORTED_FEATURE;                                                     \
        int32_t result = real(TWELVE());                                                           \
        if (name##_result) name##_result = result;                                                 \
        return result;                                                                             \
    }
#include "../../aioze/_native/functions.h"
