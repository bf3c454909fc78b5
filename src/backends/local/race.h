/* A tuner chooses between two copy methods, where the faster one depends on the processor, the page
 * size and where the two processes happen to run. Both methods are timed on real work. The faster
 * one, called the leader, is used, and the other gets a trial from time to time. */
#ifndef FAR_LOCAL_RACE_H
#define FAR_LOCAL_RACE_H

#include "base/sync.h"

typedef struct far_race {
    far_mutex lock;
    uint64_t sample_bytes;
    atomic_bool second_leads;
    atomic_bool trial; /* new work uses the method that is not leading */

    /* These fields accumulate the current sample, which times the method that new work uses. */
    uint64_t bytes;
    uint64_t busy;
    uint64_t last_end;

    /* The leader's last two speeds, in bytes a millisecond. */
    uint64_t speeds[2];
    uint64_t rival; /* the other method's last speed */
    /* The number of the leader's samples from one trial to the next. */
    unsigned lap;
    unsigned laps_done;
} far_race;

void far_race_init(far_race *race, uint64_t sample_bytes);

static inline bool far_race_picks_second(const far_race *race)
{
    return atomic_load_explicit(&race->second_leads, memory_order_relaxed) !=
           atomic_load_explicit(&race->trial, memory_order_relaxed);
}

/* Counts a piece of work that was under way from `begun_at` to `ended_at`. */
void far_race_note(far_race *race, bool second, uint64_t bytes, uint64_t begun_at,
                   uint64_t ended_at);

#endif
