/* What a fork does to the library. Descriptors and far_fork_block are in the backend kit.
 *
 * A process-wide lock is only ever taken between far_fork_block and far_fork_unblock, so a child
 * finds it free. Everything that belongs to an agent is dead in the child. */
#ifndef FAR_UTIL_FORK_H
#define FAR_UTIL_FORK_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/fork.h>

/* The fork epoch grows in each forked child. An object remembers the value that it was made
 * under. */
extern uint32_t far_fork_epoch;

/* Installs the fork handlers, once. */
far_status far_fork_prepare(void);

static inline far_status far_fork_check(uint32_t fork_epoch)
{
    if (FAR_UNLIKELY(fork_epoch != far_fork_epoch))
        return FAR_FAIL(FAR_ERR_FORKED, "this handle was made before a fork, and is the parent's");
    return FAR_OK;
}

#endif
