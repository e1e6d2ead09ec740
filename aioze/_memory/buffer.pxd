cimport cython

from .allocation cimport Allocation, Lease
from .region cimport Region, BufferBase

@cython.locals(allocation=Allocation, region=Region, buffer=BufferBase)
cpdef whole_buffer(Lease lease, shape, strides, dtype)
