from .command cimport Command

cdef class Completion:
    cdef readonly Command _command

    cdef _outcome(self)

cdef class Outcome(Completion):
    cdef _outcome(self)
