/* An intrusive set of ranges that may overlap. It never allocates. A null root is an empty set. */
#ifndef FAR_UTIL_INTERVALS_H
#define FAR_UTIL_INTERVALS_H

#include <farcopy/backend/common.h>

typedef struct far_interval {
    /* The user sets `start` and `end`, which must not change while the interval is in a set. */
    uint64_t start;
    uint64_t end;
    uint64_t furthest; /* the greatest end in this node's subtree */
    struct far_interval *left;
    struct far_interval *right;
} far_interval;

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
 * none. A null `after` asks for the first match of all. */
far_interval *far_intervals_next(far_interval *root, far_interval_query query,
                                 const far_interval *after);

#define FAR_INTERVALS_EACH(node, root, query)                                                      \
    for (far_interval * (node) = NULL; ((node) = far_intervals_next((root), (query), (node)));)

#endif
