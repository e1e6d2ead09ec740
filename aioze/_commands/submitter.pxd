from .._order.command cimport QueueState
from .._order.scheduler cimport Scheduler
from .runtime cimport Runtime

cdef class Submitter:
    cdef readonly Runtime runtime
    cdef readonly Scheduler scheduler
    cdef readonly QueueState queue

    cpdef submit(self, plan, tuple arguments, after, frame)

cdef class Discarding(Submitter):
    cpdef submit(self, plan, tuple arguments, after, frame)
