/* Memory of other libraries that commands may use where it lies. Unlike Level Zero's imports, these
 * ranges are exact to the byte and may overlap: small arrays often share a page. */
#include "cpu.h"

static struct loan {
    uintptr_t low, high;
    struct loan *next;
} *loans;

struct allocation lent_memory = {.kind = MEMORY_HOST, .imported = true};

bool is_lent(ze_context_handle_t context, const char *address, size_t span) {
    if (!loans) return false;
    const struct allocation *own = find_allocation(address);
    if (own && !own->imported && own->context == context) return false;
    uintptr_t at = (uintptr_t)address;
    for (const struct loan *loan = loans; loan; loan = loan->next)
        if (loan->low <= at && at < loan->high && span && span <= loan->high - at) return true;
    return false;
}

EXPORT ze_result_t aiozeCpuLend(uintptr_t low, uintptr_t high) {
    struct loan *loan = malloc(sizeof *loan);
    ALLOCATED(loan);
    LOCKED(&driver_mutex);
    *loan = (struct loan){low, high, loans};
    loans = loan;
    return ZE_RESULT_SUCCESS;
}

EXPORT ze_result_t aiozeCpuTakeBack(uintptr_t low, uintptr_t high) {
    LOCKED(&driver_mutex);
    struct loan **link = &loans;
    while (*link && ((*link)->low != low || (*link)->high != high)) link = &(*link)->next;
    struct loan *loan = *link;
    REQUIRE(loan, INVALID_ARGUMENT, "the range was not lent");
    *link = loan->next;
    free(loan);
    return ZE_RESULT_SUCCESS;
}
