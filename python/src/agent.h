/* The agent, and those of its methods that lie beside the objects that they make. */
#ifndef FAR_PYTHON_AGENT_H
#define FAR_PYTHON_AGENT_H

#include "member.h"

typedef struct agent_handle {
    handle base;
    far_chain link; /* among all agents, for the interpreter's exit */
    far_chain regions;
    far_chain peers;
    PyObject *name;
    /* Where the transfers that name no queue end, so that an event loop can await them. It lasts
     * as long as this object. An event's tag is the address of its transfer's object. */
    far_queue *ends;
} agent_handle;

extern handle_class agent_class;
extern handle_class list_class;
extern handle_class listener_class;

PyObject *agents_close(PyObject *module, PyObject *unused);
PyObject *options_describe(PyObject *module, PyObject *unused);

/* region.c */
PyObject *agent_register(PyObject *self, PARAMETERS);
PyObject *agent_register_blocks(PyObject *self, PARAMETERS);
PyObject *region_info_out(const far_region_info *info);

/* Ends the call that registered `native` for a new object, and hands the region to the agent. */
bool region_finish(member_handle *region, library_call *registering, far_status status,
                   far_region *native);

/* file.c */
PyObject *agent_register_file(PyObject *self, PARAMETERS);
PyObject *agent_open_file(PyObject *self, PARAMETERS);
PyObject *files_query(PyObject *module, PyObject *paths);

/* peer.c */
PyObject *agent_metadata(PyObject *self, PARAMETERS);
PyObject *agent_add_peer(PyObject *self, PARAMETERS);
PyObject *agent_find_peer(PyObject *self, PARAMETERS);

/* Gives the object for the peer that `find` names, which runs no Python code unless it fails. */
typedef bool peer_finder(far_agent *agent, void *context, far_peer **peer);
PyObject *peer_look_up(agent_handle *agent, peer_finder *find, void *context);

/* list.c */
PyObject *agent_create_list(PyObject *self, PARAMETERS);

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
