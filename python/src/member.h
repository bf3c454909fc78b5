/* Agent-owned handles: regions and peers. As in C they belong to their agent, so they outlive their
 * Python objects.
 *
 * The agent holds a record of each, and the object holds the agent. With no cycle between them, an
 * agent stops at the moment that the program drops the last of its handles. */
#ifndef FAR_PYTHON_MEMBER_H
#define FAR_PYTHON_MEMBER_H

#include "array.h"
#include "handle.h"

#include "base/chain.h"

/* A record is freed once it is off its agent's list and has no Python object. */
typedef struct member {
    far_chain link;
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
} member;

typedef struct member_handle {
    handle base;
    member *member;
} member_handle;

extern handle_class region_class;
extern handle_class peer_class;

/* Makes an object with a new record, which is closed and on no list. */
member_handle *member_new(const handle_class *class, handle *agent);

/* Replaces the object's new record with `record`, which must have no object. */
void member_adopt(member_handle *self, member *record);

/* Takes a closed record off its list, and releases the memory that the record keeps alive. */
void member_retire(member *record);

/* These are callbacks for a handle_class. */
void member_let_go(handle *self);
void member_forget(handle *self);

#endif
