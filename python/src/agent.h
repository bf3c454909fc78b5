/* The agent, and those of its methods that lie beside the objects that they make. */
#ifndef FAR_PYTHON_AGENT_H
#define FAR_PYTHON_AGENT_H

#include "owned.h"

typedef struct agent_handle {
    handle base;
    far_dlist regions;
    far_dlist peers;
    far_dlist unfinished; /* see unfinished.h */
    PyObject *name;
    uint64_t incarnation;
    uint64_t timeout; /* FAR_FOREVER if it is off */
    bool follows_streams;
    bool exiting; /* the interpreter's exit is waiting for the last transfers */
    gpu_use use;  /* covers all memory that the agent has ever exposed */
    /* The completion queue of transfers that name no queue, so that an event loop can await them.
     * It lasts as long as this object. An event's tag is the address of its transfer's object. */
    far_queue *completions;
} agent_handle;

extern handle_class agent_class;
extern handle_class listener_class;

PyObject *agents_close(PyObject *module, PyObject *wait);
PyObject *options_describe(PyObject *module, PyObject *unused);

/* `texts` is the list of pairs of bytes that _options.py makes. `options` points into it. */
bool agent_options_in(PyObject *texts, far_agent_options *options);

/* Returns the incarnation of `peer`, or of the agent if `peer` is null. */
static inline uint64_t incarnation_of(const handle *agent, const handle *peer)
{
    return peer ? ((const owned_handle *)peer)->owned->incarnation
                : ((const agent_handle *)agent)->incarnation;
}

/* region.c */
PyObject *agent_register(PyObject *self, PARAMETERS);
PyObject *agent_register_blocks(PyObject *self, PARAMETERS);
PyObject *agent_deregister(PyObject *self, PARAMETERS);
PyObject *region_info_out(const far_region_info *info, uint64_t incarnation);

/* Ends the call that registered `native` for a new object, and hands the region to the agent. */
bool region_finish(owned_handle *region, library_call *registering, far_status status,
                   far_region *native);

/* file.c */
PyObject *agent_register_file(PyObject *self, PARAMETERS);
PyObject *agent_open_file(PyObject *self, PARAMETERS);
PyObject *files_query(PyObject *module, PyObject *paths);

/* object.c */
PyObject *agent_register_object(PyObject *self, PARAMETERS);
PyObject *agent_query_objects(PyObject *self, PARAMETERS);
PyObject *bucket_create(PyObject *module, PARAMETERS);

/* peer.c */
PyObject *agent_metadata(PyObject *self, PARAMETERS);
PyObject *agent_add_peer(PyObject *self, PARAMETERS);
PyObject *agent_find_peer(PyObject *self, PARAMETERS);

/* Returns the object for the peer that `find` finds. `find` runs no Python code unless it fails. */
typedef bool peer_finder(far_agent *agent, void *context, far_peer **peer);
PyObject *peer_look_up(agent_handle *agent, peer_finder *find, void *context);

/* cache.c */
PyObject *cache_describe(PyObject *module, PyObject *unused);
PyObject *cache_flush(PyObject *module, PyObject *unused);

/* log.c */
PyObject *log_redirect(PyObject *module, PyObject *descriptor);

/* network.c */
PyObject *agent_rails(PyObject *self, PARAMETERS);
PyObject *agent_metrics(PyObject *self, PyObject *unused);
PyObject *agent_listen(PyObject *self, PARAMETERS);
PyObject *metadata_exchange(PyObject *module, PARAMETERS);

#endif
