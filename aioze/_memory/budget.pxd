cimport cython

cdef class Reservation

@cython.final
cdef class Budget:
    cdef readonly object poller, line
    cdef readonly long long ceiling
    cdef public long long in_use, draining, promised
    cdef readonly dict sleepers, parents_with_waiters
    cdef readonly set granted
    cdef object _returning_bytes, _cancel_timer
    cdef bint _has_granted_lately

    @cython.locals(found=Reservation)
    cpdef Reservation reservation(self)
    cpdef long long free(self)
    cpdef charge(self, long long nbytes, Reservation reservation)
    cpdef refund(self, long long nbytes, Reservation reservation, reserved)
    cpdef bint has_waiters(self)

@cython.final
cdef class Reservation:
    cdef readonly Budget budget
    cdef readonly Reservation outer
    cdef readonly object nbytes, left, line
    cdef readonly dict sleepers
    cdef readonly bint open, used
    cdef public bint has_warned
    cdef Reservation _parent
    cdef object _check_usable, _reclaim, _drawn_from_parent
    cdef readonly object _task

    cpdef spend(self, nbytes)
    cpdef repay(self, nbytes)
