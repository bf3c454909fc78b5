/* A tuner chooses between two copy methods, where the faster one depends on the processor, the page
 * size and where the two processes happen to run. Both methods are timed on real work. The faster
 * one, called the leader, is used, and the other gets a trial from time to time. */
#ifndef FAR_SHM_TUNER_H
#define FAR_SHM_TUNER_H

#include <farcopy/backend/sync.h>

typedef struct far_tuner {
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
    uint64_t other_speed; /* the other method's last speed */
    /* The number of the leader's samples from one trial to the next. */
    unsigned trial_interval;
    unsigned samples_done;
} far_tuner;

void far_tuner_init(far_tuner *tuner, uint64_t sample_bytes);

static inline bool far_tuner_picks_second(const far_tuner *tuner)
{
    return atomic_load_explicit(&tuner->second_leads, memory_order_relaxed) !=
           atomic_load_explicit(&tuner->trial, memory_order_relaxed);
}

/* Counts a piece of work that was under way from `begun_at` to `ended_at`. */
void far_tuner_record(far_tuner *tuner, bool second, uint64_t bytes, uint64_t begun_at,
                      uint64_t ended_at);

#endif
