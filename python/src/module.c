/* farcopy._native. Its state is static, so it serves one interpreter, and it relies on the GIL. */
#include "agent.h"
#include "allocation.h"
#include "list.h"
#include "strided.h"
#include "unfinished.h"
#include "weights.h"
#include "window.h"

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return text_out(far_version());
}

static PyMethodDef functions[] = {
    METHOD_OF(METH_NOARGS, "version", version, "()", "The library's version."),
    METHOD_OF(METH_NOARGS, "options", options_describe, "()", "Describes every keyword of Agent."),
    METHOD("allocate", memory_allocate, "(length)", "Zeroed host memory that peers can map."),
    METHOD_OF(METH_O, "block_of", memory_block_of, "(memory, /)",
              "The address and the length in bytes of a contiguous array."),
    METHOD_OF(METH_O, "runs_of", strided_runs_of, "(memory, /)",
              "The items of any array in C's order, as runs for create_list."),
    METHOD_OF(METH_O, "query_files", files_query, "(paths, /)", "Looks up each path."),
    METHOD_OF(METH_NOARGS, "describe_cache", cache_describe, "()",
              "The registration cache's counters."),
    METHOD_OF(METH_NOARGS, "flush_cache", cache_flush, "()", "Ends the registrations not in use."),
    METHOD("_exchange", metadata_exchange,
           "(host, port, blob=None, token=None, timeout=None, wait=False)",
           "Sends a blob to a listener, or fetches one."),
    METHOD("_create_bucket", bucket_create, "(name, *options)", "For _objects."),
    METHOD_OF(METH_O, "_redirect_log", log_redirect, "(descriptor, /)", "For _log."),
    METHOD_OF(METH_NOARGS, "_sweep_dropped", unfinished_reap, "()", "For _dropped."),
    METHOD_OF(METH_O, "_close_agents", agents_close, "(wait, /)", "For _dropped."),
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "farcopy._native",
    .m_size = -1,
    .m_methods = functions,
};

__attribute__((visibility("default"))) PyObject *PyInit__native(void);

PyObject *PyInit__native(void)
{
    handle_class *const classes[] = {&agent_class,    &region_class,    &peer_class,
                                     &list_class,     &transfer_class,  &queue_class,
                                     &listener_class, &group_class,     &window_class,
                                     &request_class,  &publisher_class, &subscriber_class};
    PyObject *module = PyModule_Create(&definition);
    if (module && values_init() && transfers_init() && memory_init(module) &&
        handles_init(module, classes, FAR_COUNT(classes)) &&
        PyModule_AddIntConstant(module, "MAX_NAME", FAR_MAX_NAME) == 0 &&
        PyModule_AddIntConstant(module, "MAX_REGIONS", FAR_MAX_REGIONS) == 0 &&
        PyModule_AddIntConstant(module, "MAX_RANKS", FAR_MAX_RANKS) == 0 &&
        PyModule_AddIntConstant(module, "MAX_BLOCKS", FAR_MAX_BLOCKS) == 0 &&
        PyModule_AddIntConstant(module, "MAX_NOTIFICATION", FAR_MAX_NOTIFICATION) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
