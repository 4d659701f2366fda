/* Comes before Cython's output. With the module's initialisation static, and so unused, the compiler drops all the code
 * that the library's own functions do not reach. The linker then refuses any call of Python that is left. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#undef PyMODINIT_FUNC
#define PyMODINIT_FUNC static PyObject *
