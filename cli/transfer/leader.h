/* The side that posts the transfers, and what it measures. */
#ifndef CLI_TRANSFER_LEADER_H
#define CLI_TRANSFER_LEADER_H

#include "transfer/side.h"

struct leader {
    struct bench *bench;
    struct side side;
    far_peer *peer; /* null where the remote pool is the leader's own */
    far_list *local;
    far_list *remote;
    uint64_t random;

    /* A pool like the remote one, for the baselines that need both in one process. For the kinds of
     * memory that stay within a process it is the remote pool. */
    struct stock twin;
    bool warm;              /* whether the present direction has touched all of both pools */
    bool destination_reads; /* whether it may use process_vm_readv on the source */
};

/* Forks the follower, or with an address connects to one. Comes before any use of a GPU. */
far_status leader_start(struct leader *leader, struct bench *bench, const char *address);

/* Ends the follower and frees everything, also after leader_start failed. Passes `status` on. */
far_status leader_stop(struct leader *leader, far_status status);

/* Makes both sides ready for a case. The plan is complete but for its key and seed. */
far_status leader_prepare(struct leader *leader, const struct plan *wanted);

far_status leader_prepare_twin(struct leader *leader);

/* Opens plain sockets until there are `count`. */
far_status leader_open_sockets(struct leader *leader, size_t count);

/* Gives an order and waits for the answer. `answer` may be null. */
far_status leader_ask(struct leader *leader, enum verb verb, uint64_t argument,
                      struct answer *answer);

far_status leader_peer_cpu_time(struct leader *leader, uint64_t *time);

/* The options in force, once a case is prepared. */
const far_agent_options *leader_options(const struct leader *leader);

/* Whether the option `paths` allows this path. */
bool paths_allow(const char *paths, const char *path);

/* ---- Stretches ----------------------------------------------------------------------------- */

/* A way to move stretches: farcopy, or a baseline. */
struct mover {
    struct leader *leader;
    const char *name;
    /* Moves the stretch that was dealt last, timing it into `round`. */
    far_status (*move)(struct mover *mover, struct bench_round *round);
    bool is_farcopy;
    bool uses_twin; /* in place of the follower's pool */
    uint64_t check_flags;
    bool complained;
};

/* Runs a round of a mover, as a bench_method: deals, moves and checks until its time is up. */
far_status mover_run(void *context, struct bench_round *round);

/* Takes the result of a check. A wrong byte marks the round, and is no error. */
far_status mover_judge(struct mover *mover, far_status checked, struct bench_round *round);

#endif
