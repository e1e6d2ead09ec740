cimport cython

from .region cimport Region

cdef object _cast, _from_buffer, _ADDRESS, _BYTES

cpdef address_of(array)
cpdef as_array(value, role)
@cython.locals(region=Region)
cpdef Region region_of(array, index)
