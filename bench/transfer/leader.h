/* The leader: the side that posts the transfers and measures them. */
#ifndef BENCH_TRANSFER_LEADER_H
#define BENCH_TRANSFER_LEADER_H

#include "transfer/side.h"

struct leader {
    struct bench *bench;
    struct side side;
    far_peer *peer; /* null where the remote pool is the leader's own */
    far_list *local;
    far_list *remote;
    uint64_t random;

    /* A local pool of the same kind as the remote one, for the baselines that need both pools in
     * one process. For the "-self" kinds of memory it serves as the remote pool. */
    struct keyed_pool mirror;
    bool warm;              /* whether this direction has touched all of both pools */
    bool destination_reads; /* whether the destination may use process_vm_readv */
};

/* Forks the follower, or connects to one if `address` is given. Call this before any use of a
 * GPU. */
far_status leader_start(struct leader *leader, struct bench *bench, const char *address);

/* Stops the follower and frees everything, even after leader_start failed. Returns `status`, or an
 * error if the follower did not exit cleanly. */
far_status leader_stop(struct leader *leader, far_status status);

/* Prepares both sides for a case. The plan must be complete except for its key and seed. */
far_status leader_prepare(struct leader *leader, const struct plan *wanted);

far_status leader_prepare_mirror(struct leader *leader);

/* Opens plain sockets until there are `count`. To another host, all are open from the start. */
far_status leader_open_sockets(struct leader *leader, size_t count);

/* Sends a command and waits for the reply. `reply` may be null. */
far_status leader_call(struct leader *leader, enum opcode opcode, uint64_t argument,
                       struct reply *reply);

far_status leader_peer_cpu_time(struct leader *leader, uint64_t *time);

/* Returns the agent's effective options, once a case is prepared. */
const far_agent_options *leader_options(const struct leader *leader);

#define NETWORK_PATHS "ofi,rdma,tcp"

/* Returns whether the option `paths` allows this path. */
bool paths_allow(const char *paths, const char *path);

/* ---- Iterations ---------------------------------------------------------------------------- */

/* A method of moving an iteration's blocks: farcopy, or a baseline. */
struct mover {
    struct leader *leader;
    const char *name;
    /* Moves the blocks that were drawn last, and adds the time to `round`. */
    far_status (*move)(struct mover *mover, struct bench_round *round);
    bool is_farcopy;
    bool uses_mirror; /* whether the leader's mirror replaces the follower's pool */
    uint64_t check_flags;
    bool mismatch_reported;
};

/* Runs one round of a mover, as a bench_method: draws, moves and checks until the time is up. */
far_status mover_run(void *context, struct bench_round *round);

/* Records the result of a check. A wrong byte marks the round and is not returned as an error. */
far_status mover_record_check(struct mover *mover, far_status checked, struct bench_round *round);

#endif
