/* The state and operations that the leader and the follower share, and the commands that keep the
 * two in step. */
#ifndef CLI_TRANSFER_SIDE_H
#define CLI_TRANSFER_SIDE_H

#include "transfer/plain.h"

/* A pool that serves as a source and as a destination by turns. */
struct stock {
    struct pool pool;
    uint64_t key; /* of the pattern that was last written over it */
};

struct side {
    bool leads;
    far_agent_options options;
    struct plain_link link;
    uint64_t other_address; /* of the other side's pool */

    struct plan plan;
    far_agent *agent;
    struct stock own;
    struct stock stand_in; /* host memory for the plain socket, where `own` is on a GPU */

    /* Both sides draw from shuffles with the same seeds, so that indices are never sent. */
    struct bench_deck sources;
    struct bench_deck destinations;
};

enum side_check_flags {
    CHECK_WIPE = 1 << 0,       /* zero the blocks afterwards */
    CHECK_LAST_GROUP = 1 << 1, /* check the last batch, not the whole iteration */
    CHECK_SOCKET = 1 << 2,     /* the plain socket moved the blocks */
};

static inline bool side_receives(const struct side *side)
{
    return side->leads == (side->plan.operation == FAR_READ);
}

/* Creates the pool if needed. A source is filled with the plan's pattern, and a new destination in
 * host memory with a different one. */
far_status stock_prepare(struct stock *stock, enum pool_kind kind, const struct plan *plan,
                         bool source);

bool side_fits(const struct side *side, const struct plan *plan);

/* Prepares for a case. The agent and the pools are kept if they fit the case. */
far_status side_prepare(struct side *side, const struct plan *plan);

/* Destroys the agent and frees the pools. The link stays. */
void side_clear(struct side *side);

/* Does what side_clear does, and closes the link too. */
void side_close(struct side *side);

/* Draws the indices of the next iteration. */
void side_deal(struct side *side);

/* Checks the last iteration's blocks in `pool`, or in the side's own pool if `pool` is null. */
far_status side_check(struct side *side, struct pool *pool, uint64_t flags);

/* Describes a baseline's job between this side's pool and the other side's. */
far_status side_plain_job(struct side *side, uint64_t method, uint64_t threads,
                          struct plain_job *job);

/* ---- Commands, each with its (arguments) -> reply ------------------------------------------- */

enum verb {
    ORDER_PREPARE, /* -> the address of the follower's pool; its metadata */
    ORDER_PROBE,   /* (the address of the leader's pool) -> whether it is readable */
    ORDER_DEAL,
    ORDER_CHECK,    /* (side_check_flags) */
    ORDER_CPU_TIME, /* -> nanoseconds */
    ORDER_LISTEN,   /* -> the port for plain sockets */
    ORDER_ACCEPT,   /* (a number that the next plain socket begins with) */
    ORDER_PLAIN,    /* (method, threads) -> time, CPU time */
    ORDER_QUIT,
};

struct order {
    uint64_t verb;
    uint64_t arguments[2];
    struct plan plan; /* for ORDER_PREPARE */
};

struct answer {
    uint64_t values[2];
    void *blob; /* null, or from malloc */
    size_t blob_length;
};

far_status order_send(const struct side *leader, const struct order *order);
far_status order_receive(const struct side *follower, struct order *order);

/* An error is sent with its message, and control_receive_reply returns it. That function accepts a
 * null `reply`. */
far_status answer_send(const struct side *follower, far_status status, const struct answer *answer);
far_status answer_receive(const struct side *leader, struct answer *answer);

/* Runs the leader's commands until the last one, and then closes the side and `listener`. The
 * baseline's sockets are accepted on `listener`; if it is -1, a loopback port is opened on
 * demand. */
far_status follow(struct side *side, int listener);

#endif
