cimport cython

from .allocation cimport Lease
from .allocator cimport Allocator
from .buffer cimport whole_buffer

cdef tuple _KINDS
cdef dict _SCALAR_TYPES
cdef object _LARGEST

cpdef tuple measure(shape, dtype, kind)
@cython.locals(lease=Lease)
cpdef cached_buffer(Allocator allocator, extents, element, nbytes, kind)
