cimport cython

from .arguments cimport Binder

cdef bint _has_only_ints(value)

@cython.final
cdef class EntryPoint:
    cdef readonly Binder binder
    cdef readonly dict grids
    cdef readonly object address, handle, hardware, name, native, required_group, resident
    cdef readonly bint prints, shares_state
    cdef public bint _warns_of_tiny_groups
