cpdef bytes pack_plain(object value)
cdef bytes pack_example(int kind, object row, double label, double weight)
