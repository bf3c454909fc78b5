#include "core/counters.h"

#include "core/peer.h"
#include "core/transfer.h"

#include <farcopy/backend/clock.h>

static void add(_Atomic uint64_t *counter, uint64_t amount)
{
    if (amount)
        atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static size_t bucket_of(uint64_t duration)
{
    uint64_t below = duration ? (duration - 1) / FAR_MICROSECOND : 0;
    return below ? far_min(64 - (size_t)__builtin_clzll(below), FAR_DURATION_BUCKETS - 1) : 0;
}

void far_counters_record(far_counters *counters, const far_transfer *transfer, far_status status)
{
    const far_run_state *run = &transfer->run;
    far_path_counters *path = &counters->paths[run->path_number];
    far_peer *peer = transfer->peer;
    uint64_t bytes = atomic_load_explicit(&run->bytes_done, memory_order_relaxed);
    bool write = transfer->operation == FAR_WRITE;
    add(&path->bytes[write], bytes);
    add(&path->fallbacks, run->fallback);
    add(&peer->bytes_done[write], bytes);
    if (bytes && atomic_load_explicit(&peer->last_path, memory_order_relaxed) != run->path)
        atomic_store(&peer->last_path, run->path);
    if (status == FAR_OK) {
        add(&path->duration, run->ended_at - run->posted_at);
        add(&path->done[bucket_of(run->ended_at - run->posted_at)], 1);
    } else {
        /* A backend from outside may give any number. */
        add(&counters->failed[status <= FAR_ERR_FORKED ? status : FAR_ERR_SYSTEM], 1);
    }
}

void far_counters_add(far_counters *sum, const far_counters *counters)
{
    for (size_t i = 0; i < FAR_COUNT(sum->paths); i++) {
        far_path_counters *to = &sum->paths[i];
        const far_path_counters *from = &counters->paths[i];
        add(&to->bytes[0], from->bytes[0]);
        add(&to->bytes[1], from->bytes[1]);
        add(&to->fallbacks, from->fallbacks);
        add(&to->duration, from->duration);
        for (size_t bucket = 0; bucket < FAR_DURATION_BUCKETS; bucket++)
            add(&to->done[bucket], from->done[bucket]);
    }
    for (size_t i = 0; i < FAR_COUNT(sum->failed); i++)
        add(&sum->failed[i], counters->failed[i]);
}

void far_counters_summarize(const far_counters *counters, far_agent_info *info)
{
    for (size_t i = 0; i < FAR_COUNT(counters->paths); i++) {
        info->bytes_done += counters->paths[i].bytes[0] + counters->paths[i].bytes[1];
        for (size_t bucket = 0; bucket < FAR_DURATION_BUCKETS; bucket++)
            info->transfers_done += counters->paths[i].done[bucket];
    }
    for (size_t i = 0; i < FAR_COUNT(counters->failed); i++)
        info->transfers_failed += counters->failed[i];
}
