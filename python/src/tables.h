/* Blocks, runs and indices. An array of the right shape and type goes to the library as it is, and
 * anything else is converted here. */
#ifndef FAR_PYTHON_TABLES_H
#define FAR_PYTHON_TABLES_H

#include "strided.h"

enum { BLOCK_COLUMNS = 3, RUN_COLUMNS = 5 };

typedef struct rows {
    const void *data; /* far_block or far_run, by `columns` */
    size_t count;
    size_t columns;
    far_kind kind; /* that of storage, or FAR_KIND_KEYED, if a region among them calls for it */
    far_kind keyed_kind; /* of the last RegionInfo of memory */
    gpu_use use;         /* of the arrays and the regions among them */
    layout *layouts;     /* null, or one for each row if an array was among them */
    PyObject *items;     /* the tuple that they came from, unless that was an array */
    PyObject *holds;     /* null, or with `keep` a list of holds on the arrays among `items` */
    uint64_t held_bytes;
    PyObject *views; /* as in strided.h; the row of such an array is the range that it spans */

    /* Set before rows_in. Without an agent, a RegionInfo stands for its addresses alone. */
    enum { KEEP_NOTHING, KEEP_SOURCES, KEEP_TARGETS } keep;
    handle *agent;
    handle *peer; /* whose regions they are in; null for the agent's */

    PyObject *file_keys; /* null, or the set of the keys of the agent's files */
    layout only_layout;
    array source;
    uint64_t *copy;
    uint64_t few[4 * BLOCK_COLUMNS]; /* spares short sequences an allocation */
} rows;

typedef struct indices {
    const void *data; /* null stands for 0, 1, 2 and so on */
    size_t count;
    bool wide; /* 64 bits, and not 32 */
    array source;
    void *copy;
} indices;

/* Each is initialized first, and closed whether or not it was read. */
void rows_init(rows *self);
bool rows_in(rows *self, PyObject *object, const char *what, bool may_be_runs);
void rows_close(rows *self);

/* The kind that the library is to be told, where the caller has asked for `*kind`. */
bool rows_kind(const rows *self, far_kind *kind);

void indices_init(indices *self);
bool indices_in(indices *self, PyObject *object, const char *what);
void indices_close(indices *self);

/* The index at `position`, which may be out of bounds. */
uint64_t indices_at(const indices *self, size_t position);

/* Gives two sets of indices one width. */
bool indices_match(indices *one, indices *other);

#endif
