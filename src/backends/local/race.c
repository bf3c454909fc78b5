#include "backends/local/race.h"

#include "base/clock.h"

/* Trials grow rarer while the leader keeps winning. */
enum { SHORTEST_LAP = 4, LONGEST_LAP = 64 };

void far_race_init(far_race *race, uint64_t sample_bytes)
{
    far_mutex_init(&race->lock);
    race->sample_bytes = sample_bytes;
    race->lap = SHORTEST_LAP;
}

static uint64_t leaders_speed(const far_race *race)
{
    return (race->speeds[0] + race->speeds[1]) / 2;
}

static void judge_trial(far_race *race, uint64_t speed)
{
    race->rival = far_min(speed, leaders_speed(race));
    if (speed > leaders_speed(race)) {
        atomic_store(&race->second_leads, !race->second_leads);
        race->speeds[0] = race->speeds[1] = speed;
        race->lap = SHORTEST_LAP;
    } else {
        race->lap = (unsigned)far_min(2 * race->lap, LONGEST_LAP);
    }
    race->laps_done = 0;
    atomic_store(&race->trial, false);
}

static void close_sample(far_race *race)
{
    uint64_t speed = race->bytes * FAR_MILLISECOND / far_max(race->busy, 1);
    race->bytes = race->busy = 0;
    if (race->trial) {
        judge_trial(race, speed);
        return;
    }
    race->speeds[race->laps_done++ % 2] = speed;
    /* A leader that has fallen clearly behind the other method's last speed triggers an early
     * trial. */
    bool fallen = race->laps_done >= 2 && leaders_speed(race) < race->rival - race->rival / 8;
    atomic_store(&race->trial, fallen || race->laps_done == race->lap);
}

void far_race_note(far_race *race, bool second, uint64_t bytes, uint64_t begun_at,
                   uint64_t ended_at)
{
    far_lock(&race->lock);
    if (second != far_race_picks_second(race)) {
        /* The sample is void, since both methods have shared the processors. */
        race->bytes = race->busy = 0;
    } else {
        /* Time in which several chunks were under way counts once. */
        race->busy += ended_at - far_min(ended_at, far_max(begun_at, race->last_end));
        race->bytes += bytes;
        if (race->bytes >= race->sample_bytes)
            close_sample(race);
    }
    race->last_end = far_max(race->last_end, ended_at);
    far_unlock(&race->lock);
}
