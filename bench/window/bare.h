/* The baseline, which is the least that a window's steps can cost: what two processes would do by
 * hand, with a target that polls, and with no checks, threads or failure handling. */
#ifndef BENCH_WINDOW_BARE_H
#define BENCH_WINDOW_BARE_H

#include "window/compare.h"

struct bare {
    uint32_t rank;
    enum window_kind kind;
    pid_t other;
    int sockets[2]; /* the ends of a TCP connection on loopback, by rank */
    struct mailbox *mailboxes;
    uint64_t received;
};

/* Call this before the fork. After the fork, set `rank` and `other` and close the other rank's
 * socket. */
far_status bare_create(struct bare *bare);
void bare_destroy(struct bare *bare);

/* A far_allgather over the socket. */
int bare_allgather(void *context, const void *own, void *all, size_t length);

struct library bare_library(struct bare *bare, enum window_kind kind);

#endif
