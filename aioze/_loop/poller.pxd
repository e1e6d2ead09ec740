cimport cython

cdef double _SPIN, _SLICE, _LONE_SLICE, _CALLBACK_SLICE

cdef class Polled:
    cdef readonly Py_ssize_t unfinished

    cpdef bint poll(self, patience)
    cpdef bint hand_over(self)

@cython.final
cdef class Poller:
    cdef object __weakref__
    cdef readonly object loop, current, ready, fd
    cdef public object identity
    cdef public Polled polled
    cdef readonly Py_ssize_t sleeping
    cdef public Py_ssize_t _users
    cdef readonly bint _turn_due
    cdef readonly bint always_yields
    cdef bint _has_new_work
    cdef object _close, _inbox, _pid, _thread, _wakeup
    cdef dict _shared
    cdef double _resumed_at, _spin_until

    cpdef check_loop(self)
    cpdef kick(self)
    cpdef soon(self, callback)
    cpdef watch(self)
    @cython.locals(again=bint, is_active=bint, polled=Polled, completed=bint)
    cdef _turn(self)
    cpdef run_ready(self)
    cdef fall_asleep(self, dict sleepers)
    cdef get_up(self, dict sleepers, wakeup)
    cdef bint is_crowded(self)
    @cython.locals(elapsed=double)
    cpdef bint must_yield(self)

cpdef wake(dict sleepers)
