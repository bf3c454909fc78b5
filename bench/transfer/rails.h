#ifndef BENCH_TRANSFER_RAILS_H
#define BENCH_TRANSFER_RAILS_H

#include "harness/bench.h"

/* Adds the state, bytes and estimated speed of each rail towards `peer`, if there is any. */
far_status rails_describe(far_agent *agent, far_peer *peer, struct bench_row *row);

#endif
