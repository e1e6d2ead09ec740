cimport cython

from .._memory.region cimport Region
from .command cimport Command
from .lanes cimport Lane
from .hazards cimport Ledger
from .order cimport DeviceState, QueueState

@cython.final
cdef class Scheduler(DeviceState):
    cdef readonly object threads, task_threads, engines, allocator, copier
    cdef readonly object upload_ring, download_ring, settings
    cdef readonly QueueState own_queue, outside
    cdef object _clock
    cdef Py_ssize_t _admitted, _unhurried, _lingerings

    cpdef admit(self, Py_ssize_t more=*)
    cpdef submit(self, Command command, QueueState queue, after, frame)
    @cython.locals(region=Region)
    cpdef enter(self, Command command, QueueState queue, after, frame)
    cdef _enrol(self, Command command, QueueState queue, frame)
    @cython.locals(whole=bint)
    cpdef start(self, Command command)
    @cython.locals(ledger=Ledger)
    cdef _record(self, Command command, Region region, bint writes, bint reads)
    @cython.locals(whole=bint)
    cpdef bint _retire(self, Lane lane, patience)
    @cython.locals(began=double)
    cpdef hurry(self, Command command)
