/* The monotonic clock, in nanoseconds. */
#ifndef FAR_UTIL_CLOCK_H
#define FAR_UTIL_CLOCK_H

#include "util/common.h"

#include <time.h>

#define FAR_MICROSECOND UINT64_C(1000)
#define FAR_MILLISECOND (FAR_MICROSECOND * 1000)
#define FAR_SECOND (FAR_MILLISECOND * 1000)

static inline uint64_t far_now(void)
{
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now); /* cannot fail for this clock */
    return (uint64_t)now.tv_sec * FAR_SECOND + (uint64_t)now.tv_nsec;
}

/* A sum that stops at FAR_FOREVER. */
static inline uint64_t far_after(uint64_t moment, uint64_t duration)
{
    return duration > FAR_FOREVER - moment ? FAR_FOREVER : moment + duration;
}

static inline struct timespec far_timespec(uint64_t time)
{
    return (struct timespec){(time_t)(time / FAR_SECOND), (long)(time % FAR_SECOND)};
}

/* May return early. */
static inline void far_nap(uint64_t duration)
{
    struct timespec pause = far_timespec(duration);
    (void)nanosleep(&pause, NULL);
}

#endif
