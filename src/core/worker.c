#include "core/worker.h"

#include "core/agent.h"
#include "core/transfer.h"

#include <stdlib.h>

/* Enough to keep the indices of a few million blocks, so that making a transfer allocates nothing.
 */
#define MOST_CACHED_BYTES (32 * FAR_MIB)

/* A thread has the same worker number in every agent, from first use until it exits. */
static _Atomic uint64_t numbers_taken;
static _Atomic unsigned numbers_shared;
static _Thread_local unsigned own_number; /* 1 + the number */
static pthread_key_t exit_hook;
static bool exit_hook_works;

static void return_number(void *number)
{
    own_number = 0; /* a later destructor of this thread may still call the library */
    atomic_fetch_and(&numbers_taken, ~(UINT64_C(1) << ((uintptr_t)number - 1)));
}

static void make_exit_hook(void)
{
    exit_hook_works = pthread_key_create(&exit_hook, return_number) == 0;
}

static unsigned take_number(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, make_exit_hook);
    uint64_t taken = atomic_load(&numbers_taken);
    while (exit_hook_works && ~taken) {
        unsigned number = (unsigned)__builtin_ctzll(~taken);
        if (atomic_compare_exchange_weak(&numbers_taken, &taken, taken | UINT64_C(1) << number)) {
            /* If this fails the number is never returned, and later threads share sooner. */
            (void)pthread_setspecific(exit_hook, far_pointer(number + 1));
            return number;
        }
    }
    return atomic_fetch_add(&numbers_shared, 1) % FAR_WORKERS;
}

unsigned far_worker_number(void)
{
    if (FAR_UNLIKELY(!own_number))
        own_number = 1 + take_number();
    return own_number - 1;
}

void far_workers_init(far_workers *workers)
{
    for (size_t i = 0; i < FAR_WORKERS; i++) {
        far_dlist_init(&workers->each[i].cached);
        far_dlist_init(&workers->each[i].running);
    }
    workers->watchdog.run = far_watchdog_run;
    workers->period = FAR_FOREVER;
}

void far_workers_free(far_workers *workers)
{
    for (size_t i = 0; i < FAR_WORKERS; i++) {
        FAR_DLIST_EACH (node, &workers->each[i].cached)
            far_transfer_free(FAR_CONTAINER(node, far_transfer, watch_node));
        free(atomic_load(&workers->each[i].counters));
    }
}

size_t far_workers_count(far_workers *workers, far_counters *sum)
{
    size_t used = 0;
    for (size_t i = 0; i < FAR_WORKERS; i++) {
        const far_counters *counters = atomic_load(&workers->each[i].counters);
        if (counters) {
            far_counters_add(sum, counters);
            used++;
        }
    }
    return used;
}

far_transfer *far_worker_take_transfer(far_agent *agent)
{
    far_worker *worker = &agent->workers.each[far_worker_number()];
    far_transfer *transfer = NULL;
    far_lock(&worker->lock);
    if (!far_dlist_empty(&worker->cached)) {
        transfer = FAR_CONTAINER(worker->cached.previous, far_transfer, watch_node); /* warmest */
        far_dlist_remove(&transfer->watch_node);
        worker->cached_bytes -= far_transfer_footprint(transfer);
    } else if (!atomic_load(&worker->counters)) {
        atomic_store(&worker->counters, calloc(1, sizeof(far_counters)));
    }
    far_unlock(&worker->lock);

    if (!transfer && atomic_load(&worker->counters) && (transfer = far_transfer_allocate())) {
        transfer->agent = agent;
        transfer->worker = worker;
        transfer->fork_epoch = agent->fork_epoch;
    }
    return transfer;
}

void far_worker_return_transfer(far_transfer *transfer)
{
    far_worker *worker = transfer->worker;
    size_t bytes = far_transfer_footprint(transfer);
    far_lock(&worker->lock);
    bool kept = far_within(worker->cached_bytes, bytes, MOST_CACHED_BYTES);
    if (kept) {
        worker->cached_bytes += bytes;
        far_dlist_append(&worker->cached, &transfer->watch_node);
    }
    far_unlock(&worker->lock);
    if (!kept)
        far_transfer_free(transfer);
}

void far_worker_watch(far_transfer *transfer)
{
    far_worker *worker = transfer->worker;
    transfer->run.watched = true;
    transfer->run.seen_at = transfer->run.posted_at;
    far_lock(&worker->lock);
    far_dlist_append(&worker->running, &transfer->watch_node);
    far_unlock(&worker->lock);
    far_watchdog_expect(transfer);
}

void far_worker_account(far_transfer *transfer, far_status status)
{
    far_worker *worker = transfer->worker;
    if (transfer->run.watched) {
        far_lock(&worker->lock);
        far_dlist_remove(&transfer->watch_node);
        far_unlock(&worker->lock);
    }
    if (!transfer->outbox)
        far_counters_record(atomic_load(&worker->counters), transfer, status);
}
