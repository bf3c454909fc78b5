/* An all-gather for far_group_create that uses nothing of farcopy and allocates nothing. */
#ifndef FAR_HARNESS_GATHERING_H
#define FAR_HARNESS_GATHERING_H

#include "harness/test.h"

/* It starts as zeros, and may lie in memory that processes share. */
typedef struct gathering {
    atomic_uint arrivals;
    atomic_bool abandoned; /* set by a rank that will not come */
    uint8_t bytes[64 * FAR_KIB];
} gathering;

/* Returns 0, or -1 if it was abandoned. */
int gathering_join(gathering *self, unsigned rank, unsigned ranks, const void *own, void *all,
                   size_t length);

#endif
