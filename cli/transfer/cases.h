/* The kinds of row that `farcopy bench transfer` prints. Each takes a complete plan. */
#ifndef CLI_TRANSFER_CASES_H
#define CLI_TRANSFER_CASES_H

#include "transfer/leader.h"

struct transfer_case {
    far_status (*measure)(struct leader *leader, const struct transfer_case *self,
                          struct bench_row *row);
    char name[128];
    struct plan plan;
    bool standard; /* whether it has the shape for which the targets are set */
};

/* Bytes a second, beside the best plain method. */
far_status measure_bandwidth(struct leader *leader, const struct transfer_case *self,
                             struct bench_row *row);

/* The time of one small transfer, beside the bare system call. */
far_status measure_latency(struct leader *leader, const struct transfer_case *self,
                           struct bench_row *row);

/* The time that making and posting take, beside the transfer's. */
far_status measure_caller(struct leader *leader, const struct transfer_case *self,
                          struct bench_row *row);

/* The memory of a list of evenly spaced blocks, beside the array that it was made from. */
far_status measure_footprint(struct leader *leader, const struct transfer_case *self,
                             struct bench_row *row);

/* The CPU time of connected agents with nothing to do, beside a thread that polls. */
far_status measure_idle(struct leader *leader, const struct transfer_case *self,
                        struct bench_row *row);

#endif
