cimport cython

from .region cimport Region

cpdef as_array(value, role)
@cython.locals(region=Region)
cpdef Region region_of(array, index)
