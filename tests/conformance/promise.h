/* What the suite's cases share. */
#ifndef FAR_CONFORMANCE_PROMISE_H
#define FAR_CONFORMANCE_PROMISE_H

#include "conformance/conformance.h"

enum needs {
    ANY_SETUP = 0,
    EACH_WAY = 1 << 0, /* runs once for reads and once for writes */
    TWO_AGENTS = 1 << 1,
    TWO_PROCESSES = 1 << 2,
};

typedef struct promise {
    const char *name;
    void (*run)(void);
    unsigned needs;
} promise;

#define PROMISE(function, needs)                                                                   \
    {                                                                                              \
#function, (function), (needs)                                                             \
    }

/* Each ends with a null name. */
extern const promise data_promises[], ending_promises[], door_promises[], waiting_promises[],
    key_promises[], notification_promises[], guest_promises[];

const setup *this_setup(void);

/* FAR_READ in a case that does not run each way. */
far_operation this_operation(void);

typedef struct pair {
    node *initiator;
    node *owner; /* the initiator too, under SAME_AGENT */
    far_peer *peer;
    buffer *local;
    buffer *remote;
} pair;

typedef struct pair_shape {
    uint64_t bytes;      /* in each buffer; by default 1 MiB */
    const char *options; /* added to the setup's */
    bool reversed;       /* the owner is in this process, and the initiator in the other */
    bool unregistered;   /* the case registers the buffers, and calls pair_meet */
} pair_shape;

/* Enough to take a good many chunks, and a while. */
#define BULK ((test_emulated() ? 1 : 4) * FAR_MIB)

/* Nothing has connected yet. */
pair *pair_open(pair_shape shape);

/* An agent with the setup's options: in this process, or else where the setup puts the owner. */
node *pair_node(bool here, const char *name, const char *options);

/* Loads the owner's metadata as it is now. */
void pair_meet(pair *self);

/* Moves a few bytes each way and checks both buffers: the pair is connected, and usable. */
void pair_prove(pair *self);

/* Shuts out writes whose outcome is unknown, with a later transfer that leaves nothing changed. */
void pair_settle(buffer *local, far_peer *peer, buffer *remote);

/* Scattered blocks of `least` to `most` bytes, in the case's direction. */
plan *pair_plan(pair *self, size_t count, uint64_t least, uint64_t most);

/* Fills both buffers with blocks of mixed sizes. */
plan *pair_bulk_plan(pair *self);

/* plan_verify, and checks the path that it took. */
void pair_verify(const plan *moves);

/* How long a plan takes when nothing disturbs it. Leaves its destination freshly filled. */
uint64_t pair_time(const plan *moves);

/* Lets a job run for a random part of `duration`, with or without its caller's help. */
void pair_dawdle(job *moving, uint64_t duration);

/* Waits for the end, and checks that it is FAR_OK or that its cause is `cause` or `other`. */
outcome pair_await(job *moving, far_status cause, far_status other);

#endif
