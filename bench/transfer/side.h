/* The state and operations that the leader and the follower share, and the commands that keep the
 * two in step. */
#ifndef BENCH_TRANSFER_SIDE_H
#define BENCH_TRANSFER_SIDE_H

#include "transfer/plain.h"

/* A pool that serves as a source and as a destination by turns. */
struct keyed_pool {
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
    struct keyed_pool own;
    struct keyed_pool socket_pool; /* host memory for the plain socket, where `own` is on a GPU */

    /* Both sides draw from shuffles with the same seeds, so that indices are never sent. */
    struct bench_shuffle sources;
    struct bench_shuffle destinations;
};

enum side_check_flags {
    CHECK_WIPE = 1 << 0,       /* zero the blocks afterwards */
    CHECK_LAST_BATCH = 1 << 1, /* check the last batch, not the whole iteration */
    CHECK_SOCKET = 1 << 2,     /* the plain socket moved the blocks */
};

static inline bool side_receives(const struct side *side)
{
    return side->leads == (side->plan.operation == FAR_READ);
}

/* Creates the pool if needed. A source is filled with the plan's pattern, and a new destination in
 * host memory with a different one. */
far_status keyed_pool_prepare(struct keyed_pool *keyed_pool, enum pool_kind kind,
                              const struct plan *plan, bool source);

bool side_has_gpu(void);

bool side_fits(const struct side *side, const struct plan *plan);

/* Prepares for a case. The agent and the pools are kept if they fit the case. */
far_status side_prepare(struct side *side, const struct plan *plan);

/* Destroys the agent and frees the pools. The link stays. */
void side_clear(struct side *side);

/* Does what side_clear does, and closes the link too. */
void side_close(struct side *side);

/* Draws the indices of the next iteration. */
void side_draw(struct side *side);

/* Checks the last iteration's blocks in `pool`, or in the side's own pool if `pool` is null. */
far_status side_check(struct side *side, struct pool *pool, uint64_t flags);

/* Describes a baseline's job between this side's pool and the other side's. */
far_status side_plain_job(struct side *side, uint64_t method, uint64_t threads,
                          struct plain_job *job);

/* ---- Commands, each with its (arguments) -> reply ------------------------------------------- */

enum opcode {
    COMMAND_PREPARE, /* -> the address of the follower's pool; its metadata */
    COMMAND_PROBE,   /* (the address of the leader's pool) -> whether it is readable */
    COMMAND_DRAW,
    COMMAND_CHECK,    /* (side_check_flags) */
    COMMAND_CPU_TIME, /* -> nanoseconds */
    COMMAND_LISTEN,   /* -> the port for plain sockets */
    COMMAND_ACCEPT,   /* (a number that the next plain socket begins with) */
    COMMAND_PLAIN,    /* (method, threads) -> time, CPU time */
    COMMAND_HAS_GPU,  /* -> whether the follower can use one */
    COMMAND_QUIT,
};

struct command {
    uint64_t opcode;
    uint64_t arguments[2];
    struct plan plan; /* for COMMAND_PREPARE */
};

struct reply {
    uint64_t values[2];
    void *blob; /* null, or from malloc */
    size_t blob_length;
};

far_status control_send_command(const struct side *leader, const struct command *command);
far_status control_receive_command(const struct side *follower, struct command *command);

/* An error is sent with its message, and control_receive_reply returns it. That function accepts a
 * null `reply`. */
far_status control_send_reply(const struct side *follower, far_status status,
                              const struct reply *reply);
far_status control_receive_reply(const struct side *leader, struct reply *reply);

/* Runs the leader's commands until the last one, and then closes the side. */
far_status follower_run(struct side *side);

#endif
