cimport cython

from .._engine.dispatcher cimport Dispatcher
from .._memory.region cimport Region
from .command cimport Command, SchedulerState, QueueState
from .hazards cimport Ledger

cdef Py_ssize_t _FEW_COMMANDS, _LONG_BACKLOG, _LOOK_EVERY, _MAX_LINGERINGS

cdef class Scheduler(SchedulerState):
    cdef public bint closing
    cdef readonly QueueState own_queue, external_queue
    cdef object _clock
    cdef Py_ssize_t _pending_limit, _rests_left, _lingerings

    cpdef admit(self, Py_ssize_t more=*)
    cpdef submit(self, Command command, QueueState queue, after, frame)
    @cython.locals(region=Region)
    cpdef enter(self, Command command, QueueState queue, after, frame)
    cdef _enrol(self, Command command, QueueState queue, frame)
    @cython.locals(completed=bint)
    cpdef start(self, Command command)
    @cython.locals(ledger=Ledger)
    cdef _record(self, Command command, Region region, bint writes, bint reads)
    @cython.locals(completed=bint)
    cpdef bint take_news(self, patience)
    @cython.locals(began=double, dispatcher=Dispatcher)
    cpdef poll_in_place(self, Command command)
