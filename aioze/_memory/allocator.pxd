cimport cython

from .allocation cimport Allocation, Claim, Lease
from .budget cimport Budget, Reservation
from .pool cimport Pool, block_size

cdef object _reference
cdef Py_ssize_t _ALL

@cython.final
cdef class Allocator:
    cdef object __weakref__
    cdef readonly object hardware, poller, host_index, threads, context, pins, loans
    cdef readonly object shareable, semaphores
    cdef public object peer
    cdef readonly Budget budget
    cdef readonly Pool pool
    cdef readonly bint detached
    cdef object _stuck_bytes, _report, _cycles, _device_index, _check_usable, _dropped
    cdef object _is_finalizing, _extra_leases, _task_claims, _exported
    cdef long long _max_allocation
    cdef dict _draining, _driver_waits, _handed_out, _unindexed
    cdef set _kept_by_arrays
    cdef bint _has_new_failures, _has_uncut_cycles, _collection_is_posted, _on_cpu, _has_exports

    cpdef _check_and_collect(self)
    @cython.locals(reservation=Reservation)
    cpdef Lease take_cached(self, kind, nbytes, alignment)
    cdef long long _room(self, Reservation reservation)
    @cython.locals(rounded=cython.longlong)
    cdef long long _rounded(self, long long nbytes)
    cdef _from_pool(self, kind, long long nbytes, alignment)
    @cython.locals(allocation=Allocation, lease=Lease)
    cdef Lease _new_lease(self, block, nbytes, Reservation reservation, reserved)
    cpdef take_back(self, Allocation allocation)
    cpdef collect(self)
    @cython.locals(allocation=Allocation)
    cdef _collect_some(self, Py_ssize_t most)
    cpdef release(self, Allocation allocation)
