cimport cython

@cython.final
cdef class _Span:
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
    cdef list _lows, _spans
    cdef object _wide

    @cython.locals(span=_Span, first=Py_ssize_t)
    cdef (Py_ssize_t, Py_ssize_t) _around(self, low, high)
    cdef list _overlapping(self, low, high)
    @cython.locals(span=_Span)
    cpdef list conflicts(self, low, high, bint writes)
    @cython.locals(span=_Span)
    cpdef add(self, command, low, high, bint writes, list earlier)
    @cython.locals(span=_Span)
    cdef bint _is_crowded(self, low, high)
    @cython.locals(span=_Span)
    cdef _add_wide_read(self, command, low, high, list earlier)
    cdef _follow_wide_reads(self, command, _Span span, list earlier)
    cdef _replace(self, Py_ssize_t first, Py_ssize_t last, list spans)
    @cython.locals(span=_Span)
    cdef list _tile(self, low, high)
    @cython.locals(span=_Span)
    cpdef remove(self, command, low, high)

@cython.final
cdef class Domain:
    cdef readonly Ledger host
    cdef readonly long long serial
    cdef public Py_ssize_t host_tasks
    cdef public bint checks_first
