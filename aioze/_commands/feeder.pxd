cimport cython

cdef Py_ssize_t _PARTS

@cython.final
cdef class Feeder:
    cdef object _ring, _driver
    cdef Py_ssize_t _needed, _run, _room
    cdef list _parts
    cdef bint _started, _closed, _fed

    @cython.locals(parts=list)
    cpdef bint take(self, bytes kernel, bytes grid, bytes layout, bytes values)
    cpdef send(self)
    cpdef bint is_idle(self)
    cpdef end_run(self)
    cpdef note_empty_list(self)
