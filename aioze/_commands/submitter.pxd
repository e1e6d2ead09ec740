from .order cimport QueueState
from .scheduler cimport Scheduler

cdef class Submitter:
    cdef readonly Scheduler scheduler
    cdef readonly QueueState queue

    cpdef submit(self, plan, tuple arguments, after, frame)

cdef class Discarding(Submitter):
    cpdef submit(self, plan, tuple arguments, after, frame)
