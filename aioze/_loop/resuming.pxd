cimport cython

cdef double _LONG_TURN

cdef class Sleep

@cython.final
cdef class Resumer:
    cdef object loop, _runnable, _woken
    cdef public object on_nesting
    cdef bint _running, _scheduled, _nests
    cdef double _ran_at

    @cython.locals(sleep=Sleep)
    cdef bint _may_nest(self)
    cpdef run_soon(self, work)
    cdef wake(self, Sleep sleep)
    cdef _schedule(self)
    @cython.locals(sleep=Sleep, waits=bint)
    cpdef run(self, work)

@cython.final
cdef class Sleep:
    cdef public bint _asyncio_future_blocking
    cdef Resumer _resumer
    cdef object callback, context, _cancellation
    cdef bint _done
