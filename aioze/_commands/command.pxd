cimport cython

from .._loop.poller cimport Poller, wake
from .._memory.region cimport Region
from .lanes cimport Job, Lane
from .hazards cimport Ledger
from .order cimport DeviceState, QueueState

cdef class Command(Job):
    cdef readonly DeviceState scheduler
    cdef readonly QueueState queue
    cdef public Lane home
    cdef readonly Lane lane
    cdef readonly long long serial
    cdef readonly tuple reads, writes
    cdef readonly object keep, failure, code
    cdef readonly list earlier
    cdef public list needs
    cdef readonly bint done
    cdef public bint overwrites, is_barrier, holds_order
    cdef public object value
    cdef public dict sleepers
    cdef Command ahead
    cdef list dependents, trusted
    cdef long long position
    cdef public Py_ssize_t handles
    cdef Py_ssize_t instruction

    cdef _set_up(self, tuple reads, tuple writes, Lane home, keep)
    cpdef bint may_follow(self, Command earlier)
    @cython.locals(other=Command, at=Py_ssize_t)
    cpdef advance(self)
    cdef bint _may_borrow(self, Lane lane)
    cdef bint _get_behind(self, Command other)
    cdef _wait_for(self, Command other)
    cpdef appended(self, Lane lane)
    cpdef fired(self, error)
    cdef _announce(self)
    cdef _wake_dependents(self)
    cdef _end(self)
    @cython.locals(ledger=Ledger)
    cdef _let_go(self, Region region)

@cython.locals(command=Command)
cpdef _advance_some(Poller poller, list commands)
