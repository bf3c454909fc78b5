#ifndef BENCH_TRANSFER_RAILS_H
#define BENCH_TRANSFER_RAILS_H

#include "harness/bench.h"
#include "transfer/plan.h"

/* Adds the state, bytes and estimated speed of each rail towards `peer`, if there is any. */
far_status rails_describe(far_agent *agent, far_peer *peer, struct bench_row *row);

/* Adds the GPU at each end of a network path, and whether the cards reached them directly. */
void rails_describe_gpus(const struct plan *plan, const char *path, bool fallback,
                         struct bench_row *row);

#endif
