/* Whether time and memory grow in step with the work. Each *workload* runs at its usual size and at
 * ten times that, and marks its *steps*. Time is only reported; memory is checked too. */
#ifndef FAR_TESTS_SCALE_H
#define FAR_TESTS_SCALE_H

#include "harness/buffer.h"

enum { GROWTH = 10 };

typedef struct workload {
    const char *name;
    void (*run)(const struct workload *self, size_t count);
    size_t usual;
    const char *options; /* of its agents */
    int variant;
} workload;

/* The larger of the running workload's two sizes. */
size_t scale_most(void);

/* A step lasts from the previous call of either function. */
void step_begin(void);
void step_end(const char *name, size_t units);

/* Registered memory, in as many regions as a KV cache has. */
enum { POOL_REGIONS = 160 };

typedef struct pool {
    node *owner;
    store place;
} pool;

pool *pool_create(node *owner, uint64_t least_bytes);

/* An agent in this process, connected to one in another. */
typedef struct pair {
    pool *local;
    pool *remote;
    far_agent *agent;
    far_peer *peer;
} pair;

pair pair_open(const char *options, uint64_t pool_bytes);

/* Waits for a transfer that must succeed. */
void see_through(far_transfer *transfer);

enum lengths { EQUAL, MIXED };
void scale_lists(const workload *self, size_t count);
void scale_transfers(const workload *self, size_t count);

enum layout { ASCENDING, DESCENDING, SHUFFLED, VIEWS, REPEATED, SHRINKING, GROWING, SLIDING };
void scale_regions(const workload *self, size_t count);

enum names { DISTINCT, SHARED };
void scale_table(const workload *self, size_t count);
void scale_connections(const workload *self, size_t count);

void scale_flight(const workload *self, size_t count); /* the variant is a far_operation */

void scale_windows(const workload *self, size_t count);
void scale_attachments(const workload *self, size_t count);

#endif
