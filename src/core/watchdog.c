/* The watchdog looks at every running transfer a hundred times a second. That keeps clocks and
 * timers off the path of a chunk. When there are thousands it looks less often, unless one of them
 * is stopping or has a short timeout. */
#include "core/agent.h"
#include "core/link.h"
#include "core/route.h"
#include "core/transfer.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/parse.h>

#define PERIOD (10 * FAR_MILLISECOND)

/* A look at a transfer takes some 50 ns, so this keeps the watchdog within 1% of a core. */
#define PERIOD_PER_TRANSFER (10 * FAR_MICROSECOND)

/* How long a stopping transfer waits for its peer to confirm. */
#define GRACE (200 * FAR_MILLISECOND)

/* The watchdog runs for this many idle rounds, so that a stream of short transfers need not arm a
 * timer each. */
enum { IDLE_ROUNDS = 10 };

void far_watchdog_wake(far_agent *agent, uint64_t delay)
{
    atomic_store(&agent->workers.period, PERIOD);
    far_loop_defer(agent->loop, &agent->workers.watchdog, delay);
}

static bool should_stop(const far_transfer *transfer)
{
    return far_transfer_stopping(transfer) || far_gate_closed(&transfer->peer->gate);
}

/* Progress is dated by the scan that finds it, so a timeout may be late by this period. */
static uint64_t period_for(const far_transfer *transfer)
{
    return should_stop(transfer) ? PERIOD : far_max(transfer->timeout / 16, PERIOD);
}

void far_watchdog_expect(far_transfer *transfer)
{
    uint64_t limit = far_min(transfer->timeout, transfer->deadline);
    if (far_min(limit, period_for(transfer)) < atomic_load(&transfer->agent->workers.period))
        far_watchdog_wake(transfer->agent, far_min(limit, PERIOD));
}

static uint64_t expiry(const far_transfer *transfer)
{
    return far_min(far_after(transfer->run.posted_at, transfer->deadline),
                   far_after(transfer->run.seen_at, transfer->timeout));
}

/* A transfer that waits for its turn makes progress as long as those ahead of it do. */
static uint64_t progress_of(const far_run_state *run)
{
    uint64_t progress = atomic_load_explicit(&run->progress, memory_order_relaxed);
    if (atomic_load(&run->awaiting_turn))
        progress += atomic_load_explicit(&atomic_load(&run->route)->progress, memory_order_relaxed);
    return progress;
}

/* Holds the transfers of one worker that need attention, and adds them to `*due`. Returns how many
 * it has looked at. */
static size_t scan_worker(far_worker *worker, uint64_t now, uint64_t *next, far_transfer **due)
{
    size_t count = 0;
    far_lock(&worker->lock);
    FAR_DLIST_EACH (node, &worker->running) {
        far_transfer *transfer = FAR_CONTAINER(node, far_transfer, watch_node);
        far_run_state *run = &transfer->run;
        uint64_t progress = progress_of(run);
        if (progress != run->seen_progress) {
            run->seen_progress = progress;
            run->seen_at = now;
        }
        count++;
        *next = far_min(*next, now + period_for(transfer));
        if (expiry(transfer) > now && !should_stop(transfer)) {
            *next = far_min(*next, expiry(transfer));
        } else if (far_refs_try_hold(&transfer->holds)) {
            run->next_due = *due;
            *due = transfer;
        }
    }
    far_unlock(&worker->lock);
    return count;
}

static far_status explain(far_transfer *transfer, uint64_t now)
{
    static const char *const activities[] = {
        [FAR_PHASE_STREAM] = "waiting for its stream",
        [FAR_PHASE_DATA] = "moving its blocks",
        [FAR_PHASE_FLUSH] = "flushing",
        [FAR_PHASE_NOTIFY] = "sending its notification",
        [FAR_PHASE_END] = "ending",
    };
    if (far_gate_closed(&transfer->peer->gate))
        return far_peer_explain_closed(transfer->peer);

    const char *activity =
        transfer->calls ? "waiting for an answer" : activities[transfer->run.phase];
    if (transfer->run.phase != FAR_PHASE_STREAM && !atomic_load(&transfer->run.route))
        activity = atomic_load(&transfer->peer->transfer_blocks)
                       ? "waiting for an earlier write to stop"
                       : "connecting";
    bool late = now >= far_after(transfer->run.posted_at, transfer->deadline);
    char limit[32];
    far_format_duration(late ? transfer->deadline : transfer->timeout, limit, sizeof limit);
    far_fail(FAR_ERR_TIMEOUT, "the transfer with '%s' %s %s while %s", transfer->peer->name,
             late ? "passed its deadline of" : "made no progress for", limit, activity);
    return far_links_diagnose(transfer->peer, FAR_ERR_TIMEOUT);
}

static void stop_or_abandon(far_transfer *transfer, uint64_t now)
{
    far_lock(&transfer->lock);
    if (!far_transfer_stopping(transfer))
        far_transfer_order_stop(transfer, explain(transfer, now));
    else if (now >= transfer->run.stopped_at + GRACE)
        atomic_store(&transfer->run.order, FAR_ORDER_ABANDON);
    far_unlock(&transfer->lock);
    far_transfer_halt(transfer);
    far_transfer_drop(transfer);
}

void far_watchdog_run(far_task *task)
{
    far_agent *agent = FAR_CONTAINER(task, far_agent, workers.watchdog);
    far_workers *workers = &agent->workers;
    bool last = workers->idle_rounds >= IDLE_ROUNDS;
    uint64_t period = far_max(workers->scanned * PERIOD_PER_TRANSFER, PERIOD);
    /* The period is stored before the scan, so that a transfer which the scan misses can wake the
     * watchdog in time. */
    atomic_store(&workers->period, last ? FAR_FOREVER : period);

    uint64_t now = far_now();
    uint64_t next = now + period;
    far_transfer *due = NULL;
    workers->scanned = 0;
    for (size_t i = 0; i < FAR_WORKERS; i++)
        workers->scanned += scan_worker(&workers->each[i], now, &next, &due);
    while (due) {
        far_transfer *transfer = due;
        due = transfer->run.next_due;
        stop_or_abandon(transfer, now);
    }

    workers->idle_rounds = workers->scanned || last ? 0 : workers->idle_rounds + 1;
    if (workers->scanned || !last)
        far_loop_defer(agent->loop, task, next - now);
}

static void cancel_task(void *argument)
{
    far_agent *agent = argument;
    far_loop_cancel(agent->loop, &agent->workers.watchdog);
}

void far_watchdog_stop(far_agent *agent)
{
    far_loop_call(agent->loop, cancel_task, agent);
}
