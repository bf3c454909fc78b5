/* The method that moves an iteration's blocks with farcopy, and times each call. */
#ifndef BENCH_TRANSFER_POSTER_H
#define BENCH_TRANSFER_POSTER_H

#include "transfer/leader.h"

enum phase { PHASE_MAKE, PHASE_POST, PHASE_RELEASE, PHASE_TOTAL, PHASES };

struct path_use {
    char path[32];
    char reason[FAR_MESSAGE_BYTES];
    bool fallback;
    uint64_t transfers; /* timed transfers that were large enough to be asked for their path */
};

struct poster {
    struct mover mover;
    struct path_use uses[4];             /* the most used path comes first */
    struct bench_samples phases[PHASES]; /* in microseconds */
    struct bench_samples callers;        /* make and post together */

    far_block *local_blocks; /* of an iteration, for REQUEST_CREATE */
    far_block *remote_blocks;
    struct running_transfer *running;
};

/* Creates a poster for the case that the leader has prepared. It runs one transfer, so the path is
 * known afterwards. */
far_status poster_create(struct leader *leader, struct poster **created);
void poster_destroy(struct poster *poster);

/* Runs one round, as a bench_method whose context is the poster. */
far_status poster_run(void *context, struct bench_round *round);

/* Adds the case's shape, the path, the times of the calls and the rails to a row. */
far_status poster_describe(struct poster *poster, struct bench_row *row);

#endif
