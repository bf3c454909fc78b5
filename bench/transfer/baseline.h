/* The plain methods that a case is measured against. */
#ifndef BENCH_TRANSFER_BASELINE_H
#define BENCH_TRANSFER_BASELINE_H

#include "transfer/leader.h"

struct baseline {
    struct mover mover;
    far_status (*run)(void *baseline, struct bench_round *round);
    enum plain_method method;
    size_t threads;
    char name[48];
};

struct baselines {
    size_t count;
    struct baseline all[BENCH_MAX_METHODS - 1];
};

/* Lists every method that could do what farcopy did on `path`, and sets up what the methods need.
 * With `bare` they run on one thread, and the ring is left out if one system call can do the
 * copy. */
far_status baselines_choose(struct leader *leader, const char *path, bool bare,
                            struct baselines *baselines);

#endif
