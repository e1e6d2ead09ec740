cimport cython

from .._loop.poller cimport Poller
from .feeder cimport Feeder

cdef Py_ssize_t _DOUBTED_AT_ONCE, _LOOK_EVERY

cdef class Lane

cdef class Job:
    cdef public object state
    cdef public Py_ssize_t staged
    cdef public bint migrates, patterned, executes, stamped
    cdef public list times

    cdef _reset(self)
    cpdef append(self, ring, staging)
    cpdef bint offer(self, Feeder feeder)
    cpdef appended(self, Lane lane)
    cpdef fired(self, error)

@cython.final
cdef class Lane:
    cdef readonly object ring, linger, route, engine, max_pattern, running, backlog
    cdef readonly bint lent, computes
    cdef readonly Feeder feeder
    cdef public bint paused
    cdef long long appends, _retired
    cdef Poller _poller
    cdef object _api, _engines, _list, _staged, _stopwatch, _strip
    cdef bint _batched, _unsent
    cdef Py_ssize_t _limit, _patterns, _doubted, _passed, _withdrawn

    cpdef submit(self, Job job)
    cdef bint _start(self, Job job)
    cdef _send_soon(self)
    cpdef bint is_hungry(self)
    cpdef _append(self, Job job, staging)
    cdef _record(self, Job job, error)
    @cython.locals(job=Job, count=Py_ssize_t)
    cpdef bint retire(self, patience=*)
    @cython.locals(job=Job, gone=bint, weighed=Py_ssize_t)
    cpdef refill(self)
    @cython.locals(job=Job)
    cdef _fail_backlog(self, error)
