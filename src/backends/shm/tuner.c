#include "backends/shm/tuner.h"

#include <farcopy/backend/clock.h>

/* Trials grow rarer while the leader keeps winning. */
enum { MIN_TRIAL_INTERVAL = 4, MAX_TRIAL_INTERVAL = 64 };

void far_tuner_init(far_tuner *tuner, uint64_t sample_bytes)
{
    far_mutex_init(&tuner->lock);
    tuner->sample_bytes = sample_bytes;
    tuner->trial_interval = MIN_TRIAL_INTERVAL;
}

static uint64_t leaders_speed(const far_tuner *tuner)
{
    return (tuner->speeds[0] + tuner->speeds[1]) / 2;
}

static void finish_trial(far_tuner *tuner, uint64_t speed)
{
    tuner->other_speed = far_min(speed, leaders_speed(tuner));
    if (speed > leaders_speed(tuner)) {
        atomic_store(&tuner->second_leads, !tuner->second_leads);
        tuner->speeds[0] = tuner->speeds[1] = speed;
        tuner->trial_interval = MIN_TRIAL_INTERVAL;
    } else {
        tuner->trial_interval = (unsigned)far_min(2 * tuner->trial_interval, MAX_TRIAL_INTERVAL);
    }
    tuner->samples_done = 0;
    atomic_store(&tuner->trial, false);
}

static void close_sample(far_tuner *tuner)
{
    uint64_t speed = tuner->bytes * FAR_MILLISECOND / far_max(tuner->busy, 1);
    tuner->bytes = tuner->busy = 0;
    if (tuner->trial) {
        finish_trial(tuner, speed);
        return;
    }
    tuner->speeds[tuner->samples_done++ % 2] = speed;
    /* A leader that has fallen clearly behind the other method's last speed triggers an early
     * trial. */
    bool behind = tuner->samples_done >= 2 &&
                  leaders_speed(tuner) < tuner->other_speed - tuner->other_speed / 8;
    atomic_store(&tuner->trial, behind || tuner->samples_done == tuner->trial_interval);
}

void far_tuner_record(far_tuner *tuner, bool second, uint64_t bytes, uint64_t begun_at,
                      uint64_t ended_at)
{
    far_lock(&tuner->lock);
    if (second != far_tuner_picks_second(tuner)) {
        /* The sample is void, since both methods have shared the processors. */
        tuner->bytes = tuner->busy = 0;
    } else {
        /* Time in which several chunks were under way counts once. */
        tuner->busy += ended_at - far_min(ended_at, far_max(begun_at, tuner->last_end));
        tuner->bytes += bytes;
        if (tuner->bytes >= tuner->sample_bytes)
            close_sample(tuner);
    }
    tuner->last_end = far_max(tuner->last_end, ended_at);
    far_unlock(&tuner->lock);
}
