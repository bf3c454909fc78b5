/* An intrusive set of ranges that may overlap. It never allocates. A null root is an empty set. */
#ifndef FAR_UTIL_INTERVALS_H
#define FAR_UTIL_INTERVALS_H

#include <farcopy/backend/common.h>

typedef struct far_interval {
    /* The user sets these four fields, which must not change while the interval is in a set. */
    uint64_t start;
    uint64_t end;
    uint64_t space;      /* Intervals of different spaces never meet. */
    uint64_t generation; /* A newer interval has a higher one. */

    uint64_t furthest; /* the greatest end and generation in this node's subtree */
    uint64_t newest;
    struct far_interval *children[2];
} far_interval;

/* Makes an interval a set of its own, which is quicker than inserting it. */
static inline far_interval *far_intervals_single(far_interval *interval)
{
    interval->furthest = interval->end;
    interval->newest = interval->generation;
    interval->children[0] = interval->children[1] = NULL;
    return interval;
}

void far_intervals_insert(far_interval **root, far_interval *interval);
void far_intervals_remove(far_interval **root, far_interval *interval);

/* Matches the intervals that start at or before `latest_start`, and end at or after
 * `earliest_end`. */
typedef struct far_interval_query {
    uint64_t latest_start;
    uint64_t earliest_end;
} far_interval_query;

static inline far_interval_query far_covering(uint64_t start, uint64_t end)
{
    return (far_interval_query){start, end};
}

static inline far_interval_query far_overlapping(uint64_t start, uint64_t end)
{
    return (far_interval_query){end - 1, start + 1};
}

/* Returns the first match that follows `after` in the order of their starts, or null if there is
 * none. A null `after` asks for the first match of all. The set must have only one space. */
far_interval *far_intervals_next(far_interval *root, far_interval_query query,
                                 const far_interval *after);

#define FAR_INTERVALS_EACH(node, root, query)                                                      \
    for (far_interval * (node) = NULL; ((node) = far_intervals_next((root), (query), (node)));)

/* A search for the newest match. It may go on through several sets. */
typedef struct far_interval_search {
    far_interval_query query;
    uint64_t space;
    uint64_t generation; /* Only newer intervals match. It rises to that of `found`. */
    bool (*accepts)(const struct far_interval_search *search,
                    const far_interval *interval); /* optional */
    far_interval *found;
} far_interval_search;

void far_intervals_search(far_interval *root, far_interval_search *search);

#endif
