/* A gate keeps event loops out of a driver while a call of another thread stalls that driver. The
 * driver owns the gate, and closes it around such calls. The dispatcher enters it before it calls
 * the driver on a loop's thread. */
#pragma once
#include <sched.h>
#include <stdbool.h>

struct gate {
    _Atomic int closers; /* the stalling calls that are under way, or about to begin */
    _Atomic int inside;  /* the loops that are calling the driver */
};

/* Lets a loop in unless the gate is closed, and never blocks. If this returns true, leave_gate()
 * must follow within moments, because close_gate() spins until then. */
static inline bool enter_gate(struct gate *gate) {
    gate->inside++;
    if (!gate->closers) return true;
    gate->inside--;
    return false;
}

static inline void leave_gate(struct gate *gate) { gate->inside--; }

/* Keeps further loops out, and returns once no loop is inside. */
static inline void close_gate(struct gate *gate) {
    for (gate->closers++; gate->inside;) sched_yield();
}

static inline void open_gate(struct gate *gate) { gate->closers--; }
