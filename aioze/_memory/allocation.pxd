cimport cython

@cython.final
cdef class Allocation:
    cdef object __weakref__
    cdef readonly object owner, block, kind, nbytes
    cdef readonly bint migrates, host_side
    cdef public Py_ssize_t uses
    cdef public bint dropped
    cdef public object reservation, reserved, charged, ledger, damage, user_memory, sharing, whole

cdef class Claim:
    cdef object __weakref__
    cdef readonly object allocation

@cython.final
cdef class Lease:
    cdef object __weakref__
    cdef public object claim
