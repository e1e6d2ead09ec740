cdef class QueueFailures:
    cdef readonly bint drains_failures
    cdef public dict pending
    cdef readonly dict unseen
    cdef readonly object halt, latest_skip
    cdef public Py_ssize_t draining
    cdef public object on_error
