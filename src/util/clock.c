#include <farcopy/backend/clock.h>

uint64_t far_now(void)
{
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now); /* cannot fail for this clock */
    return (uint64_t)now.tv_sec * FAR_SECOND + (uint64_t)now.tv_nsec;
}

void far_nap(uint64_t duration)
{
    struct timespec pause = far_timespec(duration);
    (void)nanosleep(&pause, NULL);
}
