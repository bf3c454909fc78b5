/* Agent-owned handles: regions and peers. As in C they belong to their agent, so they outlive their
 * Python objects.
 *
 * The agent holds a record of each, and the object holds the agent. With no cycle between them, an
 * agent stops at the moment that the program drops the last of its handles. */
#ifndef FAR_PYTHON_OWNED_H
#define FAR_PYTHON_OWNED_H

#include "array.h"
#include "handle.h"

#include <farcopy/backend/dlist.h>

/* A record is freed once it is off its agent's list and has no Python object. */
typedef struct owned {
    far_dlist link;
    gate gate;
    handle *object; /* not a reference; may be null */
    bool retired;

    /* Only a region uses these fields. */
    array memory;
    PyObject *owner;
    far_region_info info;

    /* Only a peer uses these fields. */
    PyObject *name;
    uint64_t incarnation;
} owned;

typedef struct owned_handle {
    handle base;
    owned *owned;
} owned_handle;

extern handle_class region_class;
extern handle_class peer_class;

/* Makes an object with a new record, which is closed and on no list. */
owned_handle *owned_new(const handle_class *class, handle *agent);

/* Replaces the object's new record with `record`, which must have no object. */
void owned_adopt(owned_handle *self, owned *record);

/* Takes a closed record off its list, and releases the memory that the record keeps alive. */
void owned_retire(owned *record);

/* These are callbacks for a handle_class. */
void owned_drop_references(handle *self);
void owned_deallocating(handle *self);

#endif
