/* The baselines for host memory: what a program would do without a library. The set-up favours
 * them: their threads are running before the clock starts, both sides know the indices in advance,
 * and nothing is validated during the copy. */
#ifndef BENCH_TRANSFER_PLAIN_H
#define BENCH_TRANSFER_PLAIN_H

#include "harness/bench.h"
#include "transfer/plan.h"

#define PLAIN_MAX_CHANNELS 32 /* parallel rings or sockets, each with a thread at both ends */

enum plain_method {
    PLAIN_MEMCPY,      /* these two need both pools in one process */
    PLAIN_STREAM,      /* non-temporal stores, which bypass the cache */
    PLAIN_VM_READ,     /* run by the destination's process alone */
    PLAIN_RING,        /* this and the rest are run by both processes at once */
    PLAIN_RING_STREAM, /* copies out of the ring with non-temporal stores */
    PLAIN_SOCKET,
    PLAIN_SOCKET_RENO, /* on loopback, the pacing of BBR can halve a socket's speed */
    PLAIN_METHODS,
};

/* What the two processes share. */
struct plain_link {
    int control;               /* watched, so that no wait outlasts the other process */
    pid_t other;               /* the other process, or 0 if it was started separately */
    struct plain_rings *rings; /* null if the two were started separately */
    int sockets[PLAIN_MAX_CHANNELS];
    size_t socket_count;
};

struct plain_job {
    enum plain_method method;
    size_t threads; /* in this process */
    bool leads;
    bool receives;
    const struct plan *plan;
    const uint32_t *from;
    const uint32_t *to;
    char *source; /* for PLAIN_VM_READ, in the other process */
    char *destination;
    const struct plain_link *link;
};

/* Call before the fork. */
far_status plain_rings_create(struct plain_rings **rings);
void plain_rings_destroy(struct plain_rings *rings);

/* Returns whether this processor has streaming stores, and blocks of this size are aligned for
 * them. */
bool plain_can_stream(uint64_t block_size);

/* Returns whether the system lets this process read the other process's memory. */
bool plain_can_read(const struct plain_link *link, uint64_t address);

/* Does this process's part of one iteration, and adds the time and the CPU time to `round`. */
far_status plain_run(const struct plain_job *job, struct bench_round *round);

#endif
