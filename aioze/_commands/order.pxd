cimport cython

from .._loop.poller cimport Poller
from .hazards cimport Ledger

@cython.final
cdef class Domain:
    cdef readonly Ledger host
    cdef readonly long long serial
    cdef public Py_ssize_t host_tasks
    cdef public bint wary

cdef class DeviceState:
    cdef readonly Poller poller
    cdef readonly Domain domain
    cdef readonly object failures
    cdef readonly dict pending
    cdef readonly Py_ssize_t unfinished
    cdef public bint closing
    cdef readonly bint withdrawing, serial
    cdef object series
    cdef readonly list observers

@cython.final
cdef class QueueState:
    cdef readonly bint ordered, drains_failures
    cdef readonly dict pending, unseen
    cdef readonly object last, halt, latest_skip
    cdef public Py_ssize_t draining
    cdef public object on_error, lane
