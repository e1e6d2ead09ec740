/* Keeps event loops out of a driver while some call of another thread stalls that driver.
 * The driver owns the gate, and closes it around such calls. The dispatcher heeds it. */
#pragma once
#include <sched.h>
#include <stdbool.h>

struct gate {
    _Atomic int closers, inside;
};

/* For a loop, and never blocks. If it returns true, leave_gate() must follow within moments. */
static inline bool enter_gate(struct gate *gate) {
    gate->inside++;
    if (!gate->closers) return true;
    gate->inside--;
    return false;
}

static inline void leave_gate(struct gate *gate) { gate->inside--; }

/* Returns once no loop is inside. */
static inline void close_gate(struct gate *gate) {
    for (gate->closers++; gate->inside;) sched_yield();
}

static inline void open_gate(struct gate *gate) { gate->closers--; }
