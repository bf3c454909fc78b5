/* Whether `cma` or `ring` is faster for large blocks depends on the processor and on the size of
 * the pages, by a third either way. So each link times both on its large transfers, uses the
 * leader, and gives the other a trial from time to time. */
#ifndef FAR_LOCAL_RACE_H
#define FAR_LOCAL_RACE_H

#include "base/sync.h"

typedef struct far_race {
    far_mutex lock;
    atomic_bool ring_leads;
    atomic_bool trial; /* new transfers take the other path */

    /* The open sample, of the path that new transfers take. */
    uint64_t bytes;
    uint64_t busy;
    uint64_t last_end;

    uint64_t speeds[2]; /* the leader's last two, in bytes a millisecond */
    unsigned lap;       /* the leader's samples from one trial to the next */
    unsigned laps_done;
} far_race;

void far_race_init(far_race *race);

static inline bool far_race_picks_ring(const far_race *race)
{
    return atomic_load_explicit(&race->ring_leads, memory_order_relaxed) !=
           atomic_load_explicit(&race->trial, memory_order_relaxed);
}

/* Counts a chunk that was under way from `begun_at` to `ended_at`. */
void far_race_note(far_race *race, bool ring, uint64_t bytes, uint64_t begun_at, uint64_t ended_at);

#endif
