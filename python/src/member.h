/* Regions and peers. They belong to their agent, as in C, and so outlive their Python objects.
 *
 * The agent holds a record of each, and the object holds the agent. With no cycle between them, an
 * agent stops at the moment that the program drops the last of its handles. */
#ifndef FAR_PYTHON_MEMBER_H
#define FAR_PYTHON_MEMBER_H

#include "array.h"
#include "handle.h"

#include "base/chain.h"

/* Freed once it is off its agent's chain and has no object. */
typedef struct member {
    far_chain link;
    gate gate;
    handle *object; /* not a reference; may be null */
    bool retired;

    /* A region's. */
    array memory;
    PyObject *owner;
    far_region_info info;

    /* A peer's. */
    PyObject *name;
    uint64_t incarnation;
} member;

typedef struct member_handle {
    handle base;
    member *member;
} member_handle;

extern handle_class region_class;
extern handle_class peer_class;

/* Makes an object with a new record, which is closed and on no chain. */
member_handle *member_new(const handle_class *class, handle *agent);

/* Gives the object another record, which has no object, in place of its new one. */
void member_adopt(member_handle *self, member *record);

/* Takes a closed record off its chain, and lets go of its memory. */
void member_retire(member *record);

/* For the classes' tables. */
void member_let_go(handle *self);
void member_forget(handle *self);

#endif
