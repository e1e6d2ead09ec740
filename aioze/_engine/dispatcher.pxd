cimport cython

from .._loop.poller cimport Polled, Poller

cdef object _publish, _poll
cdef double _SLICE
cdef int _NEWS, _DEVICE_NEWS

cdef class Step:
    cdef readonly int number

    cpdef succeeded(self)
    cpdef reported(self, report)

cdef class Dispatcher(Polled):
    cdef readonly Poller poller
    cdef readonly object native
    cdef readonly list devices
    cdef public Py_ssize_t linger
    cdef public bint has_lingered
    cdef list _steps, _unused_numbers
    cdef object _news, _report
    cdef int _delivered, _collected

    @cython.locals(number=int, count=int)
    cpdef bint publish(self, Step step, device, bytes program, list after, bint may_be_recalled)
    @cython.locals(step=Step)
    cdef Step _forget(self, int number)
    cpdef disown(self, Step step)
    @cython.locals(item=int, deadline=double, is_full=bint)
    cpdef bint poll(self, patience)
    @cython.locals(step=Step, number=int, has_report=bint)
    cdef _deliver(self, int item)
    cpdef bint hand_over(self)
