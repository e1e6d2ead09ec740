cimport cython

from .._engine.dispatcher cimport Dispatcher, Step
from .._loop.poller cimport Poller, wake
from .._memory.region cimport Region
from .failures cimport QueueFailures
from .hazards cimport Domain, Ledger

@cython.final
cdef class QueueState(QueueFailures):
    cdef readonly bint ordered
    cdef readonly Py_ssize_t unfinished
    cdef readonly object last
    cdef public object route

cdef class Command

cdef class SchedulerState:
    cdef readonly object engines, native, failures
    cdef readonly Dispatcher dispatcher
    cdef readonly Poller poller
    cdef readonly Domain domain
    cdef readonly dict pending
    cdef readonly Py_ssize_t unfinished
    cdef readonly bint is_lost, withdraws_all, one_at_a_time
    cdef object latest
    cdef readonly list observers

    cpdef poll_in_place(self, Command command)

cdef class Command(Step):
    cdef readonly SchedulerState scheduler
    cdef readonly QueueState queue
    cdef readonly long long sequence
    cdef public tuple reads, writes
    cdef readonly object failure, code, lane
    cdef readonly list earlier, published_needs
    cdef readonly bint done
    cdef public object state, value, keep_alive, clear_of
    cdef public bytes program
    cdef public tuple resources
    cdef public list needs, times
    cdef public bint prefers_begin, events_time_work, overwrites, is_barrier, outlasts_predecessors
    cdef public dict sleepers
    cdef public Py_ssize_t handles
    cdef list dependents
    cdef Py_ssize_t instruction, _unchecked, _republished

    cdef _set_up(self, tuple reads, tuple writes, bytes program, keep_alive)
    cpdef bint may_be_published(self)
    cpdef bint may_follow(self, Command earlier)
    @cython.locals(after=list, scheduler=SchedulerState)
    cpdef advance(self)
    @cython.locals(other=Command, at=Py_ssize_t, has_program=bint)
    cdef bint _is_held_up(self)
    @cython.locals(other=Command)
    cdef list _published_predecessors(self)
    @cython.locals(other=Command, region=Region)
    cdef bint _must_wait_in_python(self)
    cdef int _edge_from(self, Command other)
    cdef _wait_for(self, Command other)
    cpdef publish(self, bytes program, list after)
    cpdef succeeded(self)
    cpdef finish(self, error)
    cdef _announce(self)
    cdef _wake_dependents(self)
    @cython.locals(region=Region)
    cdef _end(self)
    @cython.locals(ledger=Ledger)
    cdef _release_region(self, Region region)

@cython.locals(command=Command)
cpdef advance_all(Poller poller, list commands)
