/* What a fork does to a backend. Everything that belongs to an agent is dead in the child, and a
 * process-wide lock is only ever taken between far_fork_block and far_fork_unblock. */
#ifndef FARCOPY_BACKEND_FORK_H
#define FARCOPY_BACKEND_FORK_H

#include <farcopy/farcopy.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A descriptor that a forked child must not keep is made as FAR_OWN(socket(...)) and closed with
 * far_descriptor_close. No fork comes between far_fork_block and far_fork_unblock, so what stands
 * between them must be short. They nest. */
#define FAR_OWN(call) (far_fork_block(), far_descriptor_adopt(call))
FAR_API void far_fork_block(void);
FAR_API void far_fork_unblock(void);
FAR_API int far_descriptor_adopt(int descriptor);  /* unblocks; passes -1 and errno through */
FAR_API void far_descriptor_close(int descriptor); /* ignores -1 */

/* Stops owning a descriptor that another library is about to close. */
FAR_API void far_descriptor_abandon(int descriptor);

/* Returns a number that grows in each forked child, so that process-wide state can tell whose it
 * is. */
FAR_API uint32_t far_fork_count(void);

/* For a backend's own public calls: gives FAR_ERR_FORKED for an agent that is the parent's. */
FAR_API far_status far_agent_check_fork(const far_agent *agent);

#ifdef __cplusplus
}
#endif

#endif
