/* The transfers that carry out a plan, for a window of pieces at a time. */
#ifndef FAR_WEIGHTS_PULL_H
#define FAR_WEIGHTS_PULL_H

#include "weights/member.h"
#include "weights/plan.h"

#define FAR_PULL_WINDOW 16

typedef struct far_pull_transfer {
    far_transfer *transfer;
    uint32_t source;
} far_pull_transfer;

/* A piece that is under way. */
typedef struct far_pull_slot {
    far_pull_transfer *transfers;
    size_t count;
    size_t capacity;
    size_t done; /* all transfers before this one are */
    void *staging;
    far_region *staging_region;
    uint64_t staging_key;
} far_pull_slot;

typedef struct far_pull {
    far_member *member;
    const far_slicing *slicing;

    /* These change only while the pull is stopped. */
    const far_plan *plan;
    far_source *sources;
    uint64_t timeout; /* of each transfer, or 0 for the agent's */

    size_t landed; /* pieces; the user counts each once it has accepted it */
    size_t started;
    far_pull_slot slots[FAR_PULL_WINDOW];

    bool changed;           /* a transfer was posted */
    uint32_t failed_source; /* after an error */
} far_pull;

/* Starts the pieces that the window has room for, among the first `available`. */
far_status far_pull_start(far_pull *pull, size_t available);

/* What a piece took. */
typedef struct far_pull_receipt {
    uint64_t bytes;
    bool over_network;
} far_pull_receipt;

/* Completes the piece numbered `landed`. Gives FAR_PENDING until its transfers are done. */
far_status far_pull_complete(far_pull *pull, far_pull_receipt *receipt);

/* Ends all transfers, and frees their memory. The next start goes on from `landed`. */
void far_pull_stop(far_pull *pull);

#endif
