#include "backends/local/race.h"

#include "base/clock.h"

#define SAMPLE_BYTES (32 * FAR_MIB)

/* Trials grow rarer while the leader keeps winning. */
enum { SHORTEST_LAP = 4, LONGEST_LAP = 64 };

void far_race_init(far_race *race)
{
    far_mutex_init(&race->lock);
    race->lap = SHORTEST_LAP;
}

static void judge_trial(far_race *race, uint64_t speed)
{
    if (2 * speed > race->speeds[0] + race->speeds[1]) {
        atomic_store(&race->ring_leads, !race->ring_leads);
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
    atomic_store(&race->trial, race->laps_done == race->lap);
}

void far_race_note(far_race *race, bool ring, uint64_t bytes, uint64_t begun_at, uint64_t ended_at)
{
    far_lock(&race->lock);
    if (ring != far_race_picks_ring(race)) {
        race->bytes = race->busy = 0; /* the two paths have shared the processors */
    } else {
        /* Time in which several chunks were under way counts once. */
        race->busy += ended_at - far_min(ended_at, far_max(begun_at, race->last_end));
        race->bytes += bytes;
        if (race->bytes >= SAMPLE_BYTES)
            close_sample(race);
    }
    race->last_end = far_max(race->last_end, ended_at);
    far_unlock(&race->lock);
}
