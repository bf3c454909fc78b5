/* Blocks, runs and indices. An array of the right shape and type goes to the library as it is, and
 * anything else is converted here. */
#ifndef FAR_PYTHON_TABLES_H
#define FAR_PYTHON_TABLES_H

#include "array.h"

enum { BLOCK_COLUMNS = 3, RUN_COLUMNS = 5 };

typedef struct rows {
    const void *data; /* far_block or far_run, by `columns` */
    size_t count;
    size_t columns;
    bool files;      /* whether a file's Region was among them */
    PyObject *items; /* the tuple that they came from, unless that was an array */
    enum { KEEP_NOTHING, KEEP_SOURCES, KEEP_TARGETS } keep; /* set before rows_in */
    PyObject *holds; /* null, or with `keep` a list of holds on the arrays among `items` */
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

void indices_init(indices *self);
bool indices_in(indices *self, PyObject *object, const char *what);
void indices_close(indices *self);

/* Gives two sets of indices one width. */
bool indices_match(indices *one, indices *other);

#endif
