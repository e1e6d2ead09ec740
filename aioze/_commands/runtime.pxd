cimport cython

from .._memory.allocator cimport Allocator
from .._order.scheduler cimport Scheduler

@cython.final
cdef class Runtime:
    cdef object __weakref__
    cdef readonly Scheduler scheduler
    cdef readonly object context, settings, poller, threads, task_threads, engines
    cdef readonly Allocator allocator
    cdef readonly bint is_like_intel
    cdef readonly object compute_address, up_address, down_address
    cdef public object arrival, services, fusions, guard
    cdef readonly object uploads, downloads, pipes
