/* The baselines for host memory: what a program would do by itself. They are given every advantage
 * that is not a technique. Their threads are running before the clock is, both sides know the
 * indices beforehand, and nothing is checked on the way. */
#ifndef CLI_TRANSFER_PLAIN_H
#define CLI_TRANSFER_PLAIN_H

#include "bench.h"
#include "transfer/plan.h"

#define PLAIN_MAX_LANES 32 /* rings or sockets side by side, each with a thread at both ends */

enum plain_method {
    PLAIN_MEMCPY,      /* these two need both pools in one process */
    PLAIN_STREAM,      /* stores that pass the cache by */
    PLAIN_VM_READ,     /* run by the destination's process alone */
    PLAIN_RING,        /* the rest by both processes at once */
    PLAIN_RING_STREAM, /* leaves the ring by streaming stores */
    PLAIN_SOCKET,
    PLAIN_SOCKET_RENO, /* on loopback, the pacing of BBR can halve a socket's speed */
    PLAIN_METHODS,
};

/* What the two processes share. */
struct plain_link {
    int control;               /* watched, so that no wait outlasts the other process */
    pid_t other;               /* 0 if the two were started apart */
    struct plain_rings *rings; /* null then */
    int sockets[PLAIN_MAX_LANES];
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

/* Whether this processor has streaming stores, and blocks of this size are aligned for them. */
bool plain_can_stream(uint64_t block_size);

/* Whether the system lets this process read the other's memory. */
bool plain_can_read(const struct plain_link *link, uint64_t address);

/* Does this process's part in one stretch, and adds the time and the CPU time to `round`. */
far_status plain_run(const struct plain_job *job, struct bench_round *round);

#endif
