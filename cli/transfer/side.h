/* What the leader and the follower both have and do, and the orders that keep them in step. */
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

    /* Both sides deal from equal decks, so that indices never cross between them. */
    struct bench_deck sources;
    struct bench_deck destinations;
};

enum side_check_flags {
    CHECK_WIPE = 1 << 0,       /* zero the blocks afterwards */
    CHECK_LAST_GROUP = 1 << 1, /* and not the whole stretch */
    CHECK_SOCKET = 1 << 2,     /* the plain socket moved them */
};

static inline bool side_receives(const struct side *side)
{
    return side->leads == (side->plan.operation == FAR_READ);
}

/* Creates the pool if need be. A source gets the plan's pattern, and a new destination another. */
far_status stock_prepare(struct stock *stock, enum pool_kind kind, const struct plan *plan,
                         bool source);

bool side_fits(const struct side *side, const struct plan *plan);

/* Makes ready for a case. The agent and the pools stay if they fit it. */
far_status side_prepare(struct side *side, const struct plan *plan);

/* Destroys the agent and frees the pools. The link stays. */
void side_clear(struct side *side);

/* Closes the link too. */
void side_close(struct side *side);

/* Draws the indices of the next stretch. */
void side_deal(struct side *side);

/* Checks the last stretch in `pool`, or with null in the side's own. */
far_status side_check(struct side *side, struct pool *pool, uint64_t flags);

/* A plain job between this side's pool and the other's. */
far_status side_plain_job(struct side *side, uint64_t method, uint64_t threads,
                          struct plain_job *job);

/* ---- Orders -------------------------------------------------------------------------------- */

enum verb {
    ORDER_PREPARE, /* -> its pool's address; its metadata */
    ORDER_PROBE,   /* (the address of the leader's pool) -> whether it can read there */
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

/* An error crosses with its message, and answer_receive gives it. `answer` may be null there. */
far_status answer_send(const struct side *follower, far_status status, const struct answer *answer);
far_status answer_receive(const struct side *leader, struct answer *answer);

/* Obeys orders until the last, and closes the side and `listener`. That is where plain sockets are
 * accepted; with -1 it is a port on loopback, opened when one is asked for. */
far_status follow(struct side *side, int listener);

#endif
