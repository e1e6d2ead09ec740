cimport cython

from .allocation cimport Allocation, Lease
from .region cimport Region, View

@cython.locals(allocation=Allocation, region=Region, buffer=View)
cpdef whole_buffer(Lease lease, shape, strides, dtype)
