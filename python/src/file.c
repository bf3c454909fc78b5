/* Files as regions. */
#include "agent.h"
#include "arguments.h"

#include <farcopy/file.h>

#define SHARED_NAMES "offset", "length", "id", "read_only"
enum { TARGET, OFFSET, LENGTH, ID, READ_ONLY, CREATE, DIRECT, SYNC, NOATIME, MODE, ALL };

/* Registers `path` if there is one, and otherwise `descriptor`. */
static PyObject *register_file(handle *agent, PyObject *const *given, int descriptor,
                               const char *path)
{
    far_file_options options = FAR_INIT(options);
    uint64_t mode = 0;
    options.flags = given[ID] ? FAR_FILE_USE_ID : 0;
    if (!number_in(given[OFFSET], "offset", &options.offset) ||
        !number_in(given[LENGTH], "length", &options.length) ||
        !number_in(given[ID], "id", &options.id) || !number_in(given[MODE], "mode", &mode) ||
        !flag_in(given[READ_ONLY], true, FAR_FILE_READ_ONLY, &options.flags) ||
        !flag_in(given[CREATE], true, FAR_FILE_CREATE, &options.flags) ||
        !flag_in(given[DIRECT], true, FAR_FILE_DIRECT, &options.flags) ||
        !flag_in(given[SYNC], true, FAR_FILE_SYNC, &options.flags) ||
        !flag_in(given[NOATIME], true, FAR_FILE_NOATIME, &options.flags))
        return NULL;
    if (given[LENGTH] && options.length == 0) /* which the library would read as no bound */
        return raise_text(FAR_ERR_INVALID, "length is 0: pass None for no bound");
    if (given[MODE] && (mode == 0 || mode > UINT32_MAX))
        return raise_text(FAR_ERR_INVALID, "mode must be from 0o1 to 0o777");
    options.mode = (uint32_t)mode;

    owned_handle *region = owned_new(&region_class, agent);
    library_call call;
    if (region && CALL_BEGIN(&call, true, agent)) {
        far_region *native = NULL;
        far_status status =
            path ? far_file_open(native_of(agent), path, &options, &native)
                 : far_file_register(native_of(agent), descriptor, &options, &native);
        if (region_finish(region, &call, status, native))
            return (PyObject *)region;
    }
    Py_XDECREF((PyObject *)region);
    return NULL;
}

PyObject *agent_register_file(PyObject *self, PARAMETERS)
{
    static signature wanted = {"register_file", 1, 1, .names = {"file", SHARED_NAMES}};
    PyObject *given[ALL] = {0};
    if (!parse(&wanted, ARGUMENTS, given))
        return NULL;
    int descriptor = PyObject_AsFileDescriptor(given[TARGET]);
    return descriptor < 0 ? NULL : register_file((handle *)self, given, descriptor, NULL);
}

PyObject *agent_open_file(PyObject *self, PARAMETERS)
{
    static signature wanted = {
        "open_file", 1, 1,
        .names = {"path", SHARED_NAMES, "create", "direct", "sync", "noatime", "mode"}};
    PyObject *given[ALL] = {0};
    PyObject *path;
    if (!parse(&wanted, ARGUMENTS, given) || !PyUnicode_FSConverter(given[TARGET], &path))
        return NULL;
    PyObject *region = register_file((handle *)self, given, -1, PyBytes_AsString(path));
    Py_DECREF(path);
    return region;
}

/* Returns a list of bytes. */
static PyObject *encode_paths(PyObject *paths)
{
    if (PyUnicode_Check(paths) || PyBytes_Check(paths))
        return PyErr_Format(PyExc_TypeError, "query_files() takes a sequence of paths, not one");
    PyObject *given = PySequence_Tuple(paths);
    PyObject *encoded = given ? PyList_New(0) : NULL;
    for (Py_ssize_t i = 0; encoded && i < PyTuple_Size(given); i++) {
        PyObject *path;
        append_or_drop(&encoded,
                       PyUnicode_FSConverter(PyTuple_GetItem(given, i), &path) ? path : NULL);
    }
    Py_XDECREF(given);
    return encoded;
}

static PyObject *query(PyObject *encoded, size_t count, const char **paths, far_file_info *infos)
{
    for (size_t i = 0; i < count; i++)
        paths[i] = PyBytes_AsString(PyList_GetItem(encoded, (Py_ssize_t)i));
    infos->size = sizeof *infos;
    PyThreadState *thread = PyEval_SaveThread();
    far_status status = far_file_query(paths, count, infos);
    PyEval_RestoreThread(thread);
    PyObject *list = status == FAR_OK ? PyList_New(0) : raise_status(status);
    for (size_t i = 0; list && i < count; i++)
        append_or_drop(&list,
                       record_out(FILE_INFO, "(OIKd)", status_out(infos[i].status), infos[i].mode,
                                  infos[i].length, (double)infos[i].modified / 1e9));
    return list;
}

PyObject *files_query(PyObject *Py_UNUSED(module), PyObject *paths)
{
    PyObject *encoded = encode_paths(paths);
    if (!encoded)
        return NULL;
    size_t count = (size_t)PyList_Size(encoded);
    const char **texts = PyMem_Calloc(count + 1, sizeof *texts);
    far_file_info *infos = PyMem_Calloc(count + 1, sizeof *infos);
    PyObject *list = texts && infos ? query(encoded, count, texts, infos) : PyErr_NoMemory();
    PyMem_Free(infos);
    PyMem_Free((void *)texts);
    Py_DECREF(encoded);
    return list;
}
