/* The kinds of row that `farcopy bench transfer` prints. Each takes a complete plan. */
#ifndef BENCH_TRANSFER_CASES_H
#define BENCH_TRANSFER_CASES_H

#include "transfer/leader.h"

struct transfer_case {
    far_status (*measure)(struct leader *leader, const struct transfer_case *self,
                          struct bench_row *row);
    char name[128];
    struct plan plan;
    bool standard; /* whether it has the shape for which the targets are set */
};

/* Measures bandwidth, against the best plain method. */
far_status measure_bandwidth(struct leader *leader, const struct transfer_case *self,
                             struct bench_row *row);

/* Measures the time of one small transfer, against the bare system call. */
far_status measure_latency(struct leader *leader, const struct transfer_case *self,
                           struct bench_row *row);

/* Measures the time that making and posting take, against that of the whole transfer. */
far_status measure_caller(struct leader *leader, const struct transfer_case *self,
                          struct bench_row *row);

/* Measures the memory of a list of evenly spaced blocks, against the array it was made from. */
far_status measure_footprint(struct leader *leader, const struct transfer_case *self,
                             struct bench_row *row);

/* Measures the CPU time of idle connected agents, against a thread that polls. */
far_status measure_idle(struct leader *leader, const struct transfer_case *self,
                        struct bench_row *row);

#endif
