/* The spin policy for a process that a launcher has bound to one or two processors. While the
 * program waits for a peer's reply, that peer may be waiting for a reply from this agent's threads.
 * The kernel would let each spinning thread use up its time slice first, so the program's thread
 * yields as it spins, and the agent's threads sleep instead of spinning. */
#ifndef FAR_UTIL_SPIN_POLICY_H
#define FAR_UTIL_SPIN_POLICY_H

#include <farcopy/backend/clock.h>

typedef struct far_spin_policy {
    bool few_processors;
    _Atomic uint64_t program_active_at; /* when the program last spun or was woken */
    _Atomic uint64_t yield_resumes_at;  /* no thread yields before then */
} far_spin_policy;

void far_spin_policy_init(far_spin_policy *policy, unsigned processors);

/* Records that a waiting thread of the program is being woken, and will need a processor. */
void far_spin_policy_note_wakeup(far_spin_policy *policy);

/* Returns whether the agent's own threads must leave the processors to the program. */
bool far_spin_policy_forbids_spinning(const far_spin_policy *policy);

#endif
