#include "core/sampler.h"

enum {
    /* At the estimated speed the clock is read this often in a sample, so that one which takes ten
     * times as long as expected still ends on time. */
    LOOKS = 16,
    MOST_GROWTH = 4,
};

uint32_t far_sampler_begin(far_sampler *sampler)
{
    if (sampler->chunks++ == 0)
        sampler->since = sampler->clock();
    return sampler->generation;
}

/* Noise is averaged, and a real change is followed at once. Growth is bounded because an idle link
 * may let a burst through faster than it can keep up. */
static uint64_t estimate(uint64_t old, uint64_t sample)
{
    if (!old || sample < old - old / 4)
        return sample;
    if (sample > old + old / 4)
        return far_min(sample, MOST_GROWTH * old);
    return old - old / 4 + sample / 4;
}

static void open_sample(far_sampler *sampler, uint64_t now)
{
    sampler->since = now;
    sampler->time = sampler->bytes = sampler->look_at = 0;
    sampler->probing = false;
}

bool far_sampler_end(far_sampler *sampler, uint32_t generation, uint64_t bytes, bool confirmed,
                     far_sample *sample)
{
    if (generation != sampler->generation)
        return false;
    bool idle = --sampler->chunks == 0;
    if (!confirmed) {
        /* It took an unknown part of the time, so the sample would say nothing. */
        open_sample(sampler, idle ? 0 : sampler->clock());
        return false;
    }
    sampler->bytes += bytes;
    if (!idle && sampler->bytes < sampler->look_at)
        return false;

    uint64_t now = sampler->clock();
    sampler->time += now - sampler->since;
    sampler->since = now;
    sampler->look_at = sampler->bytes + sampler->speed / (LOOKS * FAR_SECOND / FAR_SAMPLE_TIME);
    uint64_t enough = far_max(FAR_SAMPLE_TIME / (sampler->speed ? 1 : 4), sampler->least_time);
    if (sampler->time < (idle && sampler->probing ? 1 : enough))
        return false;

    double speed = (double)sampler->bytes * (double)FAR_SECOND / (double)sampler->time;
    *sample = (far_sample){sampler->bytes, sampler->time, far_max((uint64_t)speed, 1)};
    sampler->speed = estimate(sampler->speed, sample->speed);
    sampler->samples++;
    sampler->sampled_at = now;
    open_sample(sampler, now);
    return true;
}

void far_sampler_restart(far_sampler *sampler)
{
    sampler->generation++;
    sampler->chunks = 0;
    sampler->speed = 0;
    open_sample(sampler, 0);
}
