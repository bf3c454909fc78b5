/* What an agent has done between two readings of its metrics, as the rows that `top` shows. */
#ifndef CLI_ACTIVITY_H
#define CLI_ACTIVITY_H

#include "samples.h"

enum row_kind { ROW_AGENT, ROW_PATH, ROW_ERROR, ROW_PEER, ROW_RAIL };

enum column {
    COLUMN_READ, /* these four are rates, for a second */
    COLUMN_WRITTEN,
    COLUMN_SERVED,
    COLUMN_TRANSFERS,
    COLUMN_MEDIAN, /* these two are upper bounds, in seconds */
    COLUMN_P99,
    COLUMN_BYTES, /* these three count from the agent's start */
    COLUMN_FALLBACKS,
    COLUMN_ERRORS,
    COLUMNS,
};

#define MOST_BUCKETS 32

struct row {
    enum row_kind kind;
    char name[FAR_MAX_NAME + 1];
    char peer[17];          /* the incarnation of a peer, or of a rail's */
    char path[16];          /* of a peer or a rail */
    double values[COLUMNS]; /* NAN where a column does not apply */

    /* These are for a rail. */
    bool up;
    double bytes_per_second;

    /* The growth of a cumulative histogram. */
    struct bucket {
        double bound;
        double count;
    } buckets[MOST_BUCKETS];
};

/* The agent's row comes first. Start with a zeroed struct, and free `rows`. */
struct activity {
    struct row *rows;
    size_t count;
    size_t capacity;
};

/* `samples` have been compared with a reading that is `seconds` older. */
far_status activity_of(const struct samples *samples, double seconds, struct activity *activity);

#endif
