cimport cython

from .._order.scheduler cimport Scheduler

@cython.final
cdef class Runtime:
    cdef object __weakref__
    cdef readonly Scheduler scheduler
    cdef readonly object context, settings, poller, threads, task_threads, engines, allocator
    cdef readonly object uploads, downloads
