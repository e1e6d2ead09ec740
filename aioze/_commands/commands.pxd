cdef object _CALLER
