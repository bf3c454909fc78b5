/* Measures a rail's speed: bytes that were confirmed, over the time in which it had work.
 * Its user's lock guards it. */
#ifndef FAR_CORE_SAMPLER_H
#define FAR_CORE_SAMPLER_H

#include <farcopy/backend/clock.h>

/* A sample covers this much work, and the first after a start a quarter of it. */
#define FAR_SAMPLE_TIME (40 * FAR_MILLISECOND)

typedef struct far_sample {
    uint64_t bytes;
    uint64_t time;
    uint64_t speed; /* bytes a second */
} far_sample;

/* Zero it and set `clock`. */
typedef struct far_sampler {
    uint64_t (*clock)(void);
    uint64_t least_time; /* of a sample, where completions come in bursts */
    uint64_t speed;      /* the estimate; 0 until there is a sample */
    uint64_t samples;
    uint64_t sampled_at;
    uint32_t generation; /* grows with each restart */
    bool probing;        /* the open sample ends with the work in hand, however short that is */

    /* The open sample. */
    unsigned chunks;  /* in flight */
    uint64_t since;   /* when they last rose from none */
    uint64_t time;    /* of the spells of work before that */
    uint64_t bytes;   /* confirmed */
    uint64_t look_at; /* the clock is not worth reading before `bytes` is this */
} far_sampler;

/* A chunk sets out. Returns what to pass to far_sampler_end. */
uint32_t far_sampler_begin(far_sampler *sampler);

/* It is back, in any order. Returns whether that completed a sample. */
bool far_sampler_end(far_sampler *sampler, uint32_t generation, uint64_t bytes, bool confirmed,
                     far_sample *sample);

/* Counts bytes that were confirmed beside the chunks, if there are any of those. */
static inline void far_sampler_credit(far_sampler *sampler, uint64_t bytes)
{
    sampler->bytes += sampler->chunks ? bytes : 0;
}

/* Discards the open sample and the estimate, and disowns the chunks in flight. */
void far_sampler_restart(far_sampler *sampler);

#endif
