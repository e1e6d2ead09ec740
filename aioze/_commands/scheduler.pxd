cimport cython

from .._memory.region cimport Region
from .command cimport Command
from .engines cimport Lane
from .hazards cimport Ledger
from .order cimport DeviceState, QueueState

@cython.final
cdef class Scheduler(DeviceState):
    cdef readonly object threads, task_threads, engines, allocator, copier
    cdef readonly object upload_ring, download_ring, settings
    cdef readonly QueueState own_queue
    cdef object _admitted
    cdef Py_ssize_t _unhurried, _lingerings

    cpdef admit(self)
    @cython.locals(region=Region)
    cpdef submit(self, Command command, QueueState queue, after, frame)
    @cython.locals(ledger=Ledger)
    cdef _record(self, Command command, Region region, bint writes, bint reads)
    cpdef bint _retire(self, Lane lane, patience)
    @cython.locals(began=double)
    cpdef hurry(self, Command command)
