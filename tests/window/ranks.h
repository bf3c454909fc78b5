/* Ranks for the tests of groups and windows: threads of this process with an agent each, or
 * processes that meet at a rendezvous. */
#ifndef TESTS_WINDOW_RANKS_H
#define TESTS_WINDOW_RANKS_H

#include "harness/node.h"

#include <farcopy/window.h>

typedef struct rank {
    uint32_t number;
    uint32_t size;
    far_agent *agent;
    far_group *world; /* released at the end, unless it is null by then */
    struct rank_threads *rank_threads;
} rank;

/* The agents' options for ranks that take turns with `mapped`, `cma`, `ring` and `tcp`. */
extern const char *const mixed_paths[];
extern const char *const default_paths[];
extern const char *const tcp_paths[];

/* Runs `function` on each of `size` ranks. They take their agents' options in turn from `options`,
 * which ends in null. */
void ranks_run(uint32_t size, const char *const *options, void (*function)(rank *self));

/* An all-gather among those threads, which takes the rank as its context. */
int ranks_allgather(void *context, const void *own, void *all, size_t length);

/* A barrier that uses nothing of farcopy. */
void ranks_meet(rank *self);

/* Every rank calls these. The owner revokes the other rank, and then gives it newer metadata. */
void ranks_revoke(rank *self, uint32_t owner, uint32_t other);
void ranks_readmit(rank *self, uint32_t owner, uint32_t other);

/* Has the rank store directly into the target's part of an allocated window from now on. */
void await_direct(far_window *window, uint32_t target);

/* The number of calls and other transfers that the rank has completed. */
uint64_t calls_made(const rank *self);

size_t heap_in_use(void);

/* A rank in a process of its own. Its handles are that process's. */
typedef struct member {
    node *node;
    far_group *world;
} member;

/* Starts `size` processes, and joins them in a group with this timeout. */
member *members_start(uint32_t size, const char *options, uint64_t timeout);

/* A port of the loopback interface that is free at this moment. */
unsigned free_port(void);

#endif
