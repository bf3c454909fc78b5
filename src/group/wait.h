/* How a thread waits for another rank. It spins first, answering calls as it does, and then sleeps
 * until a message wakes it. Throughout, it calls the group's `progress`. */
#ifndef FAR_GROUP_WAIT_H
#define FAR_GROUP_WAIT_H

#include "group/group.h"

#include <farcopy/backend/clock.h>

/* How often a waiting rank asks whether the awaited rank lives. */
#define FAR_PING_PERIOD (100 * FAR_MILLISECOND)

/* The longest sleep between two calls of `progress`. */
#define FAR_PROGRESS_PERIOD FAR_MILLISECOND

typedef bool far_condition(void *context);

/* Both return whether the condition has come true. Spinning ends at the time `until`, or earlier
 * when the agent's `spin` is over. Whoever makes a sleeper's condition true calls far_waiters_wake
 * afterwards. Spinning stops `serving` before it returns false. */
bool far_wait_spinning(far_group *group, far_serving *serving, far_condition *condition,
                       void *context, uint64_t until);
bool far_wait_sleeping(far_group *group, far_condition *condition, void *context, uint64_t until);

void far_waiters_wake(far_rma_state *rma);

static inline void far_wait_expect(const far_group *group, far_serving *serving, uint32_t rank)
{
    far_serving_expect(serving, group->members[rank].peer->identity.incarnation);
}

static inline void far_wait_let_progress(const far_group *group)
{
    if (group->options.progress)
        group->options.progress(group->options.context);
}

#endif
