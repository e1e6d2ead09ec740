/* What the specification allows and aioze must avoid, such as appends that wait. */
#pragma once
#include "cpu.h"

/* AIOZE_CPU_LENIENT=1 sets it, for other clients. Without it, those things are errors. */
extern bool lenient;

/* These two need `driver_mutex` held. */
ze_result_t wait_if_synchronous(ze_command_list_handle_t list);

static inline ze_result_t end_append(struct command **command) {
    ze_command_list_handle_t list = (*command)->list;
    TRY(commit(command));
    return wait_if_synchronous(list);
}
