cimport cython

@cython.final
cdef class _Interval:
    cdef readonly object low, high
    cdef object writer
    cdef dict readers
    cdef Py_ssize_t wide_reads_seen

    cpdef bint is_empty(self)
    cdef enter(self, command, bint writes, list earlier)
    cdef dict copy_readers(self)
    cdef leave(self, command)

@cython.final
cdef class Ledger:
    cdef Py_ssize_t _emptied
    cdef list _lows, _intervals
    cdef object _wide

    @cython.locals(interval=_Interval, first=Py_ssize_t)
    cdef (Py_ssize_t, Py_ssize_t) _around(self, low, high)
    cdef list _overlapping(self, low, high)
    @cython.locals(interval=_Interval)
    cpdef list conflicts(self, low, high, bint writes)
    @cython.locals(interval=_Interval)
    cpdef add(self, command, low, high, bint writes, list earlier)
    @cython.locals(interval=_Interval)
    cdef bint _is_crowded(self, low, high)
    @cython.locals(interval=_Interval)
    cdef _add_wide_read(self, command, low, high, list earlier)
    cdef _follow_wide_reads(self, command, _Interval interval, list earlier)
    cdef _replace(self, Py_ssize_t first, Py_ssize_t last, list intervals)
    @cython.locals(interval=_Interval)
    cdef list _tile(self, low, high)
    @cython.locals(interval=_Interval)
    cpdef remove(self, command, low, high)

@cython.final
cdef class Domain:
    cdef readonly Ledger host
    cdef readonly long long sequence
    cdef public Py_ssize_t host_tasks
    cdef public bint has_cause_to_skip
