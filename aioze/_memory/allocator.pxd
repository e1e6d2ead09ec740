cimport cython

from .allocation cimport Allocation, Claim, Lease
from .budget cimport Budget, Reservation
from .pool cimport Pool, block_size

cdef object _reference

@cython.final
cdef class Allocator:
    cdef object __weakref__
    cdef readonly object hardware, poller, host_index, thread, context, pins, loans
    cdef readonly object shareable, semaphores
    cdef public object peer
    cdef readonly Budget budget
    cdef readonly Pool pool
    cdef readonly bint detached
    cdef object _stuck, _report, _cycles, _device_index, _check_usable, _dropped, _is_finalizing
    cdef object _further_leases, _borrows, _exported
    cdef long long _max_allocation
    cdef dict _draining, _asking, _users, _unindexed
    cdef set _shown
    cdef bint _suspect_garbage, _uncut, _collection_is_posted, _on_cpu, _has_exports

    cpdef _refresh(self)
    @cython.locals(reservation=Reservation)
    cpdef Lease take_cached(self, kind, nbytes, alignment)
    cdef long long _room(self, Reservation reservation)
    @cython.locals(rounded=cython.longlong)
    cdef long long _rounded(self, long long nbytes)
    cdef _from_pool(self, kind, long long nbytes, alignment)
    @cython.locals(allocation=Allocation, lease=Lease)
    cdef Lease _lease(self, block, nbytes, Reservation reservation, reserved)
    cpdef take_back(self, Allocation allocation)
    cpdef collect(self)
    @cython.locals(allocation=Allocation)
    cdef _collect_some(self, Py_ssize_t most)
    cpdef release(self, Allocation allocation)
