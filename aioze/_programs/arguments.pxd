cimport cython

from .._memory.region cimport Region, BufferBase

@cython.final
cdef class Bound:
    cdef readonly object layout, values
    cdef readonly tuple reads, writes
    cdef public tuple pipes
    cdef readonly bint migrates, wide

@cython.final
cdef class _Check:
    cdef object fast_type
    cdef tuple dtypes
    cdef size_t alignment
    cdef bint is_pointer, is_const, compares_layout

    @cython.locals(address=size_t)
    cdef bint passes(self, Region region)

cdef class Binder:
    cdef readonly object _kernel, _allocator, _local_room
    cdef readonly tuple _parameters, _global_reads, _global_writes
    cdef readonly bint _prints
    cdef readonly dict _image_keys
    cdef tuple _checks
    cdef object _layout, _pack, _narrow_limit
    cdef bint _has_local, _has_narrow_limit

    @cython.locals(check=_Check, index=Py_ssize_t)
    cpdef Bound bind(self, tuple args)
    cpdef reach(self, Bound bound, tuple buffers)
    cdef _pass_image(self, Py_ssize_t index, value, Bound bound)
    cdef _point_at(self, Py_ssize_t index, BufferBase buffer, _Check check, Bound bound)
