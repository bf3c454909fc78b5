/* What an agent counts of its own transfers. Each worker has a set of counters, so that threads do
 * not share them, and a reader adds the sets up. */
#ifndef FAR_CORE_COUNTERS_H
#define FAR_CORE_COUNTERS_H

#include "core/backends.h"

/* Bucket n holds the durations of up to 2^n microseconds, and the last one all longer ones. */
#define FAR_DURATION_BUCKETS 26

typedef struct far_path_counters {
    _Atomic uint64_t bytes[2]; /* read and written */
    _Atomic uint64_t fallbacks;
    _Atomic uint64_t duration; /* of all transfers that were done */
    _Atomic uint64_t done[FAR_DURATION_BUCKETS];
} far_path_counters;

typedef struct far_counters {
    far_path_counters paths[1 + FAR_MAX_PATHS];  /* the first is for transfers that took none */
    _Atomic uint64_t failed[FAR_ERR_FORKED + 1]; /* by status */
} far_counters;

/* Counts a transfer that is ending, here and in its peer. The caller holds the transfer's lock. */
void far_counters_record(far_counters *counters, const far_transfer *transfer, far_status status);

void far_counters_add(far_counters *sum, const far_counters *counters);

/* Adds the totals of transfers and bytes to `info`. */
void far_counters_summarize(const far_counters *counters, far_agent_info *info);

#endif
