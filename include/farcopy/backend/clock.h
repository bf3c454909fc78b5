/* The monotonic clock, in nanoseconds. */
#ifndef FARCOPY_BACKEND_CLOCK_H
#define FARCOPY_BACKEND_CLOCK_H

#include <farcopy/backend/common.h>

#include <time.h>

#define FAR_MICROSECOND UINT64_C(1000)
#define FAR_MILLISECOND (FAR_MICROSECOND * 1000)
#define FAR_SECOND (FAR_MILLISECOND * 1000)

FAR_API uint64_t far_now(void);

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
FAR_API void far_nap(uint64_t duration);

#endif
