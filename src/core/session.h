/* The agents that are connected to this one, and those that it has revoked. */
#ifndef FAR_CORE_SESSION_H
#define FAR_CORE_SESSION_H

#include "core/bans.h"

#include <farcopy/backend/sync.h>

typedef struct far_sessions {
    far_mutex revoking; /* one revocation at a time; taken before `lock` */
    far_mutex lock;
    far_interval *open; /* holds points: the hashes of names */
    far_bans bans;
    size_t count;
    _Atomic uint64_t served[2]; /* bytes read and written, but for those in sessions' counters */
} far_sessions;

size_t far_sessions_count(far_sessions *sessions);

/* Returns the oldest metadata epoch with which an agent of that name is let in. */
uint64_t far_sessions_least_epoch(far_sessions *sessions, const char *name);

/* Gives the bytes that peers have read, and those that they have written. */
void far_sessions_served(far_sessions *sessions, uint64_t bytes[2]);

#endif
