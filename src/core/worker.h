/* Workers: each thread's share of the agent, so that threads make and post transfers without a
 * common lock. A worker caches transfers, and lists the running ones for the watchdog. */
#ifndef FAR_CORE_WORKER_H
#define FAR_CORE_WORKER_H

#include "core/counters.h"

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/sync.h>
#include <farcopy/backend/thread.h>

/* Threads beyond this many share workers. */
#define FAR_WORKERS 64

typedef struct far_worker {
    _Alignas(FAR_CACHE_LINE) far_mutex lock; /* taken after a transfer's */
    far_dlist cached;
    size_t cached_bytes;
    far_dlist running;
    far_counters *_Atomic counters; /* made on first use */
} far_worker;

typedef struct far_workers {
    far_worker each[FAR_WORKERS];

    /* The watchdog runs on the agent's loop, and only while transfers do. */
    far_task watchdog;
    /* The watchdog scans again within this time, which is FAR_FOREVER while it is idle. */
    _Atomic uint64_t period;
    size_t scanned; /* transfers, at the last scan */
    unsigned idle_rounds;
} far_workers;

/* Returns the calling thread's worker number, which is the same in every agent. */
unsigned far_worker_number(void);

void far_workers_init(far_workers *workers);
void far_workers_free(far_workers *workers);

/* Adds every worker's counters to `sum`, and returns how many workers have been used. */
size_t far_workers_count(far_workers *workers, far_counters *sum);

/* Returns a transfer from the calling thread's worker, or null. Only its `agent`, `worker`,
 * `fork_epoch` and the arrays that it keeps are set. */
far_transfer *far_worker_take_transfer(far_agent *agent);
void far_worker_return_transfer(far_transfer *transfer);

/* Puts a running transfer on the watchdog's list. The caller has a hold. */
void far_worker_watch(far_transfer *transfer);

/* Counts a transfer that is ending, and takes it off the watchdog's list. */
void far_worker_account(far_transfer *transfer, far_status status);

/* watchdog.c: enforces timeouts and deadlines, and stops the transfers of closed peers. */
void far_watchdog_run(far_task *task);
/* Makes sure that the watchdog scans in time for a transfer that is new, or has begun to stop. */
void far_watchdog_expect(far_transfer *transfer);
void far_watchdog_wake(far_agent *agent, uint64_t delay);
void far_watchdog_stop(far_agent *agent);

#endif
