/* The registration cache. */
#include "agent.h"

#include <farcopy/cache.h>

PyObject *cache_describe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    for (int kind = FAR_CACHE_ALL; list; kind++) {
        far_cache_info info = FAR_INIT(info);
        PyThreadState *thread = PyEval_SaveThread();
        far_status status = far_cache_describe((far_cache_kind)kind, &info);
        PyEval_RestoreThread(thread);
        if (status == FAR_ERR_NOT_FOUND)
            break;
        append_or_drop(&list, status != FAR_OK
                                  ? raise_status(status)
                                  : record_out(CACHE_INFO, "(sKKKKKKKK)", info.name, info.hits,
                                               info.misses, info.evictions, info.invalidations,
                                               info.entries, info.bytes, info.kept_entries,
                                               info.kept_bytes));
    }
    return list;
}

PyObject *cache_flush(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyThreadState *thread = PyEval_SaveThread();
    far_status status = far_cache_flush();
    PyEval_RestoreThread(thread);
    return status == FAR_OK ? Py_NewRef(Py_None) : raise_status(status);
}
