/* A dict's keys and values, borrowed. PyDict_Next costs a tenth of a whole score, so on the CPython
 * versions that the tests have run on, the usual kind of dict is read through CPython's own header. */
#ifndef PYFMRT_DICTS_H
#define PYFMRT_DICTS_H

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED) && !defined(PYPY_VERSION)
#if __has_include("internal/pycore_dict.h")
#define PYFMRT_READS_DICTS
#undef _PyGC_FINALIZED /* the internal headers define it anew */
#define Py_BUILD_CORE
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* from 3.12, it uses a member that Python.h deprecates */
#include "internal/pycore_dict.h"
#pragma GCC diagnostic pop
#undef Py_BUILD_CORE
#endif
#endif

typedef struct {
    PyObject *name, *value;
} DictItem;

/* The dict's own items, or else a copy in `room`, which fits the dict's length. */
static inline const DictItem *borrow_items(PyObject *dict, DictItem *room) {
    Py_ssize_t at = 0, count = PyDict_GET_SIZE(dict);
#ifdef PYFMRT_READS_DICTS
    PyDictKeysObject *keys = ((PyDictObject *)dict)->ma_keys;
    /* The items' place is known only from the header before them. One wait for memory serves both. */
    for (Py_ssize_t ahead = 64; ahead < 96 + 20 * count; ahead += 64) __builtin_prefetch((char *)keys + ahead);
    if (((PyDictObject *)dict)->ma_values == NULL && DK_IS_UNICODE(keys) && keys->dk_nentries == count) {
        return (const DictItem *)DK_UNICODE_ENTRIES(keys); /* none was deleted, so there are no gaps */
    }
#endif
    for (Py_ssize_t i = 0; i < count; i++) PyDict_Next(dict, &at, &room[i].name, &room[i].value);
    return room;
}

#endif
