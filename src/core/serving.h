/* A thread of the program that waits for a peer answers calls meanwhile. Ranks are often bound to a
 * processor each, so a thread of the agent could answer only by taking the waiter's. */
#ifndef FAR_CORE_SERVING_H
#define FAR_CORE_SERVING_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/region.h>
#include <farcopy/backend/sync.h>
#include <farcopy/backend/thread.h>

/* One thread's state over one or more waits. Set the first three fields, and zero the rest. */
typedef struct far_serving {
    far_agent *agent;
    uint64_t incarnation; /* of the peer whose calls are expected, or as for a backend's `serve` */
    uint64_t delay;       /* a wait that ends within this time serves nothing */

    bool begun; /* the thread is inside the agent's gate */
    void *held[FAR_MAX_BACKENDS];
} far_serving;

/* Answers the calls that have arrived, and returns whether there were any. `waited` is the length
 * of the current wait. This may overwrite the thread's error message. */
bool far_serving_turn(far_serving *serving, uint64_t waited);

/* Hands everything back to the agent's threads. After a turn, the thread must call this before it
 * sleeps, blocks on anything that a peer may hold up, or returns to the program. Further turns may
 * follow. */
void far_serving_stop(far_serving *serving);

static inline void far_serving_expect(far_serving *serving, uint64_t incarnation)
{
    if (serving->begun && serving->incarnation != incarnation)
        far_serving_stop(serving);
    serving->incarnation = incarnation;
}

/* What far_agent_serve keeps from one call to the next. The loop takes it back once the program has
 * stopped calling. */
typedef struct far_serving_lease {
    far_mutex lock;
    far_serving serving;
    bool renewed; /* since the last check */
    far_task check;
} far_serving_lease;

void far_serving_lease_init(far_serving_lease *lease);

/* wait.c: waits for a posted transfer without limit, and serves for as long as it spins. */
far_status far_transfer_wait_serving(far_transfer *transfer, far_serving *serving);

#endif
